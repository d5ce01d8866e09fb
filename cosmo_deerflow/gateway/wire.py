"""The parts of the Gateway's JSON that we read. Fields that are not named here are ignored.

msgspec passes over such fields without building them, and they are most of every frame and state.
"""

from datetime import datetime
from typing import Any

import msgspec

from cosmo_deerflow.usage import Usage

Content = str | list[str | dict[str, Any]] | None


def split_content(content: Content) -> tuple[str, str]:
    """The text and the reasoning in a message's content."""
    if not isinstance(content, list):
        return content or "", ""
    text, reasoning = [], []
    for block in content:
        if isinstance(block, str):
            text.append(block)
        elif block.get("type") == "text":
            text.append(str(block.get("text") or ""))
        elif isinstance(thought := block.get("thinking") or block.get("reasoning"), str):
            reasoning.append(thought)
    return "".join(text), "".join(reasoning)


class Ignored(msgspec.Struct):
    """Any object."""


class Notes(msgspec.Struct):
    hide_from_ui: Any = None
    deerflow_error_fallback: Any = None
    reasoning_content: Any = None


class Token(msgspec.Struct):
    type: str
    content: Content = None
    id: str | None = None
    additional_kwargs: Notes | None = None


class TokenSource(msgspec.Struct):
    langgraph_node: str | None = None


class Call(msgspec.Struct, kw_only=True):
    id: str | None = None
    name: str
    args: dict[str, Any] = {}


class Message(msgspec.Struct, kw_only=True):
    type: str
    id: str | None = None
    name: str | None = None
    content: Content = None
    additional_kwargs: dict[str, Any] = {}
    tool_calls: list[Call] = []
    usage_metadata: Usage | None = None
    tool_call_id: str | None = None
    status: str | None = None
    artifact: Any = None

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


class Values(msgspec.Struct, kw_only=True):
    """A thread's state, or one node's update to it."""

    messages: list[Message] = []
    title: str | None = None
    todos: list[dict[str, Any]] | None = None
    artifacts: list[str] | None = None


class State(msgspec.Struct, kw_only=True):
    values: Values


class MessageId(msgspec.Struct, kw_only=True):
    id: str | None = None


class Outline(msgspec.Struct, kw_only=True):
    messages: list[msgspec.Raw] = []
    artifacts: list[str] | None = None

    @property
    def last_message_id(self) -> str | None:
        return msgspec.json.decode(self.messages[-1], type=MessageId).id if self.messages else None


class Checkpoint(msgspec.Struct, kw_only=True):
    """A thread's state without its text."""

    checkpoint_id: str | None = None
    values: Outline


class Thread(msgspec.Struct, kw_only=True):
    thread_id: str
    metadata: dict[str, Any] = {}


class ListedThread(Thread, kw_only=True):
    updated_at: datetime


class RunInfo(msgspec.Struct, kw_only=True):
    run_id: str = ""
    status: str
    metadata: dict[str, Any] = {}
    stop_reason: str | None = None
    total_input_tokens: int = 0
    total_output_tokens: int = 0
    total_tokens: int = 0

    @property
    def active(self) -> bool:
        return self.status in ("pending", "running")


class ErrorEvent(msgspec.Struct, kw_only=True):
    name: str = "error"
    message: str = ""


class JournalEntry(msgspec.Struct, kw_only=True):
    event_type: str
    content: Any = None
    metadata: dict[str, Any] = {}


class Upload(msgspec.Struct, kw_only=True):
    filename: str
    size: int = 0
    virtual_path: str = ""


class Uploads(msgspec.Struct, kw_only=True):
    files: list[Upload] = []


class Model(msgspec.Struct, kw_only=True):
    name: str


class Models(msgspec.Struct, kw_only=True):
    models: list[Model]


class MemoryConfig(msgspec.Struct, kw_only=True):
    enabled: bool
