"""Questions, stored with their thread so that any replica can take the answer."""

from dataclasses import dataclass

from cosmo_deerflow.errors import AlreadyAnswered, BadInput, NotFound
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.ids import Handle
from cosmo_deerflow.model.questions import Question
from cosmo_deerflow.model.requests import QuestionLink, Reply, RequestContext
from cosmo_deerflow.runs import records
from cosmo_deerflow.runs.conversations import Conversations
from cosmo_deerflow.runs.records import AskRecord, Metadata, QuestionRecord, ReasksRecord
from cosmo_deerflow.runs.run import Run
from cosmo_deerflow.runs.store import Conversation

REMEMBERED_REASKS = 32
LATELY_ANSWERED = 100  # threads


@dataclass(frozen=True, slots=True)
class Asked:
    """The question that a reply is for. Whether it is still open shows when the run starts."""

    conversation: Conversation
    run_id: str
    ask: AskRecord | None


def already_answered() -> AlreadyAnswered:
    return AlreadyAnswered("That question was already answered, or its conversation has moved on")


def note_question(run: Run, question: Question) -> Metadata:
    return {records.QUESTION: QuestionRecord(run_id=run.id, question=question, choice=run.record.choice).dump()}


def _ask_id(scope: str, context: RequestContext, link: QuestionLink, signal_id: str | None, text: str) -> str:
    reference = (signal_id or "") if link.asks else text
    return ids.digest("ask", scope, context.caller.sender, context.trace_id, reference, chars=24)


def note_ask(
    scope: str, conversation: Conversation, context: RequestContext, run: Run, text: str, stream: bool, *, again: bool
) -> Metadata:
    """How to find the question from its answer. Asking it `again` takes no more keys, however often."""
    if (link := context.link) is None:
        return {}
    ask_id = _ask_id(scope, context, link, link.asks, text)
    ask = AskRecord(run_id=run.id, finalize=link.finalize, stream=stream)
    if not again:
        return {records.ask_flag(ask_id): True, records.ask_key(ask_id): ask.dump()}
    asks = [*_reasks(conversation.metadata).items(), (ask_id, ask)][-REMEMBERED_REASKS:]
    return {records.REASKED: True, records.REASKS: ReasksRecord(asks=dict(asks)).dump()}


def _reasks(metadata: Metadata) -> dict[str, AskRecord]:
    record = records.read(ReasksRecord, metadata, records.REASKS)
    return record.asks if record else {}


def _ask(metadata: Metadata, ask_id: str | None) -> AskRecord | None:
    return (
        (records.read(AskRecord, metadata, records.ask_key(ask_id)) or _reasks(metadata).get(ask_id))
        if ask_id
        else None
    )


async def find_question(conversations: Conversations, context: RequestContext, reply: Reply) -> Asked:
    store, link = conversations.store, context.link
    ask_id = _ask_id(store.scope, context, link, link.answers, reply.question) if link else None
    if reply.handle is None:
        conversation = await _search(conversations, context, ask_id) if ask_id else None
        if not (conversation and (ask := _ask(conversation.metadata, ask_id))):
            raise NotFound("No such question: it was answered, it was not asked here, or its thread was deleted")
        return Asked(conversation, ask.run_id, ask)
    handle = Handle.read(reply.handle)
    if not (conversation := await conversations.find(context.caller, handle.locator)):
        raise ids.unknown_handle()
    if not (question := records.read(QuestionRecord, conversation.metadata, records.QUESTION)):
        raise NotFound("That run asked no question")
    ask = _ask(conversation.metadata, ask_id)
    named = handle.target
    if job := records.job(conversation.metadata, named):  # a job's handle stands for its latest question
        named = job.counted or question.run_id
    return Asked(conversation, ask.run_id if ask else reply.run_id or named, ask)


async def _search(conversations: Conversations, context: RequestContext, ask_id: str) -> Conversation | None:
    store = conversations.store
    users = [*store.accounts.own_users(store.scope, context.caller), *([None] if store.accounts.uses_login else [])]
    searches: list[tuple[Metadata, int | None]] = [
        ({records.ask_flag(ask_id): True}, None),
        ({records.REASKED: True}, None),
        ({records.REASKED: False}, LATELY_ANSWERED),  # so that whoever lost the race to answer is told so
    ]
    for wanted, limit in searches:
        entries = [e for user in users for e in await store.of_user(user, wanted, limit) if _ask(e.metadata, ask_id)]
        if len(entries) > 1:
            raise BadInput("Several runs on this trace asked that: answer with extra=signal.payload['context']")
        if entries:
            return store.known(entries[0].user, entries[0].thread_id, entries[0].metadata)
    return None
