"""A host's hold on a job: the writes that only its owner may make, and letting go of it."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Self, TypeVar

from msgspec.structs import replace

from cosmo_deerflow.concurrency import Limiter, timed_out
from cosmo_deerflow.errors import BridgeError, RunCancelled, ShuttingDown, StoreFailed
from cosmo_deerflow.jobs.changes import Changes
from cosmo_deerflow.model.jobs import STOPPED, Change, Job, LeaseLost, Progress, Refused, Release, Undo
from cosmo_deerflow.model.stored import ToolUse
from cosmo_deerflow.store import jobs
from cosmo_deerflow.store.jobs import JobStore, Texts

T = TypeVar("T")
PATIENCE_S = 30  # with a store that is away. After that the lease is left to pass, and the job is adopted
RETRY_S = 0.25
FRESH_S = 1  # a lease that was written this lately needs no check
STOP_GRACE_S = 0.5  # whoever asks for a stop cancels the run too, and its stream then ends by itself
TROUBLE_S = 2  # a job that a host could not go on with waits this long for the next


async def patiently(work: Callable[[], Awaitable[T]]) -> T:
    """Does `work` again while the store is away."""
    give_up_at = time.monotonic() + PATIENCE_S
    while True:
        try:
            return await work()
        except StoreFailed as error:
            if not error.recoverable or time.monotonic() > give_up_at:
                raise
        await asyncio.sleep(RETRY_S)


class Steered(RunCancelled):
    """The run is interrupted, so that the job can go on in another that is told more."""

    def __init__(self) -> None:
        super().__init__("The run was interrupted to be steered, and no further run could be started")


class Lease:
    """One job, from this host's first write of it. On the way out, a job that is still ours is undone if no run
    can have started, and else left for any host to adopt."""

    def __init__(self, store: JobStore, changes: Changes, held: set["Lease"], run_timeout_s: float) -> None:
        self.owner = secrets.token_hex(8)
        self.slot: Limiter | None = None  # the limiter, once this has one of its slots
        self.may_have_run = False  # a request to start the job's next run has been sent, and not refused
        self.held: Job | None = None  # the job, as this host last heard of it
        self.is_undone = False
        self._store, self._changes, self._leases, self._run_timeout_s = store, changes, held, run_timeout_s
        self._written_at, self._listening = 0.0, ExitStack()
        self._timer: asyncio.Timeout | None = None
        self._is_stoppable = self._is_steerable = False
        self._interruption: BridgeError | None = None

    @property
    def job(self) -> Job:
        assert self.held
        return self.held

    def now(self) -> float:
        return self._store.now()

    async def __aenter__(self) -> Self:
        self._leases.add(self)
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if (job := self.held) and job.owner == self.owner:
                self.is_undone = job.tentative and not (self.may_have_run or job.stop)
                is_trouble = isinstance(error, BridgeError) and not isinstance(error, ShuttingDown)
                with suppress(Refused, StoreFailed):  # then the lease passes, and its adopter does this
                    await self._write(Undo() if self.is_undone else Release(TROUBLE_S if is_trouble else 0))
        finally:
            self._leases.discard(self)
            self._listening.close()
            if self.slot:
                self.slot.release()

    async def add(self, job: Job, previous: Job | None, texts: Texts, max_runs: int | None) -> None:
        await self._hold(self._store.add(job, previous, texts, max_runs))

    async def take(self, job: Job, change: Change, texts: Texts = Texts(), max_runs: int | None = None) -> None:
        await self._hold(self._store.update(job, change, self.owner, texts, max_runs))

    async def _hold(self, write: Awaitable[Job | None]) -> None:
        """A cancellation waits for the write, since what has landed must be undone."""
        self._written_at, writing = time.time(), asyncio.ensure_future(write)
        try:
            await asyncio.shield(writing)
        finally:
            if not writing.done():
                await asyncio.wait([writing])
            if not writing.cancelled() and not writing.exception() and (job := writing.result()):
                self.held = job
                self._listening.close()
                self._listening.enter_context(self._changes.listening(job, self._hear))

    async def update(self, change: Change, texts: Texts = Texts()) -> Job:
        """Waits for a store that is away. Raises Refused, or LeaseLost."""
        job, is_in_doubt = self.job, False

        async def write() -> Job:
            nonlocal is_in_doubt
            try:
                return await self._write(change, texts)
            except StoreFailed:
                is_in_doubt = True
                raise
            except LeaseLost as lost:
                # A write whose answer was lost may have ended the job. Another owner would have needed two.
                if is_in_doubt and lost.job and lost.job.version == job.version + 1 and lost.job.owner is None:
                    return lost.job
                raise

        return await patiently(write)

    async def note(self, progress: Progress, calls: Sequence[ToolUse] = ()) -> None:
        """A run does not wait for the store: its next write has these tokens too, and its end these calls."""
        job = self.job
        if calls or progress.total_usage != job.total_usage or not set(progress.files) <= set(job.run.files):
            with suppress(StoreFailed):
                await self._write(progress, Texts(calls=calls))

    async def confirm(self) -> None:
        """Call it just before a request that must not come from a host that has lost the job."""
        if not 0 <= time.time() - self._written_at < FRESH_S:  # the monotonic clock misses a machine's sleep
            self._written_at = time.time()
            await self._store.renew([self.owner])
            self._hear(await self._store.get(self.job.id))
        if self.job.owner != self.owner:
            raise LeaseLost(self.job)

    @asynccontextmanager
    async def until(self, deadline: float, *, stoppable: bool = True, steerable: bool = False) -> AsyncIterator[None]:
        """Interrupts its body with TimedOut at that time of the store's clock, with a stop's error, or with Steered."""
        if self._interruption or (stoppable and self.held and self.held.stop):
            raise self._interruption or STOPPED.error()
        if steerable and self.job.untold:
            raise Steered
        try:
            async with asyncio.timeout(deadline - self.now()) as timer:
                self._timer, self._is_stoppable, self._is_steerable = timer, stoppable, steerable
                yield
        except TimeoutError:
            if not timer.expired():
                raise
            is_stopped = stoppable and self.held and _is_over(self.held)
            otherwise = Steered() if steerable and self.job.untold else timed_out(self._run_timeout_s)
            raise self._interruption or (STOPPED.error() if is_stopped else otherwise) from None
        finally:
            self._timer = None

    def interrupt(self, error: BridgeError | None = None, delay_s: float = 0) -> None:
        self._interruption = self._interruption or error
        if self._timer and not self._timer.expired():
            self._timer.reschedule(min(self._timer.when() or 0, asyncio.get_running_loop().time() + delay_s))

    async def _write(self, change: Change, texts: Texts = Texts()) -> Job:
        began, job = time.time(), self.job
        try:
            moved = await self._store.update(job, change, self.owner, texts)
        except Refused as refused:
            self._hear(refused.job)
            raise (refused if refused.job else LeaseLost(None)) from None
        self._written_at = began
        return moved or job

    def _hear(self, job: Job | None) -> None:
        was = self.job
        if job is None:
            self.held = replace(was, owner=None)
        elif job.version > was.version:
            self.held = job
            if self._is_stoppable and _is_over(job):
                self.interrupt(delay_s=STOP_GRACE_S if job.state == "running" else 0)
            elif self._is_steerable and job.untold:
                self.interrupt()


def _is_over(job: Job) -> bool:
    return bool(job.stop or job.state == "cancelled" or (job.run_id and job.run_id == job.ended_run))


class Leases:
    """The leases of one scope on this host."""

    def __init__(self, store: JobStore, changes: Changes, run_timeout_s: float) -> None:
        self._store, self._changes, self._run_timeout_s = store, changes, run_timeout_s
        self._held: set[Lease] = set()

    @property
    def owners(self) -> set[str]:
        return {lease.owner for lease in self._held if lease.held}

    def new(self) -> Lease:
        return Lease(self._store, self._changes, self._held, self._run_timeout_s)

    def give_up(self) -> None:
        for lease in self._held:
            lease.interrupt(ShuttingDown("This host stood down for another before the answer was whole"))

    async def run(self) -> None:
        while True:
            await asyncio.sleep(jobs.LEASE_S / 5)
            if owners := self.owners:
                with suppress(StoreFailed):
                    await self._store.renew(owners)
