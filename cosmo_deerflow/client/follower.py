"""Sends a job's requests again after a break in the connection, and never pays for a second run."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cosmo_deerflow.client.transport import Transport
from cosmo_deerflow.client.uploads import Upload
from cosmo_deerflow.errors import AlreadyAnswered, BridgeError, Busy, NotFound, Overloaded
from cosmo_deerflow.model.events import Event, FileSoFar, Keepalive, RunStarted, Text
from cosmo_deerflow.model.requests import JobRef, Request, ResultRequest, RunRequest, StatusRequest
from cosmo_deerflow.model.results import Answer, Detached, JobIds, JobStatus, Result

PAUSES_S = (0.0, 1.0, 2.0, 4.0, 8.0, 15.0)  # long enough, together, for a host to be started again
STEADY_S = 30.0  # a break after a request has lasted this long is a new one, and the pauses start again
BREAKS = frozenset({"PART_LOST", "UNREACHABLE", "SHUTTING_DOWN"})


@dataclass(frozen=True, slots=True)
class Refetch:
    """The connection to the job broke. The events of its latest turn follow again from their start."""

    reason: str


JobProgress = Event | Refetch
OnProgress = Callable[[JobProgress], object]


class Follower:
    """Sends one job's requests, and keeps the names by which the job can be found again.

    With `withdraws`, cancelling `send` takes back a prompt that has no handle yet. That can stop a run that is
    just starting, which would leave a key with a cancelled job for good.
    """

    def __init__(
        self, transport: Transport, handle: str | None = None, key: str | None = None, *, withdraws: bool = False
    ) -> None:
        self._withdraws = withdraws
        self.transport = transport
        self.handle = handle
        self.key = key
        self.conversation: str | None = None
        self.job_id: str | None = None
        self._wire_key: str | None = None

    async def ref(self) -> JobRef:
        return JobRef(handle=self.handle) if self.handle else JobRef(key=await self.wire_key())

    async def wire_key(self) -> str | None:
        """The key as it is sent. If the caller started this key's job before it signed, that is the unsigned key."""
        if self.key is not None and self._wire_key is None:
            key, earlier = await self.transport.wire_key(self.key)
            try:
                if earlier:
                    await Follower(self.transport).send(StatusRequest(JobRef(key=earlier)))
            except NotFound:
                earlier = None
            self._wire_key = earlier or key
        return self._wire_key

    async def send(
        self, request: Request, on_progress: OnProgress | None = None, files: Sequence[Upload] = ()
    ) -> Result:
        """The reply to `request`. After a break, a prompt is sent again only if that cannot start a second run."""
        pauses, has_broken, is_taken = iter(PAUSES_S), False, False

        # For callers who read only chunks, the Synadia wire repeats a handle, data, or a failed job's files.
        is_plain = isinstance(request, RunRequest) and (request.detach or request.output_schema is not None)
        unwanted = (Keepalive, FileSoFar, Text) if is_plain else (Keepalive, FileSoFar)

        def on_event(event: Event) -> None:
            nonlocal is_taken
            if isinstance(event, RunStarted):
                self._learn(event)
                is_taken = True
            if on_progress and not isinstance(event, unwanted):
                on_progress(event)

        while True:
            began = time.monotonic()
            try:
                result = await self.transport.call(request, on_event, files, self._withdraws)
            except BridgeError as error:
                self._exchange_names(error)
                is_prompt = isinstance(request, RunRequest) and not request.reply
                if has_broken and not is_prompt and isinstance(error, AlreadyAnswered | Busy) and not is_taken:
                    is_taken = True  # our answer got through before the break
                else:
                    is_taken |= is_prompt and self.handle is not None
                    if time.monotonic() - began > STEADY_S:
                        pauses = iter(PAUSES_S)
                    is_break = error.code in BREAKS or (has_broken and isinstance(error, Overloaded))
                    if not is_break or not (is_taken or self.key or not is_prompt):
                        raise
                    await self._pause(error, next(pauses, None), on_progress)
                    has_broken = True
                if is_taken and isinstance(request, RunRequest) and self.handle:
                    if request.detach:
                        return Detached(JobIds(self.handle, self.conversation or "", "", None, self.job_id))
                    request, files = ResultRequest(JobRef(self.handle), request.stream), ()
            else:
                if isinstance(result, Answer | Detached):
                    self._learn(result.ids)
                elif isinstance(result, JobStatus):
                    self._learn(RunStarted(result.handle or "", result.conversation or "", result.id))
                return result

    async def _pause(self, error: BridgeError, pause_s: float | None, on_progress: OnProgress | None) -> None:
        if pause_s is None or not await self.transport.recover():
            raise error
        if on_progress:
            on_progress(Refetch(error.cause))
        await asyncio.sleep(pause_s)

    def _learn(self, ids: RunStarted | JobIds) -> None:
        self.handle, self.conversation, self.job_id = ids.handle, ids.conversation, ids.job_id or self.job_id

    def _exchange_names(self, error: BridgeError) -> None:
        if error.code not in ("BUSY", "KEY_CONFLICT", "NOT_FOUND"):  # these speak of another job, or of none
            self.handle = error.handle = error.handle or self.handle
            self.conversation = error.conversation = error.conversation or self.conversation
