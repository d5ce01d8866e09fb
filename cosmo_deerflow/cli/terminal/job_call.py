"""A request to DeerFlow, made with `Client`, and kept in the history."""

from collections.abc import Awaitable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from pydantic import JsonValue

from cosmo_deerflow.cli.terminal import records
from cosmo_deerflow.cli.terminal.call import REFUSALS, Call, CallState
from cosmo_deerflow.cli.terminal.history import JobEntry, now, state_after
from cosmo_deerflow.cli.terminal.output import Output
from cosmo_deerflow.cli.terminal.peer import Peer
from cosmo_deerflow.cli.terminal.records import End
from cosmo_deerflow.client import InputRequired, Job, JobProgress, JobResult, ResultFile
from cosmo_deerflow.client.follower import BREAKS
from cosmo_deerflow.client.job import ReplyValue
from cosmo_deerflow.errors import AlreadyAnswered, BridgeError, Busy, NotFound, one_line
from cosmo_deerflow.evidence.pointers import value_of
from cosmo_deerflow.model import events, json_text, questions
from cosmo_deerflow.model.files import File
from cosmo_deerflow.model.questions import Question
from cosmo_deerflow.model.requests import (
    DeleteRequest,
    JobRef,
    JobRequest,
    Request,
    ResultRequest,
    RunRequest,
    StopRequest,
)
from cosmo_deerflow.model.results import FilePiece, JobState
from cosmo_deerflow.model.steering import early_note
from cosmo_deerflow.synapse.outputs import write_result
from cosmo_deerflow.usage import Usage

TITLE_CHARS = 80
_WITH_TEXT_SO_FAR = ("INCOMPLETE", "BAD_OUTPUT", "BUDGET_EXCEEDED")


def _usage(usage: Usage | None) -> records.Usage | None:
    return records.Usage.model_validate(usage.as_json()) if usage and usage.total_tokens else None


class JobCall(Call):
    """A prompt, an answer or a command for DeerFlow. With `ends_questions`, a stop also ends a job that is asking."""

    def __init__(
        self,
        peer: Peer,
        output: Output,
        request: Request | str,
        files: Sequence[Path] = (),
        out_dir: Path = Path(),
        *,
        ends_questions: bool = False,
    ) -> None:
        super().__init__(output, out_dir)
        self._peer = peer
        self._client = peer.client
        self._history = peer.history
        self._request = request
        self._files = files
        self._ends_questions = ends_questions
        self._job: Job[JsonValue] | None = None
        self._entry: JobEntry | None = None

    async def run(self) -> End:
        request = self._request
        try:
            match request:
                case RunRequest(reply=None):
                    return await self._prompt(request)
                case RunRequest(reply=reply) if reply:
                    return await self._answer(JobRef(reply.handle, request.key), str(reply.answer))
                case ResultRequest(ref):
                    job = self._find(ref)
                    return await self._follow(job, job.result())
                case _:
                    text = request if isinstance(request, str) else await self._command(request)
                    self._show(events.Text(text))
                    return End(outcome="answer", answer=text)
        except BridgeError as error:
            return await self._failed(error)

    @property
    def running(self) -> Job[JsonValue] | None:
        """The job that this follows, once it has a handle and while it does not ask."""
        return self._job if self._job and self._job.handle and self.state is CallState.SENT else None

    async def stop(self) -> End:
        job = self._job
        if self.state is CallState.UNSENT or job is None:
            return self.left()
        if self.state is CallState.ASKING and not self._ends_questions:
            return self._end("interrupted", "Its question stays open.", resumable=True)
        try:
            stopped = await job.stop() if job.handle or job.key else None
        except NotFound:
            stopped = None
        except BridgeError as error:
            return self._end("interrupted", f"The run was not stopped, and may go on: {error}", resumable=True)
        if stopped is None:
            return self._end("interrupted", "No run had started, and the prompt is withdrawn.")
        if not stopped:
            return self._end("interrupted", "The run had already finished.", resumable=True)
        self._remember(stopped.usage, state="cancelled")
        return self._end("interrupted", "The run is stopped.", stopped.usage)

    def left(self) -> End:
        if self.state is CallState.UNSENT:
            return End(outcome="interrupted", reason="Nothing was sent.")
        if self._job is None:
            return End(outcome="interrupted", reason="The command was sent, and its reply was not awaited.")
        if self._job.handle:
            return self._end("interrupted", "The run may go on: its stop was not confirmed.", resumable=True)
        return self._end("interrupted", "No run had started, so none was stopped. The prompt is withdrawn.")

    async def _prompt(self, request: RunRequest) -> End:
        self._job = job = self._client.prepare(
            request.prompt,
            files=self._files,
            mode=request.mode,
            model=request.model,
            assistant=request.assistant,
            conversation=request.conversation,
            key=request.key,
            token_budget=request.token_budget,
            output_schema=request.output_schema,
            evidence=request.evidence,
            wrap_up=request.wrap_up,
            detach=request.detach,
            withdraws=True,
            on_event=self._show,
        )
        self._entry = self._history.find(key=request.key) if request.key else None
        self.state = CallState.SENT
        if not request.detach:
            return await self._follow(job, job.result())
        await job.submit()
        return self._end("detached", resumable=True)

    def _find(self, ref: JobRef) -> Job[JsonValue]:
        self._entry = self._history.find(ref.handle, ref.key)
        self._job = self._client.job(self._peer.known(ref).handle, key=ref.key, on_event=self._show)
        self.state = CallState.SENT
        return self._job

    async def _answer(self, ref: JobRef, typed: str) -> End:
        """Answers a job's question. If a question was shown to this user, the answer is for that one alone."""
        job, entry, answer = self._find(ref), self._entry, typed
        if entry and entry.question:
            answer = questions.read_answer(entry.question, typed, numbered=True)
            self._output.show(records.Question.of(entry.question))
        self._output.show(records.Reply(text=typed))
        try:
            return await self._follow(
                job, job.answer(answer, files=self._files, run_id=entry.run_id if entry else None)
            )
        except (AlreadyAnswered, Busy, NotFound) as error:
            is_there = not isinstance(error, NotFound) or entry is not None
            reason = f"That job has no open question for this answer: {error}"
            return self._end("failed", reason, resumable=is_there)

    async def _put_to_person(self, asking: InputRequired) -> ReplyValue | None:
        await self._deliver(asking.so_far)
        self._remember(asking.usage, "input_required", asking.question, asking.run_id)
        typed = await self._ask(asking.question)
        return None if typed is None else questions.read_answer(asking.question, typed, numbered=True)

    async def _follow(self, job: Job[JsonValue], waiting: Awaitable[JobResult[JsonValue]]) -> End:
        """Awaits `waiting`, which is a call of `job` that has not begun, and shows its questions and its result."""
        job.on_input_required = self._put_to_person
        try:
            result = await waiting
        except InputRequired as left_open:
            return self._end("question", usage=left_open.usage, resumable=True)
        self._remember(result.usage, "completed")
        answer = result.text
        if result.has_data:
            answer = json_text.to_text(result.data)
            self._show_unless_streamed(f"```json\n{json_text.to_text(result.data, indent=2)}\n```")
        await self._deliver(result)
        for question in result.unanswered_questions if result.has_data else ():
            self._show(events.Status(questions.unanswered_note([question]).strip()))
        if result.stop_reason:
            self._show(events.Status(early_note(result.stop_reason)))
        if result.tool_errors:
            self._show(events.Status(f"Tools that failed: {', '.join(result.tool_errors)}"))
        if result.missing_files:
            reason = f"The answer is not whole: it presents {', '.join(result.missing_files)}, which DeerFlow lacks"
            end = self._end("failed", one_line(reason), result.usage)
            end.code, end.partial = "INCOMPLETE", answer or None
            return end
        end = self._end("answer", usage=result.usage)
        end.stop_reason, end.tool_errors = result.stop_reason, list(result.tool_errors) or None
        values = (json_text.to_text(value_of(result.data, entry.field)) for entry in result.evidence)
        end.evidence = [
            records.Evidence(**asdict(entry), value=value) for entry, value in zip(result.evidence, values, strict=True)
        ] or None
        end.answer, end.sources = answer, [records.Source(**asdict(source)) for source in result.sources] or None
        return end

    async def _deliver(self, result: JobResult[object]) -> None:
        self._show_unless_streamed(result.text)
        await self._save(result.files.values())
        for name in result.missing_files:
            self._show(events.Status(f"The file {name} was presented, but does not exist"))

    async def _command(self, request: Request) -> str:
        self.state = CallState.SENT
        if isinstance(request, StopRequest):
            return "The run is stopped." if await self._peer.stop(request.job) else "The run had already finished."
        if isinstance(request, DeleteRequest):
            return await self._peer.delete(request.job)
        if isinstance(request, JobRequest):
            request = replace(request, job=self._peer.known(request.job))
        result = await self._client.request(request)
        if isinstance(result, FilePiece):
            data = result.file.data or b""
            await self._save([ResultFile.of(File(result.file.filename, len(data), data))])
        return str(write_result(result)["response"])

    async def _failed(self, error: BridgeError) -> End:
        job = self._job
        if job and job.conversation and error.code != "NOT_FOUND" and (state := state_after(error)):
            self._remember(error.usage, state)
        if error.code in REFUSALS:
            return self._end("refused", error.message)
        end = self._end("failed", error.message, error.usage, resumable=error.code in (*BREAKS, "SAVE_FAILED"))
        end.code = error.wire_code
        if job and job.handle and error.code in _WITH_TEXT_SO_FAR:
            try:
                so_far = await job.partial()
                end.partial = so_far.text or None
                await self._deliver(so_far)
            except BridgeError as failure:
                self._show(events.Status(f"What the job wrote so far could not be fetched: {failure}"))
        return end

    def _show(self, event: JobProgress) -> None:
        if isinstance(event, events.RunStarted):
            self._remember()
        super()._show(event)

    def _remember(
        self,
        usage: Usage | None = None,
        state: JobState = "running",
        question: Question | None = None,
        run_id: str | None = None,
    ) -> None:
        job, request = self._job, self._request
        assert job
        entry = self._entry or (self._history.find(job.id) if job.id and not self._is_prompt else None)
        title = one_line(request.prompt, TITLE_CHARS) if isinstance(request, RunRequest) else ""
        entry = entry or JobEntry(agent=self._history.address or "", id=job.id or job.handle, handle="", title=title)
        names = {"handle": job.handle, "conversation": job.conversation, "key": job.key or entry.key}
        self._entry = entry.now_in(state, usage, question, run_id).model_copy(update=names | {"updated_at": now()})
        self._history.save(self._entry)

    @property
    def _is_prompt(self) -> bool:
        return isinstance(self._request, RunRequest) and self._request.reply is None

    def _end(
        self, outcome: records.Outcome, reason: str | None = None, usage: Usage | None = None, resumable: bool = False
    ) -> End:
        handle, conversation = (self._job.handle or None, self._job.conversation) if self._job else (None, None)
        return End(
            outcome=outcome,
            reason=reason,
            usage=_usage(usage),
            handle=handle,
            conversation=conversation,
            resumable=resumable and handle is not None,
        )
