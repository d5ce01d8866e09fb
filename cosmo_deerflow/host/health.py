"""Whether a host can work, asked of DeerFlow and the job store again and again."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from cosmo_deerflow.errors import BadSetting, BridgeError, Forbidden, StoreFailed, Unreachable
from cosmo_deerflow.host.checks import require_assistants, require_search
from cosmo_deerflow.jobs.runtime import Runtime

log = logging.getLogger(__name__)

CHECK_EVERY_S = 5
CHECK_TIMEOUT_S = 5
LEAST_GAP_S = 0.5
# Outcomes that are a reason to check at once.
SUSPECT = frozenset({"login_failed", "unreachable", "gateway_error"})


class Health:
    """What keeps this host from working, if anything. After each check, `listeners` hear whether it can."""

    def __init__(self, runtime: Runtime) -> None:
        self.private = False  # whether callers must not share a memory
        self.problem: BridgeError | None = Unreachable("DeerFlow has not been asked yet")
        self.listeners: list[Callable[[bool], Awaitable[None]]] = []
        self._runtime = runtime
        self._logged: str | None = None
        self._setup_checks = [require_search, require_assistants]
        self._due = asyncio.Event()
        runtime.reports.on_failure.append(lambda _, code: self._suspect(code))
        runtime.reports.on_run.append(lambda run: self._suspect(run.outcome))

    @property
    def reachable(self) -> bool:
        """DeerFlow answers, and takes our credentials."""
        was_fine = self.problem is None or isinstance(self.problem, Forbidden | StoreFailed)
        return was_fine and self._runtime.gateway.http.reachable is not False

    async def check(self) -> None:
        try:
            async with asyncio.timeout(CHECK_TIMEOUT_S):
                await self._runtime.accounts.check()
                if self.private:
                    await self._runtime.accounts.require_private()
            await self._runtime.database.check()
            self.problem = None
        except BridgeError as error:
            self.problem = error
        except TimeoutError:
            self.problem = Unreachable(f"DeerFlow at {self._runtime.settings.deerflow_origin} does not answer")

    async def report(self) -> None:
        """Logs a change, and tells the listeners."""
        code = type(self.problem).__name__ if self.problem else None
        if code != self._logged:
            self._logged = code
            if self.problem:
                log.warning("%s; until that is put right, prompts go to other replicas, or fail", self.problem)
            else:
                log.info("DeerFlow and the job store take our work again")
        for listener in self.listeners:
            await listener(self.problem is None)

    async def check_setup(self) -> None:
        """Once, when DeerFlow first answers. Ordinary prompts work despite these, so they are warnings."""
        with suppress(BridgeError, TimeoutError):  # left for the next time
            while self._setup_checks and not self.problem:
                try:
                    async with asyncio.timeout(CHECK_TIMEOUT_S):
                        await self._setup_checks[0](self._runtime)
                except BadSetting as error:
                    log.warning("%s", error)
                del self._setup_checks[0]

    async def watch(self) -> None:
        """Until it is cancelled. On Python 3.11 a library's `wait_for` can swallow that, so the loop looks."""
        task = asyncio.current_task()
        while task and not task.cancelling():
            await asyncio.sleep(LEAST_GAP_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(CHECK_EVERY_S - LEAST_GAP_S):
                    await self._due.wait()
            self._due.clear()
            try:
                await self.check()
                await self.report()
                await self.check_setup()
            except Exception:  # the outer edge of a task that must go on
                log.exception("a health check failed")

    def _suspect(self, outcome: str) -> None:
        if outcome in SUSPECT:
            self._due.set()
