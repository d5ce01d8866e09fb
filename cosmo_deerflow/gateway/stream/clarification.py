"""DeerFlow's `ask_clarification` tool call as a Question.

2.1 hands over a tidied copy of the call. On 2.0 there are only the arguments as the model wrote
them, so both are read leniently: a malformed form must still reach the user as a question.
"""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

from cosmo_deerflow.gateway.wire import Call, Message
from cosmo_deerflow.model.questions import FieldType, FormField, Question

TOOL = "ask_clarification"


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, str):  # some models send a list as a JSON string
        with suppress(ValueError):
            value = json.loads(value)
    return value if isinstance(value, list) else [value] if value else []


def _options(value: Any) -> tuple[str, ...]:
    labels = (o.get("value") or o.get("label") or o if isinstance(o, dict) else o for o in _as_list(value))
    return tuple(dict.fromkeys(text for label in labels if (text := str(label).strip())))


def _field(raw: dict[str, Any]) -> FormField:
    options = _options(raw.get("options"))
    kind: Any = raw.get("type")
    if kind not in get_args(FieldType) or (kind.endswith("select") and not options):
        kind = "text"
    required = str(raw.get("required")).lower() == "true"
    label = str(raw.get("label") or raw["name"])
    return FormField(str(raw["name"]), label, kind, required, options if kind.endswith("select") else ())


def _question(call: Call, result: Message) -> Question | None:
    tidied = result.artifact.get("human_input") if isinstance(result.artifact, dict) else None
    args = tidied if isinstance(tidied, dict) else call.args
    text = str(args.get("question") or "")
    if args is not tidied and text not in result.text:
        return None  # DeerFlow declined to ask, and told the model so
    fields = [_field(raw) for raw in _as_list(args.get("fields")) if isinstance(raw, dict) and raw.get("name")]
    return Question(
        question=text or result.text,
        context=str(args.get("context") or ""),
        options=() if fields else _options(args.get("options")),
        fields=tuple({field.name: field for field in fields}.values()),
        clarification_type=str(args.get("clarification_type") or "missing_info"),
    )


def open_question(last: Message, results: dict[str | None, Message]) -> Question | None:
    """What the run's last model message asks. Several questions at once become one."""
    asked = (_question(call, results[call.id]) for call in last.tool_calls if call.id in results)
    questions = list(dict.fromkeys(question for question in asked if question))
    if not questions:
        return None
    *others, question = questions
    also = [f"Also: {other.question} {' / '.join(other.options)}".rstrip() for other in others]
    return replace(question, context="\n".join(filter(None, [question.context, *also])))
