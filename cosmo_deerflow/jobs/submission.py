"""Takes one prompt or answer in: its session, its slot, its row and its files. Then its job is driven, or queued."""

import asyncio
from dataclasses import dataclass, replace
from typing import Literal

from msgspec import structs

from cosmo_deerflow.bus.objects import Bucket
from cosmo_deerflow.concurrency import BackgroundTasks, InFlight, Shutdown, draining
from cosmo_deerflow.errors import BridgeError, Busy, ShuttingDown
from cosmo_deerflow.gateway.launch import busy
from cosmo_deerflow.gateway.names import needs_conversion
from cosmo_deerflow.jobs.follower import Follower, started
from cosmo_deerflow.jobs.lookup import Asked, Fingerprints
from cosmo_deerflow.jobs.planner import KeyTaken, NextRun, Planner
from cosmo_deerflow.jobs.quotas import Quotas
from cosmo_deerflow.jobs.runner import Runner
from cosmo_deerflow.jobs.session import SessionLock
from cosmo_deerflow.model.events import Queued, Status, ignore
from cosmo_deerflow.model.jobs import Begin, Enqueue, Job, LeaseLost, Refused, Reopen
from cosmo_deerflow.model.requests import RequestContext, RunRequest
from cosmo_deerflow.model.results import JobIds
from cosmo_deerflow.model.tool_calls import Chain
from cosmo_deerflow.store.jobs import Conflict, Texts
from cosmo_deerflow.threads import files, records
from cosmo_deerflow.threads.accounts import Accounts

BUSY_CHECK_S = 1
MAX_TRIES = 5  # to write a job in a conversation that others change meanwhile
_UNREADABLE = "its file tools cannot read that unless uploads.auto_convert_documents is on in DeerFlow's config"


@dataclass
class Submission:
    """Its work is a task of its own, so that the job can outlive its caller."""

    has_queue: bool
    accounts: Accounts
    planner: Planner
    quotas: Quotas
    in_flight: InFlight
    tasks: BackgroundTasks
    bucket: Bucket | None
    session: SessionLock | None
    runner: Runner
    request: RunRequest
    context: RequestContext
    asked: Asked | None
    deadline: float

    def __post_init__(self) -> None:
        self.failed: Job | None = None
        self.accepted_as: JobIds | None = None  # once the job has a run, or is in the queue
        self._lease = self.runner.lease
        self._is_stored, self._is_settled = asyncio.Event(), asyncio.Event()
        self._has_waited = self._holds_session = False
        self._prints = Fingerprints()
        self._next: NextRun | None = None
        self._task: asyncio.Task[None] | None = None
        self._error: Exception | None = None

    async def begin(self, prints: Fingerprints = Fingerprints(), failed: Job | None = None) -> None:
        """Returns once the job has a row, or the work has ended. `prints` are the fingerprints of a keyed request,
        and `failed` is its key's job, if that is to be retried."""
        self._prints, self.failed, self._task = prints, failed, self.tasks.spawn(self._work())
        await self._is_stored.wait()

    async def outcome(self) -> tuple[Job, BridgeError | None]:
        """The job once this host is done with it or, if it is detached, has accepted it; and the error for which it
        was left to another host. Raises if there is no job."""
        await self._is_settled.wait()
        lease, error = self._lease, self._error
        if error and (not lease.held or lease.is_undone or not isinstance(error, BridgeError | LeaseLost)):
            raise error
        return lease.job, error if isinstance(error, BridgeError) and lease.job.is_under_way else None

    async def abandon(self, follower: Follower) -> None:
        """Its caller has gone. One who only vanished leaves the job going if it has a key, or another follows it."""
        lease, self.runner.reader.emit = self._lease, ignore
        if self._task and not (self.accepted_as or lease.may_have_run):
            self._task.cancel()
            await asyncio.wait([self._task])
        elif self._task and self.context.caller_vanished() and (lease.job.key or lease.job.followed):
            self.runner.leave()
        elif self._task and lease.job.is_under_way:
            await follower.stop(lease.job)

    async def _work(self) -> None:
        try:
            async with self.in_flight.limited(None, Shutdown.NEVER), self._lease as lease:
                try:
                    async with self.in_flight.limited(None), lease.until(self.deadline):
                        planned = await self._prepare()
                except ShuttingDown:
                    raise draining() from None
                if lease.job.owner == lease.owner:
                    await self.runner.drive(planned.prompt, planned.listed, self._on_accepted)
                    if self.session and lease.job.state == "input_required" and self.runner.is_attended:
                        self.session.keep(lease.job.id, self.context.trace_id)
        except Exception as error:
            self._error = error
            if self._is_settled.is_set() and not isinstance(error, BridgeError | Refused):  # nobody else would log it
                raise
        finally:
            if self.session and self._holds_session:
                self.session.limiter.release()
            if not self.runner.is_attended:
                self.runner.reader.close()
            self._is_stored.set()
            self._is_settled.set()

    async def _prepare(self) -> NextRun:
        request, caller, lease = self.request, self.context.caller, self._lease
        await self.quotas.check_tokens(caller)
        if self.session:  # it comes first: prompts that wait for it must not use up the slots that an answer needs
            answering = self.asked.job.id if self.asked else None
            await self.session.acquire(answering, self._say_queued, caller.label, request.size)
            self._holds_session = True
        on_wait = None if request.detach and self.has_queue else self._wait
        if not await self.quotas.admit(caller, lease, self._begin, on_wait, request.size):
            await self._store("queued")
        assert self._next
        planned, job = self._next, lease.job
        if planned.key_record and job.key and (own := job.key.thread):
            await self.accounts.client(own.user).annotate(
                own.thread_id, {records.KEY: records.dump(planned.key_record)}
            )
        if planned.prompt and (request.attachments or request.objects):
            gateway, thread_id = self.accounts.client(job.conversation.user), job.conversation.thread_id
            stored = await files.upload(gateway, thread_id, request, self.bucket, lease.confirm)
            planned = replace(planned, prompt=replace(planned.prompt, uploads=tuple(stored)))
            if raw := [file.filename for file in stored if needs_conversion(file.filename) and not file.converted]:
                await self.context.emit([Status(f"DeerFlow did not convert {', '.join(raw)} to text: {_UNREADABLE}")])
        if job.state == "queued":
            await lease.update(Enqueue(), Texts(planned.prompt))
            await self._on_accepted()
        return planned

    async def _wait(self, _: object) -> None:
        """A keyed prompt is stored while it waits, so that its key can stop it."""
        if self.request.key is not None and not self._lease.held:
            await self._store("queued")
        await self._say_queued()

    async def _begin(self) -> None:
        caller = self.context.caller
        if self._has_waited:
            await self.context.confirm_caller()
            await self.quotas.check_tokens(caller)
        if self._next and self._lease.held:
            self._next = replace(self._next, listed=None)  # the thread may have moved on while it waited
            await self._lease.take(self._lease.job, Begin(self.deadline), max_runs=self.quotas.max_runs(caller))
        else:
            await self._store("running")

    async def _store(self, state: Literal["queued", "running"]) -> None:
        request, caller, tries = self.request, self.context.caller, 0
        while not self._lease.held:
            try:
                if self.failed:
                    await self._write(await self.planner.retry(self.failed, request), state)
                else:
                    await self._write(await self.planner.plan(request, caller, self.asked, self._prints), state)
            except (Conflict, Refused):
                if request.key is not None:
                    raise KeyTaken from None  # or it will be planned again, if it is not
                if (tries := tries + 1) >= MAX_TRIES:
                    raise busy() from None
            except Busy:
                if not self.session:
                    raise
                await self._say_queued()  # behind a run that an earlier host left going
                await asyncio.sleep(BUSY_CHECK_S)
                await self.context.confirm_caller()
        self._is_stored.set()

    async def _write(self, planned: NextRun, state: Literal["queued", "running"]) -> None:
        self._next, lease, request = planned, self._lease, self.request
        run, most = structs.replace(planned.job.run, deadline=self.deadline), self.quotas.max_runs(planned.job.caller)
        if run.step != "answer" or run.chain == Chain():  # an answer may come on a trace of its own
            run = structs.replace(run, chain=self.context.chain)
        if planned.previous and planned.previous.id == planned.job.id:
            return await lease.take(planned.previous, Reopen(planned.previous.run, run, state), max_runs=most)
        # On a new thread nothing comes between the row and the start request, so one write does for both.
        has_more = planned.previous or planned.key_record or request.attachments or request.objects
        sent = lease.now() if state == "running" and planned.listed == [] and not has_more else None
        job = structs.replace(planned.job, state=state, run=run, owner=lease.owner, tentative=True, sent=sent)
        await lease.add(job, planned.previous, Texts(planned.prompt if sent else None), most)

    async def _on_accepted(self) -> None:
        job, reader = self._lease.job, self.runner.reader
        self.accepted_as = job.ids
        await reader.emit([started(job), *([Queued()] if job.state == "queued" else [])])
        await files.discard_objects(self.request, self.bucket)
        if self.request.detach:
            reader.emit = ignore
            self.runner.leave()
            self._is_settled.set()

    async def _say_queued(self, _: object = None) -> None:
        if not self._has_waited:
            self._has_waited = True
            await self.context.emit([Queued()])
