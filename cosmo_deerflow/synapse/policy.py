"""What a Glia card needs of a Neuron that calls its own tools, and of an Axon whose escalation is granted."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from cosmonapse import Directed, Signal, SignalType
from cosmonapse.glia import Decision, Direction, Glia, Mode, PolicyRefusal, current_caller_gate

from cosmo_deerflow.concurrency import BackgroundTasks
from cosmo_deerflow.errors import BadSetting, BridgeError, Forbidden, NotFound, quoted
from cosmo_deerflow.model.events import Event, RunStarted, ToolCall, ignore
from cosmo_deerflow.model.json_object import Json
from cosmo_deerflow.model.requests import JobRef, Request, RequestContext, ResultRequest, StopRequest
from cosmo_deerflow.model.results import Answer, Detached, Result
from cosmo_deerflow.synapse.open_questions import OpenQuestions
from cosmo_deerflow.usage import Usage

OVERTAKEN_S = 1  # how long a grant waits for its PERMISSION, which NATS may deliver after it
_TOOL_SIGNALS = {SignalType.TOOL_CALL, SignalType.TOOL_RESULT}


def is_enforcing(card: Glia) -> bool:
    return card.mode is Mode.ENFORCE and card.has_policies


def refuse_tool_rules(card: Glia | None) -> None:
    """Refuses a card that is plainly meant to keep tools from running."""
    if not (card and card.mode is Mode.ENFORCE):
        return
    for rule in card.artifact.rules if card.artifact else []:
        if rule.decision is not Decision.ALLOW and (rule.tools or (rule.types and rule.types <= _TOOL_SIGNALS)):
            raise BadSetting(f"The Glia rule {quoted(rule.id)} cannot be enforced: the agent calls tools itself").then(
                "Take the tool out of the agent's own config, and give this Axon a card without that rule"
            )


def max_tool_calls(*cards: Glia | None) -> int | None:
    limits = (card.limits.max_tool_calls for card in cards if card and card.mode is Mode.ENFORCE)
    return min((limit for limit in limits if limit is not None), default=None)


class ToolGuard:
    """The check of an agent's tool calls against the card of the Axon that it runs on, as they are made."""

    def __init__(self, max_calls: int | None) -> None:
        self._gate = gate = current_caller_gate()
        self._max_calls = max_calls
        self._calls = 0
        self.is_active = max_calls is not None or bool(
            gate and gate.card.declares(Direction.OUTBOUND, SignalType.TOOL_CALL)
        )

    async def denial(self, call: ToolCall) -> Forbidden | None:
        """The error if the card denies `call`. An escalation is a denial too, since the call cannot be held back."""
        self._calls += 1
        if self._max_calls is not None and self._calls > self._max_calls:
            return _denied(call, f"max_tool_calls is {self._max_calls}")
        if gate := self._gate:
            signal = Signal(
                type=SignalType.TOOL_CALL,
                trace_id=gate.trace_id,
                parent_id=gate.parent_id,
                directed=Directed(id=gate.component),
                payload={"tool": call.name, "args": call.input, "call_id": call.id},
            )
            try:
                await gate.outbound(signal)
            except PolicyRefusal as refusal:
                return _denied(call, refusal.reason)
        return None


class ToolWatch:
    """One request, whose job is stopped at the first tool call that the Axon's Glia card denies."""

    def __init__(
        self,
        serve: Callable[[Request, RequestContext], Coroutine[object, object, Result]],
        context: RequestContext,
        guard: ToolGuard,
        tasks: BackgroundTasks,
    ) -> None:
        self._serve = serve
        self._tasks = tasks
        self._context = context
        self._guard = guard
        self._handle: str | None = None
        self._denial: BridgeError | None = None

    async def handle(self, request: Request) -> Result:
        if not self._guard.is_active:
            return await self._serve(request, self._context)
        try:
            result = await self._serve(request, replace(self._context, emit=self._check))
        except BridgeError as error:
            raise self._denied(error.conversation, error.usage) or error from None
        if isinstance(result, Answer) and (denial := self._denied(result.ids.conversation, result.total_usage)):
            raise denial
        if isinstance(result, Detached):
            self._context = replace(self._context, emit=ignore, link=None)
            self._tasks.spawn(self._watch(result.ids.handle))
        return result

    async def _watch(self, handle: str) -> None:
        with suppress(BridgeError):  # the job's own caller learns how it ends
            await self.handle(ResultRequest(JobRef(handle)))

    async def _check(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, RunStarted):
                self._handle = event.handle
            elif isinstance(event, ToolCall) and not self._denial and (denial := await self._guard.denial(event)):
                self._denial = denial
                stop = self._serve(StopRequest(JobRef(self._handle)), self._context)
                self._tasks.spawn(stop)
        await self._context.emit(events)

    def _denied(self, conversation: str | None, usage: Usage | None) -> BridgeError | None:
        if denial := self._denial:
            denial.handle, denial.conversation, denial.usage = self._handle, conversation, usage
        return denial


def _denied(call: ToolCall, reason: str) -> Forbidden:
    return Forbidden(f"Refused by policy: the agent called {quoted(call.name)}: {reason}").then(
        "The run was stopped, but that call may have been made"
    )


@dataclass(slots=True)
class _Escalation:
    """One PERMISSION that waits for its decision."""

    context: Json
    decided_by: str | None = None  # the id of the first follow-up TASK


class Escalations:
    """What the open PERMISSIONs of one Neuron id hold back. Every replica hears them, so any can take the grant."""

    def __init__(self, neuron_id: str) -> None:
        self._neuron_id = neuron_id
        self._open = OpenQuestions[str, _Escalation]()

    def __contains__(self, permission_id: object) -> bool:
        return permission_id in self._open

    async def note(self, signal: Signal) -> None:
        """Takes every PERMISSION and TASK of the namespace."""
        if signal.type is SignalType.TASK:
            if (escalation := self._open.get(signal.parent_id or "")) and decision_in(signal):
                escalation.decided_by = escalation.decided_by or signal.id
        elif signal.directed and signal.directed.id == self._neuron_id and signal.id not in self._open:
            context = signal.payload.get("context")
            escalation = _Escalation(context if isinstance(context, dict) else {})
            self._open.add(signal.id, escalation, size=len(str(context)))

    async def take(self, follow_up: Signal) -> Json:
        """The context of the PERMISSION that `follow_up` decides. Only the first decision counts."""
        if follow_up.parent_id not in self._open:
            await asyncio.sleep(OVERTAKEN_S)
        await self.note(follow_up)
        escalation = self._open.get(follow_up.parent_id or "")
        if not (escalation and escalation.decided_by == follow_up.id):
            raise NotFound("No such request for permission: it was decided, or asked before this host started").then(
                "Send the TASK again"
            )
        context, escalation.context = escalation.context, {}
        self._open.resize(follow_up.parent_id or "", 0)  # it stays in the table, so that a second decision is refused
        return context


def decision_in(task: Signal) -> Json | None:
    match task.payload.get("input"):
        case {"permission": dict(decision)}:
            return decision
    return None
