"""DeerFlow's `ask_clarification` tool call as a Question.

2.1 hands over a tidied copy of the call. On 2.0 there are only the arguments as the model wrote
them, so both are read leniently: a malformed form must still reach the user as a question.
"""

import ast
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import get_args

from cosmo_deerflow.gateway.wire import Call, JsonObject, Message
from cosmo_deerflow.model.questions import FieldType, FormField, Question

TOOL = "ask_clarification"
_FIELD_TYPES: dict[str, FieldType] = {kind: kind for kind in get_args(FieldType)}
_LABEL_KEYS = ("label", "title", "text", "name", "option", "value", "description")
MAX_NESTING = 8


def _parsed(value: object) -> object:
    """Models send lists as JSON strings, and 2.1 passes on an option that is an object as Python's text for it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def _labels(value: object, depth: int = 0) -> Iterator[str]:
    parsed = _parsed(value)
    if depth > MAX_NESTING or parsed is None:
        return
    is_structure = parsed is value or not depth  # an option may itself be text such as "[0, 1]"
    if isinstance(parsed, dict) and (label := next(filter(None, map(parsed.get, _LABEL_KEYS)), None)):
        yield from _labels(label, depth + 1)
    elif isinstance(parsed, dict) and is_structure:  # a wrapper, such as {"item": [...]}
        yield from _labels(list(parsed.values()), depth + 1)
    elif isinstance(parsed, list) and is_structure:
        for item in parsed:
            yield from _labels(item, depth + 1)
    else:
        yield str(value).strip()


def _options(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, _labels(value))))


def _fields(value: object) -> list[FormField]:
    listed = _parsed(value)
    if isinstance(listed, dict):
        listed = [listed] if "name" in listed else next(iter(listed.values()), None)
    raws = listed if isinstance(listed, list) else [listed]
    return [_field(raw) for raw in raws if isinstance(raw, dict) and raw.get("name")]


def _field(raw: JsonObject) -> FormField:
    options = _options(raw.get("options"))
    kind = _FIELD_TYPES.get(str(raw.get("type")), "text")
    if kind.endswith("select") and not options:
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
    fields = _fields(args.get("fields"))
    return Question(
        question=text or result.text,
        context=str(args.get("context") or ""),
        options=() if fields else _options(call.args.get("options") or args.get("options")),
        fields=tuple({field.name: field for field in fields}.values()),
        clarification_type=str(args.get("clarification_type") or "missing_info"),
    )


def questions_of(message: Message, results: dict[str | None, Message]) -> list[Question]:
    asked = (_question(call, results[call.id]) for call in message.tool_calls if call.id in results)
    return list(dict.fromkeys(question for question in asked if question))


def in_a_line(question: Question) -> str:
    return f"{question.question} {' / '.join(question.options)}".rstrip()


def open_question(last: Message, results: dict[str | None, Message]) -> Question | None:
    """What the run's last model message asks. Several questions at once become one."""
    if not (questions := questions_of(last, results)):
        return None
    *others, question = questions
    also = [f"Also: {in_a_line(other)}" for other in others]
    return replace(question, context="\n".join(filter(None, [question.context, *also])))
