"""The durable queue of detached jobs.

A job's prompt waits in a thread of the service user, and its message holds only its id. Every replica
reads every message, and takes callers in turn as it has room. JetStream has no fencing, so the
conversation's claim and the job's record decide who starts it.
"""

import asyncio
import io
import logging
import time
from collections import Counter, deque
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Literal

import msgspec
from nats.aio.msg import Msg
from nats.js.api import DiscardPolicy, StreamConfig

from cosmo_deerflow.bus.streams import Connect, Stream
from cosmo_deerflow.concurrency import BackgroundTasks, Shutdown
from cosmo_deerflow.errors import BridgeError, BudgetExceeded, GatewayError, Overloaded, RunCancelled, TimedOut
from cosmo_deerflow.jobs.execution import Hook, JobExecution
from cosmo_deerflow.jobs.lookup import current_run
from cosmo_deerflow.jobs.scope import Scope
from cosmo_deerflow.jobs.turns import Turn
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.requests import Caller
from cosmo_deerflow.runs import records
from cosmo_deerflow.runs import run as runs
from cosmo_deerflow.runs.claims import Claim, bookkeeping
from cosmo_deerflow.runs.records import JobRecord, Record
from cosmo_deerflow.runs.run import Prompt
from cosmo_deerflow.runs.runtime import turn_of
from cosmo_deerflow.runs.store import Conversation

log = logging.getLogger(__name__)

MAX_JOBS = 10_000
MAX_BYTES = 4 << 30  # of prompts and files
MAX_AGE_S = 7 * 86400
POLL_S = 2
REREAD_S = 300
_PROMPT = "prompt.json"


class WaitingRecord(Record):
    """A queued job: whose it is, where it runs, and what it holds."""

    v: Literal[1] = 1
    job: str
    user: str | None
    thread_id: str
    locator: str
    sender: str
    anonymous: bool
    size: int
    since: float

    @property
    def caller(self) -> Caller:
        return Caller(self.sender, self.anonymous)


@dataclass(frozen=True, slots=True)
class _Waiting:
    """A message of the queue, with the record that it stands for."""

    sequence: int
    record: WaitingRecord


class JobQueue:
    """One scope's part of the stream `job_queue`."""

    def __init__(self, scope: Scope, nats: Connect, name: str) -> None:
        self._scope = scope
        self._nats = nats
        self._runtime = scope.runtime
        self._subject = f"deerflow.queue.{name}.{ids.digest('queue', scope.name, chars=16)}"
        # Messages outlive their jobs, whose end by age is ours to record.
        config = StreamConfig(name, subjects=[f"deerflow.queue.{name}.*"], max_age=2 * MAX_AGE_S)
        config.max_msgs, config.max_msg_size, config.discard = 10 * MAX_JOBS, 256, DiscardPolicy.NEW
        self.stream = Stream(nats, config)
        self._lines: dict[str, deque[_Waiting]] = {}  # by caller
        self._known: dict[str, _Waiting] = {}  # by job
        self._arrived = asyncio.Event()

    async def add(self, conversation: Conversation, turn: Turn, claim: Claim | None) -> None:
        """The job exists once its record is stored, which comes last: until then the claim keeps replicas off."""
        job, service, data = turn.job, self._runtime.accounts.service, msgspec.json.encode(turn.prompt)
        record = WaitingRecord(
            job=job.id,
            user=conversation.user,
            thread_id=conversation.thread_id,
            locator=conversation.record.locator,
            sender=job.sender,
            anonymous=job.anonymous,
            size=len(data) + sum(upload.size for upload in turn.prompt.uploads),
            since=time.time(),
        )
        await self._check_room(record)
        async with AsyncExitStack() as stack:
            claim = claim or await stack.enter_async_context(self._scope.claim(record.locator))
            thread_id, metadata = self._thread_id(job.id), bookkeeping(self._subject, record)
            if (await service.create_thread(thread_id, metadata)).metadata.get(records.MAIN) != record.dump():
                await service.annotate(thread_id, metadata)  # left by a host that died while it queued this job
            await service.upload(thread_id, {_PROMPT: io.BytesIO(data)})
            await self.stream.publish(self._subject, job.id.encode())
            await claim.confirm()
            job.one_handle, job.host = True, None
            await self._scope.states.change(conversation, job, "queued", turn.notes)

    async def remove(self, job_id: str) -> None:
        await self._runtime.accounts.service.delete_thread(self._thread_id(job_id))
        if job_id not in self._known:
            with suppress(BridgeError):
                await self._find_sequence(job_id)
        if waiting := self._known.pop(job_id, None):
            with suppress(BridgeError):  # then the next reader deletes it
                await self.stream.delete(waiting.sequence)

    async def run(self) -> None:
        """Reads new messages, and keeps a task for each caller that has any."""

        async def note(_: Msg) -> None:
            self._arrived.set()

        workers, sequence, read_at = BackgroundTasks(), 1, time.monotonic()
        subscription = await (await self._nats()).subscribe(self._subject, cb=note)
        try:
            while True:
                self._arrived.clear()
                if time.monotonic() - read_at > REREAD_S:  # the stream may have been made anew
                    sequence, read_at = 1, time.monotonic()
                with suppress(BridgeError):
                    await self._runtime.accounts.prove()
                    while message := await self.stream.read(self._subject, sequence):
                        await self._line_up(*message, workers)
                        sequence = message[0] + 1
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._arrived.wait(), POLL_S)
        finally:
            await workers.close()
            self._lines.clear()
            self._known.clear()
            with suppress(Exception):
                await subscription.unsubscribe()

    async def tidy(self) -> None:
        """Ends the jobs that have waited too long, and queues again those whose message was lost."""
        for record in await self._waiting():
            if record.since < time.time() - MAX_AGE_S:
                await self._end(
                    record, TimedOut(f"The job waited in the queue for more than {MAX_AGE_S / 86400:g} days")
                )
            elif record.since < time.time() - REREAD_S and record.job not in self._known:
                await self.stream.publish(self._subject, record.job.encode())

    async def _line_up(self, sequence: int, data: bytes, workers: BackgroundTasks) -> None:
        job_id = data.decode(errors="replace")
        if (known := self._known.get(job_id)) and known.sequence == sequence:
            return
        thread = await self._runtime.accounts.service.thread(self._thread_id(job_id)) if ids.is_job_id(job_id) else None
        try:
            record = thread and records.read(WaitingRecord, thread.metadata)
        except GatewayError:  # a later release's, which one of its hosts will take
            return
        if not record:
            await self.stream.delete(sequence)
            return
        self._known[job_id] = waiting = _Waiting(sequence, record)
        if (owner := turn_of(record.caller)) not in self._lines:
            self._lines[owner] = deque()
            workers.spawn(self._work(owner))
        self._lines[owner].append(waiting)

    async def _find_sequence(self, job_id: str) -> None:
        sequence = max((waiting.sequence for waiting in self._known.values()), default=0)
        while message := await self.stream.read(self._subject, sequence + 1):
            if (sequence := message[0]) and message[1] == job_id.encode():
                await self.stream.delete(sequence)

    async def _work(self, owner: str) -> None:
        line = self._lines[owner]
        try:
            while line:
                started: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
                self._runtime.tasks.spawn(self._take(line[0], started))
                if await started:
                    line.popleft()
                else:
                    line.rotate(-1)
                    await asyncio.sleep(POLL_S)
        finally:
            del self._lines[owner]

    async def _take(self, waiting: _Waiting, done: asyncio.Future[bool]) -> None:
        """Runs the job if it still waits. `done` says, as soon as that is known, whether it has left the queue."""
        record, scope = waiting.record, self._scope
        running, starting = AsyncExitStack(), AsyncExitStack()

        async def leave() -> None:
            if self._known.get(record.job) is waiting:
                del self._known[record.job]
            await self._runtime.accounts.service.delete_thread(self._thread_id(record.job))
            await starting.aclose()
            if not done.done():
                done.set_result(True)
            await self.stream.delete(waiting.sequence)

        async def started() -> None:
            with suppress(BridgeError):
                await leave()

        async def wait(_: object) -> None:
            pass

        try:
            async with running, starting:
                overspent = None
                try:
                    await scope.quotas.admit(record.caller, running, starting, wait, None)
                    await scope.quotas.check_tokens(record.caller)
                except BudgetExceeded as error:
                    overspent = error
                async with self._runtime.in_flight.limited(None, Shutdown.FAREWELL_OVER):
                    claim = await starting.enter_async_context(scope.claim(record.locator))
                    conversation = await scope.store.read(record.user, record.thread_id)
                    job = conversation and records.job(conversation.metadata, record.job)
                    if not (conversation and job and job.state == "queued"):
                        await leave()
                    elif run := await current_run(conversation, job):  # its host died as it started
                        await JobExecution(scope, conversation, job).adopt(run, started)
                    elif overspent:
                        await scope.states.change(conversation, job, overspent)
                        await leave()
                    else:
                        await self._start(conversation, job, claim, started)
        except BridgeError as error:
            if not (done.done() or isinstance(error, Overloaded)):
                log.warning("the queued job %s did not start: %s", record.job, error.cause)
        finally:
            if not done.done():
                done.set_result(False)

    async def _start(self, conversation: Conversation, job: JobRecord, claim: Claim, started: Hook) -> None:
        path = f"/mnt/user-data/uploads/{_PROMPT}"
        piece = await self._runtime.accounts.service.download(self._thread_id(job.id), path, 0, MAX_BYTES)
        if piece is None:
            await self._scope.states.change(conversation, job, RunCancelled("The job's prompt was deleted in DeerFlow"))
            return
        turn = Turn(job, msgspec.json.decode(piece.data, type=Prompt), await runs.latest_run(conversation), {})
        execution = JobExecution(self._scope, conversation, job)
        execution.is_detached = True
        execution.leave()
        await execution.start(turn, time.time(), claim, started)

    async def _end(self, record: WaitingRecord, error: BridgeError) -> None:
        async with self._scope.claim(record.locator):
            conversation = await self._scope.store.read(record.user, record.thread_id)
            job = conversation and records.job(conversation.metadata, record.job)
            if conversation and job and job.state == "queued" and not await current_run(conversation, job):
                await self._scope.states.change(conversation, job, error)
            await self.remove(record.job)

    async def _check_room(self, new: WaitingRecord) -> None:
        """One caller may fill half. What this host knows of the queue is only checked when that looks full."""
        if not _fits([waiting.record for waiting in self._known.values()], new):
            waiting = await self._waiting()
            for job_id in self._known.keys() - {record.job for record in waiting}:
                del self._known[job_id]
            if not _fits(waiting, new):
                raise Overloaded(
                    f"The queue is full: it holds {MAX_JOBS} jobs or {MAX_BYTES >> 30} GiB, "
                    "and one caller half of that. Try later"
                )

    async def _waiting(self) -> list[WaitingRecord]:
        found: list[WaitingRecord] = []
        for thread in await self._runtime.accounts.service.search({records.KIND: self._subject}):
            with suppress(GatewayError):
                found += filter(None, [records.read(WaitingRecord, thread.metadata)])
        return found

    def _thread_id(self, job_id: str) -> str:
        return "cq-" + ids.digest("queued", self._scope.name, job_id)


def _fits(waiting: list[WaitingRecord], new: WaitingRecord) -> bool:
    jobs: Counter[bool] = Counter()
    size: Counter[bool] = Counter()
    for record in [*waiting, new]:
        is_own = (record.sender, record.anonymous) == (new.sender, new.anonymous)
        jobs[is_own] += 1
        size[is_own] += record.size
    return all(used.total() <= most and used[True] <= most // 2 for used, most in ((jobs, MAX_JOBS), (size, MAX_BYTES)))
