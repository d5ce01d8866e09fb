"""Events as cosmonapse signals, and back.

cosmonapse has types for plans and tools. Everything else is a CONTEXT_SYNC whose snapshot has a
`kind`. `meta.seq` numbers one TASK's progress from 0, so that a consumer can see a hole.
"""

import asyncio
import logging
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace

from cosmonapse import Dendrite, Directed, Signal, SignalType
from cosmonapse.dendrite import TraceLimitExceeded
from cosmonapse.envelope import new_event_id
from pydantic import JsonValue, TypeAdapter, ValidationError

from cosmo_deerflow.concurrency import BackgroundTasks
from cosmo_deerflow.errors import BadInput
from cosmo_deerflow.model import events
from cosmo_deerflow.model.details import brief, clipped
from cosmo_deerflow.model.events import Event, FileSoFar, Plan, ToolCall, ToolResult, UsageUpdate
from cosmo_deerflow.model.json_object import Json
from cosmo_deerflow.synapse import liveness
from cosmo_deerflow.synapse.outputs import read_file, write_file
from cosmo_deerflow.synapse.sizes import SizeLimit
from cosmo_deerflow.usage import Usage

log = logging.getLogger(__name__)

_RANDOM_CHARS = 16  # the length of a ULID's random part
_COUNT_CHARS = 6
_UNSTATED = "failed"  # the `error` of a tool whose output callers may not see
_KINDS: dict[str, type[Event]] = {
    "queued": events.Queued,
    "run": events.RunStarted,
    "text": events.Text,
    "reasoning": events.Reasoning,
    "retry": events.Retry,
    "subagent": events.Subagent,
    "status": events.Status,
    "keepalive": events.Keepalive,
}
_NAMES = {shape: (kind, [field.name for field in fields(shape)]) for kind, shape in _KINDS.items()}
_READERS = {kind: TypeAdapter(shape) for kind, shape in _KINDS.items()}
_USAGE = TypeAdapter(Usage)


@dataclass(frozen=True, slots=True)
class Output:
    """A Neuron's output, which ends a TASK."""

    value: JsonValue


@dataclass(frozen=True, slots=True)
class Clarification:
    """A Neuron's question. The payload has `question` and `context`."""

    payload: Json


@dataclass(frozen=True, slots=True)
class Permission:
    """A Neuron's request for leave to do something. The payload has `action`, `reason` and `scope`."""

    payload: Json


Asked = Clarification | Permission
Ending = Output | Asked


def asked_in(ending: Ending) -> Asked | None:
    return None if isinstance(ending, Output) else ending


def context_of(asked: Asked) -> Json:
    """The payload's `context`, or nothing if a Neuron has put something other than an object there."""
    return context if isinstance(context := asked.payload.get("context"), dict) else {}


def random_event_id() -> str:
    """An id whose end may be written over. cosmonapse's ids of one millisecond differ only there."""
    return new_event_id()[:-_RANDOM_CHARS] + secrets.token_hex(_RANDOM_CHARS // 2).upper()


def to_payload(event: Event) -> tuple[SignalType, Json]:
    match event:
        case events.Text(delta):  # nearly all are
            return SignalType.CONTEXT_SYNC, {"snapshot": {"kind": "text", "delta": delta}}
        case Plan(steps):
            return SignalType.PLAN, {"steps": list(steps)}
        case ToolCall(call_id, name, args):
            return SignalType.TOOL_CALL, {"tool": name, "args": brief(args), "call_id": call_id}
        case ToolResult(call_id, name, is_error, output):
            payload: Json = {"tool": name, "call_id": call_id}
            if is_error:
                payload["error"] = clipped(output or _UNSTATED)
            elif output is not None:
                payload["result"] = clipped(output)
            return SignalType.TOOL_RESULT, payload
        case UsageUpdate(usage):
            return SignalType.CONTEXT_SYNC, {"snapshot": {"kind": "usage", **usage.as_json()}}
        case FileSoFar(file):
            return SignalType.CONTEXT_SYNC, {"snapshot": {"kind": "file", **write_file(file)}}
        case _:
            kind, names = _NAMES[type(event)]
            return SignalType.CONTEXT_SYNC, {"snapshot": {"kind": kind} | {n: getattr(event, n) for n in names}}


def to_event(signal: Signal) -> Event | None:
    """The event in any Neuron's signal, if it holds one."""
    payload = signal.payload
    match signal.type, payload:
        case SignalType.CONTEXT_SYNC, {"snapshot": {"kind": "text", "delta": str(delta)}}:
            return events.Text(delta)
        case SignalType.CONTEXT_SYNC, {"snapshot": {"kind": str(kind)} as snapshot}:
            try:
                return _from_snapshot(kind, snapshot)
            except (ValidationError, BadInput):
                return None
        case SignalType.PLAN, {"steps": list(steps)}:
            return Plan([step if isinstance(step, dict) else {"content": str(step)} for step in steps])
        case SignalType.TOOL_CALL, {"tool": str(name), "args": dict(args)}:
            return ToolCall(str(payload.get("call_id") or signal.id), name, brief(args))
        case SignalType.TOOL_RESULT, {"tool": str(name)}:
            output = payload.get("error") or payload.get("result")
            call_id = str(payload.get("call_id") or signal.parent_id)
            text = None if output in (None, _UNSTATED) else clipped(str(output))
            return ToolResult(call_id, name, bool(payload.get("error")), text)
    return None


def _from_snapshot(kind: str, snapshot: object) -> Event | None:
    if kind == "usage":
        return UsageUpdate(_USAGE.validate_python(snapshot))
    if kind == "file":
        return FileSoFar(read_file(snapshot))
    return _READERS[kind].validate_python(snapshot) if kind in _READERS else None


class SignalWriter:
    """The sender of one TASK's progress.

    With `guarded`, sends nothing that a model or a tool wrote: a Glia card checks only the reply.
    """

    def __init__(self, dendrite: Dendrite, neuron_id: str, task: Signal, size: SizeLimit, guarded: bool) -> None:
        self._dendrite = dendrite
        self._directed = Directed(id=neuron_id)
        self._task = task
        self._size = size
        self._guarded = guarded
        self._seq = 0
        self._id_start = random_event_id()[:-_COUNT_CHARS]  # its signals count on from it, since a ULID is slow to make
        self._calls: dict[str, str] = {}  # the id of each TOOL_CALL that awaits its result
        self._open = True
        self._tasks = BackgroundTasks()
        self._timer = asyncio.get_running_loop().call_later(liveness.KEEPALIVE_S, self._keep_alive)

    async def emit(self, happened: Sequence[Event]) -> None:
        for event in happened:
            if self._guarded and not isinstance(
                event, events.Queued | events.RunStarted | UsageUpdate | events.Keepalive
            ):
                continue
            for part in self._fitted(event):
                if not self._open:
                    return
                await self._send(part)

    async def aclose(self) -> None:
        self._open = False
        self._timer.cancel()
        await self._tasks.close()

    def _fitted(self, event: Event) -> Iterator[Event]:
        if self._size.limit is None:
            yield event
        elif isinstance(event, events.Text | events.Reasoning):
            step = self._size.text_chars
            yield from (type(event)(event.delta[at : at + step]) for at in range(0, len(event.delta), step))
        elif self._size.room(to_payload(event)[1]) >= 0:
            yield event
        elif isinstance(event, ToolCall):
            yield ToolCall(event.id[:200], event.name[:200], {})
        elif isinstance(event, ToolResult):
            yield replace(event, id=event.id[:200], name=event.name[:200], output=None)
        elif isinstance(event, FileSoFar):
            yield FileSoFar(replace(event.file, data=None))
        else:
            log.warning("left out a %s that is too large for the Synapse", type(event).__name__)

    async def _send(self, event: Event) -> None:
        signal_type, payload = to_payload(event)
        self._seq += 1
        signal = Signal(
            id=f"{self._id_start}{self._seq:0{_COUNT_CHARS}X}",
            type=signal_type,
            trace_id=self._task.trace_id,
            parent_id=self._task.id,
            payload=payload,
            directed=self._directed,
            meta={"seq": self._seq - 1},
        )
        if isinstance(event, ToolCall):
            self._calls[event.id] = signal.id
        elif isinstance(event, ToolResult):
            signal.parent_id = self._calls.pop(event.id, signal.parent_id)
        try:
            await self._dendrite.emit(signal)
        except TraceLimitExceeded:
            self._open = False  # the limit is on signals; the run and its reply are still wanted

    def _keep_alive(self) -> None:
        self._tasks.spawn(self.emit([events.Keepalive()]))
        self._timer = asyncio.get_running_loop().call_later(liveness.KEEPALIVE_S, self._keep_alive)
