"""What a Neuron may know of the TASK that it serves. cosmonapse passes it only the input."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from cosmonapse.envelope import ambient_trace, new_trace_id
from pydantic import BaseModel, Field

from cosmo_deerflow.events import Emit, Event
from cosmo_deerflow.synapse.sizes import UNLIMITED, SizeLimit

PROMPT_SPELLINGS = ("prompt", "text", "query", "content", "message")
"""Where cosmonapse's providers and Receptors put the text of a TASK's input."""
VIA = "cosmo_via"
"""The envelope field that lists the agents and traces which a prompt has come through."""
CALLER_GONE = "caller_gone"
"""The STOP reason for a caller who vanished: the run is cancelled unless another follows it."""


class Caller(BaseModel):
    """What the Synadia adapter says of its caller, in a TASK's `meta.synadia`."""

    sender: str | None = None  # verified; believed only on a private Synapse
    private: bool = False  # callers do not trust each other
    stream: bool = False
    max_file_bytes: int | None = Field(None, gt=0)
    via: list[str] = Field(default_factory=list)  # the bridges that the prompt has crossed


async def ignore(events: Sequence[Event]) -> None:
    pass


@dataclass
class Job:
    trace_id: str
    size: SizeLimit
    emit: Emit = ignore
    caller: Caller | None = None
    may_choose_keys: bool = True
    context_ref: str | None = None
    finalize: bool = False  # a Neuron that resumes a question restores it
    answers: str | None = None  # the id of the CLARIFICATION that this TASK answers
    asks: str | None = None  # the id that a CLARIFICATION from this TASK will have
    stop_reason: Callable[[], object] = field(default=lambda: None)

    @property
    def sender(self) -> str:
        return (self.caller and self.caller.sender) or ""


CURRENT: ContextVar[Job | None] = ContextVar("cosmo_deerflow_job", default=None)


def current_job(size_on_stock_axon: SizeLimit) -> Job:
    """The Job that our Axon set. A stock Axon gives only the trace, and a direct call nothing."""
    if job := CURRENT.get():
        return job
    trace = ambient_trace()
    return Job(trace[0], size_on_stock_axon) if trace else Job(new_trace_id(), UNLIMITED)
