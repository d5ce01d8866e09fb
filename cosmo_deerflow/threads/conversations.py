"""Which thread a conversation or a key stands for, and making it."""

import asyncio
import secrets
from dataclasses import dataclass

from cosmo_deerflow.errors import BadInput, Forbidden
from cosmo_deerflow.gateway import wire
from cosmo_deerflow.gateway.http import HttpStatusError
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.jobs import Conversation
from cosmo_deerflow.model.requests import MAX_KEY_CHARS, Caller
from cosmo_deerflow.threads import records
from cosmo_deerflow.threads.accounts import Accounts
from cosmo_deerflow.threads.records import Metadata, ThreadRecord


@dataclass(frozen=True, slots=True)
class Thread:
    """A thread of ours, as DeerFlow gave it. `is_new` says that this request made it, so it has had no run."""

    conversation: Conversation
    metadata: Metadata
    updated: float
    is_new: bool = False


def locate(name: str, user: str | None) -> str:
    require_user(locator := ids.locator_of(name, user), user)
    return locator


def require_user(locator: str, user: str | None) -> None:
    """A conversation of another `user` is not found."""
    if user is not None and ids.tag_in(locator) not in ("", ids.tag_of_user(user)):
        raise ids.unknown_conversation()


def checked_name(caller: Caller, name: str) -> str:
    """A conversation's name as a caller gives it. On Postgres, a NUL in it would break DeerFlow's every search."""
    if caller.anonymous and ids.is_uuid(name):
        if not ids.looks_random(name):
            raise BadInput("That UUID is not random, and whoever knows it has the conversation: make a new one")
        return name.lower()
    if caller.anonymous and not ids.looks_issued(name):
        raise ids.unknown_conversation()
    if not name.strip() or len(name) > MAX_KEY_CHARS or "\0" in name or name.encode(errors="replace").decode() != name:
        raise BadInput(f"A conversation key has 1 to {MAX_KEY_CHARS} characters, and no NUL")
    return name


class Threads:
    """The private threads of one scope: one for each conversation, and one for each key."""

    def __init__(self, accounts: Accounts, scope: str, *, are_keys: bool = False) -> None:
        self.accounts = accounts
        self.scope = scope
        self._are_keys = are_keys

    @property
    def private(self) -> "Threads":
        """Those that keys stand for, which are private in a named session too."""
        return Threads(self.accounts, self.scope, are_keys=True)

    def places(self, caller: Caller, locator: str) -> dict[str, str | None]:
        """The threads that a locator may stand for, each with its user. A new conversation takes the first."""
        homes = self.accounts.homes(self.scope, caller, locator, is_key=self._are_keys)
        return {ids.thread_of(self.scope, sender, locator, user): user for user, sender in homes}

    def apart_from_key(self, caller: Caller, key: str, user: str | None) -> str | None:
        """The name for a keyed job's new conversation, unless the key's thread is under the right user to hold it."""
        locator = ids.locator_of(name := self.key_name(key))
        if user is None and next(iter(self.places(caller, locator))) == next(
            iter(self.private.places(caller, locator))
        ):
            return None
        return f"c1_{ids.digest('conversation', name)}{ids.tag_of_user(user)}"

    def key_name(self, key: str) -> str:
        """The conversation of a key's thread. It is the job's own too, unless the request names another."""
        return "c1_" + ids.digest("key", self.scope, ids.normal_key(key))

    def known(self, user: str | None, thread: wire.Thread | None, maker: str = "") -> Thread | None:
        """None unless the thread is of this scope."""
        if not (thread and thread.metadata.get(records.SCOPE) == self.scope):
            return None
        if not (record := records.read(ThreadRecord, thread.metadata)):
            return None
        since, is_new = wire.unix_time(thread.created_at), thread.metadata.get(records.MAKER) == maker
        conversation = Conversation(record.conversation, record.locator, user, thread.thread_id, since, record.made)
        return Thread(conversation, thread.metadata, wire.unix_time(thread.updated_at), is_new)

    async def read(self, user: str | None, thread_id: str) -> Thread | None:
        return self.known(user, await self.accounts.client(user).thread(thread_id))

    async def find(self, caller: Caller, locator: str, skip: int = 0) -> Thread | None:
        places = list(self.places(caller, locator).items())[skip:]
        found = await asyncio.gather(
            *(self.read(user, thread_id) for thread_id, user in places), return_exceptions=True
        )
        for thread in filter(None, found):
            if isinstance(thread, BaseException):
                raise thread
            return thread
        return None

    async def open(
        self,
        caller: Caller,
        name: str,
        also: Metadata | None = None,
        *,
        is_unused: bool = False,
        task_user: str | None = None,
    ) -> Thread:
        """The thread of that name. If there is none, it is made, with `also` in its metadata."""
        locator = ids.locator_of(name, task_user)
        if not is_unused and await self.find(caller, locator, skip=1) and (thread := await self.find(caller, locator)):
            return thread
        (thread_id, user), maker = next(iter(self.places(caller, locator).items())), secrets.token_hex(8)
        metadata = self._metadata(ThreadRecord(locator, name)) | {records.MAKER: maker} | (also or {})
        if not (thread := self.known(user, await self.accounts.client(user).create_thread(thread_id, metadata), maker)):
            raise ids.unknown_conversation()
        return thread

    def _metadata(self, record: ThreadRecord) -> Metadata:
        return {records.MAIN: records.dump(record), records.SCOPE: self.scope}


class Session(Threads):
    """A named session's threads. The first has its name; each `new` counts on, and the count is the locator."""

    def __init__(self, accounts: Accounts, scope: str, name: str) -> None:
        super().__init__(accounts, scope)
        self.name = name
        self._generation: int | None = None

    @property
    def user(self) -> str | None:
        """The login, if there is one: with the token, a thread of our choosing would be taken from its owner."""
        return None if self.accounts.uses_login else self.accounts.own_users(self.scope, Caller())[0]

    def places(self, caller: Caller, locator: str) -> dict[str, str | None]:
        is_first = int(locator, 16) == 0 and self.user is None
        return {self.name if is_first else ids.thread_of(self.scope, "", locator, self.user): self.user}

    async def current(self) -> Thread:
        """It is made again if it was deleted."""
        if self._generation is None:
            listed = await self.accounts.client(self.user).search({records.SCOPE: self.scope, records.SESSION: True})
            threads = filter(None, (self.known(self.user, thread) for thread in listed))
            self._generation = max((int(thread.conversation.locator, 16) for thread in threads), default=0)
        while (thread := await self._open(generation := self._generation)).metadata.get(records.RETIRED):
            self._generation = generation + 1  # a host that served the session meanwhile has moved it on
        return thread

    async def retire(self, thread: Thread) -> None:
        await self.accounts.client(self.user).annotate(thread.conversation.thread_id, {records.RETIRED: True})

    async def _open(self, generation: int) -> Thread:
        locator, gateway = f"{generation:0{ids.LOCATOR_CHARS}x}", self.accounts.client(self.user)
        [thread_id] = self.places(Caller(), locator)
        try:
            ours = self._metadata(ThreadRecord(locator, self.name)) | {records.SESSION: True}
            made = await gateway.create_thread(thread_id, ours)
        except HttpStatusError as error:
            if error.status == 500:
                error.then(f"If the thread {thread_id} is another DeerFlow user's, choose another session name")
            raise
        if records.SCOPE not in made.metadata:  # made by Synadia's channel, or in DeerFlow's UI
            ours |= self._metadata(ThreadRecord(locator, self.name, made=False))
            await gateway.annotate(thread_id, ours)
            made.metadata |= ours
        if not (thread := self.known(self.user, made)):
            raise Forbidden(f"DeerFlow's thread {thread_id} belongs to another subject: choose another session name")
        return thread
