"""What a request means in its conversation: a new job, or the answer that takes one on."""

import json
import secrets
import time
from dataclasses import dataclass

from cosmo_deerflow import schemas
from cosmo_deerflow.errors import BadInput, BudgetExceeded
from cosmo_deerflow.gateway.launch import busy
from cosmo_deerflow.jobs.scope import Scope
from cosmo_deerflow.model import ids, questions
from cosmo_deerflow.model.requests import Caller, RunRequest
from cosmo_deerflow.runs import records
from cosmo_deerflow.runs import run as runs
from cosmo_deerflow.runs.catalog import run_options
from cosmo_deerflow.runs.questions import already_answered
from cosmo_deerflow.runs.records import JobRecord, Metadata, QuestionRecord
from cosmo_deerflow.runs.run import Prompt, Run
from cosmo_deerflow.runs.store import Age, Conversation


@dataclass(frozen=True, slots=True)
class Turn:
    """The next run of a conversation: its job, its prompt, and what is to be stored with them."""

    job: JobRecord
    prompt: Prompt
    previous: Run | None
    notes: Metadata
    ended: JobRecord | None = None  # the job whose open question this one closes


def check_budget(request: RunRequest, ceiling: int | None) -> None:
    if ceiling and (request.token_budget or 0) > ceiling:
        raise BadInput(f"The token_budget {request.token_budget} is above this host's ceiling of {ceiling}")


async def next_turn(
    scope: Scope,
    conversation: Conversation,
    request: RunRequest,
    caller: Caller,
    answers: str | None,
    job_id: str | None,
) -> Turn:
    """`answers` is the run whose question a reply is for. Raises Busy while the conversation has a job going."""
    previous = await runs.latest_run(conversation) if conversation.age is Age.USED else None
    standing = records.latest_job(conversation.metadata)
    if standing and standing.state == "running" and previous and not previous.info.active:
        standing = await scope.states.settled(conversation, standing)
    asked = _open_question(conversation, previous, standing)
    if answers and not (asked and asked.run_id == answers):
        error = already_answered()
        if previous and previous.id != answers and previous.record.tag:
            error.handle = conversation.handle(standing, previous.id)
            error.then(f"Its latest run is {error.handle}")
        raise error
    if _is_busy(previous, standing):
        in_the_way = busy()
        if standing or (previous and previous.record.tag):
            is_its = previous and previous.record.tag and (not standing or previous.record.job == standing.id)
            in_the_way.handle = conversation.handle(standing, previous.id if previous and is_its else None)
            in_the_way.then(f"Its handle is {in_the_way.handle}")
        raise in_the_way

    text, notes = request.prompt, Metadata({records.REASKED: False} if records.REASKED in conversation.metadata else {})
    # In a conversation that the caller named, the prompt after a question answers it.
    question = asked if answers or request.conversation is not None else None
    if question:
        said = request.reply.answer if request.reply else text
        text = questions.as_text(questions.read_answer(question.question, said, numbered=request.reply is None))
    asker = standing if asked and standing and previous and previous.record.job == standing.id else None
    if question and asker and previous and request.key is None:
        job = asker
        job.total_usage = max(job.total_usage, previous.spent, key=lambda usage: usage.total_tokens)
        job.counted, job.budget = previous.id, request.token_budget or job.budget
    else:
        job = _new_job(request, caller, job_id, scope.settings.token_budget)
        notes[records.LATEST] = job.id
        if asker:
            notes |= _superseded(scope, asker, job, request, is_answer=question is not None)
    if job.budget is not None and job.total_usage.total_tokens >= job.budget:
        raise BudgetExceeded(
            f"The job has used its token_budget of {job.budget}: answer with a larger one", usage=job.total_usage
        )
    if (schema := request.output_schema) is not None:
        stored = json.dumps(schema)
        job.output_schema = records.schema_key(ids.digest(stored, chars=16))
        notes[job.output_schema] = stored
        text = f"{text}\n\n{schemas.instruction(schema)}"
    options = run_options(request, scope.settings, question.choice if question else None)
    prompt = Prompt(text, options, "answer" if question else "prompt", () if previous else request.history)
    return Turn(job, prompt, previous, notes, None if asker is job else asker)


def _open_question(conversation: Conversation, previous: Run | None, job: JobRecord | None) -> QuestionRecord | None:
    asked = records.read(QuestionRecord, conversation.metadata, records.QUESTION)
    is_closed = conversation.metadata.get(records.RETIRED) or (job and (job.error or job.state == "queued"))
    return asked if asked and previous and asked.run_id == previous.id and not is_closed else None


def _is_busy(previous: Run | None, job: JobRecord | None) -> bool:
    """A job that is stored as running, though its run has ended, is busy if that may be resumed or repaired."""
    if (previous and previous.info.active) or (job and job.state == "queued"):
        return True
    if not (
        job and previous and job.state == "running" and previous.record.job == job.id and job.counted != previous.id
    ):
        return False
    return previous.info.status == "error" or (previous.info.status == "success" and job.output_schema is not None)


def _new_job(request: RunRequest, caller: Caller, job_id: str | None, default_budget: int | None) -> JobRecord:
    now = time.time()
    return JobRecord(
        id=job_id or ids.job_id_of(secrets.token_hex(16)),
        state="running",
        sender=caller.sender,
        anonymous=caller.anonymous,
        created=now,
        updated=0,
        one_handle=request.key is not None,
        key=request.key,
        budget=request.token_budget or default_budget,
    )


def _superseded(scope: Scope, asker: JobRecord, job: JobRecord, request: RunRequest, *, is_answer: bool) -> Metadata:
    """Ends the job whose question is open. A `job` that answers it is held to what is left of its terms."""
    asker.successor = job.id
    if is_answer:
        job.output_schema = asker.output_schema
        if asker.budget is not None and request.token_budget is None:
            job.budget = max(asker.budget - asker.total_usage.total_tokens, 0)
        scope.states.move(asker, "completed")
    else:
        scope.states.move(asker, "expired", already_answered())
    return {records.JOB_PREFIX + asker.id: asker.dump()}
