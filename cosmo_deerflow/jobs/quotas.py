"""Admission: a slot of this host, within a named caller's `max_runs` and `daily_tokens` on all hosts."""

import asyncio
import time
from collections import defaultdict
from contextlib import AsyncExitStack, suppress

from cosmo_deerflow.concurrency import Limiter, OnWait, draining
from cosmo_deerflow.errors import BudgetExceeded
from cosmo_deerflow.model.requests import Caller
from cosmo_deerflow.runs import records
from cosmo_deerflow.runs.records import JobRecord, Metadata
from cosmo_deerflow.runs.runtime import Runtime, turn_of
from cosmo_deerflow.runs.store import Store, owner_flag

DAY_S = 86400
POLL_S = 1
FIRST_PAGE = 200


class Quotas:
    """The limits of one scope's callers. Their use is read from the job records, which all replicas write."""

    def __init__(self, runtime: Runtime, store: Store) -> None:
        self._runtime = runtime
        self._store = store
        self._gates: defaultdict[str, Limiter] = defaultdict(lambda: Limiter(1, runtime.settings.max_queue, "starts"))
        self._tokens: dict[str, dict[str, int]] = {}  # today's, by sender and job
        self._ended = asyncio.Event()

    async def admit(
        self,
        caller: Caller,
        running: AsyncExitStack,
        starting: AsyncExitStack,
        on_wait: OnWait | None,
        size: int | None,
    ) -> bool:
        """Puts a slot on `running`, and on `starting` what must be held until the job is stored as running.

        With no `on_wait` it does not wait, and is False if it would have to.
        """
        limiter, named = self._runtime.limiter, self._runtime.accounts.named(caller.sender)
        most = named.max_runs if named else None
        await self.check_tokens(caller)
        if most:  # one start at a time, so that each sees the one before it
            gate = self._gates[caller.sender]
            if on_wait is None and gate.taken:
                return False
            await gate.acquire(on_wait, size=size)
            starting.callback(gate.release)
        while True:
            if most and await self._running(caller) >= most:
                if on_wait is None:
                    return False
                await self._pause(on_wait)
                continue
            if limiter.try_acquire(turn_of(caller)):
                break
            if on_wait is None:
                return False
            await limiter.acquire(on_wait, owner=turn_of(caller), size=size)
            with_slot = AsyncExitStack()
            async with with_slot:
                with_slot.callback(limiter.release)
                if not (most and await self._running(caller) >= most):
                    with_slot.pop_all()
                    break
        running.callback(limiter.release)
        return True

    async def check_tokens(self, caller: Caller) -> None:
        named = self._runtime.accounts.named(caller.sender)
        if not (named and named.daily_tokens):
            return
        midnight, limit = time.time() // DAY_S * DAY_S, FIRST_PAGE
        while True:
            entries = await self._store.index(_of(caller), limit)
            if len(entries) < limit or entries[limit - 1].updated < midnight:
                break
            limit *= 8
        known = self._tokens.get(caller.sender, {})
        self._tokens[caller.sender] = {
            job.id: max(job.total_usage.total_tokens, known.get(job.id, 0))
            for entry in entries
            for job in records.jobs(entry.metadata)
            if job.sender == caller.sender and (job.updated >= midnight or job.state == "running")
        }
        if error := self._over(caller.sender):
            raise error

    def spend(self, job: JobRecord) -> BudgetExceeded | None:
        """Notes a job's tokens so far. Gives the error if its budget or its caller's is used up."""
        tokens = job.total_usage.total_tokens
        if job.sender in self._tokens:
            self._tokens[job.sender][job.id] = tokens
        if job.budget is not None and tokens > job.budget:
            return BudgetExceeded(f"The job has used {tokens} tokens, past its token_budget of {job.budget}")
        return self._over(job.sender)

    def job_ended(self) -> None:
        self._ended.set()
        self._ended = asyncio.Event()

    def _over(self, sender: str) -> BudgetExceeded | None:
        named, used = self._runtime.accounts.named(sender), sum(self._tokens.get(sender, {}).values())
        if not (named and named.daily_tokens and used >= named.daily_tokens):
            return None
        return BudgetExceeded(
            f"You have used {used} tokens today, and your daily_tokens are {named.daily_tokens}: wait for 00:00 UTC, "
            f"or ask the operator to raise them for the key {sender}"
        )

    async def _running(self, caller: Caller) -> int:
        entries = await self._store.index(_of(caller) | {records.OPEN: True})
        jobs = (job for entry in entries for job in records.jobs(entry.metadata))
        return sum(job.state == "running" and job.sender == caller.sender for job in jobs)

    async def _pause(self, on_wait: OnWait) -> None:
        over: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        over.set_result(True)
        await on_wait(over)
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_S):
                await self._ended.wait()
        if self._runtime.in_flight.draining:
            raise draining()


def _of(caller: Caller) -> Metadata:
    return {owner_flag(caller.sender, caller.anonymous): True}
