"""One stream of an agent's chunks as records, and the answer that it adds up to. No I/O."""

import hashlib
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from cosmo_deerflow.cli.terminal import records
from cosmo_deerflow.cli.terminal.records import Record
from cosmo_deerflow.errors import PartLost, TooLarge
from cosmo_deerflow.model import questions
from cosmo_deerflow.model.events import MESSAGE_SEPARATOR

MAX_TEXT_CHARS = 10_000_000  # at six bytes each, the `end` record still fits a line
_AS_SENT = ("queued", "retry", "run", "tool_use", "tool_result", "plan", "subagent")


class _Summary(BaseModel):
    sha256: str
    usage: records.Usage | None = None
    total_usage: records.Usage | None = None


def split_status(status: str) -> tuple[str, dict[str, Any] | None]:
    """`kind` or `kind:{…}`. Free text has None for its detail."""
    kind, colon, rest = status.partition(":")
    try:
        detail = from_json(rest, allow_inf_nan=False) if colon else {}
    except ValueError:
        return kind, None
    return kind, detail if isinstance(detail, dict) else None


class ChunkReader:
    """`is_deerflow` says that the agent is our host, whose last message is the answer, and which always ends
    with a summary. Of another agent's text, nothing is left out but what it abandons."""

    def __init__(self, *, is_deerflow: bool, message_numbers: Iterator[int]) -> None:
        self.announced: list[str] = []  # files that were too large to attach
        self._is_deerflow = is_deerflow
        self._numbers = message_numbers
        self._number: int | None = None  # of the message that text would go on
        self._messages: list[list[str]] = []
        self._may_break = False
        self._note_is_next = False
        self._chars = 0
        self._hash = hashlib.sha256()
        self._summary: _Summary | None = None
        self._structure: dict[str, Any] = {}

    @property
    def answer(self) -> str:
        kept = self._messages[-1:] if self._is_deerflow else self._messages
        return MESSAGE_SEPARATOR.join("".join(message) for message in kept)

    @property
    def usage(self) -> records.Usage | None:
        usage = self._summary and (self._summary.total_usage or self._summary.usage)
        return usage if usage and usage.total_tokens else None

    def text(self, text: str) -> list[Record]:
        if not text:
            return []
        self._hash.update(text.encode())
        follows_text, self._chars = self._chars > 0, self._chars + len(text)
        if self._chars > MAX_TEXT_CHARS:
            raise TooLarge(f"The agent's answer is longer than {MAX_TEXT_CHARS:,} characters")
        if self._note_is_next:  # it repeats for a text-only caller what the status before it said
            self._note_is_next = False
            return []
        if self._number is None or (self._may_break and text.startswith(MESSAGE_SEPARATOR)):
            text = text.removeprefix(MESSAGE_SEPARATOR) if follows_text else text
            self._number = next(self._numbers)
            self._messages.append([])
        self._may_break = False
        self._messages[-1].append(text)
        return [records.Text(message=self._number, text=text)]

    def status(self, status: str) -> list[Record]:
        try:
            match split_status(status):
                case "ack", _:
                    return []
                case "summary", dict(detail) if detail:
                    self._summary = _Summary.model_validate(detail)
                    return []
                case "question", dict(detail) if isinstance(detail.get("question"), str):
                    self._structure = detail
                    return []
                case "file", {"filename": str(name), **more} if self._is_deerflow:
                    if "offset" not in more:
                        self.announced.append(name)
                        self._note_is_next = True
                    return []
                case "missing_file", {"filename": str(name)} if self._is_deerflow:
                    self._note_is_next = True
                    return [records.Status(status=f"The file {name} was presented, but does not exist")]
                case kind, dict(detail) if kind in _AS_SENT:
                    return [self._noted(records.RECORD.validate_python(detail | {"type": kind}))]
        except ValidationError:
            pass  # another agent's meaning of the word
        return [records.Status(status=status)]

    def question(self, prompt: str) -> questions.Question:
        """The question of a query, with the structure that came just before it."""
        structure, self._structure = self._structure, {}
        return questions.from_payload({"question": structure.get("question", prompt), "context": structure})

    def finish(self) -> None:
        """Raises unless all that was sent has arrived."""
        if self._summary is None and self._is_deerflow:
            raise PartLost("The end of the answer was lost on the way: no summary came")
        if self._summary and self._summary.sha256 != self._hash.hexdigest():
            raise PartLost("Part of the answer was lost on the way: its hash does not match")

    def _noted(self, record: Record) -> Record:
        match record:
            case records.Retry() if self._number is not None:
                self._messages.pop()
                self._number = None
            case records.Run() if self._is_deerflow:
                self._messages, self._number = [], None
            case records.ToolUse() | records.ToolResult() | records.Run():
                self._may_break = True
        return record
