"""A Synadia agent as a Neuron. Its open questions live in this process, so run one host for each id."""

import asyncio
import hashlib
import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from nats.aio.client import Client
from pydantic import ValidationError
from synadia_ai.agents import Attachment, Envelope, Query, ResponseChunk, StreamMessage

from cosmo_deerflow.concurrency import BackgroundTasks, InFlight, Limiter
from cosmo_deerflow.errors import (
    BadInput,
    BridgeError,
    NotFound,
    PartLost,
    TooLarge,
    Unreachable,
    first_problem,
)
from cosmo_deerflow.model import files as attachments
from cosmo_deerflow.model.events import Queued, Status, Text
from cosmo_deerflow.settings.common import HostSettings
from cosmo_deerflow.synadia.client import AgentClient, checked_address
from cosmo_deerflow.synapse.context import VIA, TaskContext, current_context
from cosmo_deerflow.synapse.inputs import PROMPT_SPELLINGS
from cosmo_deerflow.synapse.outputs import write_error
from cosmo_deerflow.synapse.sizes import SizeLimit

MAX_ANSWER_CHARS = 64 << 20  # text and base64 together
_OURS = {*PROMPT_SPELLINGS, "messages", "history", "attachments", "stream", "clarification", VIA}


@dataclass
class _Call:
    """One prompt to the agent. It holds a slot until it is closed."""

    messages: AsyncGenerator[StreamMessage]
    trace_id: str
    stream: bool
    finalize: bool
    text: list[str] = field(default_factory=list)
    files: list[dict[str, Any]] = field(default_factory=list)
    chars: int = 0
    summary: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class _Paused:
    call: _Call
    query: Query
    expiry: asyncio.TimerHandle


def _envelope(text: object, files: object, fields: dict[str, Any]) -> Envelope:
    try:
        envelope = Envelope.model_validate({**fields, "prompt": text, "attachments": files or None})
    except ValidationError as error:
        raise BadInput(f"Bad input: {first_problem(error)}") from None
    if not envelope.prompt.strip():
        raise BadInput("The prompt is empty")
    for attachment in envelope.attachments or []:
        attachments.decoded(attachment.filename, attachment.content)
    return envelope


def _prompt_of(input: dict[str, Any]) -> object:
    match input.get("messages"):
        case [{"content": only}]:
            told = only
        case [*several] if all(isinstance(message, dict) for message in several):
            told = "\n\n".join(f"{message.get('role')}: {message.get('content')}" for message in several)
        case _:
            told = ""
    return next((input[key] for key in PROMPT_SPELLINGS if input.get(key)), told)


def _artifact(attachment: Attachment) -> dict[str, Any]:
    name = attachment.filename
    try:
        attachments.checked_name(name)
    except BadInput:  # a workflow will write it to disk under this name
        name = "file_" + attachments.distinct_names([name[-50:]])[0]
    try:
        size = len(attachments.decoded(name, attachment.content))
    except BadInput as error:
        raise BridgeError(f"The agent sent a damaged file: {error}") from None
    return {"filename": name, "size": size, "content": attachment.content}


class Relay:
    def __init__(
        self, address: str, connection: Callable[[], Awaitable[Client]], options: HostSettings, size: SizeLimit
    ) -> None:
        self.address = checked_address(address)
        self._connection = connection
        self._options = options
        self._size = size
        self._client: AgentClient | None = None
        self._slots = Limiter(options.max_runs, options.max_queue)
        self._work = InFlight()
        self._tasks = BackgroundTasks()
        self._paused: dict[tuple[str, str], list[_Paused]] = {}

    async def client(self) -> AgentClient:
        nc = await self._connection()
        self._client = self._client or AgentClient(nc, self.address)
        return self._client

    async def __call__(self, input: dict[str, Any], context: list[Any] | None = None) -> dict[str, Any]:
        job = current_context(self._size)
        try:
            if not isinstance(input, dict):
                raise BadInput('The input must be an object, such as {"prompt": "..."}')
            async with self._work.limited(self._options.run_timeout_s):
                answer = input.get("clarification")
                return await (self._resume(job, answer) if isinstance(answer, dict) else self._begin(job, input))
        except NotFound as error:
            # From discovery, the agent is away; otherwise the question is unknown.
            return write_error(Unreachable(error.message) if error.recoverable else error)
        except BridgeError as error:
            return write_error(error)

    def stopped(self, trace_id: str) -> None:
        for key in [key for key in self._paused if key[0] == trace_id]:
            while key in self._paused:
                self._abandon(key)

    async def drain(self) -> None:
        self._slots.close()
        await self._work.drain(self._options.drain_s)

    async def aclose(self) -> None:
        await self.drain()
        while self._paused:
            self._abandon(next(iter(self._paused)))
        await self._tasks.close(1)
        if self._client:
            await self._client.aclose()
            self._client = None

    async def _begin(self, job: TaskContext, input: dict[str, Any]) -> dict[str, Any]:
        stream = bool(input.get("stream", job.caller and job.caller.stream))
        fields = {key: value for key, value in input.items() if key not in _OURS}
        fields |= {"stream": stream, VIA: [*(job.caller.via if job.caller else []), job.trace_id]}
        envelope = _envelope(_prompt_of(input), input.get("attachments"), fields)
        client = await self.client()
        await self._slots.acquire(lambda _: job.emit([Queued()]))
        return await self._read(job, _Call(client.prompt(envelope), job.trace_id, stream, job.finalize))

    async def _resume(self, job: TaskContext, answer: dict[str, Any]) -> dict[str, Any]:
        key = job.trace_id, (job.answers or "") if job.asks else str(answer.get("question"))
        if key not in self._paused:
            raise NotFound("No such question: it was answered, it expired, or another host asked it")
        said = answer.get("answer")
        envelope = _envelope(said if isinstance(said, str) else json.dumps(said), answer.get("attachments"), {})
        paused = self._unpause(key)
        job.finalize |= paused.call.finalize
        return await self._read(job, paused.call, lambda: paused.query.reply(envelope))

    async def _read(
        self, job: TaskContext, call: _Call, first: Callable[[], Awaitable[None]] | None = None
    ) -> dict[str, Any]:
        """Reads to the end or to a question."""
        paused = False
        try:
            if first:
                await first()
            async for message in call.messages:
                if isinstance(message, Query):
                    marker = self._fitted(job, self._marker(call, message))
                    self._pause((job.trace_id, job.asks or message.prompt), call, message)
                    paused = True
                    return marker
                await self._take(job, call, message)
            return self._fitted(job, self._output(call))
        finally:
            if not paused:
                self._slots.release()
                await call.messages.aclose()

    async def _take(self, job: TaskContext, call: _Call, message: Any) -> None:
        if isinstance(message, ResponseChunk):
            call.text.append(message.text)
            call.files += map(_artifact, message.attachments or [])
            call.chars += len(message.text) + sum(len(file.content) for file in message.attachments or [])
            if call.chars > MAX_ANSWER_CHARS:
                raise TooLarge(f"The agent's answer is larger than {MAX_ANSWER_CHARS >> 20} MiB")
            if call.stream and message.text:
                await job.emit([Text(message.text)])
        elif message.status.startswith("summary:{"):
            with suppress(ValueError):
                call.summary = json.loads(message.status.removeprefix("summary:"))
        elif message.status != "ack":
            await job.emit([Status(message.status)])

    @staticmethod
    def _marker(call: _Call, query: Query) -> dict[str, Any]:
        context = {
            "response": "".join(call.text)[-2000:],
            "attachments": [_artifact(attachment) for attachment in query.attachments or []],
            "response_schema": {"type": "string", "minLength": 1},
        }
        return {"__clarification__": True, "question": query.prompt, "context": context}

    def _output(self, call: _Call) -> dict[str, Any]:
        response = "".join(call.text)
        if call.summary.get("sha256") not in (
            None,
            hashlib.sha256(response.encode(errors="replace")).hexdigest(),
        ):
            raise PartLost("Part of the agent's answer was lost on the way: its hash does not match")
        usage = {key: call.summary[key] for key in ("usage", "total_usage") if key in call.summary}
        return {"response": response, "meta": {"agent": self.address, "artifacts": call.files, **usage}}

    @staticmethod
    def _fitted(job: TaskContext, reply: dict[str, Any]) -> dict[str, Any]:
        if job.size.room(reply) < 0:
            raise TooLarge(f"The agent's reply is larger than this Synapse carries ({job.size.limit} bytes)")
        return reply

    def _pause(self, key: tuple[str, str], call: _Call, query: Query) -> None:
        expiry = asyncio.get_running_loop().call_later(self._options.query_timeout_s, self._abandon, key)
        self._paused.setdefault(key, []).append(_Paused(call, query, expiry))

    def _unpause(self, key: tuple[str, str]) -> _Paused:
        paused = self._paused[key].pop(0)
        if not self._paused[key]:
            del self._paused[key]
        paused.expiry.cancel()
        return paused

    def _abandon(self, key: tuple[str, str]) -> None:
        self._tasks.spawn(self._unpause(key).call.messages.aclose())
        self._slots.release()
