"""Takes the jobs that no host has: those in the queue, and those whose lease has passed."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from cosmo_deerflow.concurrency import BackgroundTasks, InFlight, Limiter, Shutdown
from cosmo_deerflow.errors import BridgeError, Overloaded, ShuttingDown, TimedOut
from cosmo_deerflow.jobs import leases
from cosmo_deerflow.jobs.leases import Lease, Leases
from cosmo_deerflow.jobs.quotas import Quotas
from cosmo_deerflow.model.events import ignore
from cosmo_deerflow.model.jobs import Adopt, Begin, Failure, Job, Refused, Stop
from cosmo_deerflow.store import jobs
from cosmo_deerflow.store.jobs import JobStore
from cosmo_deerflow.threads.accounts import Accounts

log = logging.getLogger(__name__)

TICK_S = 0.5
MAX_WAIT_S = 7 * 86400
UNLISTED = Failure("RUN_CANCELLED", "The job was cancelled in the queue: its sender may no longer call", is_stop=True)


async def every(seconds: float, work: Callable[[], Awaitable[object]], what: str) -> None:
    """Does `work` again and again. Of failures in a row, the first is logged."""
    is_failing = False
    while True:
        try:
            await work()
            is_failing = False
        except BridgeError as error:
            if not is_failing:
                log.warning("cannot %s: %s", what, error.cause)
            is_failing = True
        except Exception:  # the outer edge of a task that must go on
            log.exception("failed to %s", what)
        await asyncio.sleep(seconds)


@dataclass
class Scheduler:
    """Every serving host has one for each scope. With `listed`, only those senders' jobs may wait."""

    store: JobStore
    accounts: Accounts
    leases: Leases
    quotas: Quotas
    limiter: Limiter
    in_flight: InFlight
    tasks: BackgroundTasks
    drive: Callable[[Lease], Awaitable[None]]
    run_timeout_s: float
    listed: Collection[str]

    def __post_init__(self) -> None:
        self._taking: dict[str, asyncio.Task[None]] = {}  # for each caller, the task that waits for room
        self._adopts_from = 0.0

    async def tick(self) -> None:
        try:
            await self.accounts.identify()
            lapsed, waiting = await self.store.due()
        except BridgeError:  # while the store is away all leases pass, so their owners get the first chance
            self._adopts_from = time.monotonic() + jobs.LEASE_S / 3
            raise
        for caller, since in waiting.items():
            await self._end_waits(caller, since)
        own = self.leases.owners
        lapsed = [(job, at) for job, at in lapsed if job.owner not in own and time.monotonic() >= self._adopts_from]
        callers = [caller for caller in waiting if caller not in self._taking or self._taking[caller].done()]
        if lapsed or callers:
            await self.accounts.check()  # a host that cannot work leaves the jobs to those that can
        for job, lease_end in lapsed:
            self.tasks.spawn(self._adopt(job, lease_end))
        for caller in callers:
            self._taking[caller] = self.tasks.spawn(self._take(caller))

    async def _end_waits(self, caller: str, since: float) -> None:
        is_listed, too_old = not self.listed or caller in self.listed, self.store.now() - MAX_WAIT_S
        expired = Failure.of(TimedOut(f"The job waited in the queue for more than {MAX_WAIT_S / 86400:g} days"))
        while (since < too_old or not is_listed) and (job := await self.store.oldest_queued(caller)):
            if (since := job.updated) < too_old or not is_listed:
                with suppress(Refused):
                    await self.store.update(job, Stop(expired if is_listed else UNLISTED, only="queued"))

    async def _adopt(self, job: Job, lease_end: float) -> None:
        with suppress(Refused, BridgeError):  # a run's own error is in its log line; after any other, we try again
            async with self.in_flight.limited(None, Shutdown.NEVER), self.leases.new() as lease:
                await lease.take(job, Adopt(lease_end))
                # The request that made it has died before it sent anything, so the lease undoes it.
                if not lease.job.tentative or lease.job.sent or lease.job.stop:
                    self.limiter.overdraw()
                    lease.slot = self.limiter
                    log.info("adopted job=%s run=%s", job.id, job.run_id)
                    await self.drive(lease)

    async def _take(self, caller: str) -> None:
        """Runs the caller's oldest job once there is room, and meanwhile has another task take the next."""

        async def oldest() -> Job:
            if not (job := await self.store.oldest_queued(caller)):
                del self._taking[caller]
                raise Refused(None)
            return job

        async def begin() -> None:
            while not lease.held:
                job = await oldest()
                with suppress(Refused):  # another host has taken it
                    await lease.take(
                        job, Begin(lease.now() + self.run_timeout_s), max_runs=self.quotas.max_runs(job.caller)
                    )

        with suppress(Refused, BridgeError):
            async with self.in_flight.limited(None, Shutdown.NEVER), self.leases.new() as lease:
                async with lease.until(lease.now() + MAX_WAIT_S):
                    await self.quotas.admit((await oldest()).caller, lease, begin, ignore, None)
                self._taking[caller] = self.tasks.spawn(self._take(caller))
                try:
                    await self.drive(lease)
                except BridgeError as error:
                    if lease.job.tentative and not isinstance(error, ShuttingDown | Overloaded):
                        log.warning("the queued job %s did not start: %s", lease.job.id, error.cause)
                        await asyncio.sleep(leases.TROUBLE_S)
                    raise
