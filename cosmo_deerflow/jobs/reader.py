"""Reads one turn of a job from DeerFlow, through the runs that resume it, and says what it comes to."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from cosmo_deerflow import schemas
from cosmo_deerflow.errors import BadInput, BadOutput, BridgeError, Incomplete, ModelFailed, RunCancelled, RunFailed
from cosmo_deerflow.gateway.client import Stream
from cosmo_deerflow.gateway.follow import Follower, RunOrphaned
from cosmo_deerflow.gateway.stream.seen import Step
from cosmo_deerflow.gateway.wire import Message, RunInfo, Values
from cosmo_deerflow.model.details import brief, clipped
from cosmo_deerflow.model.events import Emit, Event, Reasoning, Retry, Text, ToolCall, ToolResult, UsageUpdate, ignore
from cosmo_deerflow.model.jobs import Job, Progress
from cosmo_deerflow.model.results import Claim, Data, Evidence, Outcome
from cosmo_deerflow.model.stored import ToolUse
from cosmo_deerflow.schemas.claims import read_with_claims
from cosmo_deerflow.settings.runs import RunSettings
from cosmo_deerflow.threads.accounts import Accounts
from cosmo_deerflow.threads.catalog import missing_assistant
from cosmo_deerflow.threads.history import recall
from cosmo_deerflow.usage import Usage

MAX_REPAIRS = 2


@dataclass(frozen=True, slots=True)
class Verdict:
    """What a run came to. With a `remedy`, another run may yet put its `error` right, and is told `advice`."""

    outcome: Outcome | None = None
    data: Data | None = None
    error: BridgeError | None = None
    remedy: Literal["resume", "repair", "steer"] | None = None
    advice: str = ""
    claims: tuple[Claim, ...] | None = None  # of a job with `evidence`
    evidence: tuple[Evidence, ...] | None = None  # the same, once they are checked

    def refused(self, job: Job, schema: str, cause: str, problem: str) -> "Verdict":
        """For an answer that cannot be used. While the job has repairs left, its model is told the `problem`."""
        verdict = replace(self, error=BadOutput(cause))
        if job.run.repairs >= MAX_REPAIRS:
            return verdict.as_it_is(job)
        instruction = schemas.instruction(json.loads(schema), with_evidence=bool(job.run.evidence))
        return replace(verdict, remedy="repair", advice=f"{schemas.correction(problem)} {instruction}")

    def as_it_is(self, job: Job, limit: BridgeError | None = None) -> "Verdict":
        """When no further run is to follow. Data whose evidence is only to be reported is an answer all the same."""
        if self.evidence is not None and job.run.evidence == "report":
            return replace(self, error=None, remedy=None)
        return replace(self, error=limit or self.error, remedy=None)


class TurnReader:
    """One caller's reading of a job. It outlasts a change of owner, so that the caller hears nothing twice.

    `emit` gets the events that the caller may see, with text only if it asked to `stream`. `watch` gets all but
    lone text.
    """

    def __init__(self, accounts: Accounts, settings: RunSettings, emit: Emit = ignore, *, stream: bool = False) -> None:
        self.emit = emit
        self.stream = stream
        self.watch: Emit = ignore
        self.job: Job | None = None  # as it was when its run was last read
        self.follower: Follower | None = None
        self.tools: dict[str, ToolUse] = {}
        self.steps: list[Step] = []  # of a job with `evidence`, until its owner has stored them
        self.unanswered: list[str] = []  # also those of the runs that a repair followed
        self._accounts = accounts
        self._settings = settings

    @property
    def latest_results(self) -> Sequence[Message]:
        return self.follower.latest_results if self.follower else ()

    def progress(self, job: Job, listed: RunInfo | None = None) -> Progress:
        """The whole job's tokens, as far as this has read or DeerFlow has `listed` them."""
        follower = self.follower if self.job and self.job.run_id == job.run_id else None
        used = follower.usage if follower else Usage()
        used = max(used, listed.usage, key=_tokens) if listed else used
        if not job.run_id or job.run.spent.total_tokens + used.total_tokens <= job.total_usage.total_tokens:
            return Progress(job.usage, job.total_usage, follower.files if follower else ())
        lead, files = (follower.lead_usage, follower.files) if follower else (Usage(), ())
        return Progress(max(job.run.lead_spent + lead, job.usage, key=_tokens), job.run.spent + used, files)

    async def read(self, job: Job, stream: Stream | None = None, *, is_over: bool = False) -> Outcome:
        """Reads `stream`, or joins the job's run. Raises as `Follower.follow` does."""
        follower = await self._follower_of(job)
        return await (follower.collect() if is_over else follower.follow(stream))

    async def judge(self, job: Job, schema: str | None, stream: Stream | None, *, is_over: bool) -> Verdict:
        """Reads the run to its end. It raises only what says nothing of that end."""
        try:
            outcome = await self.read(job, stream, is_over=is_over)
        except RunOrphaned as error:
            return Verdict(error=error, remedy="resume" if job.run.resumes < self._settings.max_resumes else None)
        except RunFailed as error:
            gateway = self._accounts.client(job.conversation.user)
            return Verdict(error=await missing_assistant(gateway, job.run.choice.assistant) or error)
        except (ModelFailed, RunCancelled, BadInput) as error:
            return Verdict(error=error)
        self.unanswered += outcome.unanswered
        if outcome.incomplete:
            return Verdict(outcome, error=Incomplete(outcome.incomplete))
        if outcome.question or schema is None:
            return Verdict(outcome)
        wanted, claims = json.loads(schema), None
        if job.run.evidence:
            found, claims = await read_with_claims(wanted, outcome.answer)
        else:
            found = await schemas.read_data(wanted, outcome.answer)
        if isinstance(found, Data):
            return Verdict(outcome, found, claims=claims)
        return Verdict(outcome).refused(
            job, schema, f"The answer does not fit output_schema: {found.problem}", found.problem
        )

    async def salvage(self, job: Job) -> Outcome | None:
        """What a run that was stopped or failed had written."""
        if job.run_id:
            return await (await self._follower_of(job)).salvage()
        return self.follower.so_far() if self.follower else None

    async def show(self, job: Job, events: Sequence[Event]) -> None:
        """With a schema the answer is the data alone, so no text is sent."""
        hidden = (Text, Retry, Reasoning) if not self.stream else (Text, Retry) if job.run.typed else ()
        shown = [
            replace(event, output=None) if isinstance(event, ToolResult) and not self._settings.tool_outputs else event
            for event in events
            if not isinstance(event, hidden)
        ]
        if shown:
            await self.emit(shown)

    def close(self) -> None:
        """The follower refers back to this, so without it the answer would stay in memory until a collection."""
        self.follower, self.watch = None, ignore

    async def _follower_of(self, job: Job) -> Follower:
        earlier, self.job, run_id = self.job, job, str(job.run_id)
        if self.follower and earlier and earlier.run_id == run_id:
            return self.follower
        if not (self.follower and earlier and earlier.run_id in job.run.lost):
            before = self.follower if job.run.step == "steer" else None
            gateway, accepted = self._accounts.client(job.conversation.user), self._settings.accepted_finish_reasons
            self.follower = Follower(
                gateway, job.conversation.thread_id, run_id, self._recall, self._pass_on, accepted or ()
            )
            if job.run.evidence:
                self.follower.note_steps_in(self.steps)
            await self.show(job, self.follower.take_over(before) if before else [])
        if job.run.lost:
            try:
                await self.follower.continue_in(run_id)
            except BaseException:
                self.job = earlier  # so that the next reading does this again
                raise
        return self.follower

    async def _recall(self) -> Values | None:
        assert self.job
        where = self.job.conversation
        return await recall(self._accounts.client(where.user), where.thread_id, str(self.job.run_id), self.job.run)

    async def _pass_on(self, events: Sequence[Event]) -> None:
        assert self.job
        # Nearly every read is of text alone, which has nothing to count or note.
        if len(events) == 1 and type(events[0]) is Text and not self.steps:
            return await self.show(self.job, events)
        for event in events:
            if isinstance(event, ToolCall):
                self.tools[event.id] = ToolUse(event.id, event.name, json.dumps(brief(event.input)))
            elif isinstance(event, ToolResult) and (use := self.tools.get(event.id)):
                output = clipped(event.output or "") if self._settings.tool_outputs else None
                self.tools[event.id] = replace(use, is_error=event.is_error, output=output)
        job = self.job
        await self.show(
            job, [UsageUpdate(self.progress(job).total_usage) if type(e) is UsageUpdate else e for e in events]
        )
        await self.watch(events)
        if self.watch is ignore:
            self.steps.clear()


def _tokens(usage: Usage) -> int:
    return usage.total_tokens
