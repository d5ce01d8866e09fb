"""The middleware nodes that add to a thread's state. Each returns its node's update."""

from . import messages
from .context import RunContext
from .model_call import call_model
from .records import HOME, JsonDict, now
from .replies import Reply

TITLE_CHARS = 50


def thread_data(context: RunContext) -> JsonDict:
    """Stamps the new message with the run's id, and in doing so replays the whole thread."""
    history = context.thread.messages
    if history and history[-1]["type"] == "human":
        stamped = messages.annotated(history[-1], run_id=context.run.run_id, timestamp=now().isoformat())
        history[-1] = stamped | {"name": stamped["name"] or "user-input"}
    root = f"{HOME}/{context.run.user_id}/threads/{context.thread.thread_id}/user-data"
    paths = {f"{folder}_path": f"{root}/{folder}" for folder in ("workspace", "uploads", "outputs")}
    return {"thread_data": paths, "messages": history}


def uploads(context: RunContext) -> JsonDict | None:
    history = context.thread.messages
    if history and history[-1]["type"] == "human":
        files = messages.announced_uploads(history[-1], context.thread.uploads, context.version)
        if files:
            history[-1] = messages.with_uploads(history[-1], files, context.version)
            return {"uploaded_files": files, "messages": history}
    return {"uploaded_files": []} if context.version == "2.1" else None


def remind(context: RunContext) -> JsonDict | None:
    """The reminder takes a human message's id and place, and that message moves to the end.

    2.0 picks the first one that is no summary. Given a history on a new thread, it therefore answers
    the oldest message.
    """
    history = context.thread.messages
    humans = [m for m in history if m["type"] == "human" and m.get("name") != "summary"]
    if not humans or any(map(messages.is_reminder, history)):
        return None
    human = humans[0 if context.version == "2.0" else -1]
    moved = human | {"id": f"{human['id']}__user"}
    context.out.message(moved)
    memory = context.store.memories.block(context.run.user_id)
    return {"messages": [*messages.reminders(context.version, human["id"], memory), moved]}


async def title(context: RunContext, answer: JsonDict) -> JsonDict | None:
    if context.thread.values.get("title"):
        return None
    humans = [m for m in context.thread.messages if m["type"] == "human" and not messages.is_reminder(m)]
    if len(humans) != 1:
        return None
    text = fallback_title(messages.text_of(humans[0]))
    if context.version == "2.0" and not messages.is_failure(answer):
        # 2.0 asks the model, and the title's tokens share the stream with the answer's.
        made = await call_model(context.out, Reply(("Title: ", text)))
        context.progress.count_call("middleware", made["usage_metadata"])
        text = made["content"]
    return {"title": text}


def fallback_title(prompt: str) -> str:
    return prompt[:TITLE_CHARS].rstrip() + "..." if len(prompt) > TITLE_CHARS else prompt or "New Conversation"
