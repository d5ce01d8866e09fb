"""Admission: a slot of this host, within a named caller's `max_runs` and `daily_tokens` on all hosts."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress

from cosmo_deerflow.concurrency import Limiter, OnWait
from cosmo_deerflow.errors import BudgetExceeded
from cosmo_deerflow.jobs.leases import Lease
from cosmo_deerflow.model.jobs import Job
from cosmo_deerflow.model.requests import Caller
from cosmo_deerflow.settings.common import NamedCaller
from cosmo_deerflow.store.jobs import JobStore, NoRoom
from cosmo_deerflow.usage import Usage

POLL_S = 0.25
RUNS_WITH_DAILY_TOKENS = 4  # each running job can pass the limit by one model call


class Quotas:
    """The limits of one scope's callers. `named` gives a sender's `[callers]` table."""

    def __init__(
        self, store: JobStore, limiter: Limiter, named: Callable[[str], NamedCaller | None], max_queue: int
    ) -> None:
        self._store = store
        self._limiter = limiter
        self._named = named
        self._gates: defaultdict[str, Limiter] = defaultdict(lambda: Limiter(1, max_queue, "starts"))

    def max_runs(self, caller: Caller) -> int | None:
        named = self._named(caller.sender)
        return (named.max_runs or (RUNS_WITH_DAILY_TOKENS if named.daily_tokens else None)) if named else None

    def counts_tokens(self, caller: Caller) -> bool:
        return bool((named := self._named(caller.sender)) and named.daily_tokens)

    async def admit(
        self,
        caller: Caller,
        lease: Lease,
        begin: Callable[[], Awaitable[None]],
        on_wait: OnWait | None,
        size: int | None,
    ) -> bool:
        """Gives `lease` a slot, and has `begin` store its job as running. With no `on_wait` it does not wait,
        and is False if it would have to. The store has the last word on `max_runs`, by NoRoom from `begin`."""

        async def with_slot() -> bool:
            if on_wait:
                await self._limiter.acquire(on_wait, owner=caller.label, size=size)
            elif not self._limiter.try_acquire(caller.label):
                return False
            try:
                await begin()
            except BaseException:
                self._limiter.release()
                raise
            lease.slot = self._limiter
            return True

        if not (most := self.max_runs(caller)):
            return await with_slot()
        if (gate := self._gates[caller.sender]).taken and on_wait is None:
            return False
        async with gate.hold(on_wait, size=size):  # the caller's jobs start in the order in which they came
            while True:
                if (await self._store.standing(caller))[0] < most:
                    with suppress(NoRoom):
                        return await with_slot()
                if on_wait is None:
                    return False
                self._limiter.check_open()
                await on_wait(None)
                await asyncio.sleep(POLL_S)

    async def check_tokens(self, caller: Caller) -> None:
        named = self._named(caller.sender)
        if named and named.daily_tokens and (used := (await self._store.standing(caller))[1]) >= named.daily_tokens:
            raise BudgetExceeded(
                f"You have used {used} tokens today, and your daily_tokens are {named.daily_tokens}: wait for "
                f"00:00 UTC, or ask the operator to raise them for the key {named.key}"
            )


def check_budget(job: Job, used: Usage) -> None:
    if job.run.budget is not None and used.total_tokens > job.run.budget:
        tokens = f"an estimated {used.total_tokens}" if used.estimated_tokens else used.total_tokens
        raise BudgetExceeded(f"The job has used {tokens} tokens, past its token_budget of {job.run.budget}")
