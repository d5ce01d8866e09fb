"""Follows a run to its end, through cut, stalled and overrun streams."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from cosmo_deerflow.errors import BridgeError, RunFailed, Unreachable
from cosmo_deerflow.gateway.client import Gateway, Stream
from cosmo_deerflow.gateway.http import HttpStatusError, TransportError
from cosmo_deerflow.gateway.stream.decoder import Decoder
from cosmo_deerflow.gateway.stream.messages import RunMessages
from cosmo_deerflow.gateway.stream.sse import FrameReader
from cosmo_deerflow.gateway.wire import RunInfo, Values
from cosmo_deerflow.model.events import Emit
from cosmo_deerflow.model.results import Outcome

PATIENCE_S = 20
MIN_TRIES = 3
# A finished run's buffer replays at once. When it has expired, 2.0 sends only heartbeats.
REPLAY_TIMEOUT_S = 2
Recall = Callable[[], Awaitable[Values | None]]
"""This run's part of the thread's state, or None if the state holds nothing of it."""


class _Patience:
    """Bounds a series of failures with no progress between them."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._failures = 0
        self._since = 0.0

    def renew(self) -> None:
        self._failures = 0

    async def wait_or_raise(self, error: BridgeError) -> None:
        self._failures += 1
        if self._failures == 1:
            self._since = time.monotonic()
            return
        if self._failures >= MIN_TRIES and time.monotonic() - self._since > self._seconds:
            raise Unreachable(f"The run's stream was cut short, and could not be rejoined: {error}") from error
        await asyncio.sleep(min(0.05 * 2**self._failures, 2))


class Follower:
    def __init__(self, gateway: Gateway, thread_id: str, run_id: str, recall: Recall, emit: Emit) -> None:
        self._gateway = gateway
        self._ids = thread_id, run_id
        self._recall = recall
        self._emit = emit
        self._turn = RunMessages()
        self._decoder = Decoder(self._turn)
        self._patience = _Patience(min(gateway.http.timeout_s, PATIENCE_S))
        self._listed_tokens = 0
        self._replayed = False  # the finished run's buffer has had its one chance

    @property
    def tokens(self) -> int:
        """What the run is known to have used, however it ended."""
        return max(self._listed_tokens, self._turn.usage.total_tokens)

    async def collect(self) -> Outcome:
        """As `follow`, for a run that may have ended long ago."""
        self._replayed = True
        return await self.follow()

    async def follow(self, stream: Stream | None = None) -> Outcome:
        """Reads `stream`, or joins the run if there is none. Raises unless the run ended well."""
        while True:
            try:
                if stream:
                    opened, stream = stream, None
                    await self._read(opened)
                run = await self._gateway.run(*self._ids)
                if run is None:
                    raise RunFailed("The run was cut short: DeerFlow no longer knows it, or its thread")
                self._listed_tokens = run.total_tokens
                if not run.active and (self._decoder.ended or self._replayed):
                    return await self._conclude(run)
                if self._decoder.ended:
                    raise TransportError("its stream ended, yet DeerFlow lists it as running", sent=True)
                stream = await self._rejoin(run)
            except TransportError as error:
                await self._patience.wait_or_raise(error)
            except HttpStatusError as error:
                # 409 comes from a worker that does not hold the run; another try may reach the one that does.
                if error.status not in (404, 409, 429, 500):
                    raise
                await self._patience.wait_or_raise(error)

    async def _rejoin(self, run: RunInfo) -> Stream:
        self._replayed = not run.active
        self._decoder.rejoined()
        timeout_s = None if run.active else REPLAY_TIMEOUT_S
        return await self._gateway.join(*self._ids, self._decoder.resume_id, timeout_s)

    async def _read(self, stream: Stream) -> None:
        decoder, reader = self._decoder, FrameReader()
        async with aclosing(stream):
            try:
                async for data in stream.body:
                    before, frames = decoder.position, reader.feed(data)
                    if events := decoder.feed(frames):
                        await self._emit(events)
                    if decoder.ended:
                        return
                    if decoder.position != before or (frames and not frames[-1][0]):  # news, or a heartbeat
                        self._patience.renew()
                    if decoder.wants_state:
                        await self._emit(decoder.catch_up(await self._recall()))
                    if self._replayed and decoder.position == before and frames:
                        return
            except TransportError as error:
                if not error.timed_out:
                    raise
                self._patience.renew()  # silence is no failure while the Gateway says that the run is alive
                return
        raise TransportError("DeerFlow closed it before its end", sent=True)

    async def _conclude(self, run: RunInfo) -> Outcome:
        turn = self._turn
        if not self._decoder.whole and not turn.error and run.status != "interrupted":
            if run.status != "success":
                turn.error = await self._gateway.run_error(*self._ids)
            if not turn.error:
                stored = await self._recall()
                if stored is None:
                    raise RunFailed(
                        f"The run was cut short, and DeerFlow holds no answer for it (status {run.status}): "
                        "it failed at its start, the Gateway was restarted, or a later run removed it"
                    )
                await self._emit(turn.absorb(stored))
        return turn.outcome(run)
