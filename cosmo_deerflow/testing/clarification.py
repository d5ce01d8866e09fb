"""`ask_clarification`, with what each version makes of a model's untidy arguments."""

import json
import re
from collections.abc import Iterator

from .records import JsonDict, Version
from .tool_output import ToolOutput

ICONS = {"ambiguous_requirement": "🤔", "approach_choice": "🔀", "risk_confirmation": "⚠️", "suggestion": "💡"}
CHOICE_FIELDS = ("select", "multi_select")
FIELD_TYPES = ("text", "textarea", "number", "checkbox", "date", *CHOICE_FIELDS)
MAX_FIELDS = 16
_TAG = re.compile(r"</?[A-Za-z_][^<>]*>")


def ask(args: JsonDict, call_id: str, version: Version) -> ToolOutput:
    """2.0 knows nothing of forms, and gives the question only as text."""
    kind, context = str(args.get("clarification_type", "missing_info")), args.get("context")
    options = _options(args.get("options"), version)
    fields = _fields(args.get("fields")) if version == "2.1" else []
    paragraphs = [
        context,
        args.get("question"),
        "\n".join(f"  {n}. {item}" for n, item in enumerate(map(_describe, fields) if fields else options, 1)),
        "Please reply with a value for each field." if fields else None,
    ]
    text = f"{ICONS.get(kind, '❓')} " + "\n\n".join(map(str, filter(None, paragraphs)))
    request_id = f"clarification:{call_id}"
    if version == "2.0":
        return ToolOutput(text, fields={"id": request_id})
    request: JsonDict = {
        "version": 1,
        "kind": "human_input_request",
        "source": "ask_clarification",
        "request_id": request_id,
        "tool_call_id": call_id,
        "clarification_type": kind,
        "question": str(args.get("question") or ""),
        "input_mode": "free_text",
    }
    if "context" in args:
        request["context"] = None if context is None else str(context)
    if fields:
        request |= {"version": 2, "input_mode": "form", "fields": fields}
    elif options:
        request |= {"input_mode": "choice_with_other", "options": _choices(options, "option")}
    return ToolOutput(text, fields={"id": request_id, "artifact": {"human_input": request}})


def _decoded(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _options(given: object, version: Version) -> list[str]:
    """Both versions show an object in a list as a Python dict. 2.1 unpacks one that stands for the list."""
    given = _decoded(given)
    if given is None:
        return []
    if isinstance(given, dict) and version == "2.1":
        given = list(_leaves(given))
    labels = [str(option) for option in (given if isinstance(given, list) else [given])]
    if version == "2.0":
        return labels
    return list(dict.fromkeys(filter(None, (_TAG.sub("", label).strip() for label in labels))))


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif value is not None:
        yield value


def _fields(given: object) -> list[JsonDict]:
    """One bad field turns the whole form into a plain question."""
    given = _decoded(given)
    if not isinstance(given, list) or len(given) > MAX_FIELDS:
        return []
    fields: dict[str, JsonDict] = {}
    for entry in given:
        name = _trimmed(entry.get("name")) if isinstance(entry, dict) else ""
        if not name or name in fields:
            return []
        required = entry.get("required")
        field = fields[name] = {
            "name": name,
            "label": _trimmed(entry.get("label")) or name,
            "type": entry["type"] if entry.get("type") in FIELD_TYPES else "text",
            "required": _trimmed(required).lower() == "true" if isinstance(required, str) else bool(required),
        }
        if field["type"] in CHOICE_FIELDS:
            options = _choices(_options(entry.get("options"), "2.1"), f"{name}-option")
            field |= {"options": options} if options else {"type": "text"}
        if placeholder := _trimmed(entry.get("placeholder")):
            field["placeholder"] = placeholder
    return list(fields.values())


def _trimmed(value: object) -> str:
    return value.strip() if isinstance(value, str) else ""


def _choices(labels: list[str], prefix: str) -> list[JsonDict]:
    return [{"id": f"{prefix}-{n}", "label": label, "value": label} for n, label in enumerate(labels, 1)]


def _describe(field: JsonDict) -> str:
    text = field["label"] + (" (required)" if field["required"] else "")
    if "options" in field:
        text += " — options: " + " / ".join(option["label"] for option in field["options"])
    return f"{text} (multiple allowed)" if field["type"] == "multi_select" else str(text)
