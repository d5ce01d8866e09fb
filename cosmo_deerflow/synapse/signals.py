"""Events as cosmonapse signals, and back.

cosmonapse has types for plans and tools. Everything else is a CONTEXT_SYNC whose snapshot has a
`kind`. `meta.seq` numbers one TASK's progress from 0, so that a consumer can see a hole.
"""

import json
from dataclasses import fields
from typing import Any

from cosmonapse import Signal, SignalType
from pydantic import TypeAdapter, ValidationError

from cosmo_deerflow.model import events
from cosmo_deerflow.model.events import Event, Plan, ToolCall, ToolResult

MAX_DETAIL_CHARS = 4000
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


def clipped(text: str, limit: int = MAX_DETAIL_CHARS) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def brief(args: dict[str, Any]) -> dict[str, Any]:
    """A tool's arguments, with long ones cut: `write_file` carries a whole report."""
    encoded = {key: v if isinstance(v, str) else json.dumps(v, default=str) for key, v in args.items()}
    if sum(len(key) + len(text) for key, text in encoded.items()) <= MAX_DETAIL_CHARS:
        return args
    kept = list(encoded.items())[:20]
    share = MAX_DETAIL_CHARS // (len(kept) + 1)
    return {clipped(key, 80): args[key] if len(text) <= share else clipped(text, share) for key, text in kept}


def to_payload(event: Event) -> tuple[SignalType, dict[str, Any]]:
    match event:
        case Plan(steps):
            return SignalType.PLAN, {"steps": steps}
        case ToolCall(call_id, name, args):
            return SignalType.TOOL_CALL, {"tool": name, "args": brief(args), "call_id": call_id}
        case ToolResult(call_id, name, is_error, output):
            payload = {"tool": name, "call_id": call_id}
            if is_error:
                payload["error"] = clipped(output or _UNSTATED)
            elif output is not None:
                payload["result"] = clipped(output)
            return SignalType.TOOL_RESULT, payload
        case _:
            kind, names = _NAMES[type(event)]
            return SignalType.CONTEXT_SYNC, {"snapshot": {"kind": kind} | {n: getattr(event, n) for n in names}}


def to_event(signal: Signal) -> Event | None:
    """The event in any Neuron's signal, if it holds one."""
    payload = signal.payload
    match signal.type, payload:
        case SignalType.CONTEXT_SYNC, {"snapshot": {"kind": str(kind)} as snapshot} if kind in _READERS:
            try:
                return _READERS[kind].validate_python(snapshot)
            except ValidationError:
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
