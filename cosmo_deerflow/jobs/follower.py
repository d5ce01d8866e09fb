"""Follows a job through its resumptions and repairs, until it asks or ends."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from cosmo_deerflow import schemas
from cosmo_deerflow.errors import (
    BadOutput,
    BridgeError,
    GatewayError,
    Incomplete,
    LoginFailed,
    RunFailed,
    ShuttingDown,
    StopFailed,
    Unreachable,
)
from cosmo_deerflow.gateway.client import Stream
from cosmo_deerflow.gateway.follow import Follower, RunOrphaned
from cosmo_deerflow.gateway.wire import Values
from cosmo_deerflow.jobs.scope import Scope
from cosmo_deerflow.model.events import Emit, Event, Retry, Status, Text, UsageUpdate
from cosmo_deerflow.model.requests import Schema
from cosmo_deerflow.model.results import Data, JobIds, Outcome
from cosmo_deerflow.runs.catalog import missing_assistant
from cosmo_deerflow.runs.history import recall
from cosmo_deerflow.runs.records import JobRecord
from cosmo_deerflow.runs.run import Prompt, Run
from cosmo_deerflow.runs.store import Conversation
from cosmo_deerflow.usage import Usage

T = TypeVar("T")
MAX_REPAIRS = 2
GATEWAY_POLL_S = 1
WAY_BROKE = Unreachable | GatewayError | LoginFailed | ShuttingDown | StopFailed
"""After these errors the run itself may be whole, or still going."""


@dataclass(frozen=True, slots=True)
class Finished:
    """A job that has asked, or ended with its whole answer."""

    outcome: Outcome
    data: Data | None = None


class JobFollower(ABC):
    """The reader of a job's runs. The host that owns the job starts each next run; others wait for it.

    `job` is None for a run that was stored without a job.
    """

    def __init__(self, scope: Scope, conversation: Conversation, job: JobRecord | None, emit: Emit) -> None:
        self.scope = scope
        self.conversation = conversation
        self.record = job
        self.emit = emit
        self.run: Run | None = None
        self.reader: Follower | None = None

    @property
    def ids(self) -> JobIds:
        return self.conversation.ids(self.record, self.run.id if self.run else None)

    @property
    def schema(self) -> Schema | None:
        key = self.record and self.record.output_schema
        return json.loads(str(self.conversation.metadata[key])) if key else None

    @property
    def usage(self) -> tuple[Usage, Usage]:
        """The whole job's tokens: the lead agent's, and all."""
        job, run, reader = self.record, self.run, self.reader
        stored = (job.usage, job.total_usage) if job else (Usage(), Usage())
        if run is None or (job and job.counted == run.id):
            return stored
        lead, total = (reader.lead_usage, reader.usage) if reader else (Usage(), Usage())
        seen = [(run.record.lead_spent + lead, run.record.spent + used) for used in (total, run.info.usage)]
        return max(*seen, stored, key=lambda pair: pair[1].total_tokens)  # an earlier host may have seen more

    async def follow(self, stream: Stream | None) -> Finished:
        """Reads `stream`, or joins `run`. Raises unless the job asks or has its whole answer."""
        while True:
            assert self.run
            record = self.run.record
            gateway, thread_id = self.conversation.gateway, self.conversation.thread_id
            self.reader = self.reader or Follower(gateway, thread_id, self.run.id, self._recall, self._pass_on)
            try:
                outcome = self.carried(await self._read(self.reader, stream))
            except RunOrphaned as error:
                if record.resumes >= self.scope.settings.max_resumes:
                    raise
                stream = await self.next_run(Prompt("", record.choice, "resume"), error)
                await self.reader.continue_in(self.run.id)
                continue
            except RunFailed as error:
                raise await missing_assistant(gateway, record.choice.assistant) or error from None
            if outcome.incomplete:
                raise Incomplete(outcome.incomplete)
            if outcome.question or (schema := self.schema) is None:
                return Finished(outcome)
            if isinstance(found := await schemas.read_data(schema, outcome.answer), Data):
                return Finished(outcome, found)
            misfit = BadOutput(f"The answer does not fit output_schema: {found.problem}")
            if record.repairs >= MAX_REPAIRS:
                raise misfit
            stream = await self.next_run(Prompt(schemas.repair_prompt(schema, found), record.choice, "repair"), misfit)
            self.reader = None

    @abstractmethod
    async def next_run(self, prompt: Prompt, otherwise: BridgeError) -> Stream | None:
        """Sets `run` to the one that resumes or repairs it. Raises `otherwise` if there will be none."""

    def check(self, event: Event) -> None:  # noqa: B027
        """Sees each event but text, and may end the job by raising."""

    def release(self) -> None:
        """The reader refers back to this, so without it the answer would stay in memory until a collection."""
        self.reader = None

    def carried(self, outcome: Outcome) -> Outcome:
        """With the files of the answer that this one repairs."""
        earlier = self.run.record.files if self.run else ()
        return replace(outcome, files=tuple(dict.fromkeys([*earlier, *outcome.files]))) if earlier else outcome

    async def patiently(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Waits for a Gateway that is down, until the job's deadline, unless resumption is off."""
        said = False
        while True:
            try:
                return await attempt()
            except Unreachable:
                record = self.run and self.run.record
                may_wait = record and self.scope.settings.max_resumes and time.time() < record.deadline
                if self.conversation.gateway.http.reachable or not may_wait:
                    raise
            if not said:
                said = True
                await self.emit([Status("DeerFlow's Gateway is unreachable: the job goes on when it is back")])
            await asyncio.sleep(GATEWAY_POLL_S)

    async def _recall(self) -> Values | None:
        assert self.run
        return await recall(self.conversation.gateway, self.conversation.thread_id, self.run.id, self.run.record)

    async def _read(self, reader: Follower, stream: Stream | None) -> Outcome:
        assert self.run
        streams, is_over = [stream], not (stream or self.run.info.active)
        return await self.patiently(
            lambda: reader.collect() if is_over else reader.follow(streams.pop() if streams else None)
        )

    async def _pass_on(self, events: Sequence[Event]) -> None:
        """With a schema the answer is the data alone, so no text is sent."""
        shown: list[Event] = []
        has_schema = self.record and self.record.output_schema
        try:
            for event in events:
                if isinstance(event, Text | Retry):
                    shown += [] if has_schema else [event]
                    continue
                shown.append(UsageUpdate(self.usage[1]) if isinstance(event, UsageUpdate) else event)
                self.check(event)
        finally:
            await self.emit(shown)
