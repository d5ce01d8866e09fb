"""What the caller of a job is told: its progress, its answer or question, or its error and the way on."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from pydantic import JsonValue

from cosmo_deerflow.errors import BadInput, BadOutput, BridgeError, BudgetExceeded, Incomplete, NotFound, Overloaded
from cosmo_deerflow.jobs.follower import WAY_BROKE, Finished, JobFollower
from cosmo_deerflow.model.events import Emit, Event, FileSoFar, Reasoning, Retry, Text, ToolResult
from cosmo_deerflow.model.questions import Question
from cosmo_deerflow.model.requests import RequestContext
from cosmo_deerflow.model.results import Answer
from cosmo_deerflow.runs import records
from cosmo_deerflow.runs.downloads import download
from cosmo_deerflow.runs.questions import note_ask, note_question
from cosmo_deerflow.runs.records import QuestionRecord
from cosmo_deerflow.runs.run import latest_run
from cosmo_deerflow.runs.sources import sources

MAX_QUOTED_KEY_CHARS = 64
MAX_WRITES = 3


def visible(context: RequestContext, *, stream: bool, tool_outputs: bool) -> Emit:
    """Sends the events that this caller asked for, and may see."""

    async def emit(events: Sequence[Event]) -> None:
        shown = [
            replace(event, output=None) if isinstance(event, ToolResult) and not tool_outputs else event
            for event in events
            if stream or not isinstance(event, Text | Reasoning | Retry)
        ]
        if shown:
            await context.emit(shown)

    return emit


async def answer(job: JobFollower, finished: Finished, context: RequestContext, stream: bool, *, again: bool) -> Answer:
    """`again` is for a caller who did not start the run."""
    assert job.run and job.reader
    conversation, outcome = job.conversation, finished.outcome
    if question := outcome.question:
        await _note_asking(job, question, context, stream, again=again)
    files, missing = await download(conversation, outcome.files, context)
    texts = list(_strings(finished.data.value)) if finished.data else []
    texts += [outcome.answer] if not texts or "\\" not in outcome.answer else []  # JSON's escapes would spoil a URL
    cited = await sources(conversation, texts, outcome.files, files, job.reader.seen)
    return Answer(job.ids, outcome.answer, question, finished.data, outcome.title, *job.usage, files, missing, cited)


async def _note_asking(
    job: JobFollower, question: Question, context: RequestContext, stream: bool, *, again: bool
) -> None:
    """All who wait for a job come here at once. They share one record, and 2.0 may lose a write that meets another."""
    scope, conversation, run = job.scope, job.conversation, job.run
    assert run

    def is_stored() -> bool:
        stored = records.read(QuestionRecord, conversation.metadata, records.QUESTION)
        return stored is not None and stored.run_id == run.id

    if context.link is None and is_stored():
        return
    async with scope.claim(conversation.record.locator):
        for _ in range(MAX_WRITES):
            await scope.store.refresh(conversation)
            notes = note_ask(scope.name, conversation, context, run, question.question, stream, again=again)
            if not is_stored() and (latest := await latest_run(conversation)) and latest.id == run.id:
                notes |= note_question(run, question)
            if all(conversation.metadata.get(key) == records.storable(value) for key, value in notes.items()):
                return
            await scope.store.write(conversation, notes)


def _strings(value: JsonValue) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else []:
        yield from _strings(part)


async def explain(job: JobFollower, error: BridgeError, context: RequestContext, stream: bool) -> None:
    """Adds the job's names and cost to its error, and sends what it has written to a caller who cannot fetch it."""
    ids = job.ids
    error.handle, error.conversation, error.usage = ids.handle, ids.conversation, job.usage[1]
    if isinstance(error, BadInput | NotFound):
        return
    if isinstance(error, WAY_BROKE | Overloaded):
        error.then(f'The run may go on in DeerFlow. Get its answer with /result {ids.handle} (action "result")')
        return
    if job.reader and isinstance(error, Incomplete | BadOutput | BudgetExceeded):
        if context.pushes_partial:
            with suppress(BridgeError):
                await _push_so_far(job, context, stream)
        else:
            error.then(f'The action "file" with the handle {ids.handle} gives its text and files so far')
    key = (
        ids.conversation if len(ids.conversation) <= MAX_QUOTED_KEY_CHARS and ids.conversation.isprintable() else "KEY"
    )
    afresh = "; to start afresh, use a new key" if job.record and job.record.key else ""
    error.then(
        f"To go on, continue its conversation: /continue {key} PROMPT{afresh}" if job.run else afresh[2:].capitalize()
    )


async def _push_so_far(job: JobFollower, context: RequestContext, stream: bool) -> None:
    assert job.reader
    outcome = job.carried(job.reader.so_far())
    files, _ = await download(job.conversation, outcome.files, context)
    was_streamed = stream and not (job.record and job.record.output_schema)
    await context.emit(
        [*([Text(outcome.answer)] if outcome.answer and not was_streamed else []), *map(FileSoFar, files)]
    )
