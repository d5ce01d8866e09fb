"""What happens during a job. Every wire maps this closed set."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from pydantic import JsonValue

from cosmo_deerflow.model.files import File
from cosmo_deerflow.usage import Usage

MESSAGE_SEPARATOR = "\n\n"


@dataclass(frozen=True, slots=True)
class Queued:
    """The prompt waits for its turn."""


@dataclass(frozen=True, slots=True)
class RunStarted:
    """A run of the job exists. It comes again after each question."""

    handle: str
    conversation: str
    job_id: str | None = None


@dataclass(frozen=True, slots=True)
class Text:
    """The next piece of the lead agent's text. A message after another begins with MESSAGE_SEPARATOR."""

    delta: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    """The next piece of the model's reasoning."""

    delta: str


@dataclass(frozen=True, slots=True)
class Retry:
    """The message whose text was being sent is abandoned. Its replacement follows whole."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """The lead agent calls a tool."""

    id: str
    name: str
    input: dict[str, JsonValue]


@dataclass(frozen=True, slots=True)
class ToolResult:
    """A tool call has ended. Callers get its `output` only with `tool_outputs`."""

    id: str
    name: str
    is_error: bool
    output: str | None = None


@dataclass(frozen=True, slots=True)
class Plan:
    """The whole plan as it now stands. A step has `content` and `status`."""

    steps: list[dict[str, JsonValue]]


@dataclass(frozen=True, slots=True)
class Subagent:
    """A subagent has started or ended."""

    id: str
    state: str
    description: str


@dataclass(frozen=True, slots=True)
class UsageUpdate:
    """The tokens used so far, subagents' included."""

    usage: Usage


@dataclass(frozen=True, slots=True)
class FileSoFar:
    """A file that a job presented before it failed. The error follows."""

    file: File


@dataclass(frozen=True, slots=True)
class Status:
    """A status line in free text, such as an attached Synadia agent's."""

    status: str


@dataclass(frozen=True, slots=True)
class Keepalive:
    """The Neuron is alive and has nothing to report."""


Event = (
    Queued
    | RunStarted
    | Text
    | Reasoning
    | Retry
    | ToolCall
    | ToolResult
    | Plan
    | Subagent
    | UsageUpdate
    | FileSoFar
    | Status
    | Keepalive
)
Emit = Callable[[Sequence[Event]], Awaitable[None]]
"""Called in order, never after the reply. It may wait when the receiver is slow."""


async def ignore(*_: object) -> None:
    pass
