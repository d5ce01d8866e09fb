"""A prompt as it is given on a command line: its words, what is piped in, and the flags that go with it."""

import os
import select
import sys
from dataclasses import dataclass, fields, replace
from pathlib import Path

import click
from pydantic_core import from_json

from cosmo_deerflow.errors import BadInput
from cosmo_deerflow.model.requests import EvidenceMode, Mode, PlainRequest, Request, RunRequest, Schema

MAX_PROMPT_BYTES = 8 << 20
STDIN_WAIT_S = 2.0


@dataclass(frozen=True, slots=True)
class Choices:
    """What a caller chose for its prompts, apart from their text."""

    mode: Mode | None = None
    model: str | None = None
    assistant: str | None = None
    conversation: str | None = None
    key: str | None = None
    token_budget: int | None = None
    output_schema: Schema | None = None
    evidence: EvidenceMode | None = None
    wrap_up: bool = False
    detach: bool = False

    def given(self) -> list[str]:
        return [field.name for field in fields(self) if getattr(self, field.name) not in (None, False)]

    def without(self, name: str) -> "Choices":
        return Choices(**{kept: getattr(self, kept) for kept in self.given() if kept != name})

    def applied_to(self, request: Request) -> Request:
        """`request` with these choices. A command in the prompt, such as `/mode pro`, beats a choice."""
        if isinstance(request, RunRequest):
            unset = [name for name in self.given() if getattr(request, name) in (None, False)]
            return replace(request, **{name: getattr(self, name) for name in unset})
        if isinstance(request, PlainRequest) and request.action in ("memory", "forget"):
            return replace(request, conversation=request.conversation or self.conversation)
        return request


def read_schema(value: str) -> Schema:
    """The schema in `value`, which is JSON or the name of a file that holds it."""
    try:
        text = value if value.lstrip().startswith("{") else Path(value.removeprefix("@")).read_text("utf-8-sig")
        schema = from_json(text, allow_inf_nan=False)
    except OSError as error:
        raise BadInput(f"{value} is no JSON object, and cannot be read as a file: {error.strerror}") from None
    except UnicodeError:
        raise BadInput("the schema is not UTF-8: save it as UTF-8") from None
    except ValueError as error:
        raise BadInput(f"the schema is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise BadInput("the schema must be a JSON object")
    return schema


def read_prompt(words: tuple[str, ...], *, takes_stdin: bool) -> str:
    """The words, and then stdin. A last word `-` waits for stdin; without it a silent pipe is given up on."""
    must_read = words[-1] == "-"
    parts = [_text(os.fsencode(" ".join(words[:-1] if must_read else words)), "The prompt")]
    if must_read or (takes_stdin and _has_stdin()):
        parts.append(_text(sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1) if sys.stdin else b"", "What stdin holds"))
    prompt = "\n\n".join(part for part in parts if part.strip())
    if not prompt:
        raise click.UsageError("The prompt is empty")
    return prompt


def _has_stdin() -> bool:
    if sys.stdin is None or sys.stdin.isatty():
        return False
    if select.select([sys.stdin], [], [], STDIN_WAIT_S)[0]:
        return True
    click.echo(f"stdin was not read: it stayed silent for {STDIN_WAIT_S:g} s. End the prompt with - to wait.", err=True)
    return False


def _text(data: bytes, what: str) -> str:
    if len(data) > MAX_PROMPT_BYTES:
        raise click.UsageError(f"{what} is larger than {MAX_PROMPT_BYTES >> 20} MiB: send it with --file")
    try:
        return data.decode("utf-8-sig")
    except UnicodeError:
        raise click.UsageError(f"{what} is not UTF-8 text: send it with --file") from None
