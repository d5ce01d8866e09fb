"""A job's life on the host that owns it, whether it is new, from the queue, adopted or retried.

    start   Find the run that the row plans in DeerFlow, or store the intent and send its request.
    read    Follow that run to its end. A stop, a steer, the deadline or the budget cancels it.
    end     Store the answer, the question or the error; or plan a run that resumes, repairs or steers, and start it.

Any step can be left at any moment: the row says enough for another host to go on from there.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from cosmo_deerflow.concurrency import InFlight, Shutdown, Ticket, timed_out
from cosmo_deerflow.errors import (
    WAY_BROKE,
    BadOutput,
    BridgeError,
    BudgetExceeded,
    GatewayError,
    Incomplete,
    RunCancelled,
    RunFailed,
    ShuttingDown,
    StoreFailed,
    TimedOut,
    TooLarge,
)
from cosmo_deerflow.gateway import launch
from cosmo_deerflow.gateway.client import Gateway, Stream
from cosmo_deerflow.gateway.launch import Launch, cancel_run
from cosmo_deerflow.gateway.wire import RunInfo
from cosmo_deerflow.jobs.chores import Chores
from cosmo_deerflow.jobs.leases import Lease, Steered, patiently
from cosmo_deerflow.jobs.quotas import Quotas, check_budget
from cosmo_deerflow.jobs.reader import TurnReader, Verdict
from cosmo_deerflow.jobs.recorder import Recorder
from cosmo_deerflow.jobs.reports import Reports
from cosmo_deerflow.jobs.wrap_up import Pace
from cosmo_deerflow.model.events import Event, ToolCall, ToolResult, UsageUpdate, ignore
from cosmo_deerflow.model.jobs import (
    STOPPED,
    Continue,
    End,
    Failure,
    Job,
    LeaseLost,
    Refused,
    Run,
    Send,
    Start,
    Steer,
    Stop,
)
from cosmo_deerflow.model.steering import Steering, StopReason
from cosmo_deerflow.model.stored import Output, Prompt
from cosmo_deerflow.model.tool_calls import BUS_PREFIX, is_unanswered
from cosmo_deerflow.settings.loading import Settings
from cosmo_deerflow.store.jobs import Texts
from cosmo_deerflow.store.texts import TextStore
from cosmo_deerflow.threads import runs
from cosmo_deerflow.threads.accounts import Accounts
from cosmo_deerflow.threads.runs import ListedRun
from cosmo_deerflow.threads.starting import start_request
from cosmo_deerflow.usage import Usage

# Time to read a run that ended before its deadline, though no host did.
LATE_READING_S = 120
CLOCK_CHECK_S = 0.2  # for a job that wraps up
_OUTCOMES = {"resume": "resumed", "repair": "repaired", "steer": "steered"}


@dataclass
class Runner:
    """Drives the job of one lease until it asks or ends. `output` is then what it left."""

    settings: Settings
    accounts: Accounts
    texts: TextStore
    recorder: Recorder
    quotas: Quotas
    chores: Chores
    reports: Reports
    in_flight: InFlight
    lease: Lease
    reader: TurnReader
    trace_id: str = ""

    def __post_init__(self) -> None:
        self.output: Output | None = None
        self._prompt: Prompt | None = None
        self._stream: Stream | None = None
        self._found: RunInfo | None = None  # the run as DeerFlow listed it, if this host did not start it
        self._reading: str | None = None  # the id of the run that has been started or found
        self._overspent_at: Usage | None = None  # the lead agent's tokens when a limit was first passed
        self._open_calls: set[str] = set()
        self._ticket: Ticket | None = None
        self.is_attended = True

    @property
    def job(self) -> Job:
        return self.lease.job

    @property
    def _gateway(self) -> Gateway:
        return self.accounts.client(self.job.conversation.user)

    def leave(self) -> None:
        """Nobody waits for the job here any more, so a shutdown hands it over at once."""
        self.is_attended = False
        if self._ticket and self._reading:
            self._ticket.lasts_until(Shutdown.BEGUN)

    async def drive(
        self,
        prompt: Prompt | None = None,
        listed: list[ListedRun] | None = None,
        on_started: Callable[[], Awaitable[None]] = ignore,
    ) -> None:
        """A request that has just stored the job gives its `prompt`, and the runs that it `listed` in the thread.

        Raises LeaseLost, or the error for which the lease is to undo the job or leave it to another host.
        """
        self._prompt, self.reader.watch = prompt, self._watch
        self._pace = Pace(self.lease.now(), self.job.total_usage.total_tokens)
        self.lease.may_have_run = listed is None and self.job.sent is not None
        try:
            # A shutdown lets a start finish, so that its caller learns the handle.
            async with self.in_flight.limited(None, Shutdown.FAREWELL_OVER) as self._ticket:
                while self.job.state == "running":
                    try:
                        if self._reading is None:
                            await self._start(listed)
                            await on_started()
                            listed, on_started = None, ignore
                            self._ticket.lasts_until(Shutdown.GRACE_OVER if self.is_attended else Shutdown.BEGUN)
                        await self._end(await self._read())
                    except LeaseLost:
                        raise
                    except Refused:  # a stop came first, or a write whose answer was lost had landed
                        self._reading, listed = self.job.run_id, None
                    except BridgeError as error:
                        await self._fail(error)
        except BridgeError as error:
            if self.job.run_id:
                self._report(self.job, None, "handed_over" if isinstance(error, ShuttingDown) else error.code.lower())
                with suppress(StoreFailed):
                    await self.recorder.note_seen(self.job, self.reader)
                    await self.lease.note(self.reader.progress(self.job, self._found))
            raise
        finally:
            self._ticket, self.reader.watch = None, ignore
            if self._stream:
                await self._stream.aclose()

    async def _start(self, listed: list[ListedRun] | None) -> None:
        """A stop does not cut a start request off: its answer is the quickest way to the run's id."""
        lease, is_late = self.lease, self.lease.now() >= self.job.run.deadline
        async with lease.until(lease.now() + LATE_READING_S if is_late else self.job.run.deadline, stoppable=False):
            listed = await self._await_earlier_request() if listed is None else listed
            job, found = self.job, runs.furthest(listed, self.job.id)
            if found and job.awaits(found.run):
                start = Start(found.id, _taken_over(found.run, job.run))
            else:
                found = next((one for one in listed if one.id == job.run_id), None)
                start = Start(job.run_id, job.run) if job.run_id else await self._launch(listed)
        self._found = found.info if found else None
        try:
            await lease.update(start)
        except LeaseLost:
            await self.chores.look_for_strays(job)
            raise
        self._reading, lease.may_have_run = start.run_id, False

    async def _await_earlier_request(self) -> list[ListedRun]:
        """No database can call back a request in flight, so its run gets `deerflow_timeout_s` to appear."""
        while True:
            job = self.job
            is_over = not job.sent or self.lease.now() > job.sent + self.settings.deerflow_timeout_s
            listed = await runs.list_runs(self._gateway, job.conversation)
            if is_over or ((found := runs.furthest(listed, job.id)) and job.awaits(found.run)):
                return listed
            await asyncio.sleep(launch.LOOK_EVERY_S)
            await self.lease.confirm()

    async def _launch(self, listed: list[ListedRun]) -> Start:
        job, lease = self.job, self.lease
        if job.stop:
            raise STOPPED.error()
        if lease.may_have_run and job.run.step == "prompt" and not job.one_handle:  # its caller may have sent it again
            raise RunFailed("The request that starts the job never reached DeerFlow", recoverable=True)
        await self._check_limits()
        prompt, streamed = await self._latest_prompt(), self.reader.latest_results
        body, run = await start_request(self._gateway, job, prompt, listed, streamed)
        if run.evidence and run.step in ("prompt", "answer"):
            await self.recorder.results.keep_uploads(job, prompt.uploads)
        if run.step in ("resume", "steer"):
            await self.recorder.results.note_lost(job, run.removed)
        if lease.may_have_run or not job.sent:  # a job on a new thread was stored as sent
            await lease.update(Send(_as_yet_untold(run, job.run)), Texts(self._prompt))
        look_s = self.settings.deerflow_timeout_s if job.key else 0
        attempt = Launch(self._gateway, job.conversation.thread_id, run.tag, partial(runs.has_tag, run.tag), look_s)
        attempt.may_exist = lease.may_have_run

        async def before_each() -> None:
            if attempt.may_exist:
                await self.chores.look_for_strays(job)
            await lease.confirm()
            lease.may_have_run = True

        try:
            self._stream = await attempt.start(body, before_each)
        except BridgeError as error:
            lease.may_have_run = attempt.may_exist
            if attempt.run_id:  # DeerFlow made the run, and failed to start it
                await lease.update(Start(attempt.run_id, _as_yet_untold(run, job.run)))
                raise RunFailed(error.cause, recoverable=error.recoverable) from error
            raise
        if attempt.found:  # an earlier request may have made it, which knew of fewer steers
            run = _as_yet_untold(run, ListedRun.of(attempt.found).run)
        return Start(str(attempt.run_id), run)

    async def _latest_prompt(self) -> Prompt:
        return self._prompt or await self.texts.prompt(self.job)

    async def _schema(self) -> str | None:
        return (await self._latest_prompt()).schema if self.job.run.typed else None

    async def _read(self) -> Verdict:
        job, lease, found = self.job, self.lease, self._found
        schema = await self._schema()
        stream, self._stream, self._open_calls = self._stream, None, set()
        if not found or found.active:
            self._pace.model_was_called(lease.now())
            clock = asyncio.create_task(self._watch_clock()) if job.run.wrap_up else None
            try:
                async with lease.until(job.run.deadline, steerable=True):
                    if found:
                        await lease.note(self.reader.progress(job, found))
                        await self._check_tokens()
                    return await self.reader.judge(job, schema, stream, is_over=False)
            except (RunCancelled, TimedOut, BudgetExceeded, TooLarge) as error:
                self._found = await cancel_run(self._gateway, job.conversation.thread_id, str(job.run_id))
                was_cut = self._found is None or self._found.status == "interrupted"
                if was_cut or isinstance(error, BudgetExceeded | TooLarge):
                    return Verdict(error=error.then("The run was cancelled" if isinstance(error, TimedOut) else ""))
            finally:
                if clock:
                    clock.cancel()
                if stream:
                    await stream.aclose()
        async with lease.until(lease.now() + LATE_READING_S, stoppable=False):  # an answer that is paid for is given
            return await self.reader.judge(job, schema, None, is_over=True)

    async def _watch(self, events: Sequence[Event]) -> None:
        """Counts tokens as they are spent. Past a limit the job ends once it goes on to spend more."""
        if self.reader.steps:
            with suppress(BridgeError):  # they wait for the next event, or for the end
                await self._keep_steps()
        for event in events:
            if isinstance(event, ToolResult) and event.is_error:
                await self._check_required(event.name, event.output or "")
        calls = [event.id for event in events if isinstance(event, ToolCall)]
        results = [event.id for event in events if isinstance(event, ToolResult)]
        self._open_calls = self._open_calls.union(calls).difference(results)
        if calls or results or any(isinstance(event, UsageUpdate) for event in events):
            goes_on, progress = bool(calls or self._open_calls), self.reader.progress(self.job, self._found)
            # A call that answers needs no write of its own, since the job's end follows it.
            if goes_on or results or self.quotas.counts_tokens(self.job.caller):
                uses = self.reader.tools
                await self.lease.note(progress, [uses[one] for one in dict.fromkeys(calls + results) if one in uses])
            try:
                await self._check_tokens()
            except BudgetExceeded:
                if goes_on or self._overspent_at not in (None, progress.usage):
                    raise
                self._overspent_at = progress.usage
            if self.job.run.wrap_up:
                await self._keep_pace(progress.total_usage.total_tokens, bool(calls), goes_on or bool(results))

    async def _keep_steps(self) -> None:
        await self.recorder.results.keep(self.job, self.reader.steps)
        self.reader.steps.clear()

    async def _check_required(self, name: str, error: str) -> None:
        """The tools server stops such a job itself, unless it is the server that is away."""
        declared = self.settings.tools.get(tool := name.removeprefix(BUS_PREFIX))
        if tool != name and declared and declared.required and is_unanswered(tool, error) and not self.job.stop:
            await self.lease.update(Stop(Failure.of_tool(tool, "DeerFlow got no answer from the tools server")))

    async def _keep_pace(self, used: int, has_called: bool, goes_on: bool) -> None:
        pace, budget, follower = self._pace, self.job.run.budget, self.reader.follower
        if has_called:
            pace.model_answered(self.lease.now(), used)
        if not self._open_calls:
            pace.model_was_called(self.lease.now())
        if goes_on and budget and follower and pace.is_short_of_tokens(follower.lead_calls, used, budget):
            await self._wrap_up("budget")

    async def _watch_clock(self) -> None:
        """A message that is being written may be the report itself, so it is not interrupted."""
        while not self.job.stop_reason:
            await asyncio.sleep(CLOCK_CHECK_S)
            left_s, follower = self.job.run.deadline - self.lease.now(), self.reader.follower
            if self._pace.is_short_of_time(left_s, self.settings.run_timeout_s) and not (
                follower and follower.is_writing
            ):
                await self._wrap_up("deadline")

    async def _wrap_up(self, reason: StopReason) -> None:
        if not self.job.stop_reason:
            with suppress(Refused, StoreFailed):  # it is being stopped, or has another owner
                await self.lease.update(Steer(Steering(finish=reason)))

    async def _check_tokens(self) -> None:
        if self.job.run.budget is not None:
            check_budget(self.job, self.reader.progress(self.job, self._found).total_usage)
        with suppress(StoreFailed):
            await self.quotas.check_tokens(self.job.caller)

    async def _check_limits(self) -> None:
        await self._check_tokens()
        if self.lease.now() >= self.job.run.deadline:
            raise timed_out(self.settings.run_timeout_s)

    async def _end(self, verdict: Verdict) -> None:
        if self.job.run.evidence:
            await patiently(self._keep_steps)
            verdict = await patiently(partial(self.recorder.results.judged, self.job, verdict, await self._schema()))
        job, lease = self.job, self.lease
        asks = bool(verdict.outcome and verdict.outcome.question)
        is_cut = isinstance(verdict.error, RunCancelled | Incomplete | BadOutput) or verdict.remedy
        if not job.stop and (job.untold if is_cut else not verdict.error and job.must_go_on(asks)):
            verdict = Verdict(verdict.outcome, error=Steered(), remedy="steer")
        if verdict.remedy or (isinstance(verdict.error, RunCancelled) and self._found):
            try:  # an earlier owner may have cancelled it for one of these
                await self._check_limits()
            except (BudgetExceeded, TimedOut) as error:
                verdict = verdict.as_it_is(job, error)
        if verdict.remedy and verdict.error and not job.stop:
            if verdict.remedy == "steer" and not verdict.outcome:  # its stream was left before its last results
                await self.reader.salvage(job)
                await self._keep_steps()
            await self.recorder.note_seen(job, self.reader)
            self._prompt = Prompt(verdict.advice, (await self._latest_prompt()).schema, is_ours=True)
            change = Continue(self.reader.progress(job, self._found), verdict.remedy, Failure.of(verdict.error))
            moved = await lease.update(change, Texts(self._prompt))
            self._reading = self._found = None
            return self._report(job, moved, _OUTCOMES[verdict.remedy])
        ended = self._found if self._found and not self._found.active else None
        output = await patiently(partial(self.recorder.record, job, self.reader, verdict, ended))
        await self._close(verdict.error, output)

    async def _fail(self, error: BridgeError) -> None:
        """Ends the job with `error`, unless it is for the lease to undo it, or for another host to go on with it."""
        job, lease = self.job, self.lease
        is_unsent = not (job.run_id or lease.may_have_run)
        has_waited = job.before is not None and job.before.state == "queued"
        if is_unsent and job.tentative and not (has_waited or job.stop):
            raise error
        is_hopeless = lease.now() > job.run.deadline + LATE_READING_S or (is_unsent and isinstance(error, GatewayError))
        if isinstance(error, StoreFailed | ShuttingDown) or (isinstance(error, WAY_BROKE) and not is_hopeless):
            raise error
        if lease.may_have_run or isinstance(error, WAY_BROKE):
            await self.chores.look_for_strays(job)
        output = Output()
        with suppress(BridgeError):
            output = await self.recorder.record(job, self.reader, Verdict(error=error))
        await self._close(error, output)

    async def _close(self, error: BridgeError | None, output: Output) -> None:
        job = self.job
        progress, failure = self.reader.progress(job, self._found), Failure.of(error) if error else None
        ended = await self.lease.update(End(progress, failure, output.question is not None), Texts(output=output))
        self.output = output
        if ended.error and not job.run_id:
            return self.reports.failure(self.trace_id, job.caller, ended.error.error())
        outcome = ended.error.code.lower() if ended.error else "question" if output.question else "answer"
        self._report(job, ended, "stopped" if ended.state == "cancelled" else outcome)

    def _report(self, job: Job, after: Job | None, outcome: str) -> None:
        tokens = after.total_usage.total_tokens - job.run.spent.total_tokens if after else None
        duration_s = self.lease.now() - (job.run.deadline - self.settings.run_timeout_s)
        self.reports.run(self.trace_id, job, max(duration_s, 0), tokens, outcome)


def _as_yet_untold(run: Run, before: Run) -> Run:
    """A steer counts as told only once the run that carries it exists."""
    return replace(run, told=before.told, stop_reason=before.stop_reason)


def _taken_over(found: Run, planned: Run) -> Run:
    """DeerFlow's record of a run, under the terms that the row has. A store that is an old copy has older ones."""
    terms = found if found.number > planned.number and found.tag.startswith(found.job) else planned
    run = replace(found, sender=planned.sender, anonymous=planned.anonymous, key=planned.key, typed=terms.typed)
    run = replace(
        run,
        budget=terms.budget,
        evidence=terms.evidence,
        chain=planned.chain,
        wrap_up=terms.wrap_up,
        retries=terms.retries,
        deadline=max(found.deadline, planned.deadline),
    )
    return replace(run, files=tuple(dict.fromkeys(found.files + (planned.files if terms is planned else ()))))
