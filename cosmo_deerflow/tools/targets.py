"""The four kinds of thing that a tool can be, and one call to each."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from cosmonapse import Dendrite, Directed, Signal, SignalType, Synapse, new_event_id, new_trace_id
from cosmonapse.envelope import recall_signal, tool_call_signal
from pydantic import JsonValue
from pydantic_core import from_json
from synadia_ai.agents import Envelope

from cosmo_deerflow.bus.connection import NatsConnection
from cosmo_deerflow.concurrency import BackgroundTasks
from cosmo_deerflow.errors import BadInput, BridgeError, Forbidden, quoted
from cosmo_deerflow.model import questions
from cosmo_deerflow.model.json_object import Json
from cosmo_deerflow.model.tool_calls import marked
from cosmo_deerflow.settings.loading import Settings
from cosmo_deerflow.settings.tools import ToolSettings
from cosmo_deerflow.synadia.finder import AgentFinder
from cosmo_deerflow.synadia.remote import RemoteAgent
from cosmo_deerflow.synapse.context import VIA, Origin
from cosmo_deerflow.synapse.driver import NeuronClient, TraceState, unsubscribe
from cosmo_deerflow.synapse.liveness import FRESH_S
from cosmo_deerflow.synapse.registry import subject
from cosmo_deerflow.synapse.signals import Asked, Ending, Output, Permission, asked_in, context_of
from cosmo_deerflow.synapse.sizes import is_ordered, limit_of

Ask = Callable[[Mapping[str, JsonValue]], Awaitable[JsonValue]]
"""Puts a CLARIFICATION's payload to the model, and gives its answer."""
STOP_REASON = "DeerFlow no longer waits for this tool call"
STOP_S = 2
RECONNECT_S = 30
AWAY_S = 60  # how long a call waits for a target that is not there
PROBE_EVERY_S = 0.25  # often enough to notice that a Neuron which restarted at once has lost its call


class Connections(Protocol):
    """What the tools need of their process. Whatever is entered on `stack` is closed when that ends."""

    settings: Settings
    stack: AsyncExitStack
    namespace: str

    async def link(self) -> NatsConnection: ...

    async def synapse(self) -> Synapse: ...


class Target(Protocol):
    """Something on the bus that answers calls."""

    async def call(self, arguments: Json, origin: Origin, ask: Ask) -> JsonValue:
        """Gives the target's output, however long that takes. Raises a BridgeError. Sends STOP if it is left early."""


async def open_targets(process: Connections) -> dict[str, Target]:
    """A Target for each tool. It connects only to what those tools need."""
    tools, stack = process.settings.tools, process.stack
    targets: dict[str, Target] = {}
    for name, tool in tools.items():
        if tool.agent:
            targets[name] = AgentTarget(await process.link(), tool)
    if len(targets) == len(tools):
        return targets
    synapse = await process.synapse()
    dendrite = Dendrite(synapse=synapse, namespace=process.namespace, dendrite_id="deerflow-tools", heartbeat_s=0)
    await stack.enter_async_context(dendrite)
    requests = Requests(dendrite)
    await requests.start(stack)
    for name, tool in tools.items():
        if tool.neuron:
            client = NeuronClient(dendrite, tool.neuron, PROBE_EVERY_S)
            if not is_ordered(synapse):  # there a subscription may take seconds to make, so it is kept between calls
                await stack.enter_async_context(client.listening())
            targets[name] = await stack.enter_async_context(aclosing(NeuronTarget(client, tool)))
        elif not tool.agent:
            targets[name] = (EffectorTarget if tool.effector else EngramTarget)(requests, tool)
    return targets


def _patience_s(tool: ToolSettings) -> float:
    """How long to wait for an absent target. It is less than the call's limit, so that the error can say why."""
    return min(AWAY_S, max(tool.limit_s - 2, tool.limit_s / 2))


def _with_origin(tool: ToolSettings, arguments: Json, origin: Origin) -> Json:
    """`arguments` with the origin, if the tool wants it there: a stock Axon or Effector hides `meta`."""
    return arguments | {tool.origin_as: origin.as_json()} if tool.origin_as else arguments


def _refuse_forged_answer(input: object) -> None:
    """Refuses the keys under which a Neuron takes the answer to its question, or the grant of a permission."""
    for key in ("permission", "clarification"):
        if isinstance(input, dict) and key in input:
            raise BadInput(f"The arguments may not hold {quoted(key)}")


async def _answer(ask: Ask, asked: Asked) -> JsonValue:
    """The model's answer. Raises Forbidden for a permission, also one that a bridge has relayed as a question."""
    context = context_of(asked)
    if (
        isinstance(asked, Permission)
        or "permission" in context
        or context.get("clarification_type") == "risk_confirmation"
    ):
        permission = relayed if isinstance(relayed := context.get("permission"), dict) else asked.payload
        wanted = permission.get("action") or asked.payload.get("question")
        raise Forbidden(f"It needs a permission, which a model may not grant: {wanted}").then(
            "The call was stopped. Tell the user, who can ask it directly"
        )
    return await ask(asked.payload)


def _output(ending: Ending) -> JsonValue:
    assert isinstance(ending, Output), "a model leaves no question open"
    return ending.value


class NeuronTarget:
    """A Neuron, whose TASK's input is the arguments. Between calls it does not listen to the namespace."""

    def __init__(self, client: NeuronClient, tool: ToolSettings) -> None:
        self._client = client
        self._tool = tool
        self._lingering = BackgroundTasks()

    async def aclose(self) -> None:
        await self._lingering.close()
        await self._client.aclose()

    async def call(self, arguments: Json, origin: Origin, ask: Ask) -> JsonValue:
        _refuse_forged_answer(arguments)
        await (listening := AsyncExitStack()).enter_async_context(self._client.listening())
        try:
            return await self._call(arguments, origin, ask)
        finally:
            self._lingering.spawn(self._linger(listening))

    async def _linger(self, listening: AsyncExitStack) -> None:
        """A call that follows at once then knows from this one's reply that the Neuron is there."""
        async with listening:
            await asyncio.sleep(FRESH_S)

    async def _call(self, arguments: Json, origin: Origin, ask: Ask) -> JsonValue:
        if self._client.probe:
            await self._client.probe.until_present(_patience_s(self._tool))
        with self._client.open(marked(new_trace_id())) as task:

            async def run_task(input: Json) -> Ending:
                await task.send(_with_origin(self._tool, input, origin), origin.as_meta())
                return await task.follow()

            async def send(asked: Asked, answer: JsonValue) -> Ending:
                return await run_task({"clarification": {"question": asked.payload.get("question"), "answer": answer}})

            try:
                first = await run_task(arguments)
                return _output(
                    await questions.converse(first, question_in=asked_in, ask=partial(_answer, ask), send=send)
                )
            finally:
                if task.state in (TraceState.WORKING, TraceState.ASKING):
                    await task.stop(STOP_REASON)


class AgentTarget:
    """A Synadia agent. It is sent a lone `prompt` as it is, and any other arguments as JSON."""

    def __init__(self, link: NatsConnection, tool: ToolSettings) -> None:
        self._tool = tool
        # It has no signer, since a signature would lend the host's identity to every user of DeerFlow.
        self.finder = AgentFinder(link.connect, tool.target, grace_s=RECONNECT_S, keep_s=0)

    async def call(self, arguments: Json, origin: Origin, ask: Ask) -> JsonValue:
        lone = arguments.get("prompt") if len(arguments) == 1 else None
        prompt = lone if isinstance(lone, str) else json.dumps(arguments, ensure_ascii=False)
        with suppress(ValueError):  # an exposed Neuron may take a JSON prompt as its input
            _refuse_forged_answer(from_json(prompt.strip("\ufeff")))
        envelope = Envelope.model_validate(
            {"prompt": prompt, VIA: [marked(new_trace_id())], **origin.as_envelope_fields()}
        )
        return await self.finder.call(partial(self._prompt, envelope, ask), patience_s=_patience_s(self._tool))

    async def _prompt(self, envelope: Envelope, ask: Ask, agent: RemoteAgent) -> JsonValue:
        async def answer(asked: Asked) -> str:
            return questions.as_text(await _answer(ask, asked))

        async with agent.prompt(envelope) as stream:
            try:
                return _output(await stream.converse(answer))
            except BaseException:
                await stream.withdraw()
                raise


@dataclass(frozen=True, slots=True)
class _Pending:
    """A request that has no reply yet."""

    request: Signal
    reply: asyncio.Future[Signal]
    repeats_until: float


class Requests:
    """TOOL_CALLs and RECALLs that await their replies. `Dendrite.recall` would take a refusal for no hits.

    An Effector or an Engram shows no sign of life but one REGISTER, when it starts. It has then missed what was sent
    before, so that is sent again.
    """

    def __init__(self, dendrite: Dendrite) -> None:
        self._dendrite = dendrite
        self._synapse = dendrite.synapse
        self._namespace = dendrite.namespace
        self._pending: dict[str | None, _Pending] = {}

    async def start(self, stack: AsyncExitStack) -> None:
        takers = {
            SignalType.TOOL_RESULT: self._take,
            SignalType.RECALLED: self._take,
            SignalType.REGISTER: self._repeat,
        }
        for kind, take in takers.items():
            taking = await self._synapse.subscribe(subject(self._namespace, kind), take)
            stack.push_async_callback(unsubscribe, taking)

    async def _repeat(self, register: Signal) -> None:
        if register.directed and register.payload.get("role", "neuron") != "neuron":
            for pending in list(self._pending.values()):
                request = pending.request
                is_for_it = request.directed and request.directed.id == register.directed.id
                if is_for_it and request.ts < register.ts and time.monotonic() < pending.repeats_until:
                    await self._synapse.publish(subject(self._namespace, request.type), request)

    async def _take(self, signal: Signal) -> None:
        if (pending := self._pending.get(signal.parent_id)) and not pending.reply.done():
            pending.reply.set_result(signal)

    async def send(self, request: Signal) -> Json:
        size = limit_of(self._synapse)
        if size.room(request.payload) < 0:
            raise BadInput(f"The arguments are larger than the Synapse carries ({size.limit} bytes)")
        reply = asyncio.get_running_loop().create_future()
        self._pending[request.id] = _Pending(request, reply, time.monotonic() + AWAY_S)
        try:
            await self._synapse.publish(subject(self._namespace, request.type), request)
            payload: Json = (await reply).payload
        except asyncio.CancelledError:
            with suppress(TimeoutError):  # the bus is away
                await asyncio.wait_for(self._dendrite.stop_trace(request.trace_id, reason=STOP_REASON), STOP_S)
            raise
        finally:
            del self._pending[request.id]
        if payload.get("error"):
            raise BridgeError(str(payload["error"]))
        return payload


class EffectorTarget:
    """One tool of an Effector."""

    def __init__(self, requests: Requests, tool: ToolSettings) -> None:
        self._requests = requests
        self._tool = tool

    async def call(self, arguments: Json, origin: Origin, ask: Ask) -> JsonValue:
        request = tool_call_signal(
            trace_id=marked(new_trace_id()),
            parent_id=new_event_id(),
            directed=Directed(id=self._tool.effector),
            tool=str(self._tool.tool),
            args=_with_origin(self._tool, arguments, origin),
            meta=origin.as_meta(),
        )
        return (await self._requests.send(request)).get("result")


class EngramTarget:
    """An Engram's recall. Text is searched for as cosmonapse's own Engrams take it, and an object is the query."""

    def __init__(self, requests: Requests, tool: ToolSettings) -> None:
        self._requests = requests
        self._tool = tool

    async def call(self, arguments: Json, origin: Origin, ask: Ask) -> JsonValue:
        query = arguments.get("query", arguments) if len(arguments) == 1 else arguments
        with suppress(ValueError):  # models send an object as a string
            query = from_json(query) if isinstance(query, str) and query.lstrip().startswith("{") else query
        request = recall_signal(
            trace_id=marked(new_trace_id()),
            parent_id=new_event_id(),
            directed=Directed(id=self._tool.engram),
            query=query if isinstance(query, dict) else {"text": query},
            deadline_ms=int(self._tool.limit_s * 1000),
            meta=origin.as_meta(),
        )
        reply = await self._requests.send(request)
        return {"hits": reply.get("hits") or [], **({"truncated": True} if reply.get("truncated") else {})}
