"""Housekeeping that outlives any one host: adopting jobs, overdue runs, pending erasures and old threads."""

import asyncio
import itertools
import logging
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import partial

from cosmo_deerflow.concurrency import Shutdown
from cosmo_deerflow.errors import BridgeError
from cosmo_deerflow.gateway.launch import cancel_run
from cosmo_deerflow.jobs.execution import JobExecution
from cosmo_deerflow.jobs.lookup import current_run
from cosmo_deerflow.jobs.queue import JobQueue
from cosmo_deerflow.jobs.scope import Scope
from cosmo_deerflow.runs import claims, memory, records
from cosmo_deerflow.runs import run as runs
from cosmo_deerflow.runs.records import JobRecord
from cosmo_deerflow.runs.store import IndexEntry

log = logging.getLogger(__name__)

SWEEP_S = 4
OVERDUE_EVERY = 4  # sweeps
TIDY_EVERY_S = 600
OVERDUE_MARGIN_S = 2  # the run's own host gets the first chance, and reports the timeout as such
DAY_S = 86400


@contextmanager
def _apart(thread_id: str) -> Iterator[None]:
    """One thread's trouble must not shield the others."""
    try:
        yield
    except BridgeError as error:
        log.warning("thread %s: %s", thread_id, error.cause)


class Sweeper:
    """The housekeeper of one scope. Every replica has one."""

    def __init__(self, scope: Scope, queue: JobQueue | None) -> None:
        self._scope = scope
        self._runtime = scope.runtime
        self._queue = queue
        # A Gateway that was away makes every host look dead for a moment, so we act on a second look.
        self._suspects: set[tuple[str, float]] = set()
        self._adopting: set[str] = set()

    async def run(self) -> None:
        max_age_s = (self._scope.settings.delete_threads_after_days or 0) * DAY_S
        tidy_s = min(TIDY_EVERY_S, max_age_s / 2 or TIDY_EVERY_S)
        tidy_at, failing = time.monotonic() + min(tidy_s, 60), False
        for number in itertools.count(1):
            await asyncio.sleep(min(SWEEP_S, max(tidy_s, 0.5)))
            try:
                await self._runtime.accounts.prove()
                await self.sweep()
                if self._runtime.accounts.uses_token:
                    await self._erase_again()
                if number % OVERDUE_EVERY == 0 and self._runtime.accounts.uses_login:
                    await self.cancel_overdue()
                if time.monotonic() >= tidy_at:
                    tidy_at = time.monotonic() + tidy_s
                    await self.tidy(max_age_s)
                failing = False
            except BridgeError as error:
                if not failing:
                    log.warning("cannot check on other hosts' jobs: %s", error.cause)
                failing, self._suspects = True, set()
            except Exception:  # the outer edge of a task that must go on
                log.exception("a sweep failed")

    async def sweep(self) -> None:
        owned, suspects = dict(self._scope.owned), set()
        stored: dict[str, JobRecord] = {}
        alive: dict[str, bool] = {}
        for entry in await self._scope.store.index({records.OPEN: True}):
            with _apart(entry.thread_id):
                running = [job for job in records.jobs(entry.metadata) if job.state == "running"]
                stored |= {job.id: job for job in running}
                if not running:
                    suspects.add(mark := (entry.thread_id, entry.updated))
                    if mark in self._suspects:
                        await self._close_flag(entry)
                for job in running:
                    is_ours = job.id in owned or job.id in self._scope.owned or job.id in self._adopting
                    if not is_ours and await self._is_orphan(job, alive):
                        suspects.add(mark := (job.id, job.updated))
                        if job.host is None or mark in self._suspects:
                            self._adopting.add(job.id)
                            self._runtime.tasks.spawn(self._adopt(entry, job))
        self._suspects = suspects
        for job_id, execution in owned.items():
            with _apart(execution.conversation.thread_id):
                await execution.reconcile(stored.get(job_id))

    async def cancel_overdue(self) -> None:
        """Runs that no job record accounts for, as one that appeared after its start was given up."""
        for entry in await self._scope.store.of_user(None, {}, status="running"):
            with _apart(entry.thread_id):
                if entry.metadata.get(records.OPEN):
                    continue
                conversation = self._scope.store.known(entry.user, entry.thread_id, entry.metadata)
                run = conversation and await runs.latest_run(conversation)
                if (
                    conversation
                    and run
                    and run.info.active
                    and 0 < run.record.deadline < time.time() - OVERDUE_MARGIN_S
                ):
                    await cancel_run(conversation.gateway, entry.thread_id, run.id)
                    log.info("cancelled overdue run=%s thread=%s", run.id, entry.thread_id)

    async def tidy(self, max_age_s: float) -> None:
        await self._runtime.claims.clear_litter()
        for entry in await self._scope.store.index({}) if max_age_s else []:
            with _apart(entry.thread_id):
                if entry.updated < time.time() - max_age_s:
                    await self._delete(entry)
        if self._queue:
            await self._queue.tidy()

    async def _erase_again(self) -> None:
        for note in await memory.erase_notes(self._runtime.accounts):
            with _apart(note.thread_id):
                await memory.erase_again(self._runtime.accounts, note)

    async def _is_orphan(self, job: JobRecord, alive: dict[str, bool]) -> bool:
        if job.host in (None, self._runtime.claims.host):
            return True
        if job.updated > time.time() - claims.TTL_S:
            return False
        if (host := str(job.host)) not in alive:
            alive[host] = await self._runtime.claims.is_alive(host)
        return not alive[host]

    async def _adopt(self, entry: IndexEntry, seen: JobRecord) -> None:
        scope, limiter, starting = self._scope, self._runtime.limiter, AsyncExitStack()
        try:
            with suppress(BridgeError):  # a run's own error is in its log line; after any other, we try again
                async with self._runtime.in_flight.limited(None, Shutdown.FAREWELL_OVER), starting:
                    if not (conversation := await scope.store.read(entry.user, entry.thread_id)):
                        await scope.store.delete(entry)
                        return
                    await starting.enter_async_context(scope.claim(conversation.record.locator))
                    await scope.store.refresh(conversation)
                    job = records.job(conversation.metadata, seen.id)
                    if not (job and job.state == "running" and job.host == seen.host and job.id not in scope.owned):
                        await scope.store.mirror(conversation, records.JOB_PREFIX + seen.id)
                    elif run := await current_run(conversation, job):
                        limiter.overdraw()
                        try:
                            await JobExecution(scope, conversation, job).adopt(
                                run, partial(self._adopted, job, starting)
                            )
                        finally:
                            limiter.release()
                    else:
                        await scope.states.undo(conversation, job)
        finally:
            self._adopting.discard(seen.id)

    async def _adopted(self, job: JobRecord, starting: AsyncExitStack) -> None:
        await starting.aclose()
        log.info("adopted job=%s run=%s", job.id, job.run_id)

    async def _close_flag(self, entry: IndexEntry) -> None:
        if not (conversation := await self._scope.store.read(entry.user, entry.thread_id)):
            await self._scope.store.delete(entry)
        elif running := [job.id for job in records.jobs(conversation.metadata) if job.state == "running"]:
            await self._scope.store.mirror(conversation, *(records.JOB_PREFIX + job_id for job_id in running))
        else:
            await self._scope.states.close_flag(conversation)

    async def _delete(self, entry: IndexEntry) -> None:
        accounts, store = self._runtime.accounts, self._scope.store
        if conversation := await store.read(entry.user, entry.thread_id):
            is_going = any(job.state in ("queued", "running") for job in records.jobs(conversation.metadata))
            # 2.0 deletes a thread even under a run.
            if (
                is_going
                or not conversation.record.made
                or ((run := await runs.latest_run(conversation)) and run.info.active)
            ):
                return
            if entry.user and entry.user == accounts.conversation_user(store.scope, conversation.record.locator):
                await memory.erase(accounts, entry.user)
        await store.delete(entry)
        log.info("deleted idle thread=%s", entry.thread_id)
