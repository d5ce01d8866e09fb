"""The closed set of records that tell a run. Stored ones must open in every later release: only add to it."""

from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, TypeAdapter, field_validator

from cosmo_deerflow.model import questions

VERSION = 1
Name = Annotated[str, Field(min_length=1, max_length=1024)]
Count = Annotated[int, Field(ge=0)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _Record(_Strict):
    seq: Count = 0  # numbers the records from 0, so that a reader can see a hole
    t: float = Field(default=0, ge=0, le=1e9)  # seconds since the start


class Start(_Record):
    type: Literal["start"] = "start"
    version: int
    time: str
    prompt: str
    files: list[str] = []


class Queued(_Record):
    type: Literal["queued"] = "queued"


class Run(_Record):
    type: Literal["run"] = "run"
    handle: Name
    conversation: Name


class Text(_Record):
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
    type: Literal["tool_use"] = "tool_use"
    id: Name
    name: Name
    input: dict[str, JsonValue] = {}


class ToolResult(_Record):
    type: Literal["tool_result"] = "tool_result"
    tool_use_id: Name
    is_error: bool = False
    output: JsonValue = None


class Step(_Strict):
    content: str
    status: str = "pending"


class Plan(_Record):
    type: Literal["plan"] = "plan"
    steps: list[Step]


class Subagent(_Record):
    type: Literal["subagent"] = "subagent"
    id: str
    state: str
    description: str = ""


class Status(_Record):
    type: Literal["status"] = "status"
    status: str


class FormField(_Strict):
    name: str
    label: str
    type: questions.FieldType = "text"
    required: bool = False
    options: list[str] = []


class Question(_Record):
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
        from jsonschema import Draft202012Validator as Validator  # late: most runs ask nothing

        if not Validator(Validator.META_SCHEMA).is_valid(schema):
            raise ValueError("is not valid JSON Schema")
        return schema


class Reply(_Record):
    type: Literal["reply"] = "reply"
    text: str


class File(_Record):
    type: Literal["file"] = "file"
    filename: str
    size: Count
    path: str


class Usage(_Strict):
    input_tokens: Count = 0
    output_tokens: Count = 0
    total_tokens: Count = 0


Outcome = Literal["answer", "detached", "question", "refused", "failed", "interrupted"]


class End(_Record):
    type: Literal["end"] = "end"
    outcome: Outcome
    answer: str | None = None
    reason: str | None = None
    usage: Usage | None = None
    handle: str | None = None
    conversation: str | None = None
    resumable: bool = False  # `--result` has more to give


Progress = Queued | Run | Text | Retry | Refetch | ToolUse | ToolResult | Plan | Subagent | Status
Record = Start | Progress | Question | Reply | File | End
RECORD: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(discriminator="type")])
Show = Callable[[Record], None]
