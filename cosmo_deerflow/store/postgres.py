"""PostgreSQL, through a pool of asyncpg's. Needs the `postgres` extra."""

import asyncio
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import asyncpg

from cosmo_deerflow.settings.common import shown
from cosmo_deerflow.store import database
from cosmo_deerflow.store.database import Conflict, Database, Effort, Row, T, Work

POOL_SIZE = 8
_SCHEMA_LOCK = 0x636F736D6F  # any number that all hosts agree on
# The classes of SQLSTATE that may pass: the connection, a rollback, resources, locks, a shutdown, the disk.
_PASSING = ("08", "25P03", "40", "53", "55", "57", "58")


@functools.cache
def _in_dialect(statement: str) -> str:
    now = "CAST(extract(epoch FROM statement_timestamp()) AS DOUBLE PRECISION)"
    return statement.format(now=now, find="strpos", ids="(SELECT json_array_elements_text(CAST($1 AS json)))")


async def _keep_session(_: object) -> None:
    """asyncpg would reset a connection after each use, which costs a round trip. We leave nothing in one."""


class Postgres(Database):
    """The database at a `postgresql://` URL."""

    APPLICATION = "cosmo-deerflow"  # by this name, a copy of the store finds the hosts that use it

    def __init__(self, url: str) -> None:
        super().__init__(shown(url))
        self._url = url
        self._pools: dict[asyncio.AbstractEventLoop, asyncpg.Pool[asyncpg.Record]] = {}

    async def aclose(self) -> None:
        await super().aclose()
        if pool := self._pools.pop(asyncio.get_running_loop(), None):
            pool.terminate()

    def _lock_schema(self) -> Work[None]:
        yield "SELECT pg_advisory_xact_lock($1)", _SCHEMA_LOCK

    async def _run(self, work: Work[T], effort: Effort, *, writes: bool) -> T:
        with self.naming_errors():
            async with asyncio.timeout(2 * database.TIMEOUT_S), (await self._pool()).acquire() as connection:
                try:
                    return await _attempt(connection, work, writes)
                except (asyncpg.UniqueViolationError, asyncpg.DeadlockDetectedError):
                    raise Conflict from None
                except asyncio.CancelledError:
                    connection.terminate()  # to hand it back would wait for a server that may never answer
                    raise

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except asyncpg.PostgresError as error:
            raise self.failure(error.args[0], recoverable=str(error.sqlstate).startswith(_PASSING)) from None
        except asyncpg.ClientConfigurationError:  # its text may quote the URL
            raise self.failure("its URL has a parameter that is not valid", recoverable=False) from None
        except (OSError, asyncpg.InterfaceError, asyncpg.InternalClientError) as error:
            raise self.failure(f"PostgreSQL is away ({str(error) or 'it does not answer'})") from None

    async def connect_apart(self) -> "asyncpg.Connection[asyncpg.Record]":
        """A connection outside the pool, whose transaction may last."""
        session = {"application_name": f"{self.APPLICATION} copy", "lock_timeout": f"{database.TIMEOUT_S}s"}
        return await asyncpg.connect(self._url, timeout=2 * database.TIMEOUT_S, server_settings=session)

    async def _pool(self) -> "asyncpg.Pool[asyncpg.Record]":
        """A pool belongs to one event loop, and a program may call `asyncio.run` twice."""
        if (loop := asyncio.get_running_loop()) not in self._pools:
            limit_ms = str(int(database.TIMEOUT_S * 1000))  # a host that is paused must not keep its locks
            limits = {"idle_in_transaction_session_timeout": limit_ms, "lock_timeout": f"{limit_ms}ms"}
            session = limits | {"application_name": self.APPLICATION}
            pool = asyncpg.create_pool(
                self._url, min_size=0, max_size=POOL_SIZE, reset=_keep_session, server_settings=session
            )
            self._pools = {loop: pool}
        return await self._pools[loop]


async def _attempt(connection: "asyncpg.pool.PoolConnectionProxy[asyncpg.Record]", work: Work[T], writes: bool) -> T:
    rows: Sequence[Row]
    if writes:
        await connection.execute("BEGIN")
    try:
        statement = next(work)
        while True:
            rows = [tuple(row) for row in await connection.fetch(_in_dialect(statement[0]), *statement[1:])]
            statement = work.send(rows)
    except StopIteration as done:
        if writes:
            await connection.execute("COMMIT")
        result: T = done.value
        return result
    except Exception:
        if writes and not connection.is_closed():
            await connection.execute("ROLLBACK")
        raise
