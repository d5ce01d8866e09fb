"""What a request gives."""

import json
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import JsonValue

from cosmo_deerflow.model import json_text
from cosmo_deerflow.model.files import File
from cosmo_deerflow.model.questions import Question
from cosmo_deerflow.model.steering import StopReason
from cosmo_deerflow.usage import Usage

JobState = Literal["queued", "running", "input_required", "completed", "failed", "cancelled", "expired"]
EvidenceStatus = Literal["quoted", "value_differs", "not_found", "missing"]


@dataclass(frozen=True, slots=True)
class Outcome:
    """What one run wrote. With `incomplete`, which names the cause, that is no whole answer."""

    answer: str
    question: Question | None
    files: tuple[str, ...]  # paths in DeerFlow's sandbox
    title: str | None
    usage: Usage  # the lead agent's
    total_usage: Usage  # with subagents and DeerFlow's own model calls
    incomplete: str | None = None
    unanswered: tuple[str, ...] = ()  # questions that it asked beside other calls, at which DeerFlow does not stop


@dataclass(frozen=True, slots=True)
class Source:
    """An address that an answer gives. `seen` says that a tool of the conversation returned or fetched its URL."""

    title: str
    url: str
    seen: bool


@dataclass(frozen=True, slots=True)
class Claim:
    """A model's evidence for the `field` of its data that this JSON Pointer names."""

    field: str
    source: str
    quote: str


@dataclass(frozen=True, slots=True)
class Evidence:
    """A claim that has been checked, or a field that has none. `quoted` does not say that it is true."""

    field: str
    source: str | None
    quote: str | None
    status: EvidenceStatus


@dataclass(frozen=True, slots=True)
class JobIds:
    """The names of a job, its conversation and its latest run. A queued job has no run yet."""

    handle: str
    conversation: str
    thread_id: str
    run_id: str | None
    job_id: str | None = None


@dataclass(frozen=True, slots=True)
class Data:
    """A value that fits `output_schema`. It is wrapped, since null may be one.

    If it has numbers with more digits than a float holds, `value` has them rounded, and `exact` is its JSON.
    """

    value: JsonValue
    exact: str | None = None

    @classmethod
    def of(cls, text: str) -> Self:
        value, exact = json.loads(text, strict=False), json_text.to_text(json_text.parse(text))
        return cls(value, None if json_text.to_text(value) == exact else exact)

    @property
    def text(self) -> str:
        return self.exact or json_text.to_text(self.value)


@dataclass(frozen=True, slots=True)
class Misfit:
    """Why a value does not fit a schema, in one line that a model can act on."""

    problem: str


@dataclass(frozen=True, slots=True)
class Answer:
    """A job's answer or, with `question`, what it asks first. The tokens are the whole job's."""

    ids: JobIds
    text: str
    question: Question | None = None
    data: Data | None = None
    title: str | None = None
    usage: Usage = Usage()  # the lead agent's
    total_usage: Usage = Usage()
    files: tuple[File, ...] = ()
    missing_files: tuple[str, ...] = ()
    sources: tuple[Source, ...] = ()
    unanswered: tuple[str, ...] = ()  # as in Outcome
    is_partial: bool = False  # it is only what a job that failed had written
    stop_reason: StopReason | None = None
    evidence: tuple[Evidence, ...] | None = None
    tool_errors: tuple[str, ...] = ()
    omitted_sources: int = 0  # that its way had no room for


@dataclass(frozen=True, slots=True)
class Detached:
    """A job that goes on without its caller."""

    ids: JobIds


@dataclass(frozen=True, slots=True)
class Stopped:
    """The reply to a stop. `stopped` is false if the job had ended. An operator gets no `ids`."""

    ids: JobIds | None
    stopped: bool
    usage: Usage = Usage()


@dataclass(frozen=True, slots=True)
class TextPiece:
    """A piece of a job's text, counted in characters, with the names of its files; or of the JSON of all the rest."""

    ids: JobIds
    text: str
    offset: int
    size: int
    files: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class FilePiece:
    """A piece of a job's file."""

    ids: JobIds
    file: File


@dataclass(frozen=True, slots=True)
class JobInfo:
    """A job in a list. Of another's job an operator gets no key, handle, conversation or title."""

    id: str
    state: JobState
    created_at: str  # ISO 8601, in UTC
    updated_at: str
    tokens: int
    caller: str | None = None
    key: str | None = None
    handle: str | None = None
    conversation: str | None = None
    title: str | None = None


@dataclass(frozen=True, slots=True)
class ErrorInfo:
    """Why a job has no answer."""

    code: str
    message: str
    recoverable: bool


@dataclass(frozen=True, slots=True)
class FileInfo:
    """A presented file. It has a size once its job has asked or ended. In a transcript, `handle` leads to it."""

    filename: str
    size: int | None
    handle: str | None = None


@dataclass(frozen=True, slots=True)
class CallInfo:
    """A call that the lead agent made, with long arguments cut. `is_error` is None while it has no result."""

    id: str
    name: str
    input: dict[str, JsonValue]
    is_error: bool | None


@dataclass(frozen=True, slots=True)
class JobStatus(JobInfo):
    """A job's row, with what it has done so far. `omitted_calls` earlier ones did not fit the way here."""

    usage: Usage = Usage()
    error: ErrorInfo | None = None
    question: Question | None = None
    stop_reason: StopReason | None = None
    files: tuple[FileInfo, ...] = ()
    tool_calls: tuple[CallInfo, ...] = ()
    omitted_calls: int = 0
    run_id: str | None = None


@dataclass(frozen=True, slots=True)
class Transcript:
    """A piece of a conversation's Markdown, counted in characters. The first piece has the files of its turns."""

    text: str
    offset: int
    size: int
    files: tuple[FileInfo, ...] = ()


@dataclass(frozen=True, slots=True)
class JobPage:
    """Jobs, the most recently active first."""

    jobs: tuple[JobInfo, ...]


@dataclass(frozen=True, slots=True)
class JobEvent:
    """A job's change of state, as it is published."""

    job_id: str
    state: JobState
    time: str  # ISO 8601, in UTC
    tokens: int
    v: Literal[1] = 1


@dataclass(frozen=True, slots=True)
class Notice:
    """A reply that is no more than it says: text for a person, and the same facts for a program."""

    text: str
    facts: dict[str, JsonValue]


Result = Answer | Detached | Stopped | TextPiece | FilePiece | JobPage | JobStatus | Transcript | Notice
