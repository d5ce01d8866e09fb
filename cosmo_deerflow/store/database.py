"""What the store asks of a database.

A piece of work is a generator that yields statements and is sent their rows. So it is written once for both
databases, and cannot await anything else while it holds a lock. Statements have PostgreSQL's `$1`, and three macros:
`{now}` is the database's clock in Unix time, `{ids}` the members of the JSON array in `$1`, and `{find}` the function
that gives the place of a text within another.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from typing import Any, Literal, TypeVar

from cosmo_deerflow.concurrency import NamedLocks
from cosmo_deerflow.errors import StoreFailed
from cosmo_deerflow.store import schema

T = TypeVar("T")
Row = Sequence[Any]
Work = Generator[tuple[Any, ...], Sequence[Row], T]
Effort = Literal["quick", "long", "durable"]
"""`quick` work touches a few rows. `durable` is for what DeerFlow could not tell us again after a power cut."""
TIMEOUT_S = 5
LATEST_READING_S = 1  # a clock that is further behind has been set back
DRIFT_S = 0.001  # the most by which two clocks part between two readings


class Conflict(Exception):
    """A guarded write did not land, or a unique index refused one. Nothing of its transaction is stored."""


def query(statement: str, *arguments: object) -> Work[Sequence[Row]]:
    return (yield statement, *arguments)


class Database(ABC):
    """One database, opened on first use. Any failure of it is a StoreFailed. `id` and `created` are the store's."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.id = ""
        self.created = 0.0
        self._is_open = False
        self._locks = NamedLocks()
        self._clock_offset = 0.0

    def now(self) -> float:
        """The database's clock, which all its hosts share."""
        return time.monotonic() + self._clock_offset

    def set_clock(self, now: float) -> None:
        """A reading lags by the time that it took to reach us, so one that is a little behind barely counts."""
        offset = now - time.monotonic()
        is_late = 0 < self._clock_offset - offset < LATEST_READING_S
        self._clock_offset = max(offset, self._clock_offset - DRIFT_S) if is_late else offset

    async def open(self) -> None:
        if not self._is_open:
            async with self._locks["open"]:
                if not self._is_open:
                    await self.check()

    async def check(self) -> None:
        """Migrates the schema if it is old, and raises unless the store takes a write."""
        version, self.id, self.created, now = await self._run(schema.migrate(self._lock_schema()), "long", writes=True)
        self.set_clock(now)
        self._is_open = version <= len(schema.MIGRATIONS)
        if not self._is_open:
            newer = f"its schema has version {version}, and this release knows {len(schema.MIGRATIONS)}"
            raise self.failure(newer, recoverable=False).then("Upgrade cosmo-deerflow on this host")

    async def read(self, work: Work[T], effort: Effort = "long") -> T:
        await self.open()
        return await self._run(work, effort, writes=False)

    async def scan(self, work: Work[T]) -> T:
        """A read of many rows. One runs at a time, so that they hold up nothing else."""
        await self.open()
        async with self._locks["scan"]:
            return await self._scanner()._run(work, "long", writes=False)

    def _scanner(self) -> "Database":
        return self

    async def write(self, work: Work[T], effort: Effort = "long") -> T:
        """One transaction."""
        await self.open()
        return await self._run(work, effort, writes=True)

    async def purge(self) -> None:  # noqa: B027
        """Leaves nothing of deleted rows in the database's files, where we can see to that."""

    def failure(self, cause: object, *, recoverable: bool = True) -> StoreFailed:
        return StoreFailed(f"The job store {self.name} cannot be used: {cause}", recoverable=recoverable)

    async def aclose(self) -> None:
        """A later use opens it again."""
        self._is_open = False

    @abstractmethod
    def _lock_schema(self) -> Work[None]:
        """Keeps other hosts from migrating until this transaction ends."""

    @abstractmethod
    async def _run(self, work: Work[T], effort: Effort, *, writes: bool) -> T: ...
