"""What a Neuron may know of the TASK that it serves. cosmonapse passes it only the input."""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field

from cosmonapse.envelope import ambient_trace, new_trace_id
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json

from cosmo_deerflow.errors import BadInput, BridgeError
from cosmo_deerflow.model.events import MESSAGE_SEPARATOR, Emit, ignore
from cosmo_deerflow.model.json_object import Json
from cosmo_deerflow.model.requests import MAX_PROMPT_CHARS, Caller, QuestionLink, RequestContext
from cosmo_deerflow.model.tool_calls import Chain
from cosmo_deerflow.synapse.sizes import UNLIMITED, SizeLimit

VIA = "cosmo_via"
"""The envelope field that lists the agents and traces which a prompt has come through."""
ORIGIN = "cosmo_origin"
CALLER_GONE = "caller_gone"
"""The STOP reason for a caller who vanished: the run is cancelled unless another follows it."""
_NOT_WISHED = (CALLER_GONE, "retry", "part_lost", "shutting_down", "overloaded", "timed_out", "unreachable")
"""The reasons of a STOP that nobody asked for: cosmonapse's retry, and the adapter giving up."""


async def _is_there() -> None:
    pass


CONFIRM_CALLER: ContextVar[Callable[[], Awaitable[None]]] = ContextVar("confirm_caller", default=_is_there)
"""Raises if the Synadia caller has gone. Only a Neuron on the adapter's own LocalSynapse inherits it."""


class SynadiaMeta(BaseModel):
    """What the Synadia adapter says of its caller, in a TASK's `meta.synadia`."""

    sender: str | None = None  # verified; believed only on a private Synapse
    private: bool = False  # callers do not trust each other
    stream: bool = False
    max_file_bytes: int | None = Field(None, gt=0)
    via: list[str] = Field(default_factory=list)  # the bridges that the prompt has crossed


class Origin(BaseModel):
    """Whose work a call is a part of. It is `meta.origin` of a signal, and ORIGIN in an envelope. Nothing signs it."""

    caller: str | None = Field(default=None, max_length=200)
    job_id: str | None = Field(default=None, max_length=200)
    trace_id: str | None = Field(default=None, max_length=200)
    root_id: str | None = Field(default=None, pattern="^[0-9a-f]{32}$")

    @classmethod
    def read(cls, sent: object) -> "Origin | None":
        """The Origin in `sent`, or None if that is not one."""
        with suppress(ValidationError):
            return cls.model_validate(sent) if sent else None
        return None

    @classmethod
    def in_envelope(cls, fields: Json) -> "Origin | None":
        ours, root_id = known if isinstance(known := fields.get(ORIGIN), dict) else {}, fields.get("root_id")
        return cls.read(ours | ({"root_id": root_id} if root_id else {}))

    def as_json(self) -> Json:
        return self.model_dump(exclude_none=True)

    def as_meta(self) -> Json:
        return {"origin": self.as_json()} if self.as_json() else {}

    def as_envelope_fields(self) -> Json:
        """The fields for an envelope. They have a `thread_id`, since Synadia's Fabric refuses a lone `root_id`."""
        fabric: Json = {"root_id": self.root_id, "thread_id": secrets.token_hex(16)} if self.root_id else {}
        return fabric | ({ORIGIN: self.as_json()} if self.as_json() else {})


@dataclass
class TaskContext:
    """The TASK that a Neuron is serving, across the calls of its Axon's repair loop."""

    trace_id: str
    size: SizeLimit
    task_id: str | None = None
    emit: Emit = ignore
    caller: SynadiaMeta | None = None
    origin: Origin | None = None
    owns_input: bool = False  # nobody else reads the input, so the Neuron may empty it once it is parsed
    context_ref: str | None = None
    finalize: bool = False  # a Neuron that resumes a question restores it
    answers: str | None = None  # the id of the CLARIFICATION that this TASK answers
    asks: str | None = None  # the id that a CLARIFICATION from this TASK will have
    stop_reason: Callable[[], object] = field(default=lambda: None)
    max_tool_calls: int | None = None
    failure: BridgeError | None = None  # why the Neuron must not be called
    reply: Json | None = None  # what the Neuron replied when the repair loop last called it

    @property
    def sender(self) -> str:
        return (self.caller and self.caller.sender) or ""

    def request_context(self, link: QuestionLink | None = None) -> RequestContext:
        """The part of this TASK's context that the job service needs."""
        meta, room = self.caller, max(self.size.room("") * 3 // 4 - 1024, 1)
        origin, traces = self.origin, (step for step in (meta.via if meta else ()) if step.startswith("trc_"))
        first_trace = (origin and origin.trace_id) or next(traces, self.trace_id)
        return RequestContext(
            chain=Chain(first_trace, origin.root_id if origin else None),
            caller=Caller(self.sender, anonymous=not self.sender, private=meta.private) if meta else Caller(),
            trace_id=self.trace_id,
            emit=self.emit,
            link=link,
            file_bytes=min(room, (meta and meta.max_file_bytes) or room),
            reply_bytes=room,
            pushes_partial=meta is not None,
            caller_vanished=lambda: self.stop_reason() in _NOT_WISHED,
            confirm_caller=CONFIRM_CALLER.get() if self.owns_input else _is_there,
        )

    def sent_back(self, input: object) -> Json | None:
        """Our reply to this TASK, if its Axon's repair loop is calling again. A stock Axon shows that by `repair`."""
        task_id, reply = _LAST_REPLY.get()
        is_repair = isinstance(input, dict) and "repair" in input and task_id is not None and task_id == self.task_id
        return self.reply or (reply if is_repair else None)

    def note_reply(self, reply: Json) -> Json:
        if self is not CURRENT.get():
            _LAST_REPLY.set((self.task_id, reply))
        return reply


CURRENT: ContextVar[TaskContext | None] = ContextVar("cosmo_deerflow_task", default=None)
_LAST_REPLY: ContextVar[tuple[str | None, Json | None]] = ContextVar("last_reply", default=(None, None))


def current_context(size_on_stock_axon: SizeLimit) -> TaskContext:
    """The TaskContext that our Axon set. A stock Axon gives only the trace, and a direct call nothing."""
    if (trace := ambient_trace()) is None:
        return TaskContext(new_trace_id(), UNLIMITED)
    task = CURRENT.get()  # on a Synapse in this process, it may be inherited from another TASK
    return task if task and task.task_id == trace[1] else TaskContext(trace[0], size_on_stock_axon, trace[1])


def refuse_bare_permission(input: object, axon: str) -> None:
    if isinstance(input, dict) and input.keys() == {"permission"}:
        raise BadInput(f"Nothing here waits for that permission: only a {axon} keeps a TASK that its card escalates")


def with_context(prompt: str, context: object) -> str:
    """`prompt` and what the Axon's `context_fetcher` gave. It comes second, since a prompt may begin with a skill."""
    if not context:
        return prompt
    items = context if isinstance(context, list | tuple) else [context]
    texts = (item if isinstance(item, str) else to_json(item, fallback=str).decode() for item in items)
    whole = MESSAGE_SEPARATOR.join([prompt, "Context for this request:", *texts])
    if len(whole) > MAX_PROMPT_CHARS:
        raise BadInput(f"The prompt and its context are longer than {MAX_PROMPT_CHARS:,} characters")
    return whole


def files_note(names: list[str]) -> str:
    """The end of a chat's reply, which shows nothing but text."""
    return f"{MESSAGE_SEPARATOR}Files that come with this answer: {', '.join(names)}" if names else ""
