"""Locks between replicas, held in the Gateway.

A claim is a thread with a derived id: the first metadata wins. Its holder renews it, so a dead host's
expires. Whoever finds it expired goes on to the next id of the series, since a delete could hit a new holder.
"""

import asyncio
import itertools
import secrets
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from typing import Literal

from cosmo_deerflow.concurrency import BackgroundTasks, NamedLocks
from cosmo_deerflow.errors import BridgeError, Unreachable
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.model import ids
from cosmo_deerflow.runs import records
from cosmo_deerflow.runs.accounts import Accounts
from cosmo_deerflow.runs.records import Metadata, Record

# A run can appear some seconds after the host that asked for it has died, and its claim must outlast that.
TTL_S = 12
LITTER_S = 3600
_OVERTAKEN = "cosmo_deerflow_overtaken"


class ClaimRecord(Record):
    """Who holds a claim, and until when."""

    v: Literal[1] = 1
    holder: str
    until: float


def bookkeeping(kind: str, record: Record) -> Metadata:
    """The metadata of a thread that is no conversation. 2.1's web UI does not list a sidecar."""
    return {records.KIND: kind, records.MAIN: record.dump(), "deerflow_sidecar": True}


def _thread_id(name: str, number: int = 0) -> str:
    return "cl-" + ids.digest("claim", name, str(number))


class Claim:
    """One claim that this host holds, or is trying to."""

    def __init__(self, gateway: Gateway, thread_id: str) -> None:
        self._gateway = gateway
        self._thread_id = thread_id
        self._holder = secrets.token_hex(8)
        self._until = 0.0
        self._is_lost = False

    async def take(self) -> ClaimRecord | None:
        """None if it is ours now, else the record of whoever has it."""
        ours = self._record()
        thread = await self._gateway.create_thread(self._thread_id, bookkeeping("claim", ours))
        held = records.read(ClaimRecord, thread.metadata) or ClaimRecord(holder="", until=0)
        if held.holder != self._holder:
            return held
        self._until = held.until
        return None

    async def overtake(self) -> bool:
        """For one that has expired. Each side writes before it reads, so a holder who was only slow either
        learns of this, or is seen to have renewed."""
        await self._gateway.annotate(self._thread_id, {_OVERTAKEN: True})
        thread = await self._gateway.touch(self._thread_id)
        held = records.read(ClaimRecord, thread.metadata) if thread else None
        return thread is not None and not (held and held.until > time.time())

    async def renew(self) -> None:
        ours, until = self._record(), self._until
        await self._gateway.annotate(self._thread_id, {records.MAIN: ours.dump()})
        if time.time() >= until:
            thread = await self._gateway.touch(self._thread_id)
            self._is_lost |= thread is None or _OVERTAKEN in thread.metadata
        self._until = max(self._until, ours.until)

    async def keep(self) -> None:
        while True:
            await asyncio.sleep(TTL_S / 4)
            with suppress(BridgeError):
                await self.renew()

    async def confirm(self) -> None:
        """To be called just before what must happen only once."""
        for _ in range(3):
            if self._until - time.time() < TTL_S * 0.6:
                await self.renew()
        if self._is_lost or time.time() >= self._until:
            raise Unreachable("DeerFlow answered too slowly, and nothing was started: send the request again")

    async def release(self) -> None:
        """One that may be lost stays: while it is there, whoever went on to the next id is not overtaken."""
        if time.time() < self._until and not self._is_lost:
            await self.delete()

    async def delete(self) -> None:
        with suppress(BridgeError):  # then it expires
            await self._gateway.delete_thread(self._thread_id)

    def _record(self) -> ClaimRecord:
        return ClaimRecord(holder=self._holder, until=time.time() + TTL_S)


class Claims:
    """The claims of one host, and its own sign of life."""

    def __init__(self, accounts: Accounts, tasks: BackgroundTasks) -> None:
        self.host = secrets.token_hex(8)
        self._accounts = accounts
        self._tasks = tasks
        self._locks = NamedLocks()
        self._presence: Claim | None = None

    @asynccontextmanager
    async def hold(self, name: str) -> AsyncIterator[Claim]:
        """Waits for it. A dead host's keeps others waiting for TTL_S at most."""
        async with self._locks[name]:
            claim = await self._take(name)
            keeping = self._tasks.spawn(claim.keep())
            try:
                yield claim
            finally:
                keeping.cancel()
                self._tasks.spawn(claim.release())

    async def stay_alive(self, started: Collection[float]) -> None:
        """Shows that this host lives while it follows jobs, which `started` then. Short ones need no sign."""
        while True:
            await asyncio.sleep(TTL_S / 4)
            with suppress(BridgeError):
                await self.show_alive(min(started, default=time.time()) < time.time() - TTL_S / 4)

    async def show_alive(self, has_jobs: bool) -> None:
        if self._presence and has_jobs:
            await self._presence.renew()
        elif has_jobs:
            presence = Claim(self._accounts.service, _thread_id(self.host))
            if await presence.take():  # our own, which could not be deleted
                await presence.renew()
            self._presence = presence
        elif self._presence:
            presence, self._presence = self._presence, None
            await presence.delete()

    async def is_alive(self, host: str) -> bool:
        thread = await self._accounts.service.thread(_thread_id(host))
        record = records.read(ClaimRecord, thread.metadata) if thread else None
        return record is not None and record.until > time.time()

    async def clear_litter(self) -> None:
        """Deletes what dead hosts left."""
        service = self._accounts.service
        for thread in await service.search({records.KIND: "claim"}):
            if thread.updated_at.timestamp() < time.time() - LITTER_S:
                await service.delete_thread(thread.thread_id)

    async def _take(self, name: str) -> Claim:
        for tries in itertools.count():
            for number in itertools.count():
                claim = Claim(self._accounts.service, _thread_id(name, number))
                if (held := await claim.take()) is None:
                    return claim
                if held.until > time.time() or not await claim.overtake():
                    break
            await asyncio.sleep(min(0.02 * 2 ** min(tries, 9), TTL_S / 24))
        raise AssertionError
