"""The durable queue of detached jobs.

A job's prompt waits in a thread of the service user, and its message holds only its id. So the stream
leaks nothing, and a forged message starts nothing.
"""

import io
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from typing import Literal

import msgspec
from nats.js.api import DiscardPolicy, StreamConfig

from cosmo_deerflow.bus.streams import Connect, Stream
from cosmo_deerflow.errors import GatewayError, Overloaded, RunCancelled, TimedOut
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.jobs.lookup import current_run
from cosmo_deerflow.jobs.scope import Scope
from cosmo_deerflow.jobs.turns import Turn
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.requests import Caller
from cosmo_deerflow.runs import claims, records
from cosmo_deerflow.runs.claims import Claim, bookkeeping
from cosmo_deerflow.runs.records import JobRecord, Record
from cosmo_deerflow.runs.run import Prompt
from cosmo_deerflow.runs.store import Conversation

MAX_JOBS = 10_000
MAX_BYTES = 4 << 30  # of prompts and files
MAX_AGE_S = 7 * 86400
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


def prompt_deleted() -> RunCancelled:
    return RunCancelled("The job's prompt was deleted in DeerFlow")


class JobQueue:
    """One scope's part of the stream `job_queue`, and the prompts that wait with it."""

    def __init__(self, scope: Scope, nats: Connect, name: str) -> None:
        self.nats = nats
        self.subject = f"deerflow.queue.{name}.{ids.digest('queue', scope.name, chars=16)}"
        # Messages outlive their jobs, whose end by age is ours to record.
        config = StreamConfig(name, subjects=[f"deerflow.queue.{name}.*"], max_age=2 * MAX_AGE_S)
        config.max_msgs, config.max_msg_size, config.discard = 10 * MAX_JOBS, 256, DiscardPolicy.NEW
        self.stream = Stream(nats, config)
        self.sequences: dict[str, int] = {}  # of the messages that this host has read, by job
        self._scope = scope
        self._accounts = scope.runtime.accounts
        self._known: dict[str, WaitingRecord] = {}  # may still hold jobs that another replica has taken

    async def add(self, conversation: Conversation, turn: Turn, claim: Claim | None) -> None:
        """The job exists once its record is stored, which comes last: until then the claim keeps replicas off."""
        job, service, data = turn.job, self._accounts.service, msgspec.json.encode(turn.prompt)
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
        await self._take_room(record)
        async with AsyncExitStack() as stack:
            claim = claim or await stack.enter_async_context(self._scope.claim(record.locator))
            thread_id, metadata = self._thread_id(job.id), bookkeeping(self.subject, record)
            if (await service.create_thread(thread_id, metadata)).metadata.get(records.MAIN) != record.dump():
                await service.annotate(thread_id, metadata)  # left by a host that died while it queued this job
            await service.upload(thread_id, {_PROMPT: io.BytesIO(data)})
            await self.stream.publish(self.subject, job.id.encode())
            await claim.confirm()
            job.one_handle, job.host = True, None
            await self._scope.states.change(conversation, job, "queued", turn.notes)
            if turn.ended:
                self._scope.states.announce(conversation, turn.ended)

    async def find(self, job_id: str) -> WaitingRecord | None:
        for holder in self._holders() if ids.is_job_id(job_id) else []:
            thread = await holder.thread(self._thread_id(job_id))
            if thread and (record := records.read(WaitingRecord, thread.metadata)):
                self._known[job_id] = record
                return record
        self._known.pop(job_id, None)
        return None

    async def prompt(self, job_id: str) -> Prompt | None:
        path = f"/mnt/user-data/uploads/{_PROMPT}"
        for holder in self._holders():
            if piece := await holder.download(self._thread_id(job_id), path, 0, MAX_BYTES):
                return msgspec.json.decode(piece.data, type=Prompt)
        return None

    async def end_if_lost(self, conversation: Conversation | None, job_id: str) -> None:
        """For a job that `find` did not. As a rule it has left the queue; if not, it would wait for ever."""

        def waiting() -> JobRecord | None:
            job = records.job(conversation.metadata, job_id) if conversation else None
            return job if job and job.state == "queued" else None

        if conversation and waiting():
            async with self._scope.claim(conversation.record.locator):
                await self._scope.store.refresh(conversation)
                if (job := waiting()) and not (await self.find(job_id) or await current_run(conversation, job)):
                    await self._scope.states.change(conversation, job, prompt_deleted())

    async def remove(self, job_id: str) -> None:
        """Takes the conversation's claim. A message that stays is deleted by the next host to read it."""
        self._known.pop(job_id, None)
        for holder in self._holders():
            await holder.delete_thread(self._thread_id(job_id))
        if sequence := self.sequences.pop(job_id, None):
            self._scope.runtime.tasks.spawn(self.stream.delete(sequence))

    async def tidy(self) -> None:
        """Ends the jobs that have waited too long."""
        for record in await self.waiting():
            if record.since < time.time() - MAX_AGE_S:
                await self._expire(record)

    async def _expire(self, record: WaitingRecord) -> None:
        async with self._scope.claim(record.locator):
            conversation = await self._scope.store.read(record.user, record.thread_id)
            job = records.job(conversation.metadata, record.job) if conversation else None
            if conversation and job and job.state == "queued":
                if await current_run(conversation, job):
                    return
                error = TimedOut(f"The job waited in the queue for more than {MAX_AGE_S / 86400:g} days")
                await self._scope.states.change(conversation, job, error)
            await self.remove(record.job)

    async def _take_room(self, new: WaitingRecord) -> None:
        """One caller may fill half. The Gateway is asked only when what this host knows looks full."""
        if not _fits(list(self._known.values()), new):
            stored = await self.waiting()
            recent = (record for record in self._known.values() if record.since > new.since - claims.TTL_S)
            self._known = {record.job: record for record in [*stored, *recent]}
            if not _fits(list(self._known.values()), new):
                raise Overloaded(
                    f"The queue is full: it holds {MAX_JOBS} jobs or {MAX_BYTES >> 30} GiB, "
                    "and one caller half of that. Try later"
                )
        self._known[new.job] = new

    async def waiting(self) -> list[WaitingRecord]:
        """All that the Gateway holds, the oldest first, whatever the stream does."""
        found: list[WaitingRecord] = []
        for holder in self._holders():
            for thread in await holder.search({records.KIND: self.subject}):
                with suppress(GatewayError):
                    found += filter(None, [records.read(WaitingRecord, thread.metadata)])
        return sorted(found, key=lambda record: record.since)

    def _holders(self) -> list[Gateway]:
        """What was queued before the token was set waits under the login."""
        accounts = self._accounts
        return [accounts.service, *([accounts.client(None)] if accounts.uses_token and accounts.has_login else [])]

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
