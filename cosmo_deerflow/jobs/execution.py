"""A job on the host that owns it: its runs are started, held to their deadline and budget, and accounted for."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from cosmo_deerflow.concurrency import Shutdown, Ticket, timed_out
from cosmo_deerflow.errors import (
    BridgeError,
    BudgetExceeded,
    RunCancelled,
    ShuttingDown,
    StopFailed,
    TimedOut,
    TooLarge,
)
from cosmo_deerflow.gateway.client import Stream
from cosmo_deerflow.gateway.launch import Launch, cancel_run
from cosmo_deerflow.gateway.request import resume_body, run_body
from cosmo_deerflow.gateway.wire import RunInfo
from cosmo_deerflow.jobs.follower import WAY_BROKE, Finished, JobFollower
from cosmo_deerflow.jobs.scope import Scope
from cosmo_deerflow.jobs.turns import Turn
from cosmo_deerflow.model.events import Emit, Event, ToolCall, ToolResult, UsageUpdate, ignore
from cosmo_deerflow.model.requests import Caller
from cosmo_deerflow.model.results import JobState
from cosmo_deerflow.runs import history, records
from cosmo_deerflow.runs import run as runs
from cosmo_deerflow.runs.claims import Claim
from cosmo_deerflow.runs.questions import note_question
from cosmo_deerflow.runs.records import JobRecord, Metadata, RunRecord
from cosmo_deerflow.runs.run import Prompt, Run
from cosmo_deerflow.runs.runtime import RunReport
from cosmo_deerflow.runs.sources import note_seen
from cosmo_deerflow.runs.store import Conversation
from cosmo_deerflow.usage import Usage

log = logging.getLogger(__name__)

# Time to read a run that ended before its deadline, though its host did not.
LATE_READING_S = 120
Hook = Callable[[], Awaitable[None]]


def stopped() -> RunCancelled:
    return RunCancelled("The run was stopped: it was cancelled in DeerFlow before it finished")


class JobExecution(JobFollower):
    """One job, from the start of a run or its adoption until the job asks or ends.

    Cancelling its task cancels the run, unless the job is unattended: then another host may adopt it.
    """

    def __init__(
        self,
        scope: Scope,
        conversation: Conversation,
        job: JobRecord,
        trace_id: str = "",
        emit: Emit = ignore,
        *,
        is_detached: bool = False,
    ) -> None:
        super().__init__(scope, conversation, job, emit)
        self.job = job
        self.is_unattended = False
        self._is_detached = is_detached
        self._trace_id = trace_id
        self._began = time.time()
        self._launch: tuple[Launch, RunRecord] | None = None  # until its run is known
        self._stream: Stream | None = None
        self._ticket: Ticket | None = None
        self._adoption: asyncio.Task[object] | None = None
        self._writing = asyncio.Lock()
        self._calls: set[str] = set()  # tool calls that have no result yet
        self._overspent_at: Usage | None = None

    @property
    def may_have_run(self) -> bool:
        """Also if the request that starts its run was sent, and got no answer."""
        return self.run is not None or (self._launch is not None and self._launch[0].may_exist)

    def leave(self) -> None:
        """Nobody waits for the job any more, and it goes on."""
        self.is_unattended, self.emit = True, ignore
        if self._ticket:
            self._ticket.lasts_until(Shutdown.BEGUN)

    async def start(self, turn: Turn, began: float, claim: Claim | None, on_started: Hook) -> Finished:
        """The job is stored before its run exists, so that no crash can hide the run. For a queued job the
        queue's message does that."""
        prompt, previous = turn.prompt, turn.previous
        job, states, deadline = self.job, self.scope.states, began + self.scope.settings.run_timeout_s
        record = RunRecord(
            tag=runs.new_tag(),
            deadline=deadline,
            choice=prompt.options,
            detached=self._is_detached,
            job=job.id,
            step=prompt.step,
            spent=job.total_usage,
            lead_spent=job.usage,
        )
        if previous and previous.record.job == job.id:
            before = previous.record
            record.resumes, record.repairs, record.files = before.resumes, before.repairs, before.files

        async def begin() -> None:
            body, notes = await self._prepare(prompt, record, previous)
            notes |= turn.notes
            if job.state == "queued":
                await self.scope.store.write(self.conversation, notes)
            else:
                states.move(job, "running")
                await states.save(self.conversation, job, notes)
            await self._start_run(body, record, claim)
            if job.state == "queued":
                await states.change(self.conversation, job, "running")
            else:
                states.announce(self.conversation, job)
            if turn.ended:
                states.announce(self.conversation, turn.ended)
            await on_started()

        self._began = began
        return await self._own(begin, deadline - time.time())

    async def adopt(self, run: Run, on_adopted: Hook) -> Finished:
        self.run, self._began = run, run.record.deadline - self.scope.settings.run_timeout_s
        self.leave()
        self._adoption = asyncio.current_task()

        async def begin() -> None:
            if self.job.state == "queued":
                self.scope.states.move(self.job, "running")
            self.job.run_id, self.job.updated = run.id, max(self.job.updated, time.time())
            await self.scope.states.save(self.conversation, self.job)
            self.scope.states.announce(self.conversation, self.job)
            await on_adopted()
            with suppress(BudgetExceeded):  # `_spend` judges by what this reads
                await self.scope.quotas.check_tokens(Caller(self.job.sender, self.job.anonymous))
            if run.info.active and self.conversation.metadata.get(records.STOPPED) == run.id:
                await cancel_run(self.conversation.gateway, self.conversation.thread_id, run.id)
            elif run.info.active and (error := self._spend()):
                raise error

        return await self._own(begin, max(run.record.deadline - time.time(), 1) if run.info.active else LATE_READING_S)

    async def reconcile(self, stored: JobRecord | None) -> None:
        """Mends a record that lags, or that a late write has undone. A slow host may have been taken for dead:
        then it takes its job back, and the adopter lets go, so that the run is counted once."""
        job = self.job
        if stored and stored.host not in (None, job.host) and stored.updated > job.updated and self._adoption:
            self.scope.runtime.following.pop(self, None)
            self._adoption.cancel()
        elif not stored or (stored.host, stored.run_id, stored.total_usage) != (job.host, job.run_id, job.total_usage):
            await self.save_progress()

    async def save_progress(self) -> None:
        async with self._writing:
            if self.job.state == "running" and self.run:
                self.job.updated = max(self.job.updated, time.time())
                await self.scope.states.save(self.conversation, self.job)

    def check(self, event: Event) -> None:
        """Past the budget the job ends once it goes on to spend more. An answer that is paid for is given."""
        match event:
            case ToolCall():
                self._calls.add(event.id)
            case ToolResult():
                self._calls.discard(event.id)
            case _ if not isinstance(event, UsageUpdate):
                return
        if error := self._spend():
            self._overspent_at = self._overspent_at or self.job.usage
            if self._calls or self.job.usage != self._overspent_at:
                raise error

    async def next_run(self, prompt: Prompt, otherwise: BridgeError) -> Stream | None:
        assert self.run and self.reader
        ended, files = self.run, self.carried(self.reader.so_far()).files
        tokens = self.usage[1].total_tokens - ended.record.spent.total_tokens
        if error := self._spend():
            raise error
        if time.time() >= ended.record.deadline:
            raise timed_out(self.scope.settings.run_timeout_s)
        changes = {
            "tag": runs.new_tag(),
            "step": prompt.step,
            "lead_spent": self.job.usage,
            "spent": self.job.total_usage,
        }
        record = ended.record.model_copy(update=changes)
        if prompt.step == "repair":
            record.repairs, record.lost, record.files = record.repairs + 1, (), files
        else:
            record.resumes, record.lost = record.resumes + 1, (*record.lost, ended.id)
        await self.patiently(partial(self._go_on, ended, prompt, record, otherwise))
        if self.run.record.tag == record.tag:
            self._report(ended, "repaired" if prompt.step == "repair" else "resumed", tokens)
        self._calls.clear()
        return self._stream

    async def _go_on(self, ended: Run, prompt: Prompt, record: RunRecord, otherwise: BridgeError) -> None:
        conversation, self._stream = self.conversation, None
        async with self.scope.claim(conversation.record.locator) as claim:
            await self.scope.store.refresh(conversation, to_use=True)
            latest = await runs.latest_run(conversation)
            if latest and latest.id != ended.id and latest.record.job == self.job.id:
                self.run, self._launch = latest, None  # an earlier try, or another host, has started it
                return
            if conversation.metadata.get(records.STOPPED) == ended.id:
                raise stopped()
            if not (latest and latest.id == ended.id):
                raise otherwise
            if prompt.step == "repair":
                body, notes = await self._prepare(prompt, record, ended)
                await self.scope.store.write(conversation, notes | self._notes())
            elif await history.recall(conversation.gateway, conversation.thread_id, ended.id, ended.record):
                body = resume_body(None, record.choice, {records.MAIN: record.dump()})
            else:  # it was lost before its prompt was stored
                lost = await conversation.gateway.run_input(conversation.thread_id, record.lost[0])
                if not lost:
                    raise otherwise
                body = resume_body(lost, record.choice, {records.MAIN: record.dump()})
            await self._start_run(body, record, claim)

    async def _prepare(
        self, prompt: Prompt, record: RunRecord, previous: Run | None
    ) -> tuple[dict[str, object], Metadata]:
        """The request that starts the run, and what must be stored before it."""
        conversation = self.conversation
        checkpoint = await conversation.gateway.checkpoint(conversation.thread_id) if previous else None
        notes = history.note_end(conversation, checkpoint, previous.info, record) if previous else {}
        body = run_body(
            prompt.text,
            history=prompt.history,
            uploads=prompt.uploads,
            options=prompt.options,
            metadata={records.MAIN: record.dump()},
            checkpoint=checkpoint,
        )
        return body, notes

    async def _start_run(self, body: dict[str, object], record: RunRecord, claim: Claim | None) -> None:
        if claim:
            await claim.confirm()
        launch = runs.launcher(self.conversation, record)
        self._launch = launch, record
        self._stream = await launch.start(body)
        self._note_launched()

    def _note_launched(self) -> None:
        if self._launch and (run_id := self._launch[0].run_id):
            self.run, self._launch = Run(RunInfo(run_id=run_id, status="running"), self._launch[1]), None
            self.job.run_id = run_id

    async def _own(self, begin: Hook, left_s: float) -> Finished:
        scope, job, runtime = self.scope, self.job, self.scope.runtime
        job.host, timeout_s = runtime.claims.host, scope.settings.run_timeout_s
        try:
            # A shutdown lets a start finish, so that its caller learns the handle.
            async with runtime.in_flight.limited(timeout_s, Shutdown.FAREWELL_OVER, left_s=left_s) as ticket:
                scope.owned[job.id], runtime.following[self] = self, time.time()
                await begin()
                self._ticket = ticket
                ticket.lasts_until(Shutdown.BEGUN if self.is_unattended else Shutdown.GRACE_OVER)
                finished = await self.follow(self._stream)
                if finished.outcome.question and (overspent := self._spend()):
                    raise overspent
        except (BridgeError, asyncio.CancelledError) as error:
            self._ticket = None
            if self in runtime.following:
                # A task of its own, so that a second STOP cannot interrupt it.
                failure = await asyncio.shield(runtime.tasks.spawn(self._fail(error)))
                if failure:
                    raise failure from None
            raise
        else:
            self._ticket = None
            await self._finish(finished)
            return finished
        finally:
            if self._stream:
                await self._stream.aclose()
            runtime.following.pop(self, None)
            if scope.owned.get(job.id) is self:
                del scope.owned[job.id]
            scope.quotas.job_ended()

    async def _finish(self, finished: Finished) -> None:
        assert self.run
        question = finished.outcome.question
        if question and self._adoption:  # while it had no host, a later prompt may have answered it
            later = [job for job in records.jobs(self.conversation.metadata) if job.created > self.job.created]
            if later and self.conversation.metadata.get(records.LATEST) != self.job.id:
                self.job.successor = min(later, key=lambda job: job.created).id
        if question:
            await self._close("question", None, {} if self.job.successor else note_question(self.run, question))
        else:
            with suppress(BridgeError):  # the answer in hand is whole all the same, and a sweeper closes the job
                await self._close("answer", None, {})

    async def _fail(self, cause: BaseException) -> BridgeError | None:
        """Ends the job or hands it over. Gives the error to raise in place of `cause`, if there is one."""
        is_stop = isinstance(cause, asyncio.CancelledError) and not self.is_unattended
        error = cause if isinstance(cause, BridgeError) else stopped() if is_stop else ShuttingDown("")
        outcome = "stopped" if is_stop else "handed_over" if isinstance(error, ShuttingDown) else error.code.lower()
        failure, notes = None, Metadata()
        if is_stop or isinstance(error, TimedOut | BudgetExceeded | TooLarge):
            try:
                await self._cancel()
                error.then("The run was cancelled" if isinstance(error, TimedOut) and self.run else "")
            except StopFailed as refused:
                log.warning("thread %s: %s", self.conversation.thread_id, refused)
                error = failure = refused
                outcome, notes = refused.code.lower(), {records.STOPPED: self.run.id if self.run else None}
        self._note_launched()
        with suppress(BridgeError):  # a sweeper finds whatever could not be stored
            if self.run is None:
                await self._unstarted(error)
            elif isinstance(error, WAY_BROKE) and time.time() < self.run.record.deadline + LATE_READING_S:
                self._report(self.run, outcome, None)
                self.job.host = None
                async with self._writing:
                    await self.scope.states.save(self.conversation, self.job, notes | self._notes())
            else:
                await self._close(outcome, error, {})
        return failure

    async def _cancel(self) -> None:
        if self._launch:
            await self._launch[0].cancel()
            self._note_launched()
        if self.run and (info := await cancel_run(self.conversation.gateway, self.conversation.thread_id, self.run.id)):
            self.run = Run(info, self.run.record)

    async def _unstarted(self, error: BridgeError) -> None:
        if self.job.state == "queued":
            if not isinstance(error, WAY_BROKE):
                await self.scope.states.change(self.conversation, self.job, error)
        elif not (self.may_have_run and isinstance(error, WAY_BROKE)):  # else the sweeper sees if a run appears
            await self.scope.states.undo(self.conversation, self.job)

    async def _close(self, outcome: str, error: BridgeError | None, also: Metadata) -> None:
        assert self.run
        run, job, tokens = self.run, self.job, None
        self._spend()
        job.run_id = job.counted = run.id
        try:
            async with self._writing:
                state: JobState = "input_required" if outcome == "question" and not job.successor else "completed"
                await self.scope.states.change(self.conversation, job, error or state, also | self._notes())
            tokens = job.total_usage.total_tokens - run.record.spent.total_tokens
        finally:
            self._report(run, outcome, tokens)

    def _notes(self) -> Metadata:
        """What only the stream has shown."""
        if not (self.run and self.reader):
            return {}
        files = history.note_files(self.run.id, self.run.record, self.reader.so_far().files)
        return files | note_seen(self.conversation, self.reader.seen)

    def _spend(self) -> BudgetExceeded | None:
        self.job.usage, self.job.total_usage = self.usage
        return self.scope.quotas.spend(self.job)

    def _report(self, run: Run, outcome: str, tokens: int | None) -> None:
        runtime, job = self.scope.runtime, self.job
        ids = self._trace_id, self.conversation.thread_id, run.id, job.id
        caller = runtime.accounts.name(job.sender, job.anonymous)
        runtime.report(RunReport(*ids, caller, time.time() - self._began, tokens, outcome))
