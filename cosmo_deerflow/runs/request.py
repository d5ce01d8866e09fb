"""A TASK's input, read and checked before anything reaches DeerFlow."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, StrictBool, ValidationError, model_validator

from cosmo_deerflow.errors import BadInput, first_problem, quoted
from cosmo_deerflow.gateway.wire import Content, split_content
from cosmo_deerflow.model import files as attachments
from cosmo_deerflow.model.requests import ASSISTANT_PATTERN, Mode
from cosmo_deerflow.settings.runs import AnyCaseMode, RunSettings
from cosmo_deerflow.synapse.inputs import PROMPT_SPELLINGS

MAX_PROMPT_CHARS = 4_000_000
MAX_FILES = 100
Prose = Annotated[str, Field(max_length=MAX_PROMPT_CHARS)]


class Attachment(BaseModel):
    filename: str
    content: str


class StoredObject(BaseModel):
    filename: str
    object: str = Field(min_length=1, max_length=1024)


class Files(BaseModel):
    attachments: list[Attachment] = Field(default_factory=list, max_length=MAX_FILES)
    objects: list[StoredObject] = Field(default_factory=list, max_length=MAX_FILES)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class Clarification(Files):
    """The answer to a question, with whatever the caller passed back of its context."""

    answer: Any = ""
    question: str = ""
    handle: Any = None
    stream: StrictBool | None = None


class Said(BaseModel):
    role: str = Field(validation_alias=AliasChoices("role", "type"))
    content: Content = None


class Request(Files):
    action: Literal["run", "detach", "result", "stop", "file", "models", "new"] = "run"
    prompt: Prose = Field("", validation_alias=AliasChoices(*PROMPT_SPELLINGS))
    messages: list[Said] = Field(default_factory=list)
    history: list[Said] | None = None
    clarification: Clarification | None = None
    # Any type: one that we did not hand out is not found, whatever its form.
    conversation: Any = None
    handle: Any = None
    mode: AnyCaseMode | None = None
    model: str | None = Field(None, min_length=1, max_length=200)
    assistant: str | None = Field(None, pattern=ASSISTANT_PATTERN)
    stream: StrictBool | None = None
    filename: str | None = None
    offset: int = Field(0, ge=0, le=1 << 62)
    is_chat: bool = False

    @classmethod
    def read(cls, input: object, context_ref: str | None) -> Self:
        if not isinstance(input, dict):
            raise BadInput('The input must be an object, such as {"prompt": "..."}')
        given = {key: value for key, value in input.items() if not (key in PROMPT_SPELLINGS and value == "")}
        is_chat = "message" in input and ("history" in input or context_ref is not None)
        try:
            request = cls.model_validate(given | {"is_chat": is_chat})
        except ValidationError as error:
            raise BadInput(f"Bad input: {first_problem(error)}") from None
        request._check()
        return request

    def _check(self) -> None:
        if self.clarification:
            self.attachments += self.clarification.attachments
            self.objects += self.clarification.objects
            self.stream = self.clarification.stream if self.stream is None else self.stream
        if self.action not in ("run", "detach"):
            if self.attachments or self.objects:
                raise BadInput(f"The action {self.action} takes no attachments")
            if self.action in ("result", "stop", "file") and self.handle is None:
                raise BadInput(f"The action {self.action} needs a handle")
            return
        for said in self.messages:
            if isinstance(said.content, list) and any(
                isinstance(block, dict) and block.get("type") != "text" for block in said.content
            ):
                raise BadInput("The messages may hold only text: send files as attachments")
        if self.messages and not self.prompt:
            last = self.messages.pop()
            if last.role not in ("user", "human"):
                raise BadInput("The last of the messages must be the user's")
            self.prompt = split_content(last.content)[0]
        if not self.prompt.strip() and not self.clarification:
            raise BadInput("The prompt is empty")
        for stored in self.objects:
            attachments.checked_name(stored.filename)

    def earlier(self) -> list[tuple[str, str]]:
        """The conversation before the prompt, as the caller tells it."""
        said = ((s.role, split_content(s.content)[0]) for s in self.history or self.messages)
        return [("assistant" if role == "ai" else role, text) for role, text in said if text]


@dataclass(frozen=True, slots=True)
class RunOptions:
    mode: Mode
    model: str | None
    assistant: str

    @classmethod
    def of(cls, request: Request, options: RunSettings, asked: "RunOptions | None" = None) -> "RunOptions":
        """What the caller chose, else what the question being answered ran with, else the settings."""
        limits = [
            ("mode", request.mode, options.mode, options.allowed_modes),
            ("model", request.model, options.model, options.allowed_models),
            ("assistant", request.assistant, options.assistant, options.allowed_assistants or ()),
        ]
        for what, chosen, configured, allowed in limits:
            if chosen not in (None, configured) and allowed is not None and chosen not in allowed:
                choices = ", ".join(dict.fromkeys(filter(None, [configured, *allowed])))
                raise BadInput(f"The {what} {quoted(chosen)} is not allowed here (allowed_{what}s): use {choices}")
        base = asked or options
        return cls(request.mode or base.mode, request.model or base.model, request.assistant or base.assistant)
