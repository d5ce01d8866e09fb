"""Starts a run exactly once, and cancels one for certain."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from cosmo_deerflow.errors import BadInput, BridgeError, Busy, NotFound, StopFailed
from cosmo_deerflow.gateway.client import Gateway, Stream
from cosmo_deerflow.gateway.http import RETRY_DELAYS_S, HttpStatusError, TransportError
from cosmo_deerflow.gateway.wire import RunInfo

# A run can appear some seconds after its request was lost.
LOOK_S = 6
LOOK_EVERY_S = 0.25
# Many quick tries, since each reaches the worker that holds the run only by chance.
CANCEL_DELAYS_S = (0, *[0.05] * 20, 0.5, 1, 1.5)
AWAITS_APPROVAL = "DeerFlow has paused the run until someone approves its tool calls (waiting_for_input)"
HOW_TO_APPROVE = "Decide in DeerFlow's web UI, or stop the job, which rejects them. That frees its conversation"


class Launch:
    """The start of the run that has `tag`, which `is_ours` finds in its metadata.

    A request that got no answer is sent again only after `look_s` of looking for its run.
    """

    def __init__(
        self, gateway: Gateway, thread_id: str, tag: str, is_ours: Callable[[RunInfo], bool], look_s: float = 0
    ) -> None:
        self.run_id: str | None = None
        self.found: RunInfo | None = None  # the run, if it was found by its tag
        self.may_exist = False
        self._gateway = gateway
        self._thread_id = thread_id
        self._tag = tag
        self._is_ours = is_ours
        self._look_s = max(look_s, LOOK_S)

    async def start(self, body: Mapping[str, object], before_each: Callable[[], Awaitable[None]]) -> Stream | None:
        """Sets `run_id`. Returns the run's stream, unless that was lost and must be joined."""
        delays_s = list(RETRY_DELAYS_S)
        while True:
            await before_each()
            earlier_may_exist, self.may_exist = self.may_exist, True
            try:
                stream = await self._gateway.start_run(self._thread_id, body, self._tag)
                self.run_id = stream.run_id or None
                if self.run_id:
                    return stream
                await stream.aclose()
                raise TransportError("DeerFlow's proxy dropped the Content-Location header", sent=True, timed_out=True)
            except TransportError as error:
                self.may_exist = earlier_may_exist or error.sent
                if error.sent and await self._look(LOOK_S if error.timed_out else self._look_s):
                    return None
                if error.timed_out or not delays_s:  # after a timeout the request may still be on its way
                    raise
            except HttpStatusError as error:
                if (error.status == 409 or error.status >= 500) and (run_id := await self._look(0)):
                    if error.status == 409:
                        return None
                    await cancel_run(self._gateway, self._thread_id, run_id)  # on 2.0 it would block the thread
                self.may_exist = earlier_may_exist
                raise _refusal(error) from error
            await asyncio.sleep(delays_s.pop(0))

    async def _look(self, seconds: float) -> str | None:
        until = time.monotonic() + seconds
        while True:
            last_look = time.monotonic() >= until
            try:
                for run in await self._gateway.runs(self._thread_id):
                    if self._is_ours(run):
                        self.run_id, self.found = run.run_id, run
                        return self.run_id
            except TransportError as error:
                if last_look:
                    error.then("It is not known whether the run started")
                    raise
                if not error.sent:  # nothing listens, so what took the request has died
                    until = min(until, time.monotonic() + LOOK_S)
            if last_look:
                return None
            await asyncio.sleep(LOOK_EVERY_S)


def busy() -> Busy:
    return Busy("The conversation is busy with another run: wait for it, or stop it")


def thread_gone() -> NotFound:
    return NotFound("No such conversation: its thread was deleted in DeerFlow")


def _refusal(error: HttpStatusError) -> BridgeError:
    if error.status == 409:
        return busy()
    if error.status == 404:
        return thread_gone()
    if error.status in (400, 413):
        return BadInput(f"DeerFlow refused the prompt (HTTP {error.status}): {error.detail}")
    return error


async def cancel_run(gateway: Gateway, thread_id: str, run_id: str) -> RunInfo | None:
    """The run once it is no longer active. 409 means that it finished, or that another worker has it."""
    cause = "it is still running"
    try:
        for delay_s in CANCEL_DELAYS_S:
            await asyncio.sleep(delay_s)
            try:
                await gateway.cancel(thread_id, run_id)
            except HttpStatusError as error:
                cause = str(error)
            with suppress(HttpStatusError):
                run = await gateway.run(thread_id, run_id)
                if run is None or not run.active:
                    return run
    except BridgeError as error:
        cause = str(error)
    raise StopFailed(f"The run could not be stopped, and may go on: {cause}")
