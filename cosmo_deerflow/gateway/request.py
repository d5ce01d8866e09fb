"""The requests that start a run."""

from collections.abc import Mapping, Sequence

from pydantic import JsonValue

from cosmo_deerflow.gateway.wire import REJECTS, Checkpoint, JsonObject, Message, RunInfo
from cosmo_deerflow.model.files import Upload
from cosmo_deerflow.model.requests import ChatMessage, RunOptions

# DeerFlow's default of 100 steps ends a run after about ten tool rounds. By default 2.1 allows no more than this.
RECURSION_LIMIT = 1000
_EFFORT = {"thinking": "low", "pro": "medium", "ultra": "high"}
# 2.0 moves a new thread's first human message to the end, where the model would answer it in place
# of the prompt. It passes over messages with this name.
_STAYS_PUT = "summary"


def run_body(
    prompt: str,
    *,
    history: Sequence[ChatMessage],
    uploads: Sequence[Upload],
    options: RunOptions,
    metadata: Mapping[str, object],
    checkpoint: Checkpoint | None = None,
    notes: JsonObject | None = None,
    unstored: Sequence[JsonValue] = (),
) -> dict[str, object]:
    """A run on `prompt`. `checkpoint` is where the thread stands, if it has had a run. `notes` are stored with
    the message, and the model does not see them. `unstored` are an earlier run's messages, which come before it."""
    notes = dict(notes or {})
    if uploads:  # without this, 2.1 does not tell the model about them
        files = (file for upload in uploads for file in (upload, upload.converted) if file)
        notes["files"] = [{"filename": file.filename, "size": file.size, "path": file.virtual_path} for file in files]
    message: JsonObject = {"type": "human", "content": prompt, **({"additional_kwargs": notes} if notes else {})}
    kept = (one for one in unstored if isinstance(one, dict) and one.get("type") != "remove")
    again = [one if one.get("type") == "tool" else one | {"name": _STAYS_PUT} for one in kept]
    messages: list[JsonValue] = [*_pinned(checkpoint), *map(_earlier, history), *again, message]
    return resume_body({"messages": messages}, options, metadata)


def without(*message_ids: str) -> JsonValue:
    """The `input` of a run that takes messages out of the thread, and goes on from those before them.

    Each is written first: 2.1's state also shows what a cut step never stored, and to remove that breaks the thread.
    """
    return {"messages": [{"type": kind, "id": one, "content": ""} for kind in ("ai", "remove") for one in message_ids]}


def beside_a_cut_call(messages: Sequence[Message], streamed: Sequence[Message] = ()) -> list[Message]:
    """The results of a last step that did not end. 2.1's state shows them, and on 2.0 they were only `streamed`."""
    at = max((at for at, message in enumerate(messages) if message.is_lead), default=0)
    results = [message for message in messages[at:] if message.type == "tool"]
    if not messages or len(results) >= len(calls := messages[at].tool_calls):
        return []
    by_call = {result.tool_call_id: result for result in (*streamed, *results)}
    return [by_call[call.id] for call in calls if call.id in by_call]


def as_input(results: Sequence[Message]) -> list[JsonValue]:
    """A run drops the results of a step that was cut, unless it is sent them."""
    return [
        {
            "type": "tool",
            "id": result.id,
            "name": result.name,
            "content": result.text,
            "tool_call_id": result.tool_call_id,
            "status": result.status or "success",
        }
        for result in results
    ]


def resume_body(input: JsonValue, options: RunOptions, metadata: Mapping[str, object]) -> dict[str, object]:
    """A run on another run's `input`. With None it goes on from the thread's checkpoint."""
    mode = options.mode
    # The Gateway reads these flags, not the mode's name.
    context: JsonObject = {
        "thinking_enabled": mode != "flash",
        "is_plan_mode": mode in ("pro", "ultra"),
        "subagent_enabled": mode == "ultra",
    }
    if mode in _EFFORT:
        context["reasoning_effort"] = _EFFORT[mode]
    if options.model:
        context["model_name"] = options.model
    return {
        "assistant_id": options.assistant,
        "input": input,
        "config": {"recursion_limit": RECURSION_LIMIT},
        "context": context,
        "metadata": metadata,
        "stream_mode": ["messages-tuple", "updates", "custom"],
        "on_disconnect": "continue",
        "multitask_strategy": "reject",
    }


def rejection_body(paused: RunInfo, options: RunOptions) -> dict[str, object]:
    """A run that goes on from `paused`, with each call that waits for approval rejected."""
    calls = ({name: call.get(name) for name in ("tool_call_id", "request_id")} for call in paused.approvals)
    command = {"resume": {"responses": [call | {"option_id": "reject"} for call in calls]}}
    return resume_body(None, options, {REJECTS: paused.run_id}) | {"command": command}


def _earlier(said: ChatMessage) -> JsonObject:
    if said.role == "assistant":
        return {"type": "ai", "content": said.text}
    return {"type": "human", "name": _STAYS_PUT, "content": said.text}


def _pinned(checkpoint: Checkpoint | None) -> list[JsonObject]:
    """Replacements, by id, for the prompts of runs that were stopped while the thread was still new."""
    return [
        {"type": "human", "id": m.id, "name": _STAYS_PUT, "content": m.text, "additional_kwargs": m.additional_kwargs}
        for m in (checkpoint.values.unbegun if checkpoint else [])
        if m.type == "human" and m.id and m.name != _STAYS_PUT
    ]
