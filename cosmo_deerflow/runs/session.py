"""A named session: one conversation for all its callers, who take turns."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from cosmo_deerflow.concurrency import Limiter, OnWait
from cosmo_deerflow.errors import Forbidden
from cosmo_deerflow.gateway.http import HttpStatusError
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.requests import Caller
from cosmo_deerflow.runs import records
from cosmo_deerflow.runs.conversations import Conversations
from cosmo_deerflow.runs.records import ThreadRecord
from cosmo_deerflow.runs.store import Conversation, Store
from cosmo_deerflow.settings.common import HostSettings


@dataclass(frozen=True, slots=True)
class _Hold:
    """A turn that is kept for the answer to a question."""

    run_id: str
    trace_id: str
    expiry: asyncio.TimerHandle


class SessionLock:
    """A session's turn: one prompt at a time. A question keeps the turn for its answer, `query_timeout_s` at most."""

    def __init__(self, settings: HostSettings) -> None:
        self.limiter = Limiter(1, settings.max_queue, "turns of this session")
        self._hold_s = settings.query_timeout_s
        self._hold: _Hold | None = None

    @asynccontextmanager
    async def take(self, answering: str | None, on_wait: OnWait, owner: str, size: int = 0) -> AsyncIterator[None]:
        """`answering` is the run whose question this turn answers."""
        if self._hold and self._hold.run_id == answering:
            self._hold.expiry.cancel()
            self._hold = None
        else:
            await self.limiter.acquire(on_wait, owner=owner, size=size)
        try:
            yield
        finally:
            self.limiter.release()

    def keep(self, run_id: str, trace_id: str) -> None:
        """Called in a turn, keeps it for the answer to this run's question."""
        self.limiter.overdraw()
        self._hold = _Hold(run_id, trace_id, asyncio.get_running_loop().call_later(self._hold_s, self._let_go))

    def drop(self, run_or_trace_id: str) -> None:
        """The question of this run, or on this trace, will get no answer."""
        if self._hold and run_or_trace_id in (self._hold.run_id, self._hold.trace_id):
            self._let_go()

    def _let_go(self) -> None:
        if self._hold:
            self._hold.expiry.cancel()
            self._hold = None
            self.limiter.release()


class Session(Conversations):
    """A named session's threads. The first has its name; each `new` counts on, and the count is the locator."""

    def __init__(self, store: Store, name: str, settings: HostSettings) -> None:
        super().__init__(store)
        self.name = name
        self.lock = SessionLock(settings)
        self._generation: int | None = None

    @property
    def user(self) -> str | None:
        """The login, if there is one: with the token, a thread of our choosing would be taken from its owner."""
        accounts = self.store.accounts
        return None if accounts.uses_login else accounts.own_users(self.store.scope, Caller())[0]

    def threads(self, caller: Caller, locator: str) -> list[tuple[str | None, str]]:
        is_first = int(locator, 16) == 0 and self.user is None
        return [(self.user, self.name if is_first else ids.thread_of(self.store.scope, "", locator, self.user))]

    async def open(self, caller: Caller, key: str | None) -> Conversation:
        """The current thread, made again if it was deleted."""
        if key not in (None, self.name):
            raise ids.unknown_conversation()
        if self._generation is None:
            self._generation = await self._latest_generation()
        while (conversation := await self._open(caller, self._generation)).metadata.get(records.RETIRED):
            self._generation += 1  # a host that served the session meanwhile has moved it on
        return conversation

    async def renew(self, caller: Caller) -> tuple[Conversation, Conversation]:
        """The thread that is retired, and the next."""
        await self.store.write(retired := await self.open(caller, None), {records.RETIRED: True})
        return retired, await self.open(caller, None)

    async def _latest_generation(self) -> int:
        entries = await self.store.of_user(self.user, {records.SESSION: True})
        known = (self.store.known(entry.user, entry.thread_id, entry.metadata) for entry in entries)
        return max((int(conversation.record.locator, 16) for conversation in known if conversation), default=0)

    async def _open(self, caller: Caller, generation: int) -> Conversation:
        record = ThreadRecord(locator=f"{generation:0{ids.LOCATOR_CHARS}x}", conversation=self.name)
        [(user, thread_id)] = self.threads(caller, record.locator)
        draft = self.store.draft(user, thread_id, record)
        ours = draft.metadata = draft.metadata | {records.SESSION: True}
        try:
            await self.store.make(draft)
        except HttpStatusError as error:
            if error.status == 500:
                error.then(f"If the thread {thread_id} is another DeerFlow user's, choose another session name")
            raise
        # Made by Synadia's channel, or in DeerFlow's UI.
        claim = {} if records.SCOPE in draft.metadata else {records.MAIN: record.dump() | {"made": False}}
        if not (conversation := self.store.known(user, thread_id, ours | draft.metadata | claim)):
            raise Forbidden(f"DeerFlow's thread {thread_id} belongs to another subject: choose another session name")
        await self.store.write(conversation, ours | claim if claim else {})
        return conversation
