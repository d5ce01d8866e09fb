"""A named session: one conversation for all its callers, who take turns."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from cosmo_deerflow.concurrency import Limiter, OnWait
from cosmo_deerflow.errors import Forbidden
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.gateway.http import HttpStatusError
from cosmo_deerflow.model import ids as keys
from cosmo_deerflow.runs import records
from cosmo_deerflow.runs.conversations import Conversations, Place
from cosmo_deerflow.runs.records import ThreadRecord
from cosmo_deerflow.settings.common import HostSettings
from cosmo_deerflow.synapse.context import TaskContext


@dataclass(frozen=True, slots=True)
class _Hold:
    run_id: str
    trace_id: str
    expiry: asyncio.TimerHandle


class Turns:
    """One prompt at a time. A question keeps the turn for its answer, `query_timeout_s` at most."""

    def __init__(self, options: HostSettings) -> None:
        self.slots = Limiter(1, options.max_queue, "turns of this session")
        self._hold_s = options.query_timeout_s
        self._hold: _Hold | None = None

    @asynccontextmanager
    async def take(self, answering: str | None, on_wait: OnWait) -> AsyncIterator[Callable[[str, str], None]]:
        """Yields a function that keeps the turn for the question of a run, asked on a trace."""
        if self._hold and self._hold.run_id == answering:
            self._hold.expiry.cancel()
            self._hold = None
        else:
            await self.slots.acquire(on_wait)
        kept = False

        def keep(run_id: str, trace_id: str) -> None:
            nonlocal kept
            kept = True
            self._hold = _Hold(run_id, trace_id, asyncio.get_running_loop().call_later(self._hold_s, self._let_go))

        try:
            yield keep
        finally:
            if not kept:
                self.slots.release()

    def drop(self, run_or_trace_id: str) -> None:
        """The question of this run, or on this trace, will get no answer."""
        if self._hold and run_or_trace_id in (self._hold.run_id, self._hold.trace_id):
            self._let_go()

    def _let_go(self) -> None:
        if self._hold:
            self._hold.expiry.cancel()
            self._hold = None
            self.slots.release()


class Session(Conversations):
    """The first thread has the session's name. Each `new` counts on, and the count is the locator."""

    def __init__(self, gateway: Gateway, scope: str, name: str) -> None:
        super().__init__(gateway, scope)
        self.name = name
        self._generation: int | None = None

    def thread_id(self, job: TaskContext, locator: str) -> str:
        return self.name if int(locator, 16) == 0 else keys.thread_of(self.scope, "", locator)

    async def open(self, job: TaskContext, key: object) -> Place:
        """The current thread, made again if it was deleted."""
        if key not in (None, self.name):
            raise keys.unknown_conversation()
        if self._generation is None:
            self._generation = await self._latest_generation()
        while (place := await self._open(job, self._generation)).metadata.get(records.RETIRED):
            self._generation += 1  # a host that served the session meanwhile has moved it on
        return place

    def metadata(self, record: ThreadRecord) -> dict[str, Any]:
        return super().metadata(record) | {records.SESSION: True}

    async def renew(self, job: TaskContext) -> Place:
        old = await self.open(job, None)
        await self.gateway.annotate(old.thread_id, {records.RETIRED: True})
        return await self.open(job, None)

    async def _latest_generation(self) -> int:
        threads = await self.gateway.search({records.SCOPE: self.scope, records.SESSION: True})
        places = (self.place(thread.thread_id, thread.metadata) for thread in threads)
        return max((int(place.record.locator, 16) for place in places if place), default=0)

    async def _open(self, job: TaskContext, generation: int) -> Place:
        record = ThreadRecord(locator=f"{generation:0{keys.LOCATOR_CHARS}x}", conversation=self.name)
        thread_id = self.thread_id(job, record.locator)
        try:
            thread = await self.gateway.create_thread(thread_id, self.metadata(record))
        except HttpStatusError as error:
            if error.status == 500:
                error.then(f"If the thread {thread_id} is another DeerFlow user's, choose another session name")
            raise
        metadata = thread.metadata
        if records.SCOPE not in metadata:  # made by Synadia's channel, or in DeerFlow's UI
            record.made = False
            claim = self.metadata(record)
            await self.gateway.annotate(thread_id, claim)
            metadata |= claim
        if not (place := self.place(thread_id, metadata)):
            raise Forbidden(f"DeerFlow's thread {thread_id} belongs to another subject: choose another session name")
        return place
