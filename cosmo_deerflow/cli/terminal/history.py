"""What `ask` and `chat` remember for an OS user: its jobs, and what it typed. Handles are secrets, so it is private."""

import codecs
import fcntl
import logging
import os
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Generic, Literal, TypeVar

from pydantic import AwareDatetime, BaseModel, Field, ValidationError

from cosmo_deerflow.errors import BridgeError, ErrorCode
from cosmo_deerflow.model.questions import Question
from cosmo_deerflow.model.results import JobState
from cosmo_deerflow.settings.loading import state_folder
from cosmo_deerflow.usage import Usage

log = logging.getLogger(__name__)

MAX_BYTES = 4 << 20  # a larger file loses its older half
_STATES: dict[ErrorCode, JobState] = {
    "INPUT_REQUIRED": "input_required",
    "RUN_CANCELLED": "cancelled",
    "NOT_FOUND": "expired",
    "MODEL_FAILED": "failed",
    "RUN_FAILED": "failed",
    "INCOMPLETE": "failed",
    "BAD_OUTPUT": "failed",
    "BUDGET_EXCEEDED": "failed",
    "TIMED_OUT": "failed",
}


def now() -> datetime:
    return datetime.now(UTC)


class Entry(BaseModel):
    """One line of a history file."""

    version: Literal[1] = 1


class JobEntry(Entry):
    """Where a job stood when we last saw it. A later line about the same job replaces it."""

    agent: str
    id: str
    handle: str
    conversation: str | None = None
    key: str | None = None
    title: str = ""
    state: JobState = "running"
    tokens: int = 0
    created_at: AwareDatetime = Field(default_factory=now)
    updated_at: AwareDatetime = Field(default_factory=now)
    question: Question | None = None  # the open question, if it was shown
    run_id: str | None = None  # the run that asked it

    def now_in(
        self, state: JobState, usage: Usage | None, question: Question | None = None, run_id: str | None = None
    ) -> "JobEntry":
        tokens = max(self.tokens, usage.total_tokens if usage else 0)
        return self.model_copy(update={"state": state, "tokens": tokens, "question": question, "run_id": run_id})


def state_after(error: BridgeError) -> JobState | None:
    """A job's state as its error tells it. None if only the request or the connection failed."""
    return "failed" if error.code == "BAD_INPUT" and error.usage else _STATES.get(error.code)


class TypedEntry(Entry):
    """A prompt that was typed in `chat`."""

    text: str


E = TypeVar("E", bound=Entry)


class HistoryFile(Generic[E]):
    """JSON Lines that many processes may add to. A fault here is a warning: it is no reason to lose a run."""

    def __init__(self, name: str, kind: type[E]) -> None:
        self.path = state_folder() / name
        self._kind = kind

    def add(self, entry: E) -> None:
        line = entry.model_dump_json(exclude_none=True).encode() + b"\n"
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(self.path, "a+b", opener=_privately) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                if file.seek(0, os.SEEK_END) > MAX_BYTES:
                    file.seek(-MAX_BYTES // 2, os.SEEK_END)
                    line = file.read().partition(b"\n")[2].rstrip(b"\n") + b"\n" + line
                    file.truncate(0)
                elif file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                    line = b"\n" + line
                file.write(line)
        except OSError as error:
            log.warning("The history %s cannot be written: %s", self.path, error.strerror)

    def remove(self, is_unwanted: Callable[[E], bool]) -> None:
        """Removes the unwanted entries. Lines that cannot be read stay."""

        def stays(line: bytes) -> bool:
            try:
                return not is_unwanted(self._kind.model_validate_json(line.removeprefix(codecs.BOM_UTF8)))
            except ValidationError:
                return True

        try:
            with self.path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                kept = b"".join(line for line in file if stays(line))
                file.seek(0)
                file.truncate(file.write(kept))
        except FileNotFoundError:
            pass
        except OSError as error:
            log.warning("The history %s cannot be written: %s", self.path, error.strerror)

    def read(self) -> list[E]:
        try:
            with self.path.open(encoding="utf-8-sig", errors="replace") as file:
                fcntl.flock(file, fcntl.LOCK_SH)
                lines = list(file)
        except FileNotFoundError:
            return []
        except OSError as error:
            log.warning("The history %s cannot be read: %s", self.path, error.strerror)
            return []
        entries, skipped = [], []
        for number, line in enumerate(lines, 1):
            try:
                entries += [self._kind.model_validate_json(line)] if line.strip() else []
            except ValidationError:
                skipped.append(number)
        if skipped:
            why = "is damaged, not UTF-8, or from a later release"
            log.warning("%s, line %d %s: skipped %d in all", self.path, skipped[0], why, len(skipped))
        return entries


def _privately(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)


class JobHistory:
    """The jobs that this user gave to the agent at `address`, or to any."""

    def __init__(self, address: str | None) -> None:
        self.address = address
        self._file = HistoryFile("history.jsonl", JobEntry)

    def save(self, entry: JobEntry) -> None:
        self._file.add(entry)

    def forget(self, conversation: str | None) -> None:
        self._file.remove(lambda entry: (entry.agent, entry.conversation) == (self.address, conversation))

    def jobs(self) -> list[JobEntry]:
        """Each job's latest entry, the most recently active first."""
        latest = {entry.id: entry for entry in self._file.read() if self.address in (None, entry.agent)}
        return sorted(latest.values(), key=lambda entry: entry.updated_at, reverse=True)

    def find(self, name: str | None = None, key: str | None = None) -> JobEntry | None:
        """The job with that id or handle, or that key."""
        return next((job for job in self.jobs() if name in (job.id, job.handle) or (key and job.key == key)), None)
