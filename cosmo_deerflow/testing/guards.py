"""The checks that DeerFlow makes on each reply, which may rewrite it or send the model back to work.

The same call five times, or one tool 50 times, gives `[FORCED STOP]`. A call with the finish reason `content_filter`
is removed. An answer with a to-do open is sent back, twice at most. On 2.1 the finish reason `length` gives the
`stop_reason` `model_length_capped`, and a second empty reply after a tool is a failure of the model.
"""

import json
from collections import deque

from .context import RunContext
from .messages import annotated, message
from .model import Model
from .model_input import is_prompt
from .records import JsonDict
from .replies import Reply

REPEAT_WARNING, REPEAT_LIMIT, REPEAT_WINDOW = 3, 5, 20
TOOL_WARNING, TOOL_LIMIT = 30, 50
MAX_TODO_REMINDERS = 2
MAX_PARALLEL_SUBAGENTS = 3
GEMINI_FILTERS = {"SAFETY", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "RECITATION"}
TELLING_ARGUMENTS = ("path", "url", "query", "command", "pattern", "glob", "cmd")
SO_FAR = "Producing final answer with results collected so far."
NO_FINAL_RESPONSE = (
    "The model completed the tool run but returned no final response, including after one automatic retry. "
    "Please try again or use a different model."
)


class Guards:
    """The `after_model` checks of one run. Each takes the latest AI message and returns its node's update."""

    def __init__(self, context: RunContext, model: Model) -> None:
        self._context = context
        self._model = model
        self._recent_calls: deque[list[str]] = deque(maxlen=REPEAT_WINDOW)
        self._tools_called: deque[str] = deque(maxlen=TOOL_LIMIT if context.version == "2.1" else None)
        self._todo_reminders = 0
        self._retried_empty = False

    def safety(self, answer: JsonDict) -> JsonDict | None:
        reason = answer["response_metadata"].get("finish_reason", "")
        names = [call["name"] for call in answer["tool_calls"]]
        if reason.lower() == "content_filter":
            detector = "openai_compatible_content_filter"
        elif reason.upper() in GEMINI_FILTERS:
            detector = "gemini_safety"
        else:
            return None
        if not names and (answer["content"].strip() or self._context.version == "2.0"):
            return None
        found = {"detector": detector, "reason_field": "finish_reason", "reason_value": reason}
        found |= {"suppressed_tool_call_count": len(names), "suppressed_tool_call_names": names}
        self._context.out.custom("safety_termination", **found, thread_id=self._context.thread.thread_id)
        self._context.run.stop_reason = "safety_capped"
        notice = (
            "The model provider stopped this response with a safety-related signal "
            f"(finish_reason={reason!r}, detector={detector!r})"
        )
        notice += ". Its tool calls were suppressed." if names else " and returned no content."
        content = "\n\n".join(filter(None, (answer["content"], notice)))
        return _without_calls(annotated(answer, safety_termination=found | {"extras": {}}), content)

    def length(self, answer: JsonDict) -> JsonDict | None:
        run = self._context.run
        is_cut = answer["response_metadata"].get("finish_reason", "").lower() in ("length", "max_tokens")
        if is_cut and answer["content"].strip() and not _means_to_call(answer):
            run.stop_reason = run.stop_reason or "model_length_capped"
        return None

    def empty(self, answer: JsonDict) -> JsonDict | None:
        """2.1 asks once more when tools ran and the model then says nothing."""
        if answer["content"].strip() or _means_to_call(answer):
            return None
        since = (m for m in reversed(self._context.thread.messages) if m["type"] == "tool" or is_prompt(m))
        if next(since, answer)["type"] != "tool":
            return None
        if not self._retried_empty:
            self._retried_empty = True
            self._model.reminders.append(_reminder("Your response after the tools was empty. Give a final one."))
            return {"messages": [message("remove", "", id=answer["id"])], "jump_to": "model"}
        reason = "Model returned an empty terminal response after one retry"
        failure = annotated(answer, deerflow_error_fallback=True, error_reason=reason)
        return {"messages": [failure | {"content": NO_FINAL_RESPONSE}]}

    def loop(self, answer: JsonDict) -> JsonDict | None:
        reply = self._model.reply
        if not answer["tool_calls"] or (isinstance(reply, Reply) and reply.may_loop):
            return None
        if cause := self._count_calls(answer["tool_calls"]):
            self._context.run.stop_reason = "loop_capped"
            return _without_calls(answer, f"{answer['content']}\n\n[FORCED STOP] {cause} {SO_FAR}")
        return None

    def subagents(self, answer: JsonDict) -> JsonDict | None:
        excess = [call for call in answer["tool_calls"] if call["name"] == "task"][MAX_PARALLEL_SUBAGENTS:]
        kept = [call for call in answer["tool_calls"] if call not in excess]
        return {"messages": [answer | {"tool_calls": kept}]} if excess else None

    def todos(self, answer: JsonDict) -> JsonDict | None:
        todos = self._context.thread.values.get("todos", ())
        still_open = [f"- [{todo['status']}] {todo['content']}" for todo in todos if todo["status"] != "completed"]
        if not still_open or _means_to_call(answer) or self._todo_reminders == MAX_TODO_REMINDERS:
            return None
        self._todo_reminders += 1
        self._model.reminders.append(_reminder("\n".join(["You have incomplete todo items:", *still_open])))
        return {"jump_to": "model"}

    def _count_calls(self, calls: list[JsonDict]) -> str | None:
        """The cause for a forced stop, if there is one. The model is warned on the way there."""
        self._recent_calls.append(sorted(map(_identity, calls)))
        repeats = self._recent_calls.count(self._recent_calls[-1])
        if repeats >= REPEAT_LIMIT:
            return "Repeated tool calls exceeded the safety limit."
        if repeats == REPEAT_WARNING:
            self._model.reminders.append("[LOOP DETECTED] You are repeating the same tool calls.")
            return None
        for name in (call["name"] for call in calls):
            self._tools_called.append(name)
            count = self._tools_called.count(name)
            if count >= TOOL_LIMIT:
                return f"Tool {name} called {count} times — exceeded the per-tool safety limit."
            if count == TOOL_WARNING:
                self._model.reminders.append(f"[LOOP DETECTED] You have called {name} {count} times.")
        return None


def _identity(call: JsonDict) -> str:
    """What makes two calls the same to loop detection."""
    args = call["args"]
    if call["name"] not in ("write_file", "str_replace"):
        args = {name: args[name] for name in TELLING_ARGUMENTS if args.get(name) is not None} or args
    return json.dumps([call["name"], args], sort_keys=True)


def _means_to_call(answer: JsonDict) -> bool:
    finish = answer["response_metadata"].get("finish_reason")
    return bool(answer["tool_calls"] or answer["invalid_tool_calls"]) or finish == "tool_calls"


def _without_calls(answer: JsonDict, content: str) -> JsonDict:
    metadata = answer["response_metadata"]
    if metadata.get("finish_reason") == "tool_calls":
        metadata = metadata | {"finish_reason": "stop"}
    return {"messages": [answer | {"content": content, "tool_calls": [], "response_metadata": metadata}]}


def _reminder(text: str) -> str:
    return f"<system_reminder>\n{text}\n</system_reminder>"
