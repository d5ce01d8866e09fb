"""The parts of the Gateway's JSON that we read. Fields that are not named here are ignored.

msgspec passes over such fields without building them, and they are most of every frame and state.
"""

from datetime import UTC, datetime
from typing import TYPE_CHECKING

import msgspec
from msgspec import UNSET, Struct, UnsetType, field

from cosmo_deerflow.model.files import Upload
from cosmo_deerflow.usage import Usage

if TYPE_CHECKING:
    from pydantic import JsonValue

    AnyJson = JsonValue
else:
    AnyJson = object  # msgspec cannot follow a recursive alias, and fills `object` with plain JSON values

JsonObject = dict[str, AnyJson]
Content = str | list[str | JsonObject] | None
DEFAULT_DEBOUNCE_S = 30
REJECTS = "cosmo_deerflow_rejects"  # in a run's metadata: the id of the run whose calls it rejects


def split_content(content: Content) -> tuple[str, str]:
    """The text and the reasoning in a message's content."""
    if not isinstance(content, list):
        return content or "", ""
    text: list[str] = []
    reasoning: list[str] = []
    for block in content:
        if isinstance(block, str):
            text.append(block)
        elif block.get("type") in ("text", "output_text"):
            (reasoning if block.get("thought") else text).append(str(block.get("text") or ""))
        elif isinstance(thought := block.get("thinking") or block.get("reasoning"), str):
            reasoning.append(thought)
        elif isinstance(summary := block.get("summary"), list):  # the Responses API
            reasoning += (str(part.get("text") or "") for part in summary if isinstance(part, dict))
    return "".join(text), "".join(reasoning)


def unix_time(stamp: str) -> float:
    """0 for a time that is not given. One with no zone has come through SQLite, and is in UTC."""
    when = datetime.fromisoformat(stamp or "1970-01-01")
    return when.replace(tzinfo=when.tzinfo or UTC).timestamp()


class Ignored(Struct):
    """Any object."""


class TokenNotes(Struct):
    """What a token's `additional_kwargs` may say of it."""

    hide_from_ui: AnyJson = None
    deerflow_error_fallback: AnyJson = None
    reasoning_content: AnyJson = None


class Token(Struct):
    """A piece of a message that is being written."""

    type: str
    content: Content = None
    id: str | None = None
    additional_kwargs: TokenNotes | None = None
    usage_metadata: Usage | None = None


class TokenSource(Struct):
    """The graph node that wrote a token."""

    langgraph_node: str | None = None


class Call(Struct, kw_only=True):
    """A model's call of a tool."""

    id: str | None = None
    name: str
    args: JsonObject = {}


class Message(Struct, kw_only=True):
    """A whole message of a thread."""

    type: str
    id: str | None = None
    name: str | None = None
    content: Content = None
    additional_kwargs: JsonObject = {}
    response_metadata: JsonObject = {}
    tool_calls: list[Call] = []
    invalid_tool_calls: list[Ignored] = []
    usage_metadata: Usage | None = None
    tool_call_id: str | None = None
    status: str | None = None
    artifact: AnyJson = None

    @property
    def text(self) -> str:
        return split_content(self.content)[0]

    @property
    def hidden(self) -> bool:
        return bool(self.additional_kwargs.get("hide_from_ui"))

    @property
    def is_lead(self) -> bool:
        return self.type in ("ai", "AIMessageChunk") and not self.hidden

    @property
    def is_failure(self) -> bool:
        """A failed model call gives no `error` event, only a message with this mark."""
        return bool(self.additional_kwargs.get("deerflow_error_fallback"))

    @property
    def is_tool_error(self) -> bool:
        """DeerFlow's own tools report most failures as text, with status `success`."""
        return self.status == "error" or self.text.startswith("Error:")


class Values(Struct, kw_only=True):
    """A thread's state, or one node's update to it."""

    messages: list[Message] = []
    title: str | None = None
    todos: list[JsonObject] | None = None
    artifacts: list[str] | None = None


class State(Struct, kw_only=True):
    """A thread at one checkpoint."""

    values: Values


class TaskEvent(Struct, kw_only=True):
    """A `custom` event about a subagent. `usage` is all that it has spent, and 2.0 gives it only at the end."""

    task_id: str = ""
    description: str | None = None
    message: Message | None = None
    usage: Usage | None = None


class MessageMarks(Struct, kw_only=True):
    """What marks a message as DeerFlow's own."""

    dynamic_context_reminder: AnyJson = None


class MessageHead(Struct, kw_only=True):
    """A message without its text."""

    id: str | None = None
    additional_kwargs: MessageMarks = field(default_factory=MessageMarks)


class Outline(Struct, kw_only=True):
    """A state's values, with the messages left unparsed."""

    messages: list[msgspec.Raw] = []
    artifacts: list[str] | None = None

    @property
    def last_message_id(self) -> str | None:
        return msgspec.json.decode(self.messages[-1], type=MessageHead).id if self.messages else None

    @property
    def unbegun(self) -> list[Message]:
        """The messages of a thread whose runs were all stopped before DeerFlow gave it the date."""
        heads = (msgspec.json.decode(raw, type=MessageHead) for raw in self.messages)
        if any(head.additional_kwargs.dynamic_context_reminder for head in heads):
            return []
        messages = [msgspec.json.decode(raw, type=Message) for raw in self.messages]
        return [] if any(message.response_metadata for message in messages) else messages


class Checkpoint(Struct, kw_only=True):
    """A thread's state without its text."""

    checkpoint_id: str | None = None
    values: Outline


class Thread(Struct, kw_only=True):
    """A thread, without its messages."""

    thread_id: str
    metadata: JsonObject = {}
    created_at: str = ""
    updated_at: str = ""


class RunInfo(Struct, kw_only=True):
    """A run's status and cost. While it runs, the tokens are up to 5 s old and lack running subagents'."""

    run_id: str = ""
    status: str
    metadata: JsonObject = {}
    stop_reason: str | UnsetType | None = UNSET  # 2.0 has no such field
    created_at: str = ""
    updated_at: str = ""
    total_input_tokens: int = 0
    total_output_tokens: int = 0
    total_tokens: int = 0

    @property
    def active(self) -> bool:
        return self.status in ("pending", "running")

    @property
    def usage(self) -> Usage:
        return Usage(self.total_input_tokens, self.total_output_tokens, self.total_tokens)

    @property
    def is_background(self) -> bool:
        """DeerFlow started it by itself, as to tell the model of a background task; or it only rejects tool calls."""
        return any(mark in self.metadata for mark in ("mcp_task_notification", "deerflow_origin", REJECTS))

    @property
    def awaits_approval(self) -> bool:
        return self.status == "waiting_for_input"

    @property
    def approvals(self) -> list[JsonObject]:
        """The calls that wait, each with its `tool_call_id` and `request_id`."""
        pause = self.metadata.get("hitl_approval")
        actions = pause.get("actions") if isinstance(pause, dict) else None
        return [action for action in actions if isinstance(action, dict)] if isinstance(actions, list) else []


class RunArguments(Struct, kw_only=True):
    """What a run was started with."""

    input: AnyJson = None


class RunRequest(Struct, kw_only=True):
    """A run, read for its request alone."""

    kwargs: RunArguments = field(default_factory=RunArguments)


class ErrorEvent(Struct, kw_only=True):
    """The exception that ended a run."""

    name: str = "error"
    message: str = ""


class JournalEntry(Struct, kw_only=True):
    """One of the events that DeerFlow records of a run."""

    event_type: str
    content: AnyJson = None
    metadata: JsonObject = {}


class Uploads(Struct, kw_only=True):
    """The reply to an upload, or a thread's list of them."""

    files: list[Upload] = []


class UploadLimits(Struct, kw_only=True):
    """What one upload request may hold. The defaults are DeerFlow's."""

    max_files: int = 10
    max_total_size: int = 100 << 20


class Account(Struct, kw_only=True):
    """Whoever is logged in."""

    email: str


class Model(Struct, kw_only=True):
    """A model that runs may use."""

    name: str


class Models(Struct, kw_only=True):
    """The configured models."""

    models: list[Model]


class Skill(Struct, kw_only=True):
    """A skill, which a prompt that starts `/name` activates."""

    name: str
    description: str = ""
    enabled: bool = True


class Skills(Struct, kw_only=True):
    """The installed skills."""

    skills: list[Skill]


class Assistant(Struct, kw_only=True):
    """The lead agent, or a user's custom agent."""

    assistant_id: str


class MemoryBackend(Struct, kw_only=True):
    """The settings of 2.1's memory back end."""

    debounce_seconds: float | None = None


class MemoryConfig(Struct, kw_only=True):
    """How DeerFlow's long-term memory is set up. Only 2.1 has a `mode`."""

    enabled: bool
    injection_enabled: bool = True
    mode: str | None = None
    debounce_seconds: float | None = None
    backend_config: MemoryBackend = field(default_factory=MemoryBackend)

    @property
    def debounce_s(self) -> float:
        """How long after a turn its facts are extracted."""
        given = (self.debounce_seconds, self.backend_config.debounce_seconds, DEFAULT_DEBOUNCE_S)
        return next(seconds for seconds in given if seconds is not None)
