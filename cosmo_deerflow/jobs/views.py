"""Jobs as their caller reads them back, from the store alone: a list, a status and a transcript."""

import json
from dataclasses import dataclass

from cosmo_deerflow import schemas
from cosmo_deerflow.errors import Forbidden, one_line
from cosmo_deerflow.jobs.events import iso_time
from cosmo_deerflow.model import questions, steering, times
from cosmo_deerflow.model.details import brief
from cosmo_deerflow.model.ids import Handle
from cosmo_deerflow.model.jobs import Job
from cosmo_deerflow.model.requests import Caller, ListRequest, TranscriptRequest, check_offset
from cosmo_deerflow.model.results import CallInfo, ErrorInfo, FileInfo, JobInfo, JobPage, JobStatus, Transcript
from cosmo_deerflow.model.stored import Output, Prompt
from cosmo_deerflow.store.jobs import JobStore
from cosmo_deerflow.store.texts import TextStore
from cosmo_deerflow.threads import files
from cosmo_deerflow.threads.accounts import Accounts

CALL_INPUT_CHARS = 500


@dataclass
class Views:
    """With `is_shared`, a conversation holds several callers' jobs."""

    accounts: Accounts
    store: JobStore
    texts: TextStore
    is_shared: bool

    async def page(self, request: ListRequest, caller: Caller) -> JobPage:
        if caller.anonymous:
            raise Forbidden(
                "Unsigned callers cannot be told apart, so there is no list of yours: sign your requests, "
                "or keep the handles or keys of your jobs"
            )
        named = self.accounts.named(caller.sender)
        # Which of another's jobs match would tell an operator of their text.
        whose = None if named and named.operator and request.search is None else caller.label
        since = None if request.since is None else times.since(request.since, self.store.now())
        page = await self.store.page(whose, request.offset, request.limit, request.state, since, request.search)
        return JobPage(tuple(self._row(job, title, job.caller.label == caller.label) for job, title in page))

    def _row(self, job: Job, title: str | None, is_own: bool) -> JobInfo:
        sender = job.run.sender
        who = sender if sender and not self.accounts.named(sender) else self.accounts.name(job.caller)
        facts = job.id, job.state, iso_time(job.created), iso_time(job.updated), job.total_usage.total_tokens, who
        if not is_own:
            return JobInfo(*facts)
        return JobInfo(*facts, job.key.text if job.key else None, job.ids.handle, job.conversation.name, title)

    async def status(self, job: Job) -> JobStatus:
        outputs = [output for _, output in reversed(await self.texts.outputs(job))]
        uses = {use.id: use for use in (*await self.texts.calls(job), *(u for o in outputs for u in o.tools))}
        calls = (
            CallInfo(u.id, u.name, brief(json.loads(u.input), CALL_INPUT_CHARS), u.is_error) for u in uses.values()
        )
        sizes: dict[str, int | None] = {f.name: f.size for output in outputs for f in output.files if not f.problem}
        sizes |= dict.fromkeys(files.named(list(job.run.files))) if job.is_under_way else {}
        error = job.error if not job.is_under_way else None
        row = self._row(job, await self.texts.title(job), is_own=True)
        return JobStatus(
            **{name: getattr(row, name) for name in row.__slots__},
            usage=job.total_usage,
            error=ErrorInfo(error.code, error.cause, error.recoverable) if error else None,
            question=outputs[-1].question if job.state == "input_required" and outputs else None,
            stop_reason=job.run.stop_reason,
            files=tuple(FileInfo(name, size) for name, size in sizes.items()),
            tool_calls=tuple(calls),
            run_id=job.run_id,
        )

    async def transcript(self, job: Job, request: TranscriptRequest) -> Transcript:
        """Of the job's whole conversation, or of its latest `limit` jobs."""
        title, presented = await self.texts.title(job), []
        parts = [f"# {one_line(title or 'Conversation', 200)}"]
        for one in await self.store.of_conversation(job.conversation, request.limit):
            runs = await self.texts.runs(one)
            parts += _sections(one, runs)
            for run_id, _, output in runs if one.id == job.id or not self.is_shared else []:
                handle = str(Handle(one.conversation.locator, run_id)) if run_id else one.ids.handle
                presented += [FileInfo(f.name, f.size, handle) for f in (output or Output()).files if not f.problem]
        text, offset = "\n\n".join(parts) + "\n", request.offset
        check_offset(offset, len(text))
        return Transcript(text[offset:], offset, len(text), () if offset else tuple(presented))


def _sections(job: Job, runs: list[tuple[str | None, Prompt | None, Output | None]]) -> list[str]:
    parts, told = list[str](), 0

    def add_steers(until: int) -> None:
        nonlocal told
        parts.extend(f"## You, while it worked\n\n{one.text}" for one in job.steers[told:until] if one.text)
        told = max(told, until)

    for _, prompt, output in runs:
        if prompt and prompt.text and not prompt.is_ours:
            attached = ", ".join(one_line(upload.filename) for upload in prompt.uploads)
            said = schemas.without_instruction(prompt.text)
            parts.append(f"## You\n\n{said}" + f"\n\n*Attached: {attached}*" * bool(attached))
        if output:
            add_steers(output.told)
            parts += _reply(output)
    add_steers(len(job.steers))
    if job.state == "completed" and job.run.stop_reason:
        parts.append(f"*{steering.early_note(job.run.stop_reason)}*")
    elif job.state not in ("completed", "input_required"):
        cause = f": {job.error.cause}" if job.error and not job.is_under_way else ""
        parts.append(f"*The job is {job.state}{cause}*")
    return parts


def _reply(output: Output) -> list[str]:
    names = ", ".join(one_line(file.name) for file in output.files if not file.problem)
    body = [output.text, output.question and questions.render(output.question), names and f"*Files: {names}*"]
    body.append("\n".join(f"- `{one_line(entry.field)}`: {entry.status}" for entry in output.evidence or ()))
    body.append(f"*Tools that failed: {', '.join(output.tool_errors)}*" if output.tool_errors else "")
    return ["\n\n".join(["## DeerFlow", *said])] if (said := [part for part in body if part]) else []
