"""LangChain's message shapes, and what DeerFlow's middleware does to them."""

from .records import USER_DATA, JsonDict, Version, new_id, now

INPUT_TOKENS = 100


def message(kind: str, content: object, kwargs: JsonDict | None = None, **fields: object) -> JsonDict:
    made = {
        "content": content,
        "additional_kwargs": kwargs or {},
        "response_metadata": {},
        "type": kind,
        "name": None,
        "id": new_id(),
    }
    if kind in ("ai", "AIMessageChunk"):
        made |= {"tool_calls": [], "invalid_tool_calls": [], "usage_metadata": None}
    return made | fields


def annotated(original: JsonDict, **kwargs: object) -> JsonDict:
    return original | {"additional_kwargs": original["additional_kwargs"] | kwargs}


def text_of(message: JsonDict) -> str:
    content = message["content"]
    if isinstance(content, str):
        return content
    return "".join(str(part.get("text", "") if isinstance(part, dict) else part) for part in content)


def usage(output_tokens: int) -> JsonDict:
    total = INPUT_TOKENS + output_tokens
    return {"input_tokens": INPUT_TOKENS, "output_tokens": output_tokens, "total_tokens": total}


def is_failure(message: JsonDict) -> bool:
    return bool(message["additional_kwargs"].get("deerflow_error_fallback"))


def is_reminder(message: JsonDict) -> bool:
    return bool(message["additional_kwargs"].get("dynamic_context_reminder"))


def reminders(version: Version, message_id: str, memory: str) -> list[JsonDict]:
    """The hidden messages that tell the model the date and its memory. On 2.0 both pass for the user's."""
    date = now().strftime("%Y-%m-%d, %A")
    inside = f"{memory}\n\n" if memory and version == "2.0" else ""
    text = f"<system-reminder>\n{inside}<current_date>{date}</current_date>\n</system-reminder>"
    kwargs: JsonDict = {"hide_from_ui": True, "dynamic_context_reminder": True}
    if version == "2.0":
        return [message("human", text, kwargs, id=message_id)]
    dated = message("system", text, kwargs | {"reminder_date": date}, id=message_id)
    return [dated, message("human", memory, kwargs, id=f"{message_id}__memory")] if memory else [dated]


def with_uploads(human: JsonDict, files: list[JsonDict], version: Version) -> JsonDict:
    tag = "current_uploads" if version == "2.1" else "uploaded_files"
    listing = "".join(f"- {f['filename']} ({f['size'] / 1024:.1f} KB)\n  Path: {f['path']}\n" for f in files)
    block = f"<{tag}>\nFiles from the user:\n\n{listing}</{tag}>\n\n"
    content = human["content"]
    content = block + content if isinstance(content, str) else [{"type": "text", "text": block}, *content]
    return annotated(human, original_user_content=text_of(human)) | {"content": content}


def announced_uploads(human: JsonDict, uploads: dict[str, bytes], version: Version) -> list[JsonDict]:
    """2.1 tells the model only of files that the message names; 2.0 tells it of all."""
    named = [f.get("filename") for f in human["additional_kwargs"].get("files") or () if isinstance(f, dict)]
    return [
        {"filename": name, "size": len(content), "path": f"{USER_DATA}/uploads/{name}"}
        for name, content in uploads.items()
        if version == "2.0" or name in named
    ]


def attributed(answer: JsonDict) -> JsonDict:
    """The copy with which `TokenUsageMiddleware` replaces every AI message."""
    calls = answer["tool_calls"]
    attribution = {
        "version": 1,
        "kind": "tool_batch" if calls else "final_answer",
        "shared_attribution": False,
        "tool_call_ids": [call["id"] for call in calls],
        "actions": [{"kind": "tool", "tool_name": c["name"], "tool_call_id": c["id"]} for c in calls],
    }
    return annotated(answer, token_usage_attribution=attribution)


def summarized(values: JsonDict, version: Version) -> JsonDict:
    """2.1 keeps the latest turn. 2.0 keeps only its tail, so the turn loses its human message."""
    summary = "The user and the assistant talked."
    reminders = [m for m in values.get("messages", ()) if is_reminder(m)]
    rest = [m for m in values.get("messages", ()) if not is_reminder(m)]
    turn = max((i for i, m in enumerate(rest) if m["type"] == "human"), default=0)
    if version == "2.1":
        return values | {"messages": reminders + rest[turn:], "summary_text": summary}
    tail = max((i for i, m in enumerate(rest) if m["type"] == "ai" and i > turn), default=len(rest))
    return values | {"messages": [message("human", summary, name="summary"), *reminders, *rest[tail:]]}
