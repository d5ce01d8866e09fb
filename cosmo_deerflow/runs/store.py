"""The one owner of the Gateway's thread metadata.

A search sees one DeerFlow user. So a conversation under a caller's own user has an index thread under
the service user, which repeats its jobs without their text. One under the login is its own index.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from cosmo_deerflow.concurrency import NamedLocks
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.gateway.wire import ListedThread
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.ids import Handle
from cosmo_deerflow.model.results import JobIds
from cosmo_deerflow.runs import records
from cosmo_deerflow.runs.accounts import Accounts
from cosmo_deerflow.runs.records import JobRecord, Metadata, PointerRecord, ThreadRecord

_INDEXED = (records.SCOPE, records.OPEN, records.LATEST)


class Age(Enum):
    """How far a conversation's thread has come."""

    UNMADE = auto()  # its first write makes it
    UNUSED = auto()  # it has had no run, so it needs no looking at
    USED = auto()


@dataclass(slots=True)
class Conversation:
    """A conversation's thread, with its metadata as we last read or wrote it."""

    gateway: Gateway
    user: str | None
    thread_id: str
    record: ThreadRecord
    metadata: Metadata = field(default_factory=dict)
    age: Age = Age.USED

    def handle(self, job: JobRecord | None, run_id: str | None) -> str:
        return str(Handle(self.record.locator, job.id if job and (job.one_handle or not run_id) else str(run_id)))

    def ids(self, job: JobRecord | None, run_id: str | None) -> JobIds:
        return JobIds(
            self.handle(job, run_id), self.record.conversation, self.thread_id, run_id, job.id if job else None
        )


@dataclass(frozen=True, slots=True)
class IndexEntry:
    """A conversation as a search finds it."""

    user: str | None
    thread_id: str
    metadata: Metadata
    updated: float
    title: str | None


def owner_flag(sender: str, anonymous: bool) -> str:
    return records.OWNER_PREFIX + ("unsigned" if anonymous else ids.digest("owner", sender, chars=16))


class Store:
    """The threads of one scope."""

    def __init__(self, accounts: Accounts, scope: str) -> None:
        self.accounts = accounts
        self.scope = scope
        self._writing = NamedLocks()

    def draft(self, user: str | None, thread_id: str, record: ThreadRecord) -> Conversation:
        metadata: Metadata = {records.MAIN: record.dump(), records.SCOPE: self.scope}
        return Conversation(self.accounts.client(user), user, thread_id, record, metadata, Age.UNMADE)

    def known(self, user: str | None, thread_id: str, metadata: Metadata) -> Conversation | None:
        """None unless the thread is a conversation of this scope."""
        record = records.read(ThreadRecord, metadata) if metadata.get(records.SCOPE) == self.scope else None
        return Conversation(self.accounts.client(user), user, thread_id, record, metadata) if record else None

    async def read(self, user: str | None, thread_id: str, *, to_use: bool = False) -> Conversation | None:
        """`to_use` marks the thread as active, and spares the Gateway sending its history."""
        gateway = self.accounts.client(user)
        thread = await (gateway.touch(thread_id) if to_use else gateway.thread(thread_id))
        return self.known(user, thread_id, thread.metadata) if thread else None

    async def refresh(self, conversation: Conversation, *, to_use: bool = False) -> None:
        if not (fresh := await self.read(conversation.user, conversation.thread_id, to_use=to_use)):
            raise ids.unknown_handle()
        conversation.metadata = fresh.metadata

    async def make(self, conversation: Conversation) -> None:
        """Makes the thread. If it exists, its own metadata stands."""
        if conversation.user:
            pointer = PointerRecord(user=conversation.user, thread_id=conversation.thread_id)
            index = _indexed(conversation.metadata) | {records.POINTER: pointer.dump()}
            made = await self.accounts.service.create_thread(_index_id(conversation), index)
            if any(made.metadata.get(key) != value for key, value in index.items()):  # a dead host's
                await self.mirror(conversation, *conversation.metadata)
        thread = await conversation.gateway.create_thread(conversation.thread_id, _storable(conversation.metadata))
        conversation.metadata = thread.metadata

    async def write(self, conversation: Conversation, metadata: Metadata) -> None:
        """Merges keys into the thread's metadata."""
        if conversation.age is Age.UNMADE:
            conversation.metadata |= metadata
            await self.make(conversation)
            conversation.age = Age.UNUSED
        elif metadata:
            # Sweepers see only the index. So it opens first and closes last, whenever a host may die.
            opens = metadata.get(records.OPEN) is True
            if opens:
                await self._write_index(conversation, metadata)
            async with self._writing[conversation.thread_id]:  # of two PATCHes at once, 2.0 may lose one
                await conversation.gateway.annotate(conversation.thread_id, _storable(metadata))
            conversation.metadata |= metadata
            if not opens:
                await self._write_index(conversation, metadata)

    async def mirror(self, conversation: Conversation, *keys: str) -> None:
        """Brings those keys of the conversation's index up to date."""
        await self._write_index(conversation, {key: conversation.metadata.get(key) for key in keys})

    async def _write_index(self, conversation: Conversation, metadata: Metadata) -> None:
        if conversation.user and (indexed := _indexed(metadata)):
            await self.accounts.service.annotate(_index_id(conversation), indexed)

    async def delete(self, entry: IndexEntry) -> None:
        await self.accounts.client(entry.user).delete_thread(entry.thread_id)
        if entry.user:
            await self.accounts.service.delete_thread(_index_id(entry))

    async def index(self, wanted: Metadata, limit: int | None = None) -> list[IndexEntry]:
        """Conversations of all callers, the most recently active first; `limit` of them for each user searched."""
        entries = await self.of_user(None, wanted, limit) if self.accounts.uses_login else []
        if self.accounts.uses_token:
            for thread in await self.accounts.service.search({records.SCOPE: self.scope} | wanted, limit=limit):
                match thread.metadata.get(records.POINTER):
                    case {"user": str(user), "thread_id": str(thread_id)}:
                        entries.append(_entry(user, thread_id, thread))
        return sorted(entries, key=lambda entry: -entry.updated)

    async def of_user(
        self, user: str | None, wanted: Metadata, limit: int | None = None, status: str | None = None
    ) -> list[IndexEntry]:
        threads = await self.accounts.client(user).search({records.SCOPE: self.scope} | wanted, status, limit=limit)
        return [_entry(user, thread.thread_id, thread) for thread in threads]


def _entry(user: str | None, thread_id: str, thread: ListedThread) -> IndexEntry:
    return IndexEntry(user, thread_id, thread.metadata, thread.updated_at.timestamp(), thread.title)


def _index_id(of: Conversation | IndexEntry) -> str:
    return "ci-" + ids.digest("index", of.thread_id)


def _storable(metadata: Metadata) -> Metadata:
    return {key: records.storable(value) for key, value in metadata.items()}


def _indexed(metadata: Mapping[str, object]) -> Metadata:
    indexed: Metadata = {}
    for key, value in metadata.items():
        if key.startswith(records.JOB_PREFIX):
            indexed[key] = (
                {n: v for n, v in value.items() if n not in ("key", "error")} if isinstance(value, dict) else None
            )
        elif (key in _INDEXED or key.startswith(records.OWNER_PREFIX)) and isinstance(value, str | bool | None):
            indexed[key] = value
    return indexed
