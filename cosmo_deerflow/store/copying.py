"""Copies a whole job store, within one kind of database or between the two.

The source is read as of one moment and the target is written in one transaction, so a copy that is cut leaves the
target empty. That may take minutes, which a `Database` allows no work, so each end has a connection of its own.
"""

import asyncio
import os
import re
import sqlite3
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, cast

from cosmo_deerflow.errors import BadSetting, BridgeError, Busy
from cosmo_deerflow.settings.runs import SQLITE
from cosmo_deerflow.store import schema
from cosmo_deerflow.store.database import Database, Row
from cosmo_deerflow.store.opening import database_at
from cosmo_deerflow.store.sqlite import MEMORY, Sqlite

if TYPE_CHECKING:
    import asyncpg

    from cosmo_deerflow.store.postgres import Postgres

LEAVING_S = 2.0  # for the connections of a host that has just stopped to close
ROWS_AT_ONCE = 16  # a row may hold megabytes
Access = Literal["snapshot", "sole reader", "sole writer"]


class _End(Protocol):
    """One end of a copy, within its transaction."""

    def rows(self, statement: str) -> AsyncIterator[Row]: ...

    async def fill(self, table: str, rows: AsyncIterator[Row]) -> None:
        """Puts `rows` in the place of the table's own."""


async def back_up(url: str, path: Path) -> int:
    """Copies the store, which hosts may be using, to a new SQLite file. Gives the number of jobs."""
    if os.path.lexists(path):
        raise BadSetting(f"{path} is there already: name a new file")
    try:
        # The file gets its name only once it is whole, so that a backup that was cut is not taken for one.
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
            jobs = await _copy(url, f"{SQLITE}{folder}/draft.db", "snapshot")
            Path(folder, "draft.db").rename(path)
    except OSError as error:
        raise BadSetting(f"{path} cannot be written: {error.strerror}") from None
    return jobs


async def restore(source: str, target: str) -> int:
    """Copies the store at one URL into the empty one at another. No host may use either. Gives the number of jobs."""
    return await _copy(source, target, "sole reader")


def _tables() -> list[str]:
    """All but cosmo_store, whose one row is the store's id and version."""
    statements = [statement for migration in schema.MIGRATIONS for statement in migration]
    return re.findall(r"CREATE TABLE (\w+)", "\n".join(statements))


async def _all(end: _End, statement: str) -> list[Row]:
    return [row async for row in end.rows(statement)]


async def _migrate(database: Database) -> None:
    async with aclosing(database):
        await database.open()


async def _copy(source_url: str, target_url: str, access: Access) -> int:
    if SQLITE + MEMORY in (source_url, target_url):
        raise BadSetting("A job store in memory belongs to one process, and cannot be copied")
    old, new = database_at(source_url), database_at(target_url)
    if old.name == new.name:
        raise BadSetting(f"{old.name} is the job store itself: set job_store to the new one first")
    try:
        async with _opened(old, access) as source:
            is_current = await _all(source, "SELECT version FROM cosmo_store") == [(len(schema.MIGRATIONS),)]
        if not is_current:
            await _migrate(old)  # this refuses a newer schema
        await _migrate(new)
        async with _opened(old, access) as source, _opened(new, "sole writer") as target:
            for table in _tables():
                if await _all(target, f"SELECT 1 FROM {table} LIMIT 1"):
                    raise BadSetting(f"The job store {new.name} is not empty: set job_store to a new file or database")
            for table in ("cosmo_store", *_tables()):
                await target.fill(table, source.rows(f"SELECT * FROM {table}"))
            [(jobs,)] = await _all(target, "SELECT count(*) FROM cosmo_jobs")
    except BridgeError as error:
        raise error.then("Nothing was copied") from None
    return int(jobs)


def _opened(database: Database, access: Access) -> AbstractAsyncContextManager[_End]:
    return _sqlite(database, access) if isinstance(database, Sqlite) else _postgres(cast("Postgres", database), access)


def _in_use(database: Database) -> Busy:
    return Busy(f"The job store {database.name} is in use: stop its hosts, and any `cosmo-deerflow tools`")


@dataclass
class _SqliteEnd:
    database: Sqlite
    connection: sqlite3.Connection

    async def rows(self, statement: str) -> AsyncIterator[Row]:
        try:
            for number, row in enumerate(self.connection.execute(statement)):
                if number % ROWS_AT_ONCE == 0:
                    await asyncio.sleep(0)  # lets Ctrl-C in
                yield row
        except sqlite3.Error as error:  # named here, or the other end would take it for its own
            raise self.database.failure(error) from None

    async def fill(self, table: str, rows: AsyncIterator[Row]) -> None:
        self.connection.execute(f"DELETE FROM {table}")
        async for row in rows:
            self.connection.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)


@asynccontextmanager
async def _sqlite(database: Sqlite, access: Access) -> AsyncIterator[_End]:
    if not (path := Path(database.name)).is_file():
        raise BadSetting(f"There is no job store at {path}")
    try:
        with closing(sqlite3.connect(path, LEAVING_S, isolation_level=None)) as connection:
            if access != "snapshot":  # in WAL mode, the first read then fails if anyone else has the file open
                connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            if access == "sole writer":  # a write-ahead log would hold the whole copy a second time
                connection.executescript("PRAGMA journal_mode = DELETE; PRAGMA synchronous = FULL")
            connection.execute("BEGIN EXCLUSIVE" if access == "sole writer" else "BEGIN")
            connection.execute("PRAGMA schema_version")
            yield _SqliteEnd(database, connection)
            connection.commit()
    except sqlite3.Error as error:
        is_locked = getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
        raise (_in_use(database) if is_locked else database.failure(error)) from None


@dataclass
class _PostgresEnd:
    database: "Postgres"
    connection: "asyncpg.Connection[asyncpg.Record]"

    async def rows(self, statement: str) -> AsyncIterator[Row]:
        with self.database.naming_errors():  # named here, or the other end would take them for its own
            async for row in self.connection.cursor(statement, prefetch=ROWS_AT_ONCE):
                yield tuple(row)

    async def fill(self, table: str, rows: AsyncIterator[Row]) -> None:
        await self.connection.execute(f"DELETE FROM {table}")
        await self.connection.copy_records_to_table(table, records=rows)


@asynccontextmanager
async def _postgres(database: "Postgres", access: Access) -> AsyncIterator[_End]:
    hosts = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = $1"
    with database.naming_errors():
        connection = await database.connect_apart()
        try:
            give_up_at = time.monotonic() + LEAVING_S
            while access != "snapshot" and await connection.fetchval(hosts, database.APPLICATION):
                if time.monotonic() > give_up_at:
                    raise _in_use(database)
                await asyncio.sleep(0.05)
            await connection.transaction(isolation="repeatable_read").start()
            if access != "snapshot":  # a host that starts now writes to this table first, and so cannot begin
                await connection.execute("LOCK TABLE cosmo_store IN EXCLUSIVE MODE")
            yield _PostgresEnd(database, connection)
            await connection.execute("COMMIT")
        finally:
            connection.terminate()
