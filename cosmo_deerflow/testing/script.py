"""The API for scripting the model in Python: a function from a `Turn` to the model's next step."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from pydantic import JsonValue

from .replies import Failure


@dataclass(frozen=True)
class ToolResult:
    """What a tool gave the model."""

    name: str
    text: str
    is_error: bool = False


@dataclass(frozen=True)
class Turn:
    """What the model knows when it has to take a step."""

    prompt: str
    """The user's latest text, without what DeerFlow adds to it. After a `Question`, this is the reply."""
    history: Sequence[str] = ()
    """The thread's earlier prompts, oldest first."""
    results: Sequence[ToolResult] = ()
    """The results of the tools called since `prompt`, oldest first."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """The thread's uploads, by name."""
    tools: Sequence[str] = ()
    """The names of the tools that the model may call."""
    is_subagent: bool = False


@dataclass(frozen=True)
class Answer:
    """The model's final text, with files that it first writes and presents."""

    text: str
    files: Mapping[str, str | bytes] = field(default_factory=dict)
    finish_reason: str = "stop"
    """`"length"` makes this an answer that the output limit cut short."""


@dataclass(frozen=True)
class Question:
    """A question for the user, which ends the run."""

    text: str
    options: Sequence[str] = ()


@dataclass(frozen=True)
class ToolCall:
    """A call to a tool. The script is then asked again, with the result in `Turn.results`."""

    name: str
    args: Mapping[str, JsonValue] = field(default_factory=dict)


Step = str | Answer | Question | ToolCall | Sequence[ToolCall] | Failure | None
"""A string is an `Answer`. `None` leaves the step to the prompt's directive, or to an echo."""

Script = Callable[[Turn], Step | Awaitable[Step]]

Tool = Callable[[dict[str, JsonValue]], JsonValue | Awaitable[JsonValue]]
"""A function from a call's arguments to its result. Anything but a string reaches the model as JSON."""
