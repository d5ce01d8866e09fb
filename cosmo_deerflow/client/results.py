"""What a job gives its caller."""

from dataclasses import dataclass, field
from typing import Generic

from pydantic import JsonValue
from pydantic_core import to_json
from typing_extensions import TypeVar

from cosmo_deerflow.client.files import ResultFile
from cosmo_deerflow.model.results import Evidence, Source
from cosmo_deerflow.model.steering import StopReason
from cosmo_deerflow.usage import Usage

T = TypeVar("T", covariant=True, default=JsonValue)
F = TypeVar("F", covariant=True, default=ResultFile)


@dataclass(frozen=True)
class JobResult(Generic[T, F]):
    """A job's whole answer. `usage` counts all its runs and subagents. Without a schema, `data` is None."""

    text: str
    data: T
    handle: str
    conversation: str
    usage: Usage = Usage()
    files: dict[str, F] = field(default_factory=dict)
    missing_files: tuple[str, ...] = ()
    sources: tuple[Source, ...] = ()
    title: str | None = None
    job_id: str | None = None
    has_data: bool = False  # False if the job gave no data, and True even if its data is null
    unanswered_questions: tuple[str, ...] = ()  # the model asked them, and DeerFlow went on without a reply
    stop_reason: StopReason | None = None  # why it wrote up early
    evidence: tuple[Evidence, ...] = ()
    tool_errors: tuple[str, ...] = ()

    def to_json(self) -> str:
        """The whole result as JSON, with only the name and size of each file."""
        return to_json(self, fallback=str).decode()


@dataclass(frozen=True, slots=True)
class StopResult:
    """What a stop did, and what the job had cost by then. It is false if the job had ended."""

    stopped: bool
    usage: Usage

    def __bool__(self) -> bool:
        return self.stopped
