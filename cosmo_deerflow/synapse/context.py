"""What a Neuron may know of the TASK that it serves. cosmonapse passes it only the input."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from cosmonapse.envelope import ambient_trace, new_trace_id
from pydantic import BaseModel, Field, JsonValue

from cosmo_deerflow.model.events import Emit, ignore
from cosmo_deerflow.model.requests import Caller, RequestContext
from cosmo_deerflow.synapse.sizes import UNLIMITED, SizeLimit

VIA = "cosmo_via"
"""The envelope field that lists the agents and traces which a prompt has come through."""
CALLER_GONE = "caller_gone"
"""The STOP reason for a caller who vanished: the run is cancelled unless another follows it."""
_NOT_WISHED = (CALLER_GONE, "retry", "part_lost", "shutting_down", "overloaded", "timed_out", "unreachable")
"""The reasons of a STOP that nobody asked for: cosmonapse's retry, and the adapter giving up."""
CONFIRM_CALLER: ContextVar[Callable[[], Awaitable[None]] | None] = ContextVar("confirm_caller", default=None)
"""Raises if the Synadia caller has gone. Only a Neuron on the adapter's own LocalSynapse inherits it."""


class SynadiaMeta(BaseModel):
    """What the Synadia adapter says of its caller, in a TASK's `meta.synadia`."""

    sender: str | None = None  # verified; believed only on a private Synapse
    private: bool = False  # callers do not trust each other
    stream: bool = False
    max_file_bytes: int | None = Field(None, gt=0)
    via: list[str] = Field(default_factory=list)  # the bridges that the prompt has crossed


@dataclass
class TaskContext:
    trace_id: str
    size: SizeLimit
    emit: Emit = ignore
    caller: SynadiaMeta | None = None
    may_choose_keys: bool = True
    context_ref: str | None = None
    finalize: bool = False  # a Neuron that resumes a question restores it
    answers: str | None = None  # the id of the CLARIFICATION that this TASK answers
    asks: str | None = None  # the id that a CLARIFICATION from this TASK will have
    stop_reason: Callable[[], object] = field(default=lambda: None)
    error_facts: dict[str, JsonValue] = field(default_factory=dict)  # what a stock Axon drops from an error marker

    def request_context(self) -> RequestContext:
        """What the service needs of this."""
        meta, room = self.caller, max(self.size.room("") * 3 // 4 - 1024, 1)
        return RequestContext(
            caller=Caller(self.sender, anonymous=not self.sender, private=meta.private) if meta else Caller(),
            trace_id=self.trace_id,
            emit=self.emit,
            file_bytes=min(room, (meta and meta.max_file_bytes) or room),
            reply_bytes=room,
            text_chars=max(self.size.text_chars - 500, 1),
            pushes_partial=meta is not None,
            caller_vanished=lambda: self.stop_reason() in _NOT_WISHED,
        )

    @property
    def sender(self) -> str:
        return (self.caller and self.caller.sender) or ""


CURRENT: ContextVar[TaskContext | None] = ContextVar("cosmo_deerflow_job", default=None)


def current_context(size_on_stock_axon: SizeLimit) -> TaskContext:
    """The TaskContext that our Axon set. A stock Axon gives only the trace, and a direct call nothing."""
    if job := CURRENT.get():
        return job
    trace = ambient_trace()
    return TaskContext(trace[0], size_on_stock_axon) if trace else TaskContext(new_trace_id(), UNLIMITED)
