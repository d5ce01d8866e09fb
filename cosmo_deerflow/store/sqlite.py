"""SQLite. Quick work is done on the event loop, since a change of thread costs more than the work does.

Whatever may wait has a thread of its own: a lock that another process holds, an fsync, and all other work. In both
places, writes that wait together share one commit.
"""

import asyncio
import functools
import queue
import sqlite3
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cosmo_deerflow.errors import BridgeError
from cosmo_deerflow.store import database
from cosmo_deerflow.store.database import Conflict, Database, Effort, T, Work

MEMORY = ":memory:"
LEAST_VERSION = (3, 35)  # for RETURNING
CHECKPOINT_EVERY = 100  # commits on the event loop
_NEVER_WAIT = "PRAGMA busy_timeout = 0; PRAGMA wal_autocheckpoint = 0; PRAGMA synchronous = NORMAL"
_PASSING = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
# To close a file drops all of this process's locks on it, so none may be connected while one is being made.
_MAKING = threading.Lock()


@functools.cache
def _in_dialect(statement: str) -> str:
    macros = {"now": "((julianday('now') - 2440587.5) * 86400)", "ids": "(SELECT value FROM json_each($1))"}
    return statement.format(**macros, find="instr").replace("$", "?")


@dataclass(slots=True)
class _Call:
    """A piece of work, and what came of it."""

    work: Work[Any]
    writes: bool
    effort: Effort
    future: asyncio.Future[Any]
    purges: bool = False
    result: object = None
    error: Exception | None = None


class Sqlite(Database):
    """A file that only its owner can read, or `MEMORY`, which lasts as long as this object."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._connection: sqlite3.Connection | None = None
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._on_thread = 0  # calls. With none, the connection is the event loop's
        self._quick_commits = 0  # since the last checkpoint
        self._gathered: list[_Call] = []  # the quick writes of the event loop's present iteration
        self._second: Sqlite | None = None  # for scans

    def _scanner(self) -> Database:
        if self.name != MEMORY:
            self._second = self._second or Sqlite(self.name)
        return self._second or self

    async def aclose(self) -> None:
        await super().aclose()
        if self._second:
            await self._second.aclose()
        if thread := self._thread:
            self._calls.put(None)
            self._thread, self._calls = None, queue.SimpleQueue()
            self._on_thread += 1
            await asyncio.to_thread(thread.join)
            self._on_thread -= 1

    async def purge(self) -> None:
        """`secure_delete` has cleared the pages. Their earlier copies are in the write-ahead log."""
        await self.open()
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._hand_over([_Call(self._lock_schema(), True, "long", future, purges=True)])
        await future

    def _lock_schema(self) -> Work[None]:
        yield from ()  # every write has the whole file

    async def _run(self, work: Work[T], effort: Effort, *, writes: bool) -> T:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[T] = loop.create_future()
        call = _Call(work, writes, effort, future)
        if effort != "quick":
            self._hand_over([call])
        elif not writes:
            self._do_at_once([call])
        else:
            if not self._gathered or self._gathered[0].future.get_loop() is not loop:
                self._gathered = []
                loop.call_soon(self._do_at_once, self._gathered)
            self._gathered.append(call)
        return await future

    def _do_at_once(self, batch: list[_Call]) -> None:
        """A batch that would have to wait goes to the thread."""
        connection, writes = self._connection, batch[0].writes
        self._gathered = [] if writes else self._gathered
        if self._on_thread or not connection or (writes and self._quick_commits >= CHECKPOINT_EVERY):
            return self._hand_over(batch)
        try:
            _begin(connection, writes)
        except sqlite3.Error:
            connection.rollback()
            return self._hand_over(batch)
        self._quick_commits += writes
        try:
            _finish(connection, batch)
        except sqlite3.Error as error:
            self._fail(batch, error)
        _settle(batch)

    def _hand_over(self, batch: list[_Call]) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, args=[self._calls], name="job-store", daemon=True)
            self._thread.start()
        self._on_thread += len(batch)
        for call in batch:
            self._calls.put(call)

    def _answer(self, calls: list[_Call]) -> None:
        self._on_thread -= len(calls)
        _settle(calls)

    def _serve(self, calls: queue.SimpleQueue[_Call | None]) -> None:
        waiting: list[_Call | None] = []
        while None not in waiting:
            waiting = [calls.get(), *(calls.get() for _ in range(calls.qsize()))]
            for writes in False, True:  # reads go first, since they never wait for another process
                if batch := [call for call in waiting if call and call.writes is writes]:
                    self._do(batch)
                    with suppress(RuntimeError):  # the event loop has ended
                        batch[-1].future.get_loop().call_soon_threadsafe(self._answer, batch)
        if self._connection and self.name != MEMORY:
            self._connection.close()
            self._connection = None

    def _do(self, batch: list[_Call]) -> None:
        try:
            connection = self._connection = self._connection or self._connect()
            try:
                connection.execute(f"PRAGMA busy_timeout = {database.TIMEOUT_S * 1000:.0f}")
                connection.execute("PRAGMA wal_autocheckpoint = 1000")
                if batch[0].writes and self._quick_commits >= CHECKPOINT_EVERY:
                    # It comes before the write, since the first write after a checkpoint syncs the log's header.
                    connection.execute("PRAGMA wal_checkpoint")
                    self._quick_commits = 0
                if any(call.effort == "durable" for call in batch):
                    connection.execute("PRAGMA synchronous = FULL")
                _begin(connection, batch[0].writes)
                _finish(connection, batch)
                if any(call.purges for call in batch):
                    connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            finally:
                connection.rollback()
                connection.executescript(_NEVER_WAIT)
        except (sqlite3.Error, OSError, BridgeError) as error:
            self._fail(batch, error)

    def _fail(self, batch: list[_Call], error: Exception) -> None:
        for call in batch:
            call.error = self._named(error)

    def _named(self, error: Exception) -> Exception:
        if isinstance(error, BridgeError):
            return error
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _PASSING:
            return self.failure(error)
        failure = self.failure(error.strerror if isinstance(error, OSError) else error, recoverable=False)
        return failure.then("Set job_store to a sound file on a disk that this user can write to")

    def _connect(self) -> sqlite3.Connection:
        if sqlite3.sqlite_version_info < LEAST_VERSION:
            raise self.failure(f"it needs SQLite 3.35, and Python has {sqlite3.sqlite_version}", recoverable=False)
        with _MAKING:
            if self.name != MEMORY:
                (path := Path(self.name)).parent.mkdir(0o700, parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    path.touch(0o600, exist_ok=False)
                if path.is_file() and (mode := path.stat().st_mode) & 0o077:  # as a restored copy may be
                    path.chmod(mode & 0o700)
        connection = sqlite3.connect(self.name, database.TIMEOUT_S, isolation_level=None, check_same_thread=False)
        give_up_at = time.monotonic() + database.TIMEOUT_S
        while True:
            try:
                connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
                connection.execute("PRAGMA secure_delete = ON")
                return connection
            except sqlite3.Error as error:  # the change to WAL does not wait for another process that makes it
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up_at:
                    connection.close()
                    raise
                time.sleep(0.01)


def _settle(calls: list[_Call]) -> None:
    for call in calls:
        if not call.future.done():
            call.future.set_exception(call.error) if call.error else call.future.set_result(call.result)


def _begin(connection: sqlite3.Connection, writes: bool) -> None:
    """Takes the transaction's lock, so that none of its statements will wait."""
    connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
    if not writes:
        connection.execute("PRAGMA schema_version")


def _finish(connection: sqlite3.Connection, calls: list[_Call]) -> None:
    try:
        for call in calls:
            _attempt(connection, call)
        connection.commit()
    finally:
        connection.rollback()


def _attempt(connection: sqlite3.Connection, call: _Call) -> None:
    """Work that raises is undone alone. A failure of the database fails its whole batch."""
    connection.execute("SAVEPOINT work")
    try:
        statement = next(call.work)
        while True:
            statement = call.work.send(connection.execute(_in_dialect(statement[0]), statement[1:]).fetchall())
    except StopIteration as done:
        call.result = done.value
    except Exception as error:
        if isinstance(error, sqlite3.Error) and not isinstance(error, sqlite3.IntegrityError):
            raise
        call.error = Conflict() if isinstance(error, sqlite3.IntegrityError) else error
        connection.execute("ROLLBACK TO work")
    connection.execute("RELEASE work")
