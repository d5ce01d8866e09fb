"""How much runs at once, for how long, and what happens to it at shutdown."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from cosmo_deerflow.errors import Overloaded, ShuttingDown, TimedOut

T = TypeVar("T")
OnWait = Callable[[asyncio.Future[bool]], Awaitable[None]]
"""Called when a caller must wait, with a future that is done when the wait is over."""
# Time for interrupted work to tell its callers.
FAREWELL_S = 3


def _draining() -> Overloaded:
    return Overloaded("This host is shutting down, and started nothing: send the request again")


def shut_down() -> ShuttingDown:
    return ShuttingDown("This host shut down before the answer was whole")


def timed_out(run_timeout_s: float | None) -> TimedOut:
    return TimedOut(f"No answer within the time limit, run_timeout_s ({run_timeout_s:g} s)")


class Limiter:
    """A first-come semaphore that refuses when its queue is full."""

    def __init__(self, size: int, max_queue: int, what: str = "runs") -> None:
        self.size = size
        self.taken = 0
        self._max_queue = max_queue
        self._what = what
        self._queue: OrderedDict[asyncio.Future[bool], None] = OrderedDict()
        self._closed = False

    @property
    def waiting(self) -> int:
        return len(self._queue)

    async def acquire(self, on_wait: OnWait | None = None) -> None:
        if self._closed:
            raise _draining()
        if self.taken < self.size:
            self.taken += 1
            return
        if self.waiting >= self._max_queue:
            raise Overloaded(f"This host is full ({self._what}: {self.taken}, waiting: {self.waiting}): try later")
        granted = asyncio.get_running_loop().create_future()
        self._queue[granted] = None
        try:
            if on_wait:
                await on_wait(granted)
            if not await granted:
                raise _draining()
        except BaseException:
            self._queue.pop(granted, None)
            if granted.done() and not granted.cancelled() and granted.result():
                self.release()
            raise

    def release(self) -> None:
        while self._queue:
            granted, _ = self._queue.popitem(last=False)
            if not granted.done():
                granted.set_result(True)
                return
        self.taken -= 1

    @asynccontextmanager
    async def hold(self, on_wait: OnWait | None = None) -> AsyncIterator[None]:
        await self.acquire(on_wait)
        try:
            yield
        finally:
            self.release()

    def reopen(self) -> None:
        self._closed = False

    def close(self) -> None:
        """Refuses those who wait, and all who come later."""
        self._closed = True
        for granted in self._queue:
            if not granted.done():
                granted.set_result(False)
        self._queue.clear()


class InFlight:
    """The work in flight, which a deadline or a shutdown can interrupt."""

    def __init__(self) -> None:
        self.draining = False
        self._timers: dict[asyncio.Timeout, bool] = {}  # and whether a shutdown waits for it
        self._interrupted: set[asyncio.Timeout] = set()
        self._idle = asyncio.Event()

    @asynccontextmanager
    async def limited(self, timeout_s: float | None, *, awaited: bool = True) -> AsyncIterator[None]:
        """Raises TimedOut or ShuttingDown in place of the cancellation that the body saw."""
        if self.draining:
            raise _draining()
        timer = asyncio.timeout(timeout_s)
        try:
            async with timer:
                self._timers[timer] = awaited
                yield
        except TimeoutError:
            if not timer.expired():
                raise
            if timer in self._interrupted:
                raise shut_down() from None
            raise timed_out(timeout_s) from None
        finally:
            del self._timers[timer]
            self._interrupted.discard(timer)
            if not self._timers:
                self._idle.set()

    async def drain(self, grace_s: float) -> None:
        """Refuses new work, waits for the rest, then interrupts it."""
        self.draining = True
        self._interrupt([timer for timer, awaited in self._timers.items() if not awaited])
        await self._until_idle(grace_s)
        self._interrupt(list(self._timers))
        await self._until_idle(FAREWELL_S)

    def reopen(self) -> None:
        self.draining, self._idle = False, asyncio.Event()

    def _interrupt(self, timers: list[asyncio.Timeout]) -> None:
        for timer in timers:
            if not timer.expired():
                self._interrupted.add(timer)
                timer.reschedule(0)

    async def _until_idle(self, timeout_s: float) -> None:
        if self._timers:
            self._idle.clear()
            waiter = asyncio.ensure_future(self._idle.wait())
            try:
                await asyncio.wait([waiter], timeout=timeout_s)
            finally:
                waiter.cancel()


class BackgroundTasks:
    """Owns background tasks."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self, grace_s: float = 0) -> None:
        if self._tasks and grace_s:
            await asyncio.wait(self._tasks, timeout=grace_s)
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
