"""One prompt's run: from its turn and its slot to its outcome, or its cancellation."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial

from cosmo_deerflow.errors import AlreadyAnswered, BridgeError, Busy, StopFailed, TimedOut
from cosmo_deerflow.gateway.client import Stream
from cosmo_deerflow.gateway.follow import Follower
from cosmo_deerflow.gateway.launch import Launch, busy
from cosmo_deerflow.gateway.request import run_body
from cosmo_deerflow.gateway.wire import RunInfo
from cosmo_deerflow.model import questions
from cosmo_deerflow.model.events import Event, Queued, RunStarted
from cosmo_deerflow.model.requests import ChatMessage
from cosmo_deerflow.runs import asks, records
from cosmo_deerflow.runs.conversations import Conversations, Place
from cosmo_deerflow.runs.engine import Engine, RunReport
from cosmo_deerflow.runs.recall import note_end, note_files, recall
from cosmo_deerflow.runs.records import QuestionRecord, RunRecord
from cosmo_deerflow.runs.replies import Output, add_way_back, reply, shown
from cosmo_deerflow.runs.request import Request, RunOptions
from cosmo_deerflow.runs.results import Finished
from cosmo_deerflow.runs.session import Turns
from cosmo_deerflow.runs.uploads import Uploads
from cosmo_deerflow.synapse.context import CALLER_GONE, TaskContext

log = logging.getLogger(__name__)

BUSY_CHECK_S = 1


class Attempt:
    """`asked` is the question that the request answers. Nothing has been sent when this is made."""

    def __init__(
        self,
        engine: Engine,
        conversations: Conversations,
        turns: Turns | None,
        job: TaskContext,
        request: Request,
        asked: asks.Asked | None,
    ) -> None:
        self._choice = RunOptions.of(request, engine.options, asked.record.choice if asked else None)
        self.on_start: Callable[[Place, str], None] | None = None
        self._engine = engine
        self._gateway = engine.gateway
        self._conversations = conversations
        self._turns = turns
        self._job = job
        self._request = request
        self._asked = asked
        self._uploads = Uploads(request, engine.bucket)
        self._prompt = request.prompt
        if asked and request.clarification:
            answer = questions.read_answer(asked.record.question, request.clarification.answer)
            self._prompt = questions.as_text(answer)
        self._detached = request.action == "detach"
        self._launch: Launch | None = None
        self._handle = ""
        self._follower: Follower | None = None
        self._asks = False
        self._queued = False

    async def run(self) -> Output:
        began, timeout_s = time.monotonic(), self._engine.options.run_timeout_s
        outcome = "failed"
        try:
            try:
                async with self._engine.work.limited(timeout_s):
                    output = await self._in_turn(time.time() + timeout_s)
            except (asyncio.CancelledError, TimedOut) as interruption:
                outcome = "stopped"
                # No STOP reaches a detached run, so there a cancellation is only our event loop ending.
                is_left = self._detached and self._follower and not isinstance(interruption, TimedOut)
                # Its own task, so that a second STOP cannot interrupt it.
                if is_left or not await asyncio.shield(self._engine.tasks.spawn(self._cancel())):
                    outcome = "handed_over"
                if isinstance(interruption, TimedOut):
                    interruption.then("The run was cancelled")
                raise
            outcome = "question" if self._asks else "answer"
            return output
        except BridgeError as error:
            outcome = error.code.lower()
            if self._handle:
                add_way_back(error, self._handle)
            elif self._asked and isinstance(error, AlreadyAnswered):
                await self._point_to_first_answer(error, self._asked)
            raise
        finally:
            if self._launch and self._launch.run_id:
                ids = self._job.trace_id, self._launch.thread_id, self._launch.run_id
                tokens = self._follower.usage.total_tokens if self._follower else 0
                self._engine.report(RunReport(*ids, time.monotonic() - began, tokens, outcome))

    async def _in_turn(self, deadline: float) -> Output:
        async with AsyncExitStack() as stack:
            keep_turn = None
            # The turn comes first: prompts that wait for it must not use up the slots that an answer needs.
            if self._turns:
                answering = self._asked.record.run_id if self._asked else None
                keep_turn = await stack.enter_async_context(self._turns.take(answering, self._say_queued))
            await stack.enter_async_context(self._engine.runs.hold(self._say_queued))
            place = await self._place()
            stack.enter_context(self._engine.using(place.thread_id))
            # Once the run exists the Gateway says whether the thread is busy. It may know before we do.
            if place.thread_id in self._engine.threads_starting:
                raise self._conflict()
            self._engine.threads_starting.add(place.thread_id)
            try:
                record, stream = await self._start(place, deadline)
            finally:
                self._engine.threads_starting.discard(place.thread_id)
            finished = await self._follow(place, record, stream)
            self._asks = finished.outcome.question is not None
            if self._detached:
                return {}
            # Still in turn, so that the next run cannot overwrite the files first.
            output = await reply(self._conversations, self._job, self._request, finished, self._choice)
            if keep_turn and self._asks:
                keep_turn(finished.run_id, self._job.trace_id)
            return output

    def _conflict(self) -> BridgeError:
        return asks.already_answered() if self._asked else busy()

    async def _point_to_first_answer(self, error: BridgeError, asked: asks.Asked) -> None:
        """This ERROR closes the Pathway on which the first answer's result would have come."""
        with suppress(BridgeError):
            run = await self._gateway.latest_run(asked.place.thread_id)
            if run and run.run_id != asked.record.run_id:
                error.then(f"Its latest run is {asked.place.handle(run.run_id)}")

    async def _place(self) -> Place:
        if self._asked:
            if self._asked.place.metadata.get(records.RETIRED):
                raise asks.already_answered()
            return self._asked.place
        key, session = self._request.conversation, self._job.context_ref
        # Every ChatReceptor user who gives no session is in the one named "default".
        if key is None and self._request.is_chat and session not in (None, "default"):
            key = f"chat:{session}"
        return await self._conversations.open(self._job, key)

    async def _start(self, place: Place, deadline: float) -> tuple[RunRecord, Stream | None]:
        previous = None if place.unused else await self._await_idle(place)
        if previous and not self._asked:
            self._read_as_answer(place, previous)
        tag = secrets.token_hex(8)
        record = RunRecord(tag=tag, deadline=deadline, choice=self._choice, detached=self._detached)
        if previous:
            await note_end(self._gateway, place, previous, record)
        uploads = await self._uploads.send(self._gateway, place)
        if uploads and self._asked:
            await self._await_idle(place)  # another replica may have taken an answer while the files went up
        body = run_body(
            self._prompt,
            history=[] if previous else [ChatMessage(*said) for said in self._request.earlier()],
            uploads=uploads,
            options=self._choice,  # type: ignore[arg-type]
            metadata={records.MAIN: record.model_dump()},
        )
        self._launch = Launch(self._gateway, place.thread_id, partial(_has_tag, tag))
        try:
            return record, await self._launch.start(body)
        except Busy:
            raise self._conflict() from None

    async def _follow(self, place: Place, record: RunRecord, stream: Stream | None) -> Finished:
        assert self._launch
        run_id = str(self._launch.run_id)
        self._handle = place.handle(run_id)
        try:
            await self._job.emit([RunStarted(self._handle, place.record.conversation)])
            await self._uploads.discard()
            if self.on_start:
                self.on_start(place, run_id)
            stored = partial(recall, self._gateway, place.thread_id, run_id, record)
            self._follower = Follower(self._gateway, place.thread_id, run_id, stored, self._emit)
            outcome = await self._follower.follow(stream)
        finally:
            if stream:
                await stream.aclose()
        await note_files(self._gateway, place.thread_id, run_id, record, outcome.files)
        return Finished(place, run_id, outcome)

    async def _await_idle(self, place: Place) -> RunInfo | None:
        """The thread's latest run. A named session waits for one that an earlier host left going."""
        while True:
            run = await self._gateway.latest_run(place.thread_id)
            if self._asked and not (run and run.run_id == self._asked.record.run_id):
                raise asks.already_answered()
            if not (run and run.active):
                return run
            if not self._turns:
                raise self._conflict()
            await self._say_queued()
            await asyncio.sleep(BUSY_CHECK_S)

    def _read_as_answer(self, place: Place, previous: RunInfo) -> None:
        """In a conversation that the caller named, the prompt after a question answers it."""
        asked = records.read(QuestionRecord, place.metadata, records.QUESTION)
        named = self._request.conversation is not None or self._request.is_chat
        if named and asked and asked.run_id == previous.run_id:
            self._prompt = questions.as_text(questions.read_answer(asked.question, self._prompt, numbered=True))
            self._choice = RunOptions.of(self._request, self._engine.options, asked.choice)

    async def _cancel(self) -> bool:
        """False if the run is left to one who follows it in place of its vanished caller."""
        launch = self._launch
        if launch is None:
            return True
        if launch.run_id and self._job.stop_reason() == CALLER_GONE:
            with suppress(BridgeError):
                thread = await self._gateway.thread(launch.thread_id)
                if thread and thread.metadata.get(records.FOLLOWED) == launch.run_id:
                    return False
        try:
            await launch.cancel()
        except StopFailed as error:
            log.warning("thread %s: %s", launch.thread_id, error)
            raise
        return True

    async def _emit(self, events: Sequence[Event]) -> None:
        if not self._detached:
            await self._job.emit(shown(events, self._request, self._engine.options))

    async def _say_queued(self, _: object = None) -> None:
        if not self._queued:
            self._queued = True
            await self._job.emit([Queued()])


def _has_tag(tag: str, run: RunInfo) -> bool:
    record = run.metadata.get(records.MAIN)
    return isinstance(record, dict) and record.get("tag") == tag
