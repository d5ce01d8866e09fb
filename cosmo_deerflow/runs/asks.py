"""Questions, stored with their thread so that any replica can take the answer."""

from dataclasses import dataclass

from cosmo_deerflow.errors import AlreadyAnswered, BadInput, NotFound
from cosmo_deerflow.model import ids as keys
from cosmo_deerflow.model.ids import Handle
from cosmo_deerflow.model.questions import Question
from cosmo_deerflow.runs import records
from cosmo_deerflow.runs.conversations import Conversations, Place
from cosmo_deerflow.runs.records import AskRecord, QuestionRecord
from cosmo_deerflow.runs.request import Clarification, RunOptions
from cosmo_deerflow.synapse.context import TaskContext


@dataclass(frozen=True, slots=True)
class Asked:
    place: Place
    record: QuestionRecord
    ask: AskRecord | None


def already_answered() -> AlreadyAnswered:
    return AlreadyAnswered("That question was already answered, or its conversation has moved on")


def _ask_id(conversations: Conversations, job: TaskContext, signal_id: str | None, question: str) -> str:
    """A stock Axon does not show the CLARIFICATION's id; there the question's text stands for it."""
    reference = (signal_id or "") if job.asks else question
    return keys.digest("ask", conversations.scope, job.sender, job.trace_id, reference, chars=24)


async def store(
    conversations: Conversations,
    job: TaskContext,
    place: Place,
    run_id: str,
    question: Question,
    choice: RunOptions,
    stream: bool,
) -> None:
    ask_id = _ask_id(conversations, job, job.asks, question.question)
    await conversations.gateway.annotate(
        place.thread_id,
        {
            records.QUESTION: QuestionRecord(run_id=run_id, question=question, choice=choice).model_dump(),
            records.ask_flag(ask_id): True,
            records.ask_key(ask_id): AskRecord(run_id=run_id, finalize=job.finalize, stream=stream).model_dump(),
        },
    )


async def find(conversations: Conversations, job: TaskContext, answer: Clarification) -> Asked:
    """The question that a follow-up TASK answers. Whether it is still open shows when the run starts."""
    ask_id = _ask_id(conversations, job, job.answers, answer.question)
    if answer.handle is not None:
        handle = Handle.read(answer.handle)
        place, run_id = await conversations.find(job, handle), handle.target
        ask = records.read(AskRecord, place.metadata, records.ask_key(ask_id))
    else:
        threads = await conversations.gateway.search({records.ask_flag(ask_id): True})
        places = [found for t in threads if (found := conversations.place(t.thread_id, t.metadata))]
        if len(places) > 1:
            raise BadInput("Several runs on this trace asked that: answer with extra=signal.payload['context']")
        ask = records.read(AskRecord, places[0].metadata, records.ask_key(ask_id)) if places else None
        if ask is None:
            raise NotFound("No such question: it was not asked here, or its thread was deleted")
        place, run_id = places[0], ask.run_id
    record = records.read(QuestionRecord, place.metadata, records.QUESTION)
    if record is None:
        raise NotFound("That run asked no question")
    if record.run_id != run_id:
        raise already_answered()
    return Asked(place, record, ask)
