"""Follows a job that any host may own. It only watches: leaving does not cancel the job."""

import asyncio
import time

from cosmo_deerflow.errors import BridgeError, RunCancelled, TimedOut
from cosmo_deerflow.gateway.client import Stream
from cosmo_deerflow.jobs.follower import WAY_BROKE, Finished, JobFollower
from cosmo_deerflow.jobs.lookup import FoundJob, current_run
from cosmo_deerflow.jobs.scope import Scope
from cosmo_deerflow.jobs.states import SETTLE_S, stored_error
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.events import Emit, Queued, RunStarted, ignore
from cosmo_deerflow.runs import claims, records
from cosmo_deerflow.runs import run as runs
from cosmo_deerflow.runs.questions import already_answered
from cosmo_deerflow.runs.records import JobRecord
from cosmo_deerflow.runs.run import Prompt, Run


class JobWatch(JobFollower):
    """One caller's view of a job, from whichever of its handles to where it stands now."""

    def __init__(self, scope: Scope, found: FoundJob, emit: Emit) -> None:
        super().__init__(scope, found.conversation, found.job, emit)
        self.run = found.run

    async def locate(self) -> Run:
        """Sets `run` to the one at which the job stands, waiting for it if the job is queued."""
        while True:
            if self.record:
                await self._await_run(self.record)
            assert self.run
            later = None if self.run.info.active else await self._answering_run(self.run)
            if later is None:
                return self.run
            # A record that does not know of its job's later run is one that a late write has set back.
            is_stale = (
                self.record is not None
                and self.record.id == later.record.job
                and self.record == records.job(self.conversation.metadata, self.record.id)
            )
            self.run = later
            self.record = None if is_stale else records.job(self.conversation.metadata, later.record.job)

    async def result(self, wait_s: float) -> Finished:
        assert self.run
        run, conversation = self.run, self.conversation
        if run.info.active and not run.record.detached:
            await self.scope.store.write(conversation, {records.FOLLOWED: run.id})
        await self.emit([RunStarted(self.ids.handle, self.ids.conversation, self.ids.job_id)])
        try:
            async with asyncio.timeout(wait_s):
                finished = await self.follow(None)
        except TimeoutError:
            raise TimedOut("The run is past its deadline, yet DeerFlow has not ended it") from None
        except BridgeError as error:
            if not isinstance(error, WAY_BROKE):
                # Only its owner knows whether a run was cancelled for its deadline or its budget.
                await self._settle(3 * SETTLE_S if isinstance(error, RunCancelled) else SETTLE_S)
            raise stored_error(self.record) or error from None
        await self._settle(SETTLE_S)
        if failure := stored_error(self.record):
            raise failure
        if finished.outcome.question and conversation.metadata.get(records.RETIRED):
            raise already_answered()
        return finished

    async def next_run(self, prompt: Prompt, otherwise: BridgeError) -> Stream | None:
        async def wait() -> None:
            assert self.record and self.run
            async for job in self.scope.states.watch(self.conversation, self.record.id):
                self.record, ended = job, self.run
                later = [run for run in await runs.list_runs(self.conversation) if run.record.job == job.id]
                if later := later[: next((at for at, run in enumerate(later) if run.id == ended.id), 0)]:
                    self.run = later[-1]
                    return
                if job.state != "running" or time.time() > ended.record.deadline:
                    raise otherwise

        if self.record is None:
            raise otherwise
        await self.patiently(wait)
        return None

    async def _await_run(self, named: JobRecord) -> None:
        said, is_flagged, metadata = False, False, self.conversation.metadata
        async for job in self.scope.states.watch(self.conversation, records.last_successor(metadata, named).id):
            self.record = job
            known = (
                self.run if self.run and self.run.id == job.counted and job.state not in ("queued", "running") else None
            )
            if run := known or await current_run(self.conversation, job):
                self.run = run
                return
            if job.state not in ("queued", "running"):
                raise stored_error(job) or ids.unknown_handle()
            if job.state == "running" and job.updated < time.time() - claims.TTL_S and not is_flagged:
                is_flagged = True  # its host died before the run began; this makes sure that a sweeper sees it
                await self.scope.store.write(self.conversation, {records.OPEN: True})
            if job.state == "queued" and not said:
                said = True
                await self.emit([Queued()])

    async def _answering_run(self, run: Run) -> Run | None:
        """The run of another job, or of none, that answered the question of `run`."""
        if self.record and (self.record.error or self.record.counted != run.id):
            return None
        if self.record and self.record.state != "input_required" and not self.record.successor:
            return None
        listed = await runs.list_runs(self.conversation)
        at = next((at for at, other in enumerate(listed) if other.id == run.id), 0)
        if at == 0:
            return None
        if self.record is None:  # only its messages tell whether it asked
            try:
                if not (await runs.follower(self.conversation, run, ignore).collect()).question:
                    return None
            except BridgeError:
                return None
        await self.scope.store.refresh(self.conversation)
        return listed[at - 1]

    async def _settle(self, wait_s: float) -> None:
        if self.record and self.record.state == "running":
            self.record = await self.scope.states.settled(self.conversation, self.record, wait_s)
