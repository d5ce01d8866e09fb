"""What the Neurons of one process share: the Gateway client, the limits and the housekeeping."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from cosmo_deerflow.bus.objects import Bucket
from cosmo_deerflow.concurrency import FAREWELL_S, BackgroundTasks, InFlight, Limiter
from cosmo_deerflow.errors import Forbidden, one_line
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.gateway.http import HttpStatusError
from cosmo_deerflow.runs.sweeper import Sweeper
from cosmo_deerflow.settings.runs import RunSettings

run_log = logging.getLogger("cosmo_deerflow.runs")

# DeerFlow reloads its config while it runs, so what it said of its memory soon expires.
MEMORY_CHECK_S = 2
ERRANDS_AT_ONCE = 32
_WAYS_OUT = "Pass --shared-memory, name a session (--session), or turn memory off in DeerFlow"


@dataclass(frozen=True, slots=True)
class RunReport:
    trace_id: str
    thread_id: str
    run_id: str
    duration_s: float
    tokens: int
    outcome: str  # answer, question, stopped, handed_over, or an error's code in lower case


class Engine:
    def __init__(self, options: RunSettings, bucket: Bucket | None = None) -> None:
        self.options = options
        self.bucket = bucket
        self.gateway = Gateway(options)
        self.runs = Limiter(options.max_runs, options.max_queue)
        # Apart from the runs, so that a full host still stops runs and hands over results.
        self.followers = Limiter(options.max_runs + options.max_queue, 0, "results being followed")
        self._errands = Limiter(ERRANDS_AT_ONCE, options.max_runs + options.max_queue, "requests")
        self.work = InFlight()
        self.tasks = BackgroundTasks()
        self.threads_starting: set[str] = set()
        self._threads_in_use: Counter[str] = Counter()
        self.on_run: list[Callable[[RunReport], None]] = []
        self.sweeper = Sweeper(self.gateway, options, self._threads_in_use)
        self._sweeping: asyncio.Task[None] | None = None
        self._memory_check: asyncio.Task[bool] | None = None
        self._memory_off_until = 0.0

    def serve(self, scope: str) -> None:
        """Starts the housekeeping for a scope's threads."""
        self.sweeper.scopes.add(scope)
        if not self.work.draining and (self._sweeping is None or self._sweeping.done()):
            self._sweeping = asyncio.create_task(self.sweeper.run())

    @contextmanager
    def using(self, thread_id: str) -> Iterator[None]:
        """Keeps the housekeeping away from a thread."""
        self._threads_in_use[thread_id] += 1
        try:
            yield
        finally:
            self._threads_in_use[thread_id] -= 1
            if not self._threads_in_use[thread_id]:
                del self._threads_in_use[thread_id]

    @asynccontextmanager
    async def errand(self) -> AsyncIterator[None]:
        """Bounds work that is a few short requests."""
        async with self.work.limited(None), self._errands.hold():
            yield

    async def require_no_memory(self) -> None:
        """DeerFlow's long-term memory is per login, and would carry one caller's facts to the next."""
        if self.options.shared_memory or time.monotonic() < self._memory_off_until:
            return
        if self._memory_check is None or self._memory_check.done():
            self._memory_check = self.tasks.spawn(self.gateway.memory_enabled())
        try:
            enabled = await asyncio.shield(self._memory_check)
        except HttpStatusError as error:
            error.then("Its memory setting could not be read. If this is DeerFlow, pass --shared-memory")
            raise
        if enabled:
            raise Forbidden(f"DeerFlow's long-term memory is on, and would leak between callers. {_WAYS_OUT}")
        self._memory_off_until = time.monotonic() + MEMORY_CHECK_S

    def report(self, run: RunReport) -> None:
        run_log.info(
            "run trace=%s thread=%s run=%s duration_s=%.2f tokens=%d outcome=%s",
            one_line(run.trace_id, 64).replace(" ", "_"),
            run.thread_id,
            run.run_id,
            run.duration_s,
            run.tokens,
            run.outcome,
        )
        for listener in self.on_run:
            listener(run)

    async def drain(self) -> None:
        """Runs that do not finish in time go on in DeerFlow, until their deadline."""
        self.runs.close()
        await self.work.drain(self.options.drain_s)

    async def aclose(self) -> None:
        await self.drain()
        if self._sweeping:
            self._sweeping.cancel()
            await asyncio.wait([self._sweeping])
        await self.tasks.close(FAREWELL_S)
        await self.gateway.aclose()
