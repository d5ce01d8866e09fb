"""The request that starts a run."""

from collections.abc import Mapping, Sequence
from typing import Any

from cosmo_deerflow.gateway.wire import Upload
from cosmo_deerflow.model.requests import Mode

# DeerFlow's default of 100 steps ends a run after about ten tool rounds. 2.1 allows no more than this.
RECURSION_LIMIT = 1000
_EFFORT = {"thinking": "low", "pro": "medium", "ultra": "high"}


def _earlier(role: str, text: str) -> dict[str, Any]:
    if role == "assistant":
        return {"type": "ai", "content": text}
    # 2.0 moves a new thread's first human message to the end, where the model would answer it in place
    # of the prompt. It passes over messages with this name.
    return {"type": "human", "name": "summary", "content": text}


def run_body(
    prompt: str,
    *,
    history: Sequence[tuple[str, str]],
    uploads: Sequence[Upload],
    mode: Mode,
    model: str | None,
    assistant: str,
    metadata: Mapping[str, Any],
) -> dict[str, Any]:
    message: dict[str, Any] = {"type": "human", "content": prompt}
    if uploads:  # without this, 2.1 does not tell the model about them
        files = [{"filename": u.filename, "size": u.size, "path": u.virtual_path} for u in uploads]
        message["additional_kwargs"] = {"files": files}
    # The Gateway reads these flags, not the mode's name.
    context: dict[str, Any] = {
        "thinking_enabled": mode != "flash",
        "is_plan_mode": mode in ("pro", "ultra"),
        "subagent_enabled": mode == "ultra",
    }
    if mode in _EFFORT:
        context["reasoning_effort"] = _EFFORT[mode]
    if model:
        context["model_name"] = model
    return {
        "assistant_id": assistant,
        "input": {"messages": [*(_earlier(*entry) for entry in history), message]},
        "config": {"recursion_limit": RECURSION_LIMIT},
        "context": context,
        "metadata": metadata,
        "stream_mode": ["messages-tuple", "updates", "custom"],
        "on_disconnect": "continue",
        "multitask_strategy": "reject",
    }
