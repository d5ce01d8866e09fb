"""The parts of the Gateway's JSON that we read. Fields that are not named here are ignored."""

from datetime import datetime
from typing import Annotated, Any, NotRequired, TypeVar

from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from cosmo_deerflow.events import Usage

T = TypeVar("T")
Items = Annotated[list[T], Field(default_factory=list)]
Bag = Annotated[dict[str, Any], Field(default_factory=dict)]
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


class Token(TypedDict):
    """A TypedDict, because one is built for every token."""

    type: str
    content: NotRequired[Content]
    id: NotRequired[str | None]
    additional_kwargs: NotRequired[dict[str, Any] | None]


class TokenSource(TypedDict):
    langgraph_node: NotRequired[str | None]


class Call(BaseModel):
    id: str | None = None
    name: str
    args: Bag


class Message(BaseModel):
    type: str
    id: str | None = None
    name: str | None = None
    content: Content = None
    additional_kwargs: Bag
    tool_calls: Items[Call]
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


class Values(BaseModel):
    """A thread's state, or one node's update to it."""

    messages: Items[Message]
    title: str | None = None
    todos: list[dict[str, Any]] | None = None
    artifacts: list[str] | None = None


class State(BaseModel):
    values: Values


class MessageId(BaseModel):
    id: str | None = None


class Outline(BaseModel):
    messages: Items[MessageId]
    artifacts: list[str] | None = None


class Checkpoint(BaseModel):
    """A thread's state without its text."""

    checkpoint_id: str | None = None
    values: Outline


class Thread(BaseModel):
    thread_id: str
    metadata: Bag


class ListedThread(Thread):
    updated_at: datetime


class RunInfo(BaseModel):
    run_id: str = ""
    status: str
    metadata: Bag
    stop_reason: str | None = None
    total_input_tokens: int = 0
    total_output_tokens: int = 0
    total_tokens: int = 0

    @property
    def active(self) -> bool:
        return self.status in ("pending", "running")


class ErrorEvent(BaseModel):
    name: str = "error"
    message: str = ""


class JournalEntry(BaseModel):
    event_type: str
    content: Any = None
    metadata: Bag


class Upload(BaseModel):
    filename: str
    size: int = 0
    virtual_path: str = ""


class Uploads(BaseModel):
    files: Items[Upload]


class Model(BaseModel):
    name: str
    display_name: str | None = None
    description: str | None = None


class Models(BaseModel):
    models: list[Model]


class Assistant(BaseModel):
    assistant_id: str


class MemoryConfig(BaseModel):
    enabled: bool
