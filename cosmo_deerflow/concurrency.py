"""How much runs at once, for how long, and what happens to it at shutdown."""

import asyncio
import itertools
import logging
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from enum import IntEnum
from types import TracebackType
from typing import Generic, Self, TypeVar
from weakref import WeakValueDictionary

from cosmo_deerflow.errors import BridgeError, Overloaded, ShuttingDown, TimedOut

log = logging.getLogger(__name__)

T = TypeVar("T")
OnWait = Callable[[asyncio.Future[bool] | None], Awaitable[None]]
"""Called when a caller must wait. A Limiter gives a future that is done when the wait is over."""
FAREWELL_S = 3  # for interrupted work to tell its callers
MAX_WAITING_BYTES = 128 << 20
REMEMBERED_OWNERS = 4096


def draining() -> Overloaded:
    return Overloaded("This host is shutting down, and started nothing: send the request again")


def shut_down() -> ShuttingDown:
    return ShuttingDown("This host shut down before the answer was whole")


def timed_out(run_timeout_s: float | None) -> TimedOut:
    return TimedOut(f"No answer within the time limit, run_timeout_s ({run_timeout_s:g} s)")


class Limiter:
    """A semaphore that serves its owners round-robin, with a queue bounded in count and in bytes.

    When the queue is full, the owner with the most waiting loses its newest place to one with less.
    """

    def __init__(self, size: int, max_queue: int, what: str = "runs") -> None:
        self.size = size
        self.taken = 0
        self.waiting = 0
        self._max_queue = max_queue
        self._what = what
        self._queues: dict[str, OrderedDict[asyncio.Future[bool], int]] = {}
        self._bytes: Counter[str] = Counter()
        self._served: OrderedDict[str, int] = OrderedDict()
        self._grants = itertools.count(1)
        self._closed = False

    def check_open(self) -> None:
        if self._closed:
            raise draining()

    def try_acquire(self, owner: str = "") -> bool:
        self.check_open()
        if self.taken >= self.size:
            return False
        self.overdraw()
        self._note_served(owner)
        return True

    def overdraw(self) -> None:
        """Takes a slot even if none is free, for work that is under way already."""
        self.taken += 1

    async def acquire(self, on_wait: OnWait | None = None, *, owner: str = "", size: int | None = 0) -> None:
        """`size` is the bytes that the waiter holds. None is for one that waits elsewhere, and needs no room."""
        if self.try_acquire(owner):
            return
        if size is not None:
            self._make_room(owner, size)
        granted = asyncio.get_running_loop().create_future()
        self._queues.setdefault(owner, OrderedDict())[granted] = size or 0
        self._bytes[owner] += size or 0
        self.waiting += 1
        try:
            if on_wait:
                await on_wait(granted)
            if not await granted:
                raise draining() if self._closed else self._full()
        except BaseException:
            self._leave(owner, granted)
            if granted.done() and not granted.cancelled() and granted.result():
                self.release()
            raise

    def release(self) -> None:
        while self._queues and self.taken <= self.size:
            owner = min(self._queues, key=lambda name: self._served.get(name, 0))
            if self._end_wait(owner, next(iter(self._queues[owner])), granted=True):
                self._note_served(owner)
                return
        self.taken -= 1

    @asynccontextmanager
    async def hold(
        self, on_wait: OnWait | None = None, *, owner: str = "", size: int | None = 0
    ) -> AsyncIterator[None]:
        await self.acquire(on_wait, owner=owner, size=size)
        try:
            yield
        finally:
            self.release()

    def reopen(self) -> None:
        self._closed = False

    def close(self) -> None:
        """Refuses those who wait, and all who come later."""
        self._closed = True
        for owner, queue in list(self._queues.items()):
            for waiter in list(queue):
                self._end_wait(owner, waiter, granted=False)

    def _full(self) -> Overloaded:
        return Overloaded(f"This host is full ({self._what}: {self.taken}, waiting: {self.waiting}): try later")

    def _make_room(self, owner: str, size: int) -> None:
        while self.waiting >= self._max_queue:
            self._displace({name: len(queue) for name, queue in self._queues.items()}, owner, 1)
        while self.waiting and self._bytes.total() + size > MAX_WAITING_BYTES:
            self._displace(self._bytes, owner, size)

    def _displace(self, loads: dict[str, int], owner: str, more: int) -> None:
        heaviest = max(loads, key=loads.__getitem__, default=owner)
        if loads.get(heaviest, 0) <= loads.get(owner, 0) + more:
            raise self._full()
        self._end_wait(heaviest, next(reversed(self._queues[heaviest])), granted=False)

    def _end_wait(self, owner: str, waiter: asyncio.Future[bool], *, granted: bool) -> bool:
        self._leave(owner, waiter)
        if waiter.done():
            return False
        waiter.set_result(granted)
        return True

    def _leave(self, owner: str, waiter: asyncio.Future[bool]) -> None:
        if waiter in (queue := self._queues.get(owner, OrderedDict())):
            self._bytes[owner] -= queue.pop(waiter)
            self.waiting -= 1
            if not queue:
                del self._queues[owner], self._bytes[owner]

    def _note_served(self, owner: str) -> None:
        self._served[owner] = next(self._grants)
        self._served.move_to_end(owner)
        if len(self._served) > REMEMBERED_OWNERS:
            self._served.popitem(last=False)


class Shares:
    """A bound with no queue, in count and in bytes. One owner may take `size`, and all together twice that."""

    def __init__(self, size: int, what: str) -> None:
        self._size = size
        self._what = what
        self._counts: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()

    @contextmanager
    def hold(self, owner: str, size: int = 0) -> Iterator[None]:
        for used, more, limit in (self._counts, 1, self._size), (self._bytes, size, MAX_WAITING_BYTES):
            if used[owner] + more > limit or used.total() + more > 2 * limit:
                raise Overloaded(f"This host is full ({self._what}: {self._counts.total()}): try later")
        self._counts[owner] += 1
        self._bytes[owner] += size
        try:
            yield
        finally:
            self._counts[owner] -= 1
            self._bytes[owner] -= size
            if not self._counts[owner]:
                del self._counts[owner], self._bytes[owner]


class NamedLocks:
    """Locks by name. Each lasts only while it is in use, so none is tied to an event loop that has ended."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def __getitem__(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())


class Shutdown(IntEnum):
    """The stages of a shutdown, in order."""

    NONE = 0
    BEGUN = 1
    GRACE_OVER = 2
    FAREWELL_OVER = 3
    NEVER = 4  # for work that a shutdown waits for, and whose parts it interrupts


class Ticket:
    """One piece of work in flight, as a context. It raises TimedOut or ShuttingDown in place of the cancellation that
    its body saw."""

    def __init__(self, work: "InFlight", timeout_s: float | None, until: Shutdown) -> None:
        self._work = work
        self._timeout_s = timeout_s
        self._until = until
        self._timer = None if timeout_s is None and until is Shutdown.NEVER else asyncio.timeout(timeout_s)
        self._is_interrupted = False

    async def __aenter__(self) -> Self:
        if self._work.draining:
            raise draining()
        if self._timer:
            await self._timer.__aenter__()
        self._work.tickets.add(self)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if self._timer:
                await self._timer.__aexit__(kind, error, trace)
        except TimeoutError:
            raise (shut_down() if self._is_interrupted else timed_out(self._timeout_s)) from None
        finally:
            self._work.tickets.discard(self)
            if self._work.draining and not self._work.tickets:
                self._work.idle.set()

    def lasts_until(self, stage: Shutdown) -> None:
        """Sets the stage of a shutdown that interrupts the work."""
        self._until = stage
        self.check()

    def check(self) -> None:
        if self._work.stage >= self._until and self._timer and not self._timer.expired():
            self._is_interrupted = True
            self._timer.reschedule(0)


class InFlight:
    """The work in flight, which a deadline or a shutdown can interrupt."""

    def __init__(self) -> None:
        self.stage = Shutdown.NONE
        self.tickets: set[Ticket] = set()
        self.idle = asyncio.Event()

    @property
    def draining(self) -> bool:
        return self.stage is not Shutdown.NONE

    def limited(self, timeout_s: float | None, until: Shutdown = Shutdown.GRACE_OVER) -> Ticket:
        return Ticket(self, timeout_s, until)

    async def drain(self, grace_s: float) -> None:
        """Refuses new work, waits for the rest, then interrupts it."""
        for stage, wait_s in (Shutdown.BEGUN, grace_s), (Shutdown.GRACE_OVER, FAREWELL_S), (Shutdown.FAREWELL_OVER, 1):
            self.stage = max(self.stage, stage)
            for ticket in self.tickets:
                ticket.check()
            if self.tickets:
                self.idle.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(wait_s):
                        await self.idle.wait()

    def reopen(self) -> None:
        self.stage, self.idle = Shutdown.NONE, asyncio.Event()


class SharedCall(Generic[T]):
    """A call whose result or failure is shared by all who ask while it runs. One who leaves does not end it."""

    def __init__(self, call: Callable[[], Coroutine[object, object, T]]) -> None:
        self._call = call
        self._task: asyncio.Task[T] | None = None

    async def __call__(self) -> T:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._call())
            self._task.add_done_callback(lambda task: task.cancelled() or task.exception())  # all may have left
        return await asyncio.shield(self._task)

    async def cancel(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)


class BackgroundTasks:
    """The owner of some tasks. One that fails is logged."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[object]] = set()

    def __bool__(self) -> bool:
        """Whether any is going. None is after the event loop that they were on has ended."""
        return bool(self._tasks)

    def spawn(self, work: Coroutine[object, object, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work, name=getattr(work, "__qualname__", None))
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    async def close(self, grace_s: float = 0) -> None:
        if self._tasks and grace_s:
            with suppress(TimeoutError):
                async with asyncio.timeout(grace_s):
                    while self._tasks:  # a task may start another as it ends
                        await asyncio.wait(self._tasks)
        while tasks := list(self._tasks):
            for task in tasks:
                task.cancel()
            # On Python 3.11 `wait_for`, which nats-py uses, can swallow a cancellation: so cancel again.
            self._tasks -= (await asyncio.wait(tasks, timeout=1))[0]

    def _ended(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        if error := None if task.cancelled() else task.exception():
            if isinstance(error, BridgeError):  # its hint may hold a handle
                log.warning("%s failed: %s", task.get_name(), error.cause)
            else:
                log.error("%s failed", task.get_name(), exc_info=error)
