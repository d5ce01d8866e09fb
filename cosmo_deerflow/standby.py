"""An election among the hosts of one address, for when they cannot serve it together. It needs no lock.

A host serves once it finds no rival that can. Two rivals that serve at once hear each other, and one stands down.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

log = logging.getLogger(__name__)

CHECK_EVERY_S = 1
# When a Gateway comes back, the rival that serves may learn of it a health check later than we do.
STUCK_CHECKS = 7


@dataclass(frozen=True, slots=True)
class Claim:
    """What a serving host says of itself. Hosts of one `group` serve together; one that names none is alone."""

    group: str | None
    since: float = 0  # a host of another make counts as the oldest
    can_work: bool = True
    draining: bool = False

    @property
    def rank(self) -> tuple[bool, float, str]:
        """The lowest wins."""
        return not self.can_work, self.since, self.group or ""


class JobHost(Protocol):
    """What keeps its jobs in a store. Its replicas are the hosts that have the same one."""

    async def identify_store(self) -> tuple[str, float]:
        """The store's id, and when it was made."""

    async def set_serving(self, is_serving: bool) -> None: ...


def why_standing_by(rival: Claim) -> str:
    if rival.group is None:
        return "it names no job store, as an earlier release does not"
    return f"it has another job store, {rival.group}. To serve beside it, give both the same job_store"


class Election:
    """`find` gives the claims of those who serve `address`, or None if it cannot tell. `why` words the log's line."""

    def __init__(
        self,
        address: str,
        own: Callable[[], Claim],
        find: Callable[[], Awaitable[Sequence[Claim] | None]],
        set_serving: Callable[[bool], Awaitable[None]],
        why: Callable[[Claim], str] = why_standing_by,
    ) -> None:
        self.is_serving = False
        self._address, self._own, self._find, self._set_serving, self._why = address, own, find, set_serving, why
        self._rival: Claim | None = None
        self._heard: dict[str | None, Claim] = {}
        self._news = asyncio.Event()

    async def begin(self) -> None:
        self._news = asyncio.Event()
        self.is_serving = await self._is_vacant(outwaited=True)
        await self._set_serving(self.is_serving)

    async def run(self) -> None:
        while True:
            if not self.is_serving:
                why = self._why(self._rival) if self._rival else "it is not known whether one does"
                log.info("standing by, since another host serves %s: %s", self._address, why)
                stuck = 0
                while not await self._is_vacant(outwaited=stuck >= STUCK_CHECKS):
                    stuck = stuck + 1 if self._rival and self._own().can_work > self._rival.can_work else 0
                    await asyncio.sleep(CHECK_EVERY_S)
                self.is_serving = True
                await self._set_serving(True)
            while not self._is_outranked():
                self._news.clear()
                await self._news.wait()
            self.is_serving = False
            await self._set_serving(False)

    def hear(self, claim: Claim) -> None:
        """A claim that comes while this host is about to serve counts too."""
        if claim.group != self._own().group:
            self._heard[claim.group] = claim
            self._news.set()

    def _is_outranked(self) -> bool:
        own, heard, self._heard = self._own(), self._heard.values(), {}
        self._rival = next((claim for claim in heard if claim.group != own.group and claim.rank < own.rank), None)
        return self._rival is not None

    async def _is_vacant(self, *, outwaited: bool) -> bool:
        self._heard.clear()
        claims, own = await self._find(), self._own()
        rivals = [claim for claim in claims or () if claim.group != own.group]
        self._rival = min(rivals, key=lambda claim: claim.rank, default=None)
        is_passed = (own.can_work and not rival.can_work and (rival.draining or outwaited) for rival in rivals)
        return claims is not None and all(is_passed)
