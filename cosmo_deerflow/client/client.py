"""The client's entry points: starting, finding and listing jobs."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterable
from dataclasses import replace
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Self, TypedDict, Unpack

from cosmonapse import Dendrite
from pydantic import JsonValue, PydanticUserError, TypeAdapter

from cosmo_deerflow.client import pieces
from cosmo_deerflow.client.dendrite import DendriteTransport
from cosmo_deerflow.client.follower import Follower, OnProgress
from cosmo_deerflow.client.job import Job, OnQuestion, UnsentRequest, Watcher
from cosmo_deerflow.client.nats import NatsTransport
from cosmo_deerflow.client.pacer import pacing
from cosmo_deerflow.client.results import JobResult, T
from cosmo_deerflow.client.transport import Transport, checked, expect
from cosmo_deerflow.client.typed import schema_of
from cosmo_deerflow.client.uploads import FileInput, checked_uploads
from cosmo_deerflow.errors import BadInput, BridgeError, nearest, quoted
from cosmo_deerflow.model.requests import (
    DEFAULT_PAGE,
    EvidenceMode,
    JobRef,
    JobRequest,
    ListRequest,
    Mode,
    PlainRequest,
    Request,
    ResultRequest,
    RunRequest,
    Schema,
    TranscriptRequest,
)
from cosmo_deerflow.model.results import JobInfo, JobPage, JobState, Notice, Result
from cosmo_deerflow.settings.keywords import ConnectKeywords
from cosmo_deerflow.settings.loading import load_settings

log = logging.getLogger(__name__)

STOP_S = 10.0  # how long a cancelled `run` waits for its job to be stopped


class PromptOptions(TypedDict, total=False):
    """The keywords of `Client.run` and `Client.start`. The host decides whatever is left out."""

    mode: Mode | None
    model: str | None
    assistant: str | None
    conversation: str | None
    user: str | None
    files: Iterable[FileInput] | None
    key: str | None
    token_budget: int | None
    wrap_up: bool
    output_schema: Schema | None
    evidence: EvidenceMode | None
    on_question: OnQuestion | None
    on_event: OnProgress | None


class JobFilters(TypedDict, total=False):
    """The keywords of `Client.jobs`. `search` looks in prompts, titles and keys, in any letter case."""

    offset: int
    limit: int
    state: JobState | None
    since: datetime | date | timedelta | str | None
    search: str | None


def _as_text(since: date | timedelta | str | None) -> str | None:
    """`since` as the wire takes it. A datetime with no zone is in local time, as everywhere in Python."""
    if isinstance(since, timedelta):
        return f"{since.total_seconds():f}s"
    if isinstance(since, datetime):
        return since.astimezone().isoformat()
    return since.isoformat() if isinstance(since, date) else since


class UnknownKeyword(BadInput, TypeError):
    """A call has a keyword that it does not take."""


def _check_keywords(given: Iterable[str], known: Iterable[str]) -> None:
    for name in sorted(set(given) - set(known)):
        raise UnknownKeyword(f"There is no keyword {quoted(name)}{nearest(name, known)}")


def _adapter(output: type[T] | None) -> tuple[TypeAdapter[T] | None, Schema | None]:
    try:
        adapter = None if output is None else TypeAdapter(output)
        return adapter, schema_of(adapter) if adapter else None
    except PydanticUserError:
        raise BadInput(f"output must be a type that pydantic can describe in JSON, not {quoted(output)}") from None


class Client:
    """A client of DeerFlow, over NATS (`connect`) or a cosmonapse Dendrite (`on`). Every failure is a BridgeError."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    @classmethod
    def connect(cls, *, config_file: str | Path | None = None, **options: Unpack[ConnectKeywords]) -> Self:
        """A client of the Synadia agent that `cosmo-deerflow start` serves. Use it with `async with`.

        Each keyword is a setting, so the environment or the config file may give it instead.
        """
        _check_keywords(options, [*ConnectKeywords.__annotations__, "config_file"])
        return cls(NatsTransport(load_settings(options, config_file)))

    @classmethod
    def on(cls, dendrite: Dendrite, neuron: str = "deerflow", *, object_store: str | None = None) -> Self:
        """A client of the Neuron `neuron`, through a started orchestrator Dendrite, which the caller must stop.

        On a NATS Synapse, files too large for a signal go through the host's bucket `object_store`.
        """
        return cls(DendriteTransport(dendrite, neuron, object_store))

    async def __aenter__(self) -> Self:
        await self._transport.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def run(
        self, prompt: str, *, output: type[T] | None = None, **options: Unpack[PromptOptions]
    ) -> JobResult[T]:
        """Runs `prompt`, which is never read as a command, and waits for the whole answer.

        Cancelling the task that awaits this stops the job, unless it has a `key` by which to join it again.
        """
        job = self.prepare(prompt, output=output, **options)
        try:
            return await job.result()
        except asyncio.CancelledError:
            await _abandon(job)
            raise

    async def start(self, prompt: str, *, output: type[T] | None = None, **options: Unpack[PromptOptions]) -> Job[T]:
        """Starts a job that goes on without its caller, and returns as soon as it has a handle."""
        job = self.prepare(prompt, output=output, detach=True, **options)
        try:
            await job.submit()
        except asyncio.CancelledError:
            await _abandon(job)
            raise
        return job

    def prepare(
        self,
        prompt: str,
        *,
        output: type[T] | None = None,
        detach: bool = False,
        withdraws: bool = False,
        **options: Unpack[PromptOptions],
    ) -> Job[T]:
        """A job whose prompt is checked now, and sent by its first `submit`, `result` or `events`.

        Cancelling that call withdraws a prompt that has no handle yet. A keyed prompt is withdrawn only with
        `withdraws`.
        """
        _check_keywords(options, [*PromptOptions.__annotations__, "output"])
        adapter, schema = _adapter(output)
        if adapter and options.get("output_schema") is not None:
            raise BadInput("Give output or output_schema, not both")
        request = RunRequest(
            prompt,
            conversation=options.get("conversation"),
            user=options.get("user"),
            mode=options.get("mode"),
            model=options.get("model"),
            assistant=options.get("assistant"),
            key=options.get("key"),
            token_budget=options.get("token_budget"),
            output_schema=options.get("output_schema") if schema is None else schema,
            evidence=options.get("evidence"),
            wrap_up=options.get("wrap_up") or False,
            detach=detach,
        )
        return Job(
            Follower(self._transport, key=request.key, withdraws=withdraws or request.key is None),
            Watcher(options.get("on_event"), options.get("on_question")),
            adapter,
            UnsentRequest(checked(request), checked_uploads(options.get("files") or ())),
        )

    def job(
        self,
        handle: str | None = None,
        *,
        key: str | None = None,
        output: type[T] | None = None,
        on_question: OnQuestion | None = None,
        on_event: OnProgress | None = None,
    ) -> Job[T]:
        """The job with that handle or key. Nothing is sent until it is used."""
        if (handle is None) == (key is None):
            raise BadInput("Name the job by a handle or a key, and not both")
        checked(ResultRequest(JobRef(handle, key)))
        return Job(Follower(self._transport, handle, key), Watcher(on_event, on_question), _adapter(output)[0])

    async def jobs(self, **filters: Unpack[JobFilters]) -> list[JobInfo]:
        """A page of this caller's jobs, the most recently active first. Over NATS, the caller must sign."""
        _check_keywords(filters, JobFilters.__annotations__)
        page, since = (filters.get("offset", 0), filters.get("limit", DEFAULT_PAGE)), _as_text(filters.get("since"))
        request = ListRequest(*page, filters.get("state"), since, filters.get("search"))
        return list(expect(JobPage, await self.request(request)).jobs)

    async def as_completed(self, jobs: Iterable[Job[T]]) -> AsyncGenerator[Job[T]]:
        """Yields each of `jobs` when it ends, or has a question that `on_question` leaves open. `result` says which."""
        async with pacing(self._transport) as pacer:

            async def ended(job: Job[T]) -> Job[T]:
                await job.wait(pacer)
                return job

            waits = [asyncio.create_task(ended(job)) for job in jobs]
            try:
                for next_to_end in asyncio.as_completed(waits):
                    yield await next_to_end
            finally:
                for wait in waits:
                    wait.cancel()
                await asyncio.gather(*waits, return_exceptions=True)

    async def skills(self) -> dict[str, str]:
        """DeerFlow's skills, each with its description. A prompt that begins `/NAME` uses one."""
        skills = expect(Notice, await self.request(PlainRequest("skills"))).facts.get("skills")
        listed = [skill for skill in skills if isinstance(skill, dict)] if isinstance(skills, list) else []
        return {str(skill.get("name")): str(skill.get("description") or "") for skill in listed}

    async def memory(self, *, conversation: str | None = None, user: str | None = None) -> JsonValue:
        """What DeerFlow remembers of this caller, of a `conversation` or, on a Dendrite, of a `user`."""
        return expect(Notice, await self.request(PlainRequest("memory", conversation, user))).facts.get("memory")

    async def forget(self, *, conversation: str | None = None, user: str | None = None) -> None:
        """Erases what `memory` shows."""
        await self.request(PlainRequest("forget", conversation, user))

    async def request(self, request: Request) -> Result:
        """The reply to any request that is no prompt, such as one that was read from a text command."""
        request = checked(request)
        if not isinstance(request, JobRequest):
            return await Follower(self._transport).send(request)
        follower = Follower(self._transport, request.job.handle, request.job.key)
        request = replace(request, job=await follower.ref())
        if isinstance(request, TranscriptRequest):
            return await pieces.transcript(follower, request)
        return await follower.send(request)


async def _abandon(job: Job[T]) -> None:
    """Stops a job that nobody could find again."""
    if job.handle and job.key is None:
        try:
            await asyncio.wait_for(job.stop(), STOP_S)
        except (BridgeError, TimeoutError) as error:
            log.warning("a cancelled job could not be stopped, and may go on: %s", str(error) or "no reply")
