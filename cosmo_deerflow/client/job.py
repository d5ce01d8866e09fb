"""A job as its caller holds it."""

import asyncio
import inspect
import itertools
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar, cast

from pydantic import JsonValue, TypeAdapter, ValidationError

from cosmo_deerflow.client import pieces, typed
from cosmo_deerflow.client.files import ResultFile
from cosmo_deerflow.client.follower import Follower, JobProgress, OnProgress
from cosmo_deerflow.client.pacer import Pacer
from cosmo_deerflow.client.results import JobResult, StopResult, T
from cosmo_deerflow.client.transport import checked, expect
from cosmo_deerflow.client.uploads import FileInput, Upload, checked_uploads
from cosmo_deerflow.errors import (
    BadInput,
    BadOutput,
    BridgeError,
    KeyConflict,
    TooLarge,
    first_problem,
)
from cosmo_deerflow.model.files import File
from cosmo_deerflow.model.questions import Question, converse
from cosmo_deerflow.model.requests import (
    DeleteRequest,
    Reply,
    Request,
    ResultRequest,
    RunRequest,
    StatusRequest,
    SteerRequest,
    StopRequest,
    TranscriptRequest,
)
from cosmo_deerflow.model.results import Answer, Detached, JobStatus, Notice, Result, Stopped
from cosmo_deerflow.usage import Usage

D = TypeVar("D")
ReplyValue = str | int | float | bool | Mapping[str, object]
"""Text, an option or its number, or a form's values."""
OnQuestion = Callable[[Question], ReplyValue | Awaitable[ReplyValue | None] | None]
MAX_REPAIRS = 2  # follow-ups for data that fits its schema, but that `output` refuses
MAX_QUESTIONS = 100  # how many `on_question` answers in a row, since a model may never stop asking


class InputRequired(BridgeError):
    """The job asks `question`, and waits. `so_far` holds the text and the files that came with it."""

    code = "INPUT_REQUIRED"

    def __init__(self, job: "Job[object]", question: Question, so_far: JobResult[None], run_id: str | None) -> None:
        cause = f"DeerFlow asks: {question.question}"
        super().__init__(cause, handle=so_far.handle, conversation=so_far.conversation, usage=so_far.usage)
        self.then("Pass on_question, or answer it later with job(handle).answer(...)")
        self.job = job
        self.question = question
        self.so_far = so_far
        self.run_id = run_id

    async def answer(self, answer: ReplyValue, *, files: Iterable[FileInput] = ()) -> "JobResult[object]":
        """Answers this question and no later one, then waits for the result."""
        return await self.job.answer(answer, files=files, run_id=self.run_id)


@dataclass(frozen=True, slots=True)
class UnsentRequest:
    """A request that a job has yet to send, with its files."""

    request: RunRequest
    files: Sequence[Upload] = ()


@dataclass(frozen=True, slots=True)
class Watcher:
    """The callbacks for a job's progress and questions, and the Pacer under which it is awaited."""

    on_event: OnProgress | None = None
    on_question: OnQuestion | None = None
    pacer: Pacer | None = None

    def __post_init__(self) -> None:
        if inspect.iscoroutinefunction(self.on_event):
            raise BadInput("on_event must be a plain function: to await between events, iterate job.events()")


class Job(Generic[T]):
    """One job. Leaving or cancelling a call here ends only the watching: `stop` ends the job.

    If `on_input_required` is set, it gets each InputRequired before that is raised, and may answer it instead.
    """

    def __init__(
        self, follower: Follower, watcher: Watcher, output: TypeAdapter[T] | None, unsent: UnsentRequest | None = None
    ) -> None:
        self.on_input_required: Callable[[InputRequired], Awaitable[ReplyValue | None]] | None = None
        self._follower = follower
        self._watcher = watcher
        self._output = output
        self._schema = unsent.request.output_schema if unsent else typed.schema_of(output) if output else None
        self._unsent = unsent
        self._is_attached = unsent is not None and not unsent.request.detach
        self._latest: Answer | None = None
        self._terms = unsent.request if unsent else RunRequest()
        self._repairs_left = MAX_REPAIRS
        self._repair: Job[T] | None = None  # the follow-up, if `output` refused this job's data

    def __repr__(self) -> str:
        return f"Job(id={self.id!r}, key={self.key!r})"

    @property
    def handle(self) -> str:
        """The secret name that leads back to this job. It is empty until the host has given it."""
        return self._follower.handle or ""

    @property
    def key(self) -> str | None:
        return self._follower.key

    @property
    def id(self) -> str | None:
        """The job's name in lists and events, once the host has given it."""
        return self._follower.job_id

    @property
    def conversation(self) -> str | None:
        return self._follower.conversation

    async def result(self, *, on_question: OnQuestion | None = None) -> JobResult[T]:
        """Waits for the whole answer. Raises InputRequired at a question that `on_question` does not answer."""
        return await self._follow(replace(self._watcher, on_question=on_question or self._watcher.on_question))

    async def answer(
        self, answer: ReplyValue, *, files: Iterable[FileInput] = (), run_id: str | None = None
    ) -> JobResult[T]:
        """Answers the open question, then waits as `result` does.

        If `run_id` is given or this object has raised a question, the answer is for that question and no later one.
        """
        if not self.handle:
            await self.status()
        return await self._finish(await self._reply(self._watcher, answer, run_id, files), self._watcher)

    async def events(self) -> AsyncGenerator[JobProgress]:
        """The job's progress, from the start of its latest turn. It ends, or raises, as `result` would."""
        queue = asyncio.Queue[JobProgress | None]()
        following = asyncio.create_task(self._follow(replace(self._watcher, on_event=queue.put_nowait), afresh=True))
        following.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while (event := await queue.get()) is not None:
                yield event
            following.result()
        finally:
            following.cancel()
            await asyncio.gather(following, return_exceptions=True)

    async def stop(self) -> StopResult:
        """Cancels the job, whether it is queued, running or asking."""
        if self._repair:
            return await self._repair.stop()
        stopped = expect(Stopped, await self._follower.send(StopRequest(await self._follower.ref())))
        return StopResult(stopped.stopped, stopped.usage)

    async def status(self) -> JobStatus:
        """Gives where the job stands and what it has done, without waiting for it."""
        return expect(JobStatus, await self._follower.send(StatusRequest(await self._follower.ref())))

    async def is_under_way(self) -> bool:
        """Whether the job is queued or running, and so neither asks nor has ended."""
        return (await self.status()).state in ("queued", "running")

    async def steer(self, text: str) -> None:
        """Interrupts the job, which goes on with what it has and with `text`. A queued job starts with `text`."""
        if not (isinstance(text, str) and text.strip()):
            raise BadInput("steer needs text: the words for the job")
        await self._steer(text)

    async def finish(self) -> None:
        """Has the job stop researching, and write up what it has. `result` gives that."""
        await self._steer(None)

    async def _steer(self, text: str | None) -> None:
        await self._follower.send(checked(SteerRequest(await self._follower.ref(), text)))

    async def transcript(self) -> str:
        """The job's whole conversation as Markdown."""
        return (await pieces.transcript(self._follower, TranscriptRequest(await self._follower.ref()))).text

    async def export(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Saves the transcript as `conversation.md`, and then the files of all its turns. Gives their paths."""
        whole = await pieces.transcript(self._follower, TranscriptRequest(await self._follower.ref()))
        data = whole.text.encode()
        files = [ResultFile.of(File("conversation.md", len(data), data))]
        for file in whole.files:
            fetch = partial(pieces.file_piece, self._follower, str(file.handle))
            files.append(ResultFile.of(File(file.filename, file.size or 0), fetch))
        return list(dict.fromkeys([await file.save(folder) for file in files]))

    async def delete(self) -> str:
        """Stops and erases the job's whole conversation, and frees its keys. The text says what DeerFlow keeps."""
        notice = expect(Notice, await self._follower.send(DeleteRequest(await self._follower.ref())))
        self._latest = self._repair = None
        self._follower.conversation = str(notice.facts.get("conversation"))
        return notice.text

    async def partial(self) -> JobResult[None]:
        """The text and files so far, for example of a job that failed with INCOMPLETE. They are not a whole answer."""
        return self._result(replace(await pieces.whole(self._follower), data=None), None)

    async def wait(self, pacer: Pacer | None = None) -> None:
        """Waits as `result` does, and leaves the job's failure or question for `result` to raise."""
        with suppress(BridgeError):
            await self._follow(replace(self._watcher, pacer=pacer))

    async def submit(self, on_event: OnProgress | None = None) -> Answer | None:
        """Sends the prompt of a job from `Client.prepare`. Gives its first turn, or None if it is detached or sent."""
        unsent, self._unsent = self._unsent, None
        if unsent is None:
            return None
        on_event = on_event or self._watcher.on_event
        request = replace(unsent.request, key=await self._follower.wire_key(), stream=on_event is not None)
        reply = await self._send(request, on_event, unsent.files)
        return None if isinstance(reply, Detached) else expect(Answer, reply)

    async def _send(self, request: Request, on_event: OnProgress | None, files: Sequence[Upload] = ()) -> Result:
        try:
            reply = await self._follower.send(request, on_event, files)
        except TooLarge as error:
            if not error.handle or (answer := await pieces.whole(self._follower)).is_partial:
                raise
            return answer
        return await pieces.whole(self._follower) if isinstance(reply, Answer) and reply.omitted_sources else reply

    async def _follow(self, watcher: Watcher, *, afresh: bool = False) -> JobResult[T]:
        # An answer is final. A question may have been answered since, by another caller.
        known = None if afresh or (self._latest and self._latest.question) else self._latest
        return await self._finish(known or await self.submit(watcher.on_event) or await self._fetch(watcher), watcher)

    async def _fetch(self, watcher: Watcher) -> Answer:
        """Waits for the job's answer, or for its next question."""
        request = ResultRequest(await self._follower.ref(), stream=watcher.on_event is not None)
        fetch = partial(self._send, request, watcher.on_event)
        return expect(Answer, await (watcher.pacer.follow(self.id, fetch) if watcher.pacer else fetch()))

    async def _finish(self, turn: Answer, watcher: Watcher) -> JobResult[T]:
        """Takes the job from `turn`, through its questions, to its checked result."""
        asked = itertools.count()

        async def ask(asking: InputRequired) -> ReplyValue | None:
            said = watcher.on_question(asking.question) if watcher.on_question and next(asked) < MAX_QUESTIONS else None
            answer = await said if inspect.isawaitable(said) else said
            return await self.on_input_required(asking) if answer is None and self.on_input_required else answer

        async def send(_: InputRequired, answer: ReplyValue) -> Answer:
            self._latest = await self._reply(watcher, answer)
            return self._latest

        self._latest = turn
        turn = await converse(turn, question_in=self._question_in, ask=ask, send=send)
        if asking := self._question_in(turn):
            raise asking
        try:
            return self._result(turn, cast(T, typed.validated(self._output, turn.data)))
        except ValidationError as error:  # as from the type's own validator, which no schema can express
            return await self._repaired(turn, error, watcher)

    def _question_in(self, turn: Answer) -> InputRequired | None:
        return InputRequired(self, turn.question, self._result(turn, None), turn.ids.run_id) if turn.question else None

    async def _reply(
        self, watcher: Watcher, answer: ReplyValue, run_id: str | None = None, files: Iterable[FileInput] = ()
    ) -> Answer:
        value = cast(JsonValue, dict(answer) if isinstance(answer, Mapping) else answer)
        reply = Reply(value, handle=self.handle, run_id=run_id or (self._latest.ids.run_id if self._latest else None))
        # An attached run ends with its caller, which a job that was started to outlive its caller must not.
        on_event = watcher.on_event if self._is_attached else None
        request = RunRequest(reply=reply, detach=not self._is_attached, stream=on_event is not None)
        result = await self._send(checked(request), on_event, checked_uploads(files))
        return await self._fetch(watcher) if isinstance(result, Detached) else expect(Answer, result)

    async def _repaired(self, answer: Answer, error: ValidationError, watcher: Watcher) -> JobResult[T]:
        """Asks again in the job's conversation. Whoever collects the job derives the same key, and pays nothing."""
        request = typed.repair_request(self._terms, self._schema, answer, error) if self._repairs_left else None
        if request is None:
            problem = first_problem(error) if answer.data else "the job was started with no schema"
            raise BadOutput(
                f"The answer does not fit `output`: {problem}",
                handle=answer.ids.handle,
                conversation=answer.ids.conversation,
                usage=answer.total_usage,
            ).then("Its text is kept: job(handle).result() gives it") from None
        if self._repair is None:
            follower = Follower(self._follower.transport, key=request.key)
            self._repair = Job(follower, watcher, self._output, UnsentRequest(request))
            self._repair._repairs_left = self._repairs_left - 1
        try:
            try:
                result = await self._repair._follow(watcher)
            except KeyConflict:  # another caller sent this follow-up in other words, so join that one
                result = await self._repair._follow(watcher)
        except BridgeError as failure:
            failure.usage = answer.total_usage + (failure.usage or Usage())
            if not self._repair.handle:
                self._repair = None
            raise
        return typed.merged(self._result(answer, None), result)

    def _result(self, answer: Answer, data: D) -> JobResult[D]:
        fetch = partial(pieces.file_piece, self._follower, answer.ids.handle)
        return JobResult(
            answer.text,
            data,
            answer.ids.handle,
            answer.ids.conversation,
            answer.total_usage,
            {file.filename: ResultFile.of(file, fetch) for file in answer.files},
            answer.missing_files,
            answer.sources,
            answer.title,
            answer.ids.job_id,
            answer.data is not None,
            answer.unanswered,
            answer.stop_reason,
            answer.evidence or (),
            answer.tool_errors,
        )
