"""What happens during a run, and how a run ends. Every outlet maps this closed set."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

MESSAGE_SEPARATOR = "\n\n"


@dataclass(frozen=True, slots=True)
class Queued:
    """The prompt waits for its turn."""


@dataclass(frozen=True, slots=True)
class RunStarted:
    handle: str
    conversation: str


@dataclass(frozen=True, slots=True)
class Text:
    delta: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    delta: str


@dataclass(frozen=True, slots=True)
class Retry:
    """The message whose text was being sent is abandoned. Its replacement follows whole."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    input: dict[str, Any]


@dataclass(frozen=True, slots=True)
class ToolResult:
    id: str
    name: str
    is_error: bool
    output: str | None = None


@dataclass(frozen=True, slots=True)
class Plan:
    """The whole plan as it now stands. A step has `content` and `status`."""

    steps: list[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Subagent:
    id: str
    state: str
    description: str


@dataclass(frozen=True, slots=True)
class Status:
    """A status line of an attached Synadia agent, passed on as it came."""

    status: str


@dataclass(frozen=True, slots=True)
class Keepalive:
    """The Neuron is alive and has nothing to report."""


Event = Queued | RunStarted | Text | Reasoning | Retry | ToolCall | ToolResult | Plan | Subagent | Status | Keepalive
Emit = Callable[[Sequence[Event]], Awaitable[None]]
"""Called in order, never after the run ends. It may wait when the outlet is slow."""

FieldType = Literal["text", "textarea", "number", "select", "multi_select", "checkbox", "date"]


@dataclass(frozen=True, slots=True)
class FormField:
    name: str
    label: str
    type: FieldType = "text"
    required: bool = False
    options: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Question:
    question: str
    context: str = ""
    options: tuple[str, ...] = ()
    fields: tuple[FormField, ...] = ()
    clarification_type: str = "missing_info"


@dataclass(frozen=True, slots=True)
class Usage:
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0

    def __add__(self, other: Self) -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.total_tokens + other.total_tokens,
        )


@dataclass(frozen=True, slots=True)
class Outcome:
    """A run that ended well: with its final answer, or with a question."""

    answer: str
    question: Question | None
    files: tuple[str, ...]  # paths in DeerFlow's sandbox
    title: str | None
    usage: Usage  # the lead agent's
    total_usage: Usage  # with subagents and DeerFlow's own model calls
