"""Follows a run to its end, through cut, stalled and overrun streams, and says how it ended."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import aclosing
from dataclasses import replace

from msgspec import UNSET

from cosmo_deerflow.errors import BadInput, BridgeError, ModelFailed, RunCancelled, RunFailed, Unreachable, one_line
from cosmo_deerflow.gateway.client import Gateway, Stream
from cosmo_deerflow.gateway.http import HttpStatusError, TransportError
from cosmo_deerflow.gateway.launch import AWAITS_APPROVAL, HOW_TO_APPROVE
from cosmo_deerflow.gateway.scrub import scrub
from cosmo_deerflow.gateway.stream import cuts
from cosmo_deerflow.gateway.stream.decoder import Decoder, UsageCounter
from cosmo_deerflow.gateway.stream.messages import RunMessages
from cosmo_deerflow.gateway.stream.seen import Step
from cosmo_deerflow.gateway.stream.sse import FrameReader
from cosmo_deerflow.gateway.wire import Message, RunInfo, Values
from cosmo_deerflow.model.events import Emit, Event, Text
from cosmo_deerflow.model.questions import unanswered_note
from cosmo_deerflow.model.results import Outcome
from cosmo_deerflow.usage import Usage

PATIENCE_S = 20
MIN_TRIES = 3
LONGEST_WAIT_S = 2
OTHER_WORKER_WAIT_S = 0.2
# A finished run's buffer replays at once. When it has expired, 2.0 sends only heartbeats.
REPLAY_TIMEOUT_S = 2
READ_WINDOW_S = 0.089  # the longest that a token waits in the socket
READ_GRID_S = 0.0283  # streams resume at multiples of this, and so share their wake-ups
# A message is read at once until it has been this long and this many reads in coming, so that its
# first token never waits, nor the end of a short answer.
STEADY_S = 0.06
STEADY_READS = 4
BURST_BYTES = 128 * 1024  # after a read this large more is waiting, and DeerFlow's buffer is small
Recall = Callable[[], Awaitable[Values | None]]
"""This turn's part of the thread's state, or None if the state holds nothing of it."""
_PASSING_STATUS = re.compile(r"\b(?:code|status)\W{0,3}(?:408|429|5\d\d)\b", re.IGNORECASE)
# The messages tell of these, and the model may have gone on to a whole answer after any of them.
_CAPS_ON_MESSAGES = ("loop_capped", "safety_capped", "model_length_capped", "subagent_limit_capped")


class RunOrphaned(RunFailed):
    """The Gateway crashed in the middle of the run. Another run can go on from its checkpoint."""

    recoverable = True


class _Patience:
    """Bounds a series of failures with no progress between them."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._failures = 0
        self._since = 0.0

    def renew(self) -> None:
        self._failures = 0

    async def wait_or_raise(self, error: BridgeError, longest_wait_s: float) -> None:
        self._failures += 1
        if self._failures == 1:
            self._since = time.monotonic()
            return
        if self._failures >= MIN_TRIES and time.monotonic() - self._since > self._seconds:
            self.renew()
            raise Unreachable(f"The run's stream was cut short, and could not be rejoined: {error}") from error
        await asyncio.sleep(min(0.05 * 2 ** min(self._failures, 10), longest_wait_s))


class ReadThrottle:
    """The times at which one connection is read.

    Waking for a token costs far more than decoding it. So while a model writes steadily, its socket is
    left unread for a moment, and the tokens that gather there become one event.
    """

    def __init__(self) -> None:
        self._reads = 0
        self._since = 0.0

    def next_read_at(self, now: float, size: int, *, in_message: bool) -> float | None:
        """When to read again after `size` bytes came at `now`. None is at once."""
        self._reads = self._reads + 1 if in_message else 0
        if self._reads <= 1:
            self._since = now
        if self._reads < STEADY_READS or now - self._since < STEADY_S or size >= BURST_BYTES:
            return None
        return (now + READ_WINDOW_S) // READ_GRID_S * READ_GRID_S


class Follower:
    """Reads one turn: a run, and any that resume it. Events go to `emit`, each once.

    `accepted` are the finish reasons that the operator takes for a whole message, beside those that we know.
    """

    def __init__(
        self, gateway: Gateway, thread_id: str, run_id: str, recall: Recall, emit: Emit, accepted: Collection[str] = ()
    ) -> None:
        self._gateway = gateway
        self._thread_id = thread_id
        self._recall = recall
        self._emit = emit
        self._turn = RunMessages(accepted)
        self._patience = _Patience(min(gateway.http.timeout_s, PATIENCE_S))
        self._point_at(run_id)

    def _point_at(self, run_id: str) -> None:
        self._ids = self._thread_id, run_id
        self._counter = UsageCounter(run_id)
        self._decoder = Decoder(self._turn, self._counter)
        self._replayed = False  # the finished run's buffer has had its one chance

    @property
    def usage(self) -> Usage:
        """What the current run is known to have used, with its subagents, however it ended."""
        return self._counter.total

    @property
    def lead_usage(self) -> Usage:
        return self._counter.lead

    @property
    def lead_calls(self) -> list[Usage]:
        return self._counter.lead_calls

    @property
    def is_writing(self) -> bool:
        """Whether the model is in the middle of a message that has text."""
        return bool(self._turn.transcript.previewed)

    @property
    def seen(self) -> set[str]:
        """The normalised URLs that this turn's tools returned or fetched. 2.1 shows subagents' too."""
        return self._turn.seen.urls

    @property
    def latest_results(self) -> list[Message]:
        """The tool results that have come since the lead agent's latest message."""
        return self._turn.latest_results

    def note_steps_in(self, steps: list[Step]) -> None:
        self._turn.seen.steps = steps

    @property
    def files(self) -> tuple[str, ...]:
        """The paths that this turn has presented."""
        return tuple(self._turn.files)

    def so_far(self) -> Outcome:
        """The text and files that have been read."""
        turn = self._turn
        return Outcome(turn.answer, None, self.files, turn.title, self.lead_usage, self.usage)

    async def salvage(self) -> Outcome:
        """As `so_far`, with what the thread's state holds of a run that was stopped or failed. It emits nothing."""
        run = await self._run()
        if stored := await self._recall():
            await self._absorb(stored, run)
        return self.so_far()

    async def continue_in(self, run_id: str) -> None:
        """After RunOrphaned, moves on to the run that resumes this one."""
        stored = await self._recall() or Values()
        events = self._turn.rewind(stored)
        events += self._turn.absorb(stored, guarded=cuts.may_have_looped(stored.messages))
        self._point_at(run_id)
        await self._tell(events)

    def take_over(self, steered: "Follower") -> list[Event]:
        """Goes on with the text of a run that was steered. What that was giving as its answer is withdrawn."""
        before = steered._turn
        self._turn.transcript = before.transcript
        return before.transcript.abandon() if before.transcript.previewing or before.looks_finished else []

    async def collect(self) -> Outcome:
        """As `follow`, for a run that may have ended long ago."""
        self._replayed = True
        return await self.follow()

    async def follow(self, stream: Stream | None = None) -> Outcome:
        """Reads `stream`, or joins the run if there is none. After Unreachable, another call goes on from there."""
        while True:
            try:
                if stream:
                    opened, stream = stream, None
                    await self._read(opened)
                if (usage := self._decoder.final_usage) and self._turn.looks_finished:  # no need to ask
                    self._counter.listed = usage
                    return await self._conclude(RunInfo(status="success", stop_reason=None))
                run = await self._run()
                if run is None:
                    raise RunFailed("The run was cut short: DeerFlow no longer knows it, or its thread")
                if not run.active and (self._decoder.ended or self._replayed):
                    return await self._conclude(run)
                if self._decoder.ended:
                    raise TransportError("its stream ended, yet DeerFlow lists it as running", sent=True)
                stream = await self._rejoin(run)
            except TransportError as error:
                await self._patience.wait_or_raise(error, LONGEST_WAIT_S)
            except HttpStatusError as error:
                # 409 comes from a worker that does not hold the run; another try may reach the one that does.
                if error.status not in (404, 409, 429, 500):
                    raise
                await self._patience.wait_or_raise(
                    error, OTHER_WORKER_WAIT_S if error.status == 409 else LONGEST_WAIT_S
                )

    async def _tell(self, events: list[Event]) -> None:
        if events:
            await self._emit(events)

    async def _run(self) -> RunInfo | None:
        run = await self._gateway.run(*self._ids)
        if run:
            self._counter.listed = run.usage
        return run

    async def _rejoin(self, run: RunInfo) -> Stream | None:
        self._replayed = not run.active
        self._decoder.rejoined()
        await self._tell(self._decoder.usage_update())
        timeout_s = None if run.active else REPLAY_TIMEOUT_S
        try:
            return await self._gateway.join(*self._ids, self._decoder.resume_id, timeout_s)
        except HttpStatusError:
            if run.active:
                raise
            return None  # after a restart there is nothing to replay, and that is no failure

    async def _read(self, stream: Stream) -> None:
        decoder, reader, throttle, clock = self._decoder, FrameReader(), ReadThrottle(), asyncio.get_running_loop().time
        async with aclosing(stream):
            try:
                async for data in stream.body:
                    before, frames = decoder.position, reader.feed(data)
                    events = decoder.feed(frames)
                    if when := throttle.next_read_at(clock(), len(data), in_message=decoder.in_message):
                        stream.pause_until(when)
                    if events or self._turn.seen.steps:  # a subagent's result is no event
                        await self._emit(events)
                    if decoder.ended:
                        return
                    if decoder.position != before or (frames and not frames[-1][0]):  # news, or a heartbeat
                        self._patience.renew()
                    if decoder.wants_state:
                        stored = await self._recall()
                        guarded = bool(stored and cuts.may_have_looped(stored.messages))
                        await self._tell(decoder.catch_up(stored, guarded=guarded))
                    if self._replayed and decoder.position == before and frames:
                        return
            except TransportError as error:
                if not error.timed_out:
                    raise
                self._patience.renew()  # silence is no failure while the Gateway says that the run is alive
                return
        raise TransportError("DeerFlow closed it before its end", sent=True)

    async def _absorb(self, stored: Values, run: RunInfo | None) -> list[Event]:
        guarded = await self._was_guarded(stored, run)
        self._counter.absorb(stored.messages)
        return self._turn.absorb(stored, guarded=guarded)

    async def _was_guarded(self, stored: Values, run: RunInfo | None) -> bool:
        """Whether the notices in stored messages are DeerFlow's, rather than quoted by the model."""
        noticed = {m.id for m in stored.messages if m.is_lead and cuts.split_notice(m.text)[1]}
        if not noticed or run is None:
            return False
        if run.stop_reason is not UNSET:
            return run.stop_reason is not None
        # 2.0's journal has each message as the model wrote it, before a guard withdrew its calls.
        written = [entry.content for entry in await self._gateway.journal(*self._ids, "llm.ai.response")]
        if originals := [m for m in written if isinstance(m, dict) and m.get("id") in noticed]:
            return any(message.get("tool_calls") for message in originals)
        return cuts.may_have_looped(stored.messages)

    async def _conclude(self, run: RunInfo) -> Outcome:
        """Status `error` alone decides nothing: 2.0 gives it to every run after a model failure in the
        thread, and 2.1 to a good answer that left a file unpresented."""
        turn, decoder = self._turn, self._decoder
        if run.awaits_approval:
            raise RunFailed(AWAITS_APPROVAL).then(HOW_TO_APPROVE)
        if not (decoder.whole or decoder.error or run.status in ("success", "interrupted")):
            decoder.error = await self._gateway.run_error(*self._ids)
        if decoder.error:
            raise RunFailed(f"DeerFlow's run failed: {scrub(f'{decoder.error.name}: {decoder.error.message}')}")
        if run.status == "interrupted":
            raise RunCancelled("The run was stopped: it was cancelled in DeerFlow before it finished")
        stored = None if decoder.whole else await self._recall()
        if stored:
            await self._tell(await self._absorb(stored, run))
        # 2.1 makes a failure of an empty reply, even one that the output limit or a filter emptied.
        if turn.last and turn.last.is_failure and not cuts.provider_cut(turn.last):
            raise _model_failure(turn.last)
        if not (stored and self._ends_the_turn(stored)) and await self._is_orphan(run):
            raise RunOrphaned("DeerFlow's run was cut short before its answer: the Gateway was restarted")
        if not (decoder.whole or stored):
            raise RunFailed(
                f"The run was cut short, and DeerFlow holds no answer for it (status {scrub(run.status)}): "
                "it failed at its start, the Gateway was restarted, or a later run removed it"
            )
        outcome = self._outcome(run)
        await self._tell([Text(note)] if (note := unanswered_note(outcome.unanswered)) else [])
        return outcome

    def _ends_the_turn(self, stored: Values) -> bool:
        """Whether the state has the last word. A resumption would then only have the model answer twice."""
        turn = self._turn
        is_stored = any(turn.last and message.id == turn.last.id for message in stored.messages)
        return is_stored and turn.looks_finished and (turn.question is not None or not turn.has_open_todo)

    async def _is_orphan(self, run: RunInfo) -> bool:
        if run.stop_reason is not UNSET:
            return run.stop_reason == "orphan_recovered"
        # 2.0 only gives the status. A join gets 409 for a run of an earlier process.
        if run.status != "error" or self._decoder.ended:
            return False
        try:
            await (await self._gateway.join(*self._ids, None, None)).aclose()
        except HttpStatusError as error:
            return error.status == 409
        return False

    def _outcome(self, run: RunInfo) -> Outcome:
        turn = self._turn
        ended_well = run.status == "success" or (run.status != "timeout" and turn.looks_finished)
        if turn.transcript.previewing or not ended_well:
            raise RunFailed(
                f"DeerFlow's run was cut short before its answer (status {scrub(run.stop_reason or run.status)}): "
                "the Gateway may have been restarted, or the run rolled back",
                recoverable=True,
            )
        if turn.last and cuts.is_skill_refusal(turn.last):
            raise BadInput(f"DeerFlow did not run the prompt: {one_line(turn.last.text, 200)}")
        cause, reason = turn.incomplete, run.stop_reason or ""
        if not cause and reason.endswith("_capped") and reason not in _CAPS_ON_MESSAGES:
            cause = f"DeerFlow stopped the run at one of its own limits ({scrub(reason)})"
        return replace(
            self.so_far(), question=None if cause else turn.question, incomplete=cause, unanswered=turn.unanswered
        )


def _model_failure(message: Message) -> ModelFailed:
    notes = message.additional_kwargs
    reason, detail = notes.get("error_reason"), notes.get("error_detail")
    cause = str(detail or f"{reason}. {message.text}")
    passing = reason in ("transient", "busy", "circuit_open") or bool(_PASSING_STATUS.search(cause))
    return ModelFailed(f"DeerFlow's model failed: {scrub(cause)}", recoverable=passing and reason != "quota")
