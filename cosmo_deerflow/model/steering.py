"""What a caller adds to a job that is under way, and how the model is told of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

StopReason = Literal["asked", "budget", "deadline"]
MAX_STEERS, MAX_STEER_CHARS = 200, 100_000  # of one job, in all

# A model that is interrupted by a bare message tends to drop its task.
_TASK_STANDS = (
    "The user adds to your task. The task still stands, and so does what you have found. Go on with it, taking "
    "this into account, and end with the whole answer:"
)
_ALSO = "The user also says:"
_WRITE_UP = (
    "Stop researching now, and call no more tools. Write up the whole answer to your task in your next message, from "
    "what you have found so far. Say what you could not finish."
)
_WHY: dict[StopReason, str] = {
    "asked": "it was asked to finish",
    "budget": "its token budget was nearly spent",
    "deadline": "its time was nearly up",
}


@dataclass(frozen=True, slots=True)
class Steering:
    """A caller's words, or else an order to write up what the job has."""

    text: str = ""
    finish: StopReason | None = None


def message(untold: Sequence[Steering], *, finishes: bool, prompt: str = "") -> str:
    """What the model is sent: after a `prompt` that it has not had yet, or in the middle of its work."""
    words = [steering.text for steering in untold if steering.text]
    opening = [_ALSO if prompt else _TASK_STANDS] if words else []
    return "\n\n".join(filter(None, [prompt, *opening, *words, _WRITE_UP if finishes else ""]))


def early_note(reason: StopReason) -> str:
    return f"The research was stopped early, since {_WHY[reason]} (stop_reason: {reason})."
