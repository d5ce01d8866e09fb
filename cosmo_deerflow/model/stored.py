"""What is stored beside a job: what each run was sent and what it left, the ways to its question, and chores."""

from dataclasses import dataclass
from typing import Literal

from cosmo_deerflow.model.files import Upload
from cosmo_deerflow.model.jobs import Conversation, Failure
from cosmo_deerflow.model.questions import Question
from cosmo_deerflow.model.requests import ChatMessage
from cosmo_deerflow.model.results import Evidence, Source


@dataclass(frozen=True, slots=True)
class Prompt:
    """What a run is to be sent, with its files in the thread already. A resumption has no text."""

    text: str = ""
    schema: str | None = None  # the job's output_schema, as JSON
    history: tuple[ChatMessage, ...] = ()
    uploads: tuple[Upload, ...] = ()
    is_ours: bool = False  # we wrote it, as for a repair, and not the caller


@dataclass(frozen=True, slots=True)
class ToolUse:
    """A call that the lead agent made. `is_error` is None if no result came."""

    id: str
    name: str
    input: str  # JSON, with long arguments cut
    is_error: bool | None = None
    output: str | None = None


@dataclass(frozen=True, slots=True)
class Returned:
    """What quotes are checked against: a tool's `result`, or the text of an `upload`. Its source has `names`.

    A result has a `path` if it was fetched from a file, and a `write` is a call that may have changed such a file.
    """

    kind: Literal["result", "upload", "write"]
    text: str = ""
    tool: str = ""
    args: str = "{}"  # JSON
    path: str = ""
    names: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class PresentedFile:
    """A file that a run presented. The store has its bytes as `copy`, unless it was too large or has a `problem`."""

    name: str
    path: str
    size: int = 0
    etag: str | None = None
    copy: str | None = None
    problem: Failure | None = None


@dataclass(frozen=True, slots=True)
class Output:
    """What a job had written when it asked or ended. Of one that failed, it is no whole answer."""

    text: str = ""
    question: Question | None = None
    data: str | None = None  # JSON
    title: str | None = None
    sources: tuple[Source, ...] = ()
    files: tuple[PresentedFile, ...] = ()
    tools: tuple[ToolUse, ...] = ()
    unanswered: tuple[str, ...] = ()  # questions at which DeerFlow did not stop
    told: int = 0  # how many of the job's steers came before it
    evidence: tuple[Evidence, ...] | None = None
    tool_errors: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Ask:
    """One CLARIFICATION, and how its asker wanted the reply."""

    job: str
    run_id: str
    finalize: bool
    stream: bool


@dataclass(frozen=True, slots=True)
class Chore:
    """Work that any host does once it is due, and again later."""

    id: str
    since: float
    user: str | None
    erase_at: tuple[float, ...] = ()  # the times at which that user's memory is to be erased again
    conversation: Conversation | None = None  # or else: where a stray run of the job `id` may yet appear
