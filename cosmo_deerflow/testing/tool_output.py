"""What a tool gives back."""

from dataclasses import dataclass, field

from .store import Json


@dataclass(frozen=True)
class ToolOutput:
    """A tool's result, before it becomes a message."""

    content: str | list[Json]
    is_error: bool = False
    """Most tools report a failure in their text alone, and leave this unset."""
    state: Json = field(default_factory=dict)
    """Changes to the thread's state."""
    fields: Json = field(default_factory=dict)
    """Changes to the tool message."""
