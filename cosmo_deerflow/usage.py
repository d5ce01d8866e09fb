"""Token counts, which results, events and errors all carry."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, JsonValue


@dataclass(frozen=True, slots=True)
class Usage:
    """The tokens that model calls took. `estimated_tokens` of the total are of calls whose provider reported none."""

    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    estimated_tokens: Annotated[int, Field(exclude_if=lambda tokens: not tokens)] = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.total_tokens + other.total_tokens,
            self.estimated_tokens + other.estimated_tokens,
        )

    def as_json(self) -> dict[str, JsonValue]:
        """It has `estimated_tokens` only if there are any."""
        counts = {"input_tokens": self.input_tokens, "output_tokens": self.output_tokens}
        estimate = {"estimated_tokens": self.estimated_tokens} if self.estimated_tokens else {}
        return {**counts, "total_tokens": self.total_tokens, **estimate}
