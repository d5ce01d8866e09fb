"""Which thread a prompt or a handle belongs to."""

from cosmo_deerflow.errors import BadInput
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.requests import MAX_KEY_CHARS, Caller
from cosmo_deerflow.runs import records
from cosmo_deerflow.runs.records import ThreadRecord
from cosmo_deerflow.runs.store import Conversation, Store


class Conversations:
    """Private conversations: a thread for each key."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def threads(self, caller: Caller, locator: str) -> list[tuple[str | None, str]]:
        """The users and the threads that a locator may stand for. A new conversation takes the first."""
        homes = self.store.accounts.homes(self.store.scope, caller, locator)
        return [(home.user, ids.thread_of(self.store.scope, home.sender, locator, home.user)) for home in homes]

    async def find(self, caller: Caller, locator: str, *, to_use: bool = False) -> Conversation | None:
        for user, thread_id in self.threads(caller, locator):
            if conversation := await self.store.read(user, thread_id, to_use=to_use):
                return conversation
        return None

    def draft(self, caller: Caller, key: str) -> Conversation:
        record = ThreadRecord(locator=ids.locator_of(key), conversation=key)
        return self.store.draft(*self.threads(caller, record.locator)[0], record)

    async def open(self, caller: Caller, key: str | None) -> Conversation:
        """The conversation with this key, or a new one if the key is None."""
        if key is None:
            return self.draft(caller, ids.new_key())
        if caller.anonymous and not ids.looks_issued(key):
            raise ids.unknown_conversation()
        if not key.strip() or len(key) > MAX_KEY_CHARS or records.storable(key) != key:
            raise BadInput(f"A conversation key has 1 to {MAX_KEY_CHARS} characters, and no NUL")
        if conversation := await self.find(caller, ids.locator_of(key), to_use=True):
            return conversation
        if ids.looks_issued(key):
            raise ids.unknown_conversation()
        draft = self.draft(caller, key)
        await self.store.make(draft)  # another replica may be making it too
        if not (conversation := self.store.known(draft.user, draft.thread_id, draft.metadata)):
            raise ids.unknown_conversation()
        return conversation
