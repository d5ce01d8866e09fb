"""What a tool gives back."""

from dataclasses import dataclass, field

from .records import JsonDict


@dataclass(frozen=True)
class ToolOutput:
    """A tool's result, before it becomes a message."""

    content: str | list[JsonDict]
    is_error: bool = False
    """Most tools report a failure in their text alone, and leave this unset."""
    state: JsonDict = field(default_factory=dict)
    """Changes to the thread's state."""
    fields: JsonDict = field(default_factory=dict)
    """Changes to the tool message."""


def raised(tool: str, exception: str, detail: str) -> ToolOutput:
    """What the model reads when a tool raises."""
    advice = "Continue with available context, or choose an alternative tool."
    return ToolOutput(f"Error: Tool {tool!r} failed with {exception}: {detail}. {advice}", is_error=True)
