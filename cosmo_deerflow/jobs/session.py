"""A named session takes one prompt at a time. A question keeps its lock for the answer, `query_timeout_s` at most."""

import asyncio
from dataclasses import dataclass

from cosmo_deerflow.concurrency import Limiter, OnWait
from cosmo_deerflow.settings.common import HostSettings


@dataclass(frozen=True, slots=True)
class _Hold:
    """The lock, while it is kept for the answer to a question."""

    job_id: str
    trace_id: str
    expiry: asyncio.TimerHandle


class SessionLock:
    """Whoever has acquired it releases `limiter`."""

    def __init__(self, settings: HostSettings) -> None:
        self.limiter = Limiter(1, settings.max_queue, "turns of this session")
        self._hold_s = settings.query_timeout_s
        self._hold: _Hold | None = None

    async def acquire(self, answering: str | None, on_wait: OnWait, owner: str, size: int = 0) -> None:
        """`answering` is the job whose question this turn answers."""
        if self._hold and self._hold.job_id == answering:
            self._hold.expiry.cancel()
            self._hold = None
        else:
            await self.limiter.acquire(on_wait, owner=owner, size=size)

    def keep(self, job_id: str, trace_id: str) -> None:
        """Its holder calls this, to keep the lock for the answer to this job's question."""
        self.limiter.overdraw()
        self._hold = _Hold(job_id, trace_id, asyncio.get_running_loop().call_later(self._hold_s, self.drop, job_id))

    def drop(self, job_or_trace_id: str) -> None:
        """The question of this job, or on this trace, will get no answer."""
        if self._hold and job_or_trace_id in (self._hold.job_id, self._hold.trace_id):
            self._hold.expiry.cancel()
            self._hold = None
            self.limiter.release()
