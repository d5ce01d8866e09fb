"""Takes jobs from the durable queue.

Every replica reads every message, and serves callers in turn as it has room. JetStream has no fencing, so
the conversation's claim and the job's record decide who starts a job.
"""

import asyncio
import logging
import time
from collections import deque
from contextlib import AsyncExitStack, suppress

from nats import errors as nats_errors
from nats.aio.msg import Msg

from cosmo_deerflow.concurrency import BackgroundTasks, Shutdown
from cosmo_deerflow.errors import BridgeError, BudgetExceeded, Overloaded, RunCancelled
from cosmo_deerflow.jobs.execution import Hook, JobExecution
from cosmo_deerflow.jobs.lookup import current_run, find_by_id
from cosmo_deerflow.jobs.queue import JobQueue, WaitingRecord, prompt_deleted
from cosmo_deerflow.jobs.scope import Scope
from cosmo_deerflow.jobs.turns import Turn
from cosmo_deerflow.model import ids
from cosmo_deerflow.runs import records
from cosmo_deerflow.runs import run as runs
from cosmo_deerflow.runs.claims import Claim
from cosmo_deerflow.runs.runtime import turn_of

log = logging.getLogger(__name__)

POLL_S = 2
# A killed NATS can lose messages, or its whole stream, so the Gateway is asked too: sooner by an idle host.
IDLE_CHECK_S, BUSY_CHECK_S = 10, 120


async def _wait(_: object) -> None:
    pass


class QueueWorker:
    """This host's reader of one scope's queue."""

    def __init__(self, scope: Scope, queue: JobQueue) -> None:
        self._scope = scope
        self._runtime = scope.runtime
        self._queue = queue
        self._lines: dict[str, deque[tuple[int | None, WaitingRecord]]] = {}  # by caller, with their messages
        self._arrived = asyncio.Event()

    async def run(self) -> None:
        """Reads new messages, and keeps a task for each caller that has any."""

        async def note(_: Msg) -> None:
            self._arrived.set()

        queue, workers, sequence, checked_at = self._queue, BackgroundTasks(), 1, time.monotonic()
        subscription = await (await queue.nats()).subscribe(queue.subject, cb=note)
        try:
            while True:
                self._arrived = asyncio.Event()
                with suppress(BridgeError):
                    await self._runtime.accounts.prove()
                    while message := await queue.stream.read(queue.subject, sequence):
                        await self._line_up(*message, workers)
                        sequence = message[0] + 1
                if time.monotonic() - checked_at > (BUSY_CHECK_S if self._lines else IDLE_CHECK_S):
                    sequence, checked_at = 1, time.monotonic()
                    with suppress(BridgeError):
                        await self._line_up_lost(workers)
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL_S):
                        await self._arrived.wait()
        finally:
            await workers.close()
            self._lines.clear()
            queue.sequences.clear()
            with suppress(nats_errors.Error):
                await subscription.unsubscribe()

    async def _line_up(self, sequence: int, data: bytes, workers: BackgroundTasks) -> None:
        job_id = data.decode(errors="replace")
        if self._queue.sequences.get(job_id) == sequence:
            return
        if not (record := await self._queue.find(job_id)):
            if ids.is_job_id(job_id) and (found := await find_by_id(self._scope, job_id)):
                await self._queue.end_if_lost(found.conversation, job_id)
            await self._queue.stream.delete(sequence)
            return
        self._queue.sequences[job_id] = sequence
        self._append(sequence, record, workers)

    async def _line_up_lost(self, workers: BackgroundTasks) -> None:
        waiting = await self._queue.waiting()
        lined_up = {record.job for line in self._lines.values() for _, record in line}
        for record in waiting:
            if record.job not in lined_up:
                self._append(None, record, workers)

    def _append(self, sequence: int | None, record: WaitingRecord, workers: BackgroundTasks) -> None:
        if (owner := turn_of(record.caller)) not in self._lines:
            self._lines[owner] = deque()
            workers.spawn(self._serve(owner))
        self._lines[owner].append((sequence, record))

    async def _serve(self, owner: str) -> None:
        line = self._lines[owner]
        while line:
            sequence, record = line[0]
            has_left: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
            self._runtime.tasks.spawn(self._take(record, has_left))
            if await asyncio.shield(has_left):
                line.popleft()
                self._queue.sequences.pop(record.job, None)
                if sequence:
                    with suppress(BridgeError):
                        await self._queue.stream.delete(sequence)
            else:
                line.rotate(-1)
                await asyncio.sleep(POLL_S)
        del self._lines[owner]

    async def _take(self, record: WaitingRecord, has_left: asyncio.Future[bool]) -> None:
        """Runs the job if it still waits. `has_left` says, as soon as that is known, whether it left the queue."""
        running, starting = AsyncExitStack(), AsyncExitStack()

        async def leave() -> None:
            self._queue.sequences.pop(record.job, None)
            with suppress(BridgeError):  # then it is lined up again, and found to have started
                await self._queue.remove(record.job)
            await starting.aclose()
            has_left.set_result(True)

        try:
            async with running, starting:
                with suppress(BudgetExceeded):  # it is checked again below
                    await self._scope.quotas.admit(record.caller, running, starting, _wait, None)
                async with self._runtime.in_flight.limited(None, Shutdown.FAREWELL_OVER):
                    if await self._queue.find(record.job):
                        claim = await starting.enter_async_context(self._scope.claim(record.locator))
                        await self._start(record, claim, leave)
                    else:
                        conversation = await self._scope.store.read(record.user, record.thread_id)
                        await self._queue.end_if_lost(conversation, record.job)
                        has_left.set_result(True)
        except BridgeError as error:
            if not (has_left.done() or isinstance(error, Overloaded)):
                log.warning("the queued job %s did not start: %s", record.job, error.cause)
        finally:
            if not has_left.done():
                has_left.set_result(False)

    async def _start(self, record: WaitingRecord, claim: Claim, leave: Hook) -> None:
        scope = self._scope
        conversation = await scope.store.read(record.user, record.thread_id)
        job = records.job(conversation.metadata, record.job) if conversation else None
        if not (conversation and job and job.state == "queued"):
            await leave()
            return
        execution = JobExecution(scope, conversation, job, is_detached=True)
        if run := await current_run(conversation, job):  # its host died as it started
            await execution.adopt(run, leave)
            return
        try:
            await scope.quotas.check_tokens(record.caller)
            if not (prompt := await self._queue.prompt(job.id)):
                raise prompt_deleted()
        except (BudgetExceeded, RunCancelled) as error:
            await scope.states.change(conversation, job, error)
            await leave()
            return
        execution.leave()
        await execution.start(Turn(job, prompt, await runs.latest_run(conversation), {}), time.time(), claim, leave)
