"""Which thread a prompt or a handle belongs to."""

from dataclasses import dataclass, field
from typing import Any

from cosmo_deerflow.errors import BadInput
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.model import ids as keys
from cosmo_deerflow.model.ids import Handle
from cosmo_deerflow.runs import records
from cosmo_deerflow.runs.records import ThreadRecord
from cosmo_deerflow.synapse.context import TaskContext

MAX_KEY_CHARS = 1024


@dataclass(frozen=True, slots=True)
class Place:
    """A conversation's thread. An `unused` one was made for this prompt, so it needs no looking at."""

    thread_id: str
    record: ThreadRecord
    metadata: dict[str, Any] = field(default_factory=dict)
    unused: bool = False

    def handle(self, run_id: str) -> str:
        return str(Handle(self.record.locator, run_id))


class Conversations:
    """Private conversations: a thread for each key."""

    def __init__(self, gateway: Gateway, scope: str) -> None:
        self.gateway = gateway
        self.scope = scope

    def thread_id(self, job: TaskContext, locator: str) -> str:
        return keys.thread_of(self.scope, job.sender, locator)

    def place(self, thread_id: str, metadata: dict[str, Any]) -> Place | None:
        """None unless the thread is of this scope."""
        record = records.read(ThreadRecord, metadata) if metadata.get(records.SCOPE) == self.scope else None
        return Place(thread_id, record, metadata) if record else None

    async def find(self, job: TaskContext, handle: Handle) -> Place:
        thread_id = self.thread_id(job, handle.locator)
        thread = await self.gateway.thread(thread_id)
        if not (thread and (place := self.place(thread_id, thread.metadata))):
            raise keys.unknown_handle()
        return place

    async def open(self, job: TaskContext, key: object) -> Place:
        """The conversation with this key, or a new one if the key is None."""
        if key is None:
            record = self._record(keys.new_key())
            thread_id = self.thread_id(job, record.locator)
            await self.gateway.create_thread(thread_id, self.metadata(record))
            return Place(thread_id, record, unused=True)
        if not isinstance(key, str) or not (job.may_choose_keys or keys.looks_issued(key)):
            raise keys.unknown_conversation()
        if not key.strip() or len(key) > MAX_KEY_CHARS:
            raise BadInput(f"A conversation key has 1 to {MAX_KEY_CHARS} characters")
        record = self._record(key)
        thread_id = self.thread_id(job, record.locator)
        if keys.looks_issued(key):
            thread = await self.gateway.touch(thread_id)
        else:
            thread = await self.gateway.create_thread(thread_id, self.metadata(record))
        if not (thread and (place := self.place(thread_id, thread.metadata))):
            raise keys.unknown_conversation()
        return place

    def metadata(self, record: ThreadRecord) -> dict[str, Any]:
        return {records.MAIN: record.model_dump(), records.SCOPE: self.scope}

    @staticmethod
    def _record(key: str) -> ThreadRecord:
        return ThreadRecord(locator=keys.locator_of(key), conversation=key)
