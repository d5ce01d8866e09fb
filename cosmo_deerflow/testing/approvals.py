"""Tool approval, as DeerFlow's source has it after 2.2: a run pauses, and another decides on its calls."""

from collections.abc import Collection

from .records import JsonDict, Run, Thread, new_id
from .wire import Refusal


def pause(run: Run, calls: list[JsonDict], tools: Collection[str]) -> bool:
    """Whether any of `calls` needs approval. If so, `run` waits for it."""
    if not (waiting := [call for call in calls if call["name"] in tools]):
        return False
    actions = [{"tool_call_id": call["id"], "request_id": new_id(), "name": call["name"]} for call in waiting]
    ids = [call["id"] for call in waiting]
    run.metadata = run.metadata | {
        "hitl_approval": {"kind": "hitl_approval", "pending_tool_call_ids": ids, "actions": actions}
    }
    run.status = "waiting_for_input"
    return True


def decide(thread: Thread, body: JsonDict) -> set[str] | None:
    """The ids of the calls that a new run's `body` rejects, or None if the thread has no pause."""
    if not (paused := next((run for run in thread.runs if run.status == "waiting_for_input"), None)):
        return None
    if (responses := ((body.get("command") or {}).get("resume") or {}).get("responses")) is None:
        raise Refusal(409, {"code": "pending_approval", "message": "The thread waits for an approval"})
    wanted = sorted((one["tool_call_id"], one["request_id"]) for one in paused.metadata["hitl_approval"]["actions"])
    given = sorted((str(one.get("tool_call_id")), str(one.get("request_id"))) for one in responses)
    if given != wanted or any(one.get("option_id") not in ("approve", "reject") for one in responses):
        raise Refusal(422, {"code": "invalid_approval_response", "message": "Each call needs one decision"})
    paused.status = "success"
    return {one["tool_call_id"] for one in responses if one["option_id"] == "reject"}
