"""Starts a run exactly once, and cancels one for certain."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from cosmo_deerflow.errors import BadInput, BridgeError, Busy, StopFailed, Unreachable
from cosmo_deerflow.gateway.client import Gateway, Stream
from cosmo_deerflow.gateway.http import RETRY_DELAYS_S, HttpStatusError, TransportError
from cosmo_deerflow.gateway.wire import RunInfo

# A run can appear some seconds after its request was lost.
LOOK_S = 6
LOOK_EVERY_S = 0.25
# Many quick tries, since each reaches the worker that holds the run only by chance.
CANCEL_DELAYS_S = (0, *[0.05] * 20, 0.5, 1, 1.5)


class Launch:
    """The start of one run. `is_ours` knows the run by a tag in its metadata: the Gateway has no idempotency key."""

    def __init__(self, gateway: Gateway, thread_id: str, is_ours: Callable[[RunInfo], bool]) -> None:
        self.thread_id = thread_id
        self.run_id: str | None = None
        self._gateway = gateway
        self._is_ours = is_ours
        self.may_exist = False

    async def start(self, body: Mapping[str, object]) -> Stream | None:
        """Sets `run_id`. Returns the run's stream, unless that was lost and must be joined."""
        delays_s = list(RETRY_DELAYS_S)
        while True:
            earlier_may_exist, self.may_exist = self.may_exist, True
            try:
                stream = await self._gateway.start_run(self.thread_id, body)
                self.run_id = stream.run_id
                if self.run_id:
                    return stream
                await stream.aclose()
                raise TransportError("DeerFlow's proxy dropped the Content-Location header", sent=True, timed_out=True)
            except TransportError as error:
                self.may_exist = earlier_may_exist or error.sent
                if error.sent and await self._look(LOOK_S):
                    return None
                if error.timed_out or not delays_s:  # after a timeout the request may still be on its way
                    raise
            except HttpStatusError as error:
                self.may_exist = earlier_may_exist or error.status >= 500
                if self.may_exist and await self._look(0):
                    if error.status == 409:
                        return None
                    await self.cancel()  # 2.0 leaves a run that never starts, and blocks the thread
                raise _refusal(error) from error
            await asyncio.sleep(delays_s.pop(0))

    async def cancel(self) -> None:
        """Cancels whatever `start` began, even if it was interrupted before it learnt the run's id."""
        try:
            if self.run_id is None and self.may_exist:
                await self._look(LOOK_S)
        except Unreachable as error:
            raise StopFailed(f"The run could not be stopped, and may go on: {error}") from error
        if self.run_id:
            await cancel_run(self._gateway, self.thread_id, self.run_id)

    async def _look(self, seconds: float) -> bool:
        until = time.monotonic() + seconds
        while True:
            last_look = time.monotonic() >= until
            try:
                for run in await self._gateway.runs(self.thread_id):
                    if self._is_ours(run):
                        self.run_id = run.run_id
                        return True
            except Unreachable as error:
                if last_look:
                    error.then("It is not known whether the run started")
                    raise
            if last_look:
                return False
            await asyncio.sleep(LOOK_EVERY_S)


def busy() -> Busy:
    return Busy("The conversation is busy with another run: wait for it, or stop it")


def _refusal(error: HttpStatusError) -> BridgeError:
    if error.status == 409:
        return busy()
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
