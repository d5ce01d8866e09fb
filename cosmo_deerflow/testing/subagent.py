"""The `task` tool: a second agent, whose messages reach the stream only as `custom` events."""

import asyncio
from collections import Counter

from .context import RunContext
from .messages import is_failure, message
from .model import Model
from .records import JsonDict
from .tool_output import ToolOutput
from .tools import Tools

MAX_MODEL_CALLS = 50
USAGE_KEYS = ("input_tokens", "output_tokens", "total_tokens")


async def delegate(context: RunContext, args: JsonDict, task_id: str) -> ToolOutput:
    if args["subagent_type"] != "general-purpose":
        return ToolOutput(f"Error: Unknown subagent type {args['subagent_type']!r}. Available: general-purpose")
    out, is_2_1 = context.out, context.version == "2.1"
    task: JsonDict = {"task_id": task_id} | ({"model_name": "scripted"} if is_2_1 else {})
    out.custom("task_started", **task, description=args["description"])
    tools = Tools(context)
    model = Model(context, out.muted(), tools.names, is_subagent=True)
    history = [message("human", args["prompt"])]
    spent: Counter[str] = Counter()
    reported = 0

    def report(made: JsonDict) -> None:
        nonlocal reported
        history.append(made)
        if is_2_1 or made["type"] == "ai":
            reported += 1
            progress = {"usage": dict(spent) or None} if is_2_1 else {}
            out.custom(
                "task_running", **task, **progress, message=made, message_index=reported, total_messages=reported
            )

    try:
        for _ in range(MAX_MODEL_CALLS):
            answer = await model.call(history)
            if usage := answer["usage_metadata"]:
                spent.update({key: usage[key] for key in USAGE_KEYS})
            report(answer)
            if not answer["tool_calls"]:
                break
            written = model.written(answer)
            for update in await asyncio.gather(*(tools.use(c, written.get(c["id"])) for c in answer["tool_calls"])):
                report(update["messages"][0])
    finally:
        if spent:  # The run's totals learn of a subagent's tokens only when it ends.
            context.progress.count_call("subagent", spent)

    text = answer["content"] or "No response generated"
    context.run.model_failed |= is_failure(answer)
    if is_2_1 and is_failure(answer):  # 2.0 takes the notice of a failure for the result.
        out.custom("task_failed", **task, error=text, usage=dict(spent) or None)
        failed = {"subagent_status": "failed", "subagent_error": text}
        return ToolOutput(f"Task failed. Error: {text}", fields={"additional_kwargs": failed})
    out.custom("task_completed", **task, result=text, usage=dict(spent) or None)
    completed: JsonDict = {"subagent_status": "completed"} | ({"subagent_token_usage": dict(spent)} if is_2_1 else {})
    return ToolOutput(f"Task Succeeded. Result: {text}", fields={"additional_kwargs": completed})
