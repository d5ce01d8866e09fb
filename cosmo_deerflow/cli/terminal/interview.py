"""Takes the answer to a question from the keyboard, a form field by field."""

import json
from dataclasses import replace

from pydantic import JsonValue
from rich.text import Text

from cosmo_deerflow.cli.terminal.escape import escape_line
from cosmo_deerflow.cli.terminal.keyboard import Keyboard
from cosmo_deerflow.errors import BadInput
from cosmo_deerflow.model import questions
from cosmo_deerflow.model.questions import FormField, Question

_WANTED = {
    "number": "a number, such as 12 or 3.5",
    "checkbox": "yes or no",
    "date": "a date as YYYY-MM-DD",
    "select": "one of these",
    "multi_select": "any of these, with commas",
}


async def interview(question: Question, keyboard: Keyboard) -> str | None:
    """Reads the answer, and gives it in the form that the host takes. Gives None after Ctrl-D."""
    try:
        if not question.fields:
            while not (typed := await keyboard.line(Text("> ", "bold cyan"))):
                pass
            return typed
        values = {field.name: await _value(field, keyboard) for field in question.fields}
        return json.dumps({name: value for name, value in values.items() if value is not None}, ensure_ascii=False)
    except EOFError:
        return None


async def _value(field: FormField, keyboard: Keyboard) -> JsonValue:
    wanted = _WANTED.get(field.type)
    choices = "  ".join(f"{number}. {option}" for number, option in enumerate(field.options, 1))
    notes = "; ".join(
        filter(None, [f"{wanted}: {choices}" if choices else wanted, "" if field.required else "optional"])
    )
    prompt = Text.assemble(
        (escape_line(field.label), "bold"), (f" ({escape_line(notes)})" if notes else "", "dim"), ": "
    )
    # A form of this field alone is read by the same rules as the whole.
    alone = Question("", fields=(replace(field, name="value"),))
    while (typed := await keyboard.line(prompt)) or field.required:
        try:
            values: JsonValue = questions.read_answer(alone, f"value: {typed}")
            return values["value"] if isinstance(values, dict) else values
        except BadInput:
            keyboard.console.print(Text(f"This takes {wanted}." if typed else "This one is required.", "yellow"))
    return None
