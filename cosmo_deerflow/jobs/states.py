"""A job's changes of state: stored, then published, and awaited."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from weakref import WeakValueDictionary

from cosmo_deerflow.concurrency import BackgroundTasks
from cosmo_deerflow.errors import BridgeError, error_for
from cosmo_deerflow.jobs.events import EventStream, iso_time
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.results import JobEvent, JobState
from cosmo_deerflow.runs import records
from cosmo_deerflow.runs.records import ErrorRecord, JobRecord, Metadata
from cosmo_deerflow.runs.store import Conversation, Store, owner_flag

SETTLE_S = 1.5
POLL_S = 1
QUEUED_POLL_S = 15  # an event usually ends the wait
REMEMBERED_EVENTS = 4
_STATE_OF: dict[str, JobState] = {"RUN_CANCELLED": "cancelled", "TIMED_OUT": "expired", "ALREADY_ANSWERED": "expired"}


def stored_error(job: JobRecord | None) -> BridgeError | None:
    return error_for(job.error.code, job.error.cause, job.error.recoverable) if job and job.error else None


class JobStates:
    """The writer of job records. A thread stays flagged open while a host owes it work or an event."""

    def __init__(self, store: Store, events: EventStream | None, tasks: BackgroundTasks) -> None:
        self._store = store
        self._events = events
        self._tasks = tasks
        self._waits: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()
        self._publishing: dict[str, asyncio.Task[None]] = {}

    def move(self, job: JobRecord, state: JobState, error: BridgeError | None = None) -> None:
        """Changes the record, which `save` then stores. Times only go forward, so they order a job's events."""
        job.state, job.updated = state, max(time.time(), job.updated + 0.001)
        job.error = (
            ErrorRecord(code=error.wire_code, cause=error.cause, recoverable=error.recoverable) if error else None
        )
        if self._events:
            event = JobEvent(job.id, state, iso_time(job.updated), job.total_usage.total_tokens)
            job.events = [*job.events, event][-REMEMBERED_EVENTS:]

    async def save(self, conversation: Conversation, job: JobRecord, also: Metadata | None = None) -> None:
        metadata = (also or {}) | {records.JOB_PREFIX + job.id: job.dump()}
        metadata[owner_flag(job.sender, job.anonymous)] = True
        metadata[records.OPEN] = self._events is not None or _has_running(conversation.metadata | metadata)
        await self._store.write(conversation, metadata)
        self.wake(job.id)

    async def change(
        self, conversation: Conversation, job: JobRecord, to: JobState | BridgeError, also: Metadata | None = None
    ) -> None:
        """Takes the job to a state, or ends it with an error."""
        if isinstance(to, BridgeError):
            self.move(job, _STATE_OF.get(to.code, "failed"), to)
        else:
            self.move(job, to)
        await self.save(conversation, job, also)
        self.announce(conversation, job)

    async def undo(self, conversation: Conversation, job: JobRecord) -> None:
        """For a job whose next run never started: its question is open again, or it never was."""
        if job.counted:
            job.events = job.events[:-1]
            await self.change(conversation, job, "input_required")
            return
        undone: Metadata = {records.JOB_PREFIX + job.id: None}
        others = [other for other in records.jobs(conversation.metadata) if other.id != job.id]
        if conversation.metadata.get(records.LATEST) == job.id:
            undone[records.LATEST] = max(others, key=lambda other: other.created).id if others else None
            for asker in (other for other in others if other.successor == job.id):
                asker.state, asker.successor, asker.error, asker.events = (
                    "input_required",
                    None,
                    None,
                    asker.events[:-1],
                )
                undone[records.JOB_PREFIX + asker.id] = asker.dump()
        await self._store.write(conversation, undone | {records.OPEN: _has_running(conversation.metadata | undone)})

    def announce(self, conversation: Conversation, job: JobRecord) -> None:
        """Publishes in the background, in order. If that fails, the flag stays for a sweeper to find."""
        if self._events:
            before, is_running = self._publishing.get(job.id), job.state == "running"

            async def publish(events: list[JobEvent]) -> None:
                assert self._events
                try:
                    if before:
                        await asyncio.wait([before])
                    with suppress(BridgeError):
                        await self._events.publish(events)
                        if not is_running and self._publishing[job.id] is task:
                            await self._store.write(conversation, {records.OPEN: _has_running(conversation.metadata)})
                finally:
                    if self._publishing[job.id] is task:
                        del self._publishing[job.id]

            task = self._publishing[job.id] = self._tasks.spawn(publish(job.events))

    async def close_flag(self, conversation: Conversation) -> None:
        """Does what a host left undone between storing a job's end and clearing the flag."""
        latest = sorted(records.jobs(conversation.metadata), key=lambda job: job.updated)[-2:]
        if self._events:
            await self._events.publish(event for job in latest for event in job.events)
        await self._store.mirror(conversation, *(records.JOB_PREFIX + job.id for job in latest))
        await self._store.write(conversation, {records.OPEN: False})

    def wake(self, job_id: str) -> None:
        if event := self._waits.pop(job_id, None):
            event.set()

    async def watch(self, conversation: Conversation, job_id: str) -> AsyncIterator[JobRecord]:
        """The job's record as we have it, then afresh whenever it may have changed."""
        delay_s, changed = 0.02, asyncio.Event()
        while True:
            if not (job := records.job(conversation.metadata, job_id)):
                raise ids.unknown_handle()
            yield job
            with suppress(TimeoutError):
                async with asyncio.timeout(delay_s):
                    await changed.wait()
            delay_s = QUEUED_POLL_S if job.state == "queued" else min(delay_s * 2, POLL_S)
            changed = self._waits.setdefault(job_id, asyncio.Event())
            await self._store.refresh(conversation)

    async def settled(self, conversation: Conversation, job: JobRecord, wait_s: float = SETTLE_S) -> JobRecord:
        """The record once the host that follows the job has stored its run's end. A dead host never does."""
        with suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                async for job in self.watch(conversation, job.id):  # noqa: B020
                    if job.state != "running":
                        break
        return job


def _has_running(metadata: Metadata) -> bool:
    return any(
        key.startswith(records.JOB_PREFIX) and isinstance(job, dict) and job.get("state") == "running"
        for key, job in metadata.items()
    )
