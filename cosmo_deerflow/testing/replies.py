"""What a model can do with one call: reply, or fail."""

from collections.abc import Sequence
from dataclasses import dataclass

from .records import JsonDict


@dataclass(frozen=True)
class Call:
    """A tool call as the model writes it. Arguments given as a string are sent raw, and need not be JSON."""

    name: str
    args: JsonDict | str
    written: bytes | None = None
    """What `write_file` stores, when that cannot pass through the stream as an argument."""


@dataclass(frozen=True)
class Reply:
    """One completion, and the pace at which it arrives."""

    tokens: Sequence[str] = ()
    calls: Sequence[Call] = ()
    reasoning: Sequence[str] = ()
    finish: str | None = None
    """The provider's `finish_reason`, if it is not the usual one."""
    silence_s: float = 0
    token_delay_s: float = 0
    false_start: Sequence[str] = ()
    """Tokens of a first attempt that breaks off."""
    has_usage: bool = True
    may_loop: bool = False
    """Whether loop detection overlooks these calls."""


@dataclass(frozen=True)
class Failure:
    """A failure of the model's provider, which answers with this HTTP status."""

    status: int = 500
