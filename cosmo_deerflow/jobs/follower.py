"""Follows a job that any host may own, and stops one. The row says where it stands; DeerFlow shows its progress."""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass

from cosmo_deerflow.errors import WAY_BROKE, BridgeError, StopFailed, StoreFailed, TimedOut, Unreachable
from cosmo_deerflow.gateway.launch import LOOK_EVERY_S, cancel_run
from cosmo_deerflow.jobs.changes import Changes
from cosmo_deerflow.jobs.importer import Importer
from cosmo_deerflow.jobs.reader import TurnReader
from cosmo_deerflow.jobs.runner import LATE_READING_S
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.events import Event, Queued, RunStarted, Status, Text, ToolCall, ToolResult, UsageUpdate
from cosmo_deerflow.model.jobs import Follow, Job, Refused, Stop
from cosmo_deerflow.model.stored import Output
from cosmo_deerflow.store import jobs
from cosmo_deerflow.store.jobs import JobStore
from cosmo_deerflow.threads.accounts import Accounts
from cosmo_deerflow.threads.runs import furthest, list_runs

GATEWAY_POLL_S = 1
SETTLE_S = 3  # for a job's owner to store an end that is certain, and for a stream to bring its last events


def started(job: Job) -> RunStarted:
    return RunStarted(job.ids.handle, job.ids.conversation, job.id)


def replayed(job: Job, output: Output) -> list[Event]:
    """A finished turn's progress, from its record."""
    events: list[Event] = []
    for use in output.tools:
        events.append(ToolCall(use.id, use.name, json.loads(use.input)))
        events += [] if use.is_error is None else [ToolResult(use.id, use.name, use.is_error, use.output)]
    return [*events, UsageUpdate(job.total_usage), *([Text(output.text)] if output.text else [])]


def _overdue() -> TimedOut:
    return TimedOut("The job is past its deadline, yet no host has been able to end it")


@dataclass
class Follower:
    """Only watches: to leave it does not cancel the job. With `is_patient` it waits for a Gateway that is down."""

    accounts: Accounts
    store: JobStore
    changes: Changes
    importer: Importer
    is_patient: bool

    async def standing(self, job: Job) -> Job:
        """The job itself, or the one in which it goes on since that one's prompt answered its question."""
        while job.answered and (successor := await self.importer.job(job.conversation, str(job.successor))):
            job = successor
        return job

    async def accepted(self, job: Job) -> Job:
        """The job once it can no longer be undone. Raises Refused if it is."""
        return await self.changes.until(job, lambda later: not later.tentative)

    async def follow(self, job: Job, reader: TurnReader, *, is_told: bool = False) -> Job:
        """The job once it asks or has ended. `is_told` is for its own caller, who has had its handle.

        Raises Refused if the job is undone.
        """
        retries, has_read, is_queued = job.run.retries, None, False
        while True:
            if job.answered:
                job = await self.standing(job)
                retries = job.run.retries
            if job.run.retries > retries and job.error:  # it has failed, and someone has sent its key again since
                raise job.error.error()
            if job.state == "queued" and not is_queued:
                is_queued = True
                await reader.emit([Queued()])
            if job.run_id and not is_told:
                is_told = True
                await reader.emit([started(job)])
                if job.state == "running" and not (job.run.detached or job.followed or job.key):
                    with suppress(Refused):
                        await self.store.update(job, Follow())
            if job.run_id not in (None, has_read) and (job.state == "running" or (reader.job and job.run.lost)):
                has_read = job.run_id
                await self._read(job, reader)
            elif job.is_under_way or (job.state == "input_required" and job.successor):
                try:
                    async with asyncio.timeout(self._patience_s(job) if job.state == "running" else None):
                        job = await self.changes.next(job)
                except TimeoutError:
                    raise _overdue() from None
            else:
                return job

    def _patience_s(self, job: Job) -> float:
        return max(job.run.deadline - self.store.now(), 0) + 2 * LATE_READING_S

    async def _read(self, job: Job, reader: TurnReader) -> None:
        """Shows the job's run until it ends, or until the row has left it. How it ended is for its owner to say."""
        has_moved = asyncio.Event()

        def on_change(later: Job | None) -> None:
            if not (has_moved.is_set() or timer.expired() or (later and later.runs(job.run_id))):
                has_moved.set()
                timer.reschedule(asyncio.get_running_loop().time() + SETTLE_S)

        try:
            async with asyncio.timeout(self._patience_s(job)) as timer:
                with self.changes.listening(job, on_change):
                    await self._join(job, reader, has_moved)
        except TimeoutError:
            if not has_moved.is_set():
                raise _overdue() from None

    async def _join(self, job: Job, reader: TurnReader, has_moved: asyncio.Event) -> None:
        gateway, is_said = self.accounts.client(job.conversation.user), False
        while not has_moved.is_set():
            try:
                await reader.read(job)
                return await self._tell_owner(job)
            except BridgeError as error:
                if has_moved.is_set() or not isinstance(error, WAY_BROKE):
                    return
                is_down = isinstance(error, Unreachable) and not gateway.http.reachable
                if not (is_down and self.is_patient and self.store.now() < job.run.deadline):
                    raise
            if not is_said:
                is_said = True
                await reader.emit([Status("DeerFlow's Gateway is unreachable: the job goes on when it is back")])
            await asyncio.sleep(GATEWAY_POLL_S)

    async def _tell_owner(self, job: Job) -> None:
        """Of a run's end, if its owner seems not to have seen it. One with a caller may only be sending slowly."""
        if job.run.detached:
            later = await self.changes.until(job, lambda later: not later.runs(job.run_id), SETTLE_S / 2)
            with suppress(Refused):
                if later.runs(job.run_id):
                    await self.store.update(later, Follow(ended=job.run_id))

    async def stop(self, job: Job) -> tuple[Job, bool]:
        """The job, and whether it is stopped. Its run is cancelled from here too, since its owner may be dead."""
        gateway, loop = self.accounts.client(job.conversation.user), asyncio.get_running_loop()
        try:
            job = await self.store.update(job, Stop()) or job
        except Refused as refused:
            if not refused.job:
                raise ids.unknown_handle() from None
            job = refused.job
        except StoreFailed as error:
            if job.state == "running" and job.run_id:  # the run must not be paid for meanwhile
                await cancel_run(gateway, job.conversation.thread_id, job.run_id)
            raise StopFailed(f"The job could not be marked as stopped: {error.cause}") from error
        is_certain, is_cancelled, began = job.stop == "in_any_case", False, loop.time()
        while job.state == "running" and loop.time() - began < (SETTLE_S if is_certain else jobs.LEASE_S + SETTLE_S):
            if not is_cancelled:
                listed = None
                with suppress(Unreachable):  # its owner, or the next, cancels a run that we cannot see
                    listed = None if job.run_id else furthest(await list_runs(gateway, job.conversation), job.id)
                if run_id := job.run_id or (listed and listed.info.active and listed.id):
                    info, is_cancelled = await cancel_run(gateway, job.conversation.thread_id, run_id), True
                    is_certain |= info is None or info.status == "interrupted"
            with suppress(TimeoutError, Refused):
                async with asyncio.timeout(LOOK_EVERY_S):
                    job = await self.changes.next(job)
        return job, job.state == "cancelled" or (job.state == "running" and is_certain)
