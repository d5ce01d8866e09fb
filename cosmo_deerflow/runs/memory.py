"""What DeerFlow remembers of a caller, and erasing it.

DeerFlow extracts facts some time after a turn, and an erase does not cancel that. So each erase leaves a
note with the service user, and any replica erases again when the extraction is over.
"""

import time
from collections.abc import Iterator
from typing import Literal

from pydantic import JsonValue

from cosmo_deerflow.errors import Forbidden
from cosmo_deerflow.gateway.wire import ListedThread
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.requests import Caller
from cosmo_deerflow.model.results import Notice
from cosmo_deerflow.runs import records
from cosmo_deerflow.runs.accounts import Accounts
from cosmo_deerflow.runs.claims import bookkeeping
from cosmo_deerflow.runs.conversations import Conversations
from cosmo_deerflow.runs.records import Record
from cosmo_deerflow.runs.session import Session

# After DeerFlow's debounce. The extraction is a model call, which may take long.
ERASE_AGAIN_S = (3, 15, 60, 300)


class EraseRecord(Record):
    """A user whose memory is to be erased again."""

    v: Literal[1] = 1
    user: str
    asked: float
    due: list[float]


async def own_user(conversations: Conversations, caller: Caller, key: str | None) -> str:
    """The caller's user or, with `key`, that conversation's. Never one that other callers share."""
    accounts, scope = conversations.store.accounts, conversations.store.scope
    if not accounts.uses_token or isinstance(conversations, Session):
        raise Forbidden(
            "You have no DeerFlow user of your own here, so its memory is not yours to read or erase: "
            "that takes a host with deerflow_token and no named session"
        )
    own = accounts.own_users(scope, caller)
    if key is not None:
        if not (conversation := await conversations.find(caller, ids.locator_of(key))):
            raise ids.unknown_conversation()
        own = [conversation.user] if conversation.user else []
    if not own:
        raise Forbidden(
            "Only a DeerFlow user of your own has a memory to read or erase: sign your requests, "
            "or name a conversation, as in /continue KEY /memory"
        )
    return own[0]


async def show_memory(accounts: Accounts, user: str) -> Notice:
    memory = await accounts.client(user).memory()
    lines = "\n".join(f"- {line}" for line in dict.fromkeys(_remembered(memory)))
    return Notice(lines or "DeerFlow remembers nothing of you.", {"memory": memory})


def _remembered(value: JsonValue) -> Iterator[str]:
    """DeerFlow keeps sections with a `summary`, and facts with a `content`."""
    if isinstance(value, dict):
        yield from (text for name in ("summary", "content") if isinstance(text := value.get(name), str) and text)
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else []:
        yield from _remembered(part)


async def erase(accounts: Accounts, user: str) -> None:
    now, gateway = time.time(), accounts.client(user)
    settled = now + (await gateway.memory_config()).debounce_s
    record = EraseRecord(user=user, asked=now, due=[settled + delay_s for delay_s in ERASE_AGAIN_S])
    thread_id = "ce-" + ids.digest("erase", user)
    await accounts.service.create_thread(thread_id, bookkeeping("erase", record))
    await accounts.service.annotate(thread_id, {records.MAIN: record.dump()})  # if there was a note already
    await gateway.erase_memory()


async def erase_notes(accounts: Accounts) -> list[ListedThread]:
    return await accounts.service.search({records.KIND: "erase"})


async def erase_again(accounts: Accounts, note: ListedThread) -> None:
    """The later erasures are left out for a user who has talked since, whose new facts they would take too."""
    record = records.read(EraseRecord, note.metadata)
    if record is None or record.due[0] > time.time():
        return
    gateway = accounts.client(record.user)
    latest = await gateway.search({}, limit=1)
    has_talked = any(talk.updated_at.timestamp() > record.asked for talk in latest)
    if not has_talked or len(record.due) == len(ERASE_AGAIN_S):
        await gateway.erase_memory()
    record.due = [] if has_talked else [due for due in record.due if due > time.time()]
    if record.due:
        await accounts.service.annotate(note.thread_id, {records.MAIN: record.dump()})
    else:
        await accounts.service.delete_thread(note.thread_id)
