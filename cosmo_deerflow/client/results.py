"""What a job gives its caller."""

from dataclasses import dataclass, field
from typing import Generic

from pydantic import JsonValue
from typing_extensions import TypeVar

from cosmo_deerflow.client.files import ResultFile
from cosmo_deerflow.model.results import Source
from cosmo_deerflow.usage import Usage

T = TypeVar("T", covariant=True, default=JsonValue)


@dataclass(frozen=True, slots=True)
class JobResult(Generic[T]):
    """A job's whole answer. `usage` counts all its runs and subagents. Without a schema, `data` is None."""

    text: str
    data: T
    handle: str
    conversation: str
    usage: Usage = Usage()
    files: dict[str, ResultFile] = field(default_factory=dict)
    missing_files: tuple[str, ...] = ()
    sources: tuple[Source, ...] = ()
    title: str | None = None
    job_id: str | None = None
    has_data: bool = False  # tells `data` that is null from none
    unanswered_questions: tuple[str, ...] = ()  # the model asked them, and DeerFlow went on without a reply


@dataclass(frozen=True, slots=True)
class StopResult:
    """What a stop did, and what the job had cost by then. It is false if the job had ended."""

    stopped: bool
    usage: Usage

    def __bool__(self) -> bool:
        return self.stopped
