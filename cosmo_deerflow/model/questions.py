"""A question as JSON and as text, a reply as its answer, and the loop of asking and answering."""

import json
import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypeVar

from pydantic import JsonValue, TypeAdapter, ValidationError
from pydantic_core import from_json

from cosmo_deerflow.errors import BadInput, quoted
from cosmo_deerflow.model.json_object import Json

T = TypeVar("T")
Q = TypeVar("Q")
A = TypeVar("A")
FieldType = Literal["text", "textarea", "number", "select", "multi_select", "checkbox", "date"]


@dataclass(frozen=True, slots=True)
class FormField:
    """One field of a question that is a form."""

    name: str
    label: str
    type: FieldType = "text"
    required: bool = False
    options: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Question:
    """What the agent asks before it goes on: free text, a choice of `options`, or a form of `fields`."""

    question: str
    context: str = ""
    options: tuple[str, ...] = ()
    fields: tuple[FormField, ...] = ()
    clarification_type: str = "missing_info"


_QUESTION = TypeAdapter(Question)
YES = frozenset({"y", "yes", "true"})
_NO = frozenset({"n", "no", "false"})
_COLON = re.compile("[:\uff1a]")
_HINTS = {"number": "number", "checkbox": "yes or no", "date": "YYYY-MM-DD", "multi_select": "any of"}


def _field_schema(field: FormField) -> Json:
    choice: Json = {"type": "string", "enum": list(field.options)}
    schemas: dict[str, Json] = {
        "number": {"type": "number"},
        "checkbox": {"type": "boolean"},
        "date": {"type": "string", "format": "date"},
        "select": choice,
        "multi_select": {"type": "array", "items": choice, "minItems": int(field.required)},
    }
    return {"title": field.label, **schemas.get(field.type, {"type": "string", "minLength": int(field.required)})}


def response_schema(question: Question) -> Json:
    """The JSON Schema of an answer. Options are only `examples`, since DeerFlow takes any other text too."""
    if not question.fields:
        examples: Json = {"examples": list(question.options)} if question.options else {}
        return {"type": "string", "minLength": 1, **examples}
    return {
        "type": "object",
        "properties": {field.name: _field_schema(field) for field in question.fields},
        "required": [field.name for field in question.fields if field.required],
        "additionalProperties": False,
    }


def structure(question: Question) -> dict[str, Any]:
    """All but the question's text, as JSON."""
    fields = [asdict(field) | {"options": list(field.options)} for field in question.fields]
    return {
        "context": question.context,
        "options": list(question.options),
        "fields": [{key: value for key, value in field.items() if value != []} for field in fields],
        "clarification_type": question.clarification_type,
        "response_schema": response_schema(question),
    }


def from_payload(payload: Json) -> Question:
    """The question in any Neuron's CLARIFICATION. What is not in our shape is left out."""
    known: Json = {"question": str(payload.get("question") or "More detail, please?")}
    context = payload.get("context")
    for key, value in context.items() if isinstance(context, dict) else [("context", context)]:
        if key == "options" and isinstance(value, list):
            value = [_label(option) for option in value]
        if key == "fields" and isinstance(value, list):
            value = [{"label": f.get("name"), **f} if isinstance(f, dict) else f for f in value]
        try:
            _QUESTION.validate_python(known | {key: value})
        except ValidationError:
            continue
        known.setdefault(key, value)
    return _QUESTION.validate_python(known)


def _label(option: JsonValue) -> str:
    match option:
        case str(label) | {"label": str(label)}:
            return label
    return json.dumps(option, ensure_ascii=False, default=str)


def render(question: Question) -> str:
    blocks = [question.question, question.context]
    if question.options:
        blocks.append("\n".join(f"{number}. {option}" for number, option in enumerate(question.options, 1)))
        blocks.append("Reply with a number, or in your own words.")
    if question.fields:
        blocks.append("\n".join(map(_field_line, question.fields)))
        blocks.append("Reply with `name: value` lines, or a JSON object.")
    return "\n\n".join(filter(None, blocks))


def _field_line(field: FormField) -> str:
    hint = " ".join(filter(None, [_HINTS.get(field.type), " | ".join(field.options)]))
    notes = ", ".join(filter(None, [hint, "required" if field.required else ""]))
    return f"- {field.name}: {field.label}" + (f" ({notes})" if notes else "")


def _pick(options: tuple[str, ...], text: str, *, number_first: bool) -> str:
    number = re.fullmatch(r"(\d{1,4})[.)]?", text.strip())
    by_number = options[int(number[1]) - 1] if number and 1 <= int(number[1]) <= len(options) else None
    by_name = text if text in options else next((o for o in options if o.casefold() == text.strip().casefold()), None)
    return ((by_number or by_name) if number_first else (by_name or by_number)) or text


def _typed(field: FormField, text: str) -> JsonValue:
    """A typed value as the field's type. One that does not convert stays text, and fails the schema."""
    match field.type:
        case "number" if re.fullmatch(r"[-+]?\d{1,18}(\.\d+)?", text):
            return float(text) if "." in text else int(text)
        case "checkbox" if text.casefold() in YES | _NO:
            return text.casefold() in YES
        case "select":
            return _pick(field.options, text, number_first=False)
        case "multi_select":
            parts = [text] if text in field.options else text.split(",")
            return [_pick(field.options, part.strip(), number_first=False) for part in parts]
        case _:
            return text


def _form(fields: tuple[FormField, ...], text: str) -> JsonValue:
    """A form's values, or `text` itself if it is prose."""
    if text.lstrip().startswith("{"):
        try:
            form: JsonValue = from_json(text, allow_inf_nan=False)
            return form
        except ValueError as error:
            raise BadInput(f"The answer is not valid JSON: {error}") from error
    named = {f.label.casefold(): f for f in fields} | {f.name.casefold(): f for f in fields}
    values: dict[FormField, list[str]] = {}
    lines: list[str] = []
    preamble = lines
    for line in re.split(r"\r\n|\r|\n", text):
        name, *value = _COLON.split(line, maxsplit=1)
        if value and (field := named.get(name.strip().lstrip("-* ").casefold())):
            if field in values:
                raise BadInput(f"The answer gives {quoted(field.name)} twice")
            lines = values[field] = value
        else:
            lines.append(line)  # a value may run over several lines
    if not values:
        return text
    if stray := "".join(preamble).strip():
        raise BadInput(f"The answer does not fit the form: {quoted(stray)} names no field")
    joined = {field: "\n".join(parts).strip() for field, parts in values.items()}
    return {field.name: _typed(field, value) for field, value in joined.items() if value}


def read_answer(question: Question, reply: JsonValue, *, numbered: bool = False) -> Any:
    """The answer that `reply` gives: text, or a form's values checked against the schema.

    With options such as 2, 4 and 8, a reply of `2` is the second only for one who saw them `numbered`.
    """
    if isinstance(reply, int | float) and not question.fields:
        reply = ("yes" if reply else "no") if isinstance(reply, bool) else str(reply)
    if isinstance(reply, str):
        if not reply.strip():
            raise BadInput("The answer is empty")
        if "\0" in reply:
            raise BadInput("The answer holds a NUL character")
        if not question.fields:
            return _pick(question.options, reply, number_first=numbered)
        reply = _form(question.fields, reply.removeprefix("\ufeff"))
        if isinstance(reply, str):
            return reply
    # This is imported late, since it costs an idle host several MiB, and only forms need it.
    from jsonschema_rs import Draft202012Validator as Validator

    if problem := next(Validator(response_schema(question), validate_formats=True).iter_errors(reply), None):
        where = "".join(f"{part}: " for part in problem.instance_path)
        raise BadInput(f"The answer does not fit the question's response_schema: {where}{problem.message}")
    return reply


def as_text(answer: JsonValue) -> str:
    """An answer as the next message of the conversation."""
    if not isinstance(answer, dict):
        return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
    return "\n".join(f"{name}: {as_text(value)}" for name, value in answer.items()) or "(left blank)"


def unanswered_note(asked: Iterable[str]) -> str:
    """The note after an answer whose model asked these questions, and was not stopped for a reply."""
    return "".join(f"\n\n[The model asked this, and went on without your reply: {question}]" for question in asked)


async def converse(
    turn: T,
    *,
    question_in: Callable[[T], Q | None],
    ask: Callable[[Q], Awaitable[A | None]],
    send: Callable[[Q, A], Awaitable[T]],
) -> T:
    """Answers an agent's questions, beginning with that of `turn`, and gives the last turn.

    `ask` gets the answer from a person, a model or a program, and `send` gives it to the agent and waits for the
    next turn to end. The last turn has no question, or one that `ask` left open by returning None.
    """
    while (question := question_in(turn)) is not None and (answer := await ask(question)) is not None:
        turn = await send(question, answer)
    return turn
