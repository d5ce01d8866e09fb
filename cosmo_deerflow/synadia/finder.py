"""Finds the agent at an address, and finds it again when what was found may be out of date."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from nats.aio.client import Client
from synadia_ai.agents import SenderSigner

from cosmo_deerflow.concurrency import SharedCall
from cosmo_deerflow.errors import Unreachable
from cosmo_deerflow.synadia.remote import NoAgent, RemoteAgent

R = TypeVar("R")

KEEP_S = 60.0  # replicas come and go, and their limits may change
LOOK_AGAIN_S = 0.5


class AgentFinder:
    """The search for the agent at `address`, whose result is used for `keep_s`.

    Calls that come together share one search and its failure: every agent on NATS answers each search, so a burst
    of them would time out. `signer` is called once `connect` has returned, and `grace_s` is as for RemoteAgent.

    A `pinned` finder stays with the first agent that it finds, although `address` may later match others. If that
    agent misses a later search, the finder still gives it, and the request itself shows whether it is gone.
    """

    def __init__(
        self,
        connect: Callable[[], Awaitable[Client]],
        address: str,
        *,
        grace_s: float,
        signer: Callable[[], SenderSigner | None] = lambda: None,
        keep_s: float = KEEP_S,
        pinned: bool = False,
    ) -> None:
        self.known: RemoteAgent | None = None
        self._connect = connect
        self._address = address
        self._grace_s = grace_s
        self._signer = signer
        self._keep_s = keep_s
        self._is_pinned = pinned
        self._kept_until = 0.0
        self._shared_search = SharedCall(self._search)

    async def find(self) -> RemoteAgent:
        """Searches anew. Raises NoAgent if none answers at the address, and BadInput if several do."""
        return await self._shared_search()

    async def agent(self) -> RemoteAgent:
        """The agent that was found lately, or else the result of a new search."""
        return self._recent() or await self.find()

    async def call(self, work: Callable[[RemoteAgent], Awaitable[R]], *, patience_s: float = 0) -> R:
        """Gives the agent to `work`, which is repeated after a NoAgent, since nothing was started then.

        An agent from an earlier search is looked for again at once, as it may be back under another name. One that
        a new search does not reach is looked for until `patience_s` has passed.
        """
        until = time.monotonic() + patience_s
        while True:
            recent = self._recent()
            try:
                return await work(recent or await self.find())
            except NoAgent:
                self.forget()
                if recent is None:
                    if time.monotonic() >= until:
                        raise
                    await asyncio.sleep(LOOK_AGAIN_S)

    def forget(self) -> None:
        self.known = None

    async def aclose(self) -> None:
        """Ends a search that is under way, and forgets the agent. The finder can be used again."""
        self.forget()
        await self._shared_search.cancel()

    def _recent(self) -> RemoteAgent | None:
        return self.known if time.monotonic() < self._kept_until else None

    async def _search(self) -> RemoteAgent:
        nc = await self._connect()
        pinned = self.known if self._is_pinned else None
        address = pinned.address if pinned else self._address
        try:
            found = await RemoteAgent.find(nc, address, self._grace_s, self._signer())
        except Unreachable:
            if pinned is None:
                raise
            found = pinned
        self.known, self._kept_until = found, time.monotonic() + self._keep_s
        return found
