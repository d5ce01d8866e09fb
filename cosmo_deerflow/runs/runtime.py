"""What the scopes of one process share: the Gateway's clients, the limits and the log."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass

from cosmo_deerflow.bus.objects import Bucket
from cosmo_deerflow.bus.streams import Connect
from cosmo_deerflow.concurrency import FAREWELL_S, BackgroundTasks, InFlight, Limiter, Shares
from cosmo_deerflow.errors import BadInput, BridgeError, NotFound, one_line
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.model.requests import Caller
from cosmo_deerflow.runs.accounts import Accounts
from cosmo_deerflow.runs.claims import Claims
from cosmo_deerflow.settings.runs import RunSettings

run_log = logging.getLogger("cosmo_deerflow.runs")

ERRANDS_AT_ONCE = 32
LEAST_WATCHERS = 64


@dataclass(frozen=True, slots=True)
class RunReport:
    """One run that this host has stopped following."""

    trace_id: str
    thread_id: str
    run_id: str
    job_id: str
    caller: str
    duration_s: float
    tokens: int | None  # None while the run goes on: the host that sees its end counts them
    outcome: str  # answer, question, repaired, resumed, stopped, handed_over, or an error's code in lower case


def turn_of(caller: Caller) -> str:
    """Whose turn a caller's work takes. All unsigned callers are one."""
    return caller.sender or ("unsigned" if caller.anonymous else "workflow")


class Runtime:
    """The parts of a host that its scopes share. `nats` is needed only for `object_store` and `job_queue`."""

    def __init__(self, settings: RunSettings, bucket: Bucket | None = None, nats: Connect | None = None) -> None:
        self.settings = settings
        self.bucket = bucket
        self.nats = nats
        self.gateway = Gateway(settings)
        self.accounts = Accounts(self.gateway, settings)
        self.tasks = BackgroundTasks()
        self.claims = Claims(self.accounts, self.tasks)
        self.in_flight = InFlight()
        self.limiter = Limiter(settings.max_runs, settings.max_queue)
        # Apart from the runs, so that a full host still stops runs and hands over results.
        room = max(settings.max_runs + settings.max_queue, LEAST_WATCHERS)
        self.watchers = Shares(room, "results being followed")
        self._errands = Limiter(ERRANDS_AT_ONCE, room, "requests")
        self.following: dict[object, float] = {}  # the jobs that this process follows, and since when
        self._loops: dict[object, asyncio.Task[None]] = {}
        self._housekeeping, self._presence = BackgroundTasks(), BackgroundTasks()
        self.on_run: list[Callable[[RunReport], None]] = []
        self.on_failure: list[Callable[[str, str], None]] = []

    def keep_running(self, *loops: Callable[[], Coroutine[object, object, None]]) -> None:
        """Starts those that do not run, as under a second `asyncio.run`. They end at the drain."""
        for loop in (self._stay_alive, *loops):
            if not self.in_flight.draining and (loop not in self._loops or self._loops[loop].done()):
                self._loops[loop] = (self._housekeeping if loop in loops else self._presence).spawn(loop())

    async def _stay_alive(self) -> None:
        await self.claims.stay_alive(self.following.values())

    @asynccontextmanager
    async def errand(self, caller: Caller) -> AsyncIterator[None]:
        """Bounds work that is a few short requests."""
        async with self.in_flight.limited(None), self._errands.hold(owner=turn_of(caller)):
            await self.accounts.prove()
            yield

    def report(self, run: RunReport) -> None:
        run_log.info(
            "run trace=%s thread=%s run=%s job=%s caller=%s duration_s=%.2f %soutcome=%s",
            _word(run.trace_id),
            run.thread_id,
            run.run_id,
            run.job_id,
            _word(run.caller),
            run.duration_s,
            "" if run.tokens is None else f"tokens={run.tokens} ",
            run.outcome,
        )
        for listener in self.on_run:
            listener(run)

    def report_failure(self, trace_id: str, caller: Caller, error: BridgeError) -> None:
        """For a prompt that failed with no run. The cause of a caller's own mistake may quote the prompt."""
        name, code = self.accounts.name(caller.sender, caller.anonymous), error.code.lower()
        cause = "" if isinstance(error, BadInput | NotFound) else f": {error.cause}"
        run_log.warning("prompt trace=%s outcome=%s caller=%s%s", _word(trace_id), code, _word(name), cause)
        for listener in self.on_failure:
            listener(name, code)

    async def drain(self) -> None:
        """Runs that do not finish in time go on in DeerFlow, for another host to adopt."""
        self.limiter.close()
        await asyncio.gather(self.in_flight.drain(self.settings.drain_s), self._housekeeping.close())

    async def aclose(self) -> None:
        await self.drain()
        await self._presence.close()
        self.tasks.spawn(self.claims.show_alive(False))
        await self.tasks.close(FAREWELL_S)
        await self.gateway.aclose()

    def reopen(self) -> None:
        self.limiter.reopen()
        self.in_flight.reopen()


def _word(text: str) -> str:
    return one_line(text, 64).replace(" ", "_") or "-"
