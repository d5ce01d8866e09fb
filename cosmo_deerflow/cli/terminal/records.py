"""The closed set of records that tell a run. Stored ones must open in every later release: only add to it."""

from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, TypeAdapter, field_validator

from cosmo_deerflow.model import questions

VERSION = 1
Name = Annotated[str, Field(min_length=1, max_length=1024)]
Count = Annotated[int, Field(ge=0)]


class _Strict(BaseModel):
    """A part of a record, in which no value is converted to fit."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)


class _Record(_Strict):
    """What every record has."""

    seq: Count = 0  # numbers the records from 0, so that a reader can see a hole
    t: float = Field(default=0, ge=0, le=1e9)  # seconds since the start


class Start(_Record):
    """The prompt, and the format's version."""

    type: Literal["start"] = "start"
    version: int
    time: str
    prompt: str
    files: list[str] = []


class Queued(_Record):
    """The prompt waits in a queue."""

    type: Literal["queued"] = "queued"


class Run(_Record):
    """A run of the job exists."""

    type: Literal["run"] = "run"
    handle: Name
    conversation: Name


class Text(_Record):
    """The next piece of a numbered message."""

    type: Literal["text"] = "text"
    message: Count
    text: str


class Retry(_Record):
    """The latest message is abandoned."""

    type: Literal["retry"] = "retry"


class Refetch(_Record):
    """The latest run's text may have a hole, so its result follows again."""

    type: Literal["refetch"] = "refetch"
    reason: str


class ToolUse(_Record):
    """The agent calls a tool."""

    type: Literal["tool_use"] = "tool_use"
    id: Name
    name: Name
    input: dict[str, JsonValue] = {}


class ToolResult(_Record):
    """A tool call has ended."""

    type: Literal["tool_result"] = "tool_result"
    tool_use_id: Name
    is_error: bool = False
    output: JsonValue = None


class Step(_Strict):
    """One step of a plan."""

    content: str
    status: str = "pending"


class Plan(_Record):
    """The whole plan as it now stands."""

    type: Literal["plan"] = "plan"
    steps: list[Step]


class Subagent(_Record):
    """A subagent has started or ended."""

    type: Literal["subagent"] = "subagent"
    id: str
    state: str
    description: str = ""


class Status(_Record):
    """A status in free text, of the agent or of the command itself."""

    type: Literal["status"] = "status"
    status: str


class FormField(_Strict):
    """One field of a question that is a form."""

    name: str
    label: str
    type: questions.FieldType = "text"
    required: bool = False
    options: list[str] = []


class Question(_Record):
    """The agent asks."""

    type: Literal["question"] = "question"
    question: str
    context: str = ""
    options: list[str] = []
    fields: list[FormField] = []
    clarification_type: str = "missing_info"
    response_schema: dict[str, JsonValue]

    @classmethod
    def of(cls, question: questions.Question) -> Self:
        return cls(question=question.question, **questions.structure(question))

    def asked(self) -> questions.Question:
        return questions.from_payload({"question": self.question, "context": self.model_dump()})

    @field_validator("response_schema")
    @classmethod
    def _is_json_schema(cls, schema: dict[str, JsonValue]) -> dict[str, JsonValue]:
        from jsonschema_rs import meta  # late: most runs ask nothing

        if not meta.is_valid(schema | {"$schema": "https://json-schema.org/draft/2020-12/schema"}):
            raise ValueError("is not valid JSON Schema")
        return schema


class Reply(_Record):
    """The answer to the latest question, as it was typed."""

    type: Literal["reply"] = "reply"
    text: str


class File(_Record):
    """A returned file was saved."""

    type: Literal["file"] = "file"
    filename: str
    size: Count
    path: str


class Usage(_Strict):
    """The tokens of the whole job."""

    input_tokens: Count = 0
    output_tokens: Count = 0
    total_tokens: Count = 0
    estimated_tokens: Count = Field(0, exclude_if=lambda tokens: not tokens)


class Source(_Strict):
    """A citation of the answer. `seen` says that a tool returned or fetched its URL."""

    title: str
    url: str
    seen: bool


class Evidence(_Strict):
    """The check of one field's quote. `value` is the field as JSON."""

    field: str
    value: str
    status: str
    source: str | None
    quote: str | None


def _is_none(value: object) -> bool:
    return value is None


Outcome = Literal["answer", "detached", "question", "refused", "failed", "interrupted"]


class End(_Record):
    """How the call ended."""

    type: Literal["end"] = "end"
    outcome: Outcome
    answer: str | None = None
    reason: str | None = None
    usage: Usage | None = None
    handle: str | None = None
    conversation: str | None = None
    resumable: bool = False  # `--result` has more to give
    code: str | None = Field(default=None, exclude_if=_is_none)
    partial: str | None = Field(default=None, exclude_if=_is_none)  # what a failed job wrote, which is no answer
    stop_reason: str | None = Field(default=None, exclude_if=_is_none)
    tool_errors: list[str] | None = Field(default=None, exclude_if=_is_none)
    evidence: list[Evidence] | None = Field(default=None, exclude_if=_is_none)
    sources: list[Source] | None = Field(default=None, exclude_if=_is_none)


Progress = Queued | Run | Text | Retry | Refetch | ToolUse | ToolResult | Plan | Subagent | Status
Record = Start | Progress | Question | Reply | File | End
RECORD: TypeAdapter[Record] = TypeAdapter(
    Annotated[Record, Field(discriminator="type")], config=ConfigDict(defer_build=True)
)
Show = Callable[[Record], None]
