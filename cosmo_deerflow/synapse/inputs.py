"""A request as a TASK's input, and back."""

from dataclasses import asdict
from typing import Annotated, Literal, assert_never, get_args

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    StrictBool,
    StrictInt,
    ValidationError,
    model_validator,
)

from cosmo_deerflow.errors import BadInput, first_problem, nearest, quoted
from cosmo_deerflow.model import files, requests, times
from cosmo_deerflow.model.files import Attachment, StoredObject
from cosmo_deerflow.model.json_object import Json
from cosmo_deerflow.model.requests import (
    ChatMessage,
    DeleteRequest,
    EvidenceMode,
    FileRequest,
    JobRef,
    ListRequest,
    PlainRequest,
    Reply,
    Request,
    ResultRequest,
    RunRequest,
    StatusRequest,
    SteerRequest,
    StopRequest,
    TranscriptRequest,
)
from cosmo_deerflow.model.results import JobState
from cosmo_deerflow.settings.runs import AnyCaseMode

PROMPT_SPELLINGS = ("prompt", "text", "query", "content", "message")
"""Where cosmonapse's providers and Receptors put the text of a TASK's input."""
JobAction = Literal["result", "stop", "file", "status", "steer", "finish", "transcript", "delete"]
Action = Literal["run", "detach", JobAction, "list", "models", "new", "skills", "memory", "forget"]
# A value of another type was not handed out by us, and so is not found.
_Name = Annotated[str, BeforeValidator(lambda value: value if isinstance(value, str) else "h?")]


class _Wire(BaseModel):
    """A part of the input. A limit on strings makes pydantic refuse lone surrogates too."""

    model_config = ConfigDict(str_max_length=1 << 31, allow_inf_nan=False, defer_build=True)


class _Attachment(_Wire):
    """A file, in base64."""

    filename: str
    content: str


class _Object(_Wire):
    """A file in the Object Store."""

    filename: str
    object: str = Field(min_length=1, max_length=1024)


class _Turn(_Wire):
    """The fields that a prompt and an answer share."""

    attachments: list[_Attachment] = Field([], max_length=requests.MAX_FILES)
    objects: list[_Object] = Field([], max_length=requests.MAX_FILES)
    stream: StrictBool | None = None
    key: str | None = Field(None, min_length=1, max_length=requests.MAX_KEY_CHARS)
    token_budget: StrictInt | None = Field(None, ge=1, le=1 << 53)
    output_schema: Json | None = None
    evidence: Annotated[EvidenceMode, BeforeValidator(lambda mode: str(mode).lower())] | None = None
    wrap_up: StrictBool = False

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: object) -> object:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class _Clarification(_Turn):
    """An answer. Callers pass back the question's whole context with it, so other fields are ignored."""

    answer: JsonValue = ""
    question: str = ""
    handle: _Name | None = None
    run_id: str | None = None


class _TextBlock(_Wire):
    """One block of a message's content."""

    type: str
    text: str = ""


class _Message(_Wire):
    """One message of a chat."""

    role: str = Field(validation_alias=AliasChoices("role", "type"))
    content: str | list[str | _TextBlock] | None = None

    def read(self) -> ChatMessage:
        blocks = self.content if isinstance(self.content, list) else [self.content or ""]
        if any(isinstance(block, _TextBlock) and block.type != "text" for block in blocks):
            raise BadInput("The messages may hold only text: send files as attachments")
        text = "".join(block if isinstance(block, str) else block.text for block in blocks)
        return ChatMessage({"ai": "assistant", "human": "user"}.get(self.role, self.role), text)


class _Input(_Turn):
    """A TASK's whole input."""

    action: Action = "run"
    prompt: str = Field("", validation_alias=AliasChoices(*PROMPT_SPELLINGS))
    messages: list[_Message] = []
    history: list[_Message] = []
    clarification: _Clarification | None = None
    conversation: _Name | None = None
    user: str | None = Field(None, min_length=1, max_length=requests.MAX_KEY_CHARS, pattern=r"\S")
    handle: _Name | None = None
    mode: AnyCaseMode | None = None
    model: str | None = Field(None, min_length=1, max_length=200, pattern=r"^[^\x00]+$")
    assistant: str | None = Field(None, pattern=requests.ASSISTANT_PATTERN)
    filename: str | None = None
    part: Literal["rest"] | None = None
    offset: int = Field(0, ge=0, le=1 << 62)
    limit: StrictInt = Field(requests.DEFAULT_PAGE, ge=1, le=requests.MAX_PAGE)
    state: Annotated[JobState, BeforeValidator(lambda state: str(state).lower())] | None = None
    since: str | None = Field(None, max_length=100)
    search: str | None = Field(None, max_length=requests.MAX_KEY_CHARS, pattern=r"[^\s\x00]")


FIELDS = frozenset({*_Input.model_fields, *PROMPT_SPELLINGS})
_ACTIONS_OF = {
    "key": ("run", "detach", *get_args(JobAction)),
    "wrap_up": ("run", "detach"),
    "evidence": ("run", "detach"),
    "clarification": ("run", "detach"),
    "token_budget": ("run", "detach"),
    "output_schema": ("run", "detach"),
    "user": ("run", "detach", "memory", "forget"),
    "filename": ("file",),
    "part": ("file",),
    "limit": ("list", "transcript"),
    "state": ("list",),
    "since": ("list",),
    "search": ("list",),
}


def read_request(input: object, context_ref: str | None = None) -> Request:
    """The request in a TASK's input. Raises BadInput for any part that would otherwise be dropped unseen."""
    if not isinstance(input, dict):
        raise BadInput('The input must be an object, such as {"prompt": "..."}')
    for name in input.keys() - FIELDS:
        raise BadInput(f"Bad input: unknown field {quoted(name)}{nearest(str(name), FIELDS)}")
    given = {name: value for name, value in input.items() if not (name in PROMPT_SPELLINGS and value in ("", None))}
    prompts = [name for name in PROMPT_SPELLINGS if name in given]
    if any(given[name] != given[prompts[0]] for name in prompts):
        raise BadInput(f"Bad input: {' and '.join(prompts)} each give the prompt; send one of them")
    try:
        parsed = _Input.model_validate(given)
    except ValidationError as error:
        raise BadInput(f"Bad input: {first_problem(error)}") from None
    if parsed.key is not None and not (parsed.key.strip() and parsed.key.isprintable()):
        raise BadInput("Bad input: key must be printable text")
    for name, actions in _ACTIONS_OF.items():
        if name in parsed.model_fields_set and parsed.action not in actions:
            raise BadInput(f"The action {parsed.action} takes no {name}: that is for {', '.join(actions)}")
    match parsed.action:
        case "run" | "detach":
            return _run_request(parsed, is_chat="message" in input and ("history" in input or context_ref is not None))
        case _ if parsed.attachments or parsed.objects:
            raise BadInput(f"The action {parsed.action} takes no attachments")
        case "result":
            return ResultRequest(_job(parsed), parsed.stream)
        case "stop":
            return StopRequest(_job(parsed))
        case "file":
            if parsed.part and parsed.filename is not None:
                raise BadInput("The action file takes a filename or a part, and not both")
            return FileRequest(_job(parsed), parsed.filename, parsed.offset, parsed.part)
        case "status":
            return StatusRequest(_job(parsed))
        case "steer" if not parsed.prompt.strip():
            raise BadInput("The action steer needs a prompt: the words for the job")
        case "steer" | "finish":
            return SteerRequest(_job(parsed), parsed.prompt if parsed.action == "steer" else None)
        case "delete":
            return DeleteRequest(_job(parsed))
        case "transcript":
            is_named = parsed.conversation is not None and parsed.handle is None and parsed.key is None
            limit = parsed.limit if "limit" in parsed.model_fields_set else None
            job = JobRef() if is_named else _job(parsed)
            return TranscriptRequest(job, parsed.offset, limit, parsed.conversation if is_named else None)
        case "list":
            times.since("0s" if parsed.since is None else parsed.since, 0)
            if parsed.offset > requests.MAX_OFFSET:
                raise BadInput(f"Bad input: offset must be at most {requests.MAX_OFFSET}")
            return ListRequest(parsed.offset, parsed.limit, parsed.state, parsed.since, parsed.search)
        case action:
            return PlainRequest(action, parsed.conversation, parsed.user)


def _job(parsed: _Input) -> JobRef:
    if (parsed.handle is None) == (parsed.key is None):
        raise BadInput(f"The action {parsed.action} needs a handle or a key, and not both")
    return JobRef(parsed.handle, parsed.key)


def _run_request(parsed: _Input, *, is_chat: bool) -> RunRequest:
    if parsed.handle is not None:
        raise BadInput('A prompt takes no handle: name its `conversation`, or use the action "result"')
    prompt, answer = parsed.prompt, parsed.clarification
    if answer and (parsed.key or answer.key):
        raise BadInput("An answer takes no key: it belongs to the job that asked")
    messages = [message.read() for message in parsed.messages]
    if messages and not prompt:
        if messages[-1].role != "user":
            raise BadInput("The last of the messages must be the user's")
        prompt = messages.pop().text
    if not prompt.strip() and not answer:
        raise BadInput("The prompt is empty")
    history = [*(message.read() for message in parsed.history), *messages]
    texts = [prompt, str(answer.answer) if answer else "", *(message.text for message in history)]
    if sum(map(len, texts)) > requests.MAX_PROMPT_CHARS:
        raise BadInput(f"The prompt is longer than {requests.MAX_PROMPT_CHARS:,} characters: send it as a file")
    parts = [parsed, answer] if answer else [parsed]
    return RunRequest(
        prompt=prompt,
        reply=Reply(answer.answer, answer.question, answer.handle, answer.run_id) if answer else None,
        history=tuple(message for message in history if message.text),
        attachments=tuple(
            Attachment(file.filename, files.decoded(file.filename, file.content))
            for part in parts
            for file in part.attachments
        ),
        objects=tuple(
            StoredObject(files.checked_name(file.filename), file.object) for part in parts for file in part.objects
        ),
        conversation=parsed.conversation,
        mode=parsed.mode,
        model=parsed.model,
        assistant=parsed.assistant,
        key=parsed.key,
        token_budget=answer.token_budget if answer and parsed.token_budget is None else parsed.token_budget,
        output_schema=answer.output_schema if answer and parsed.output_schema is None else parsed.output_schema,
        evidence=next((part.evidence for part in parts if part.evidence), None),
        user=parsed.user,
        wrap_up=any(part.wrap_up for part in parts),
        detach=parsed.action == "detach",
        stream=answer.stream if answer and parsed.stream is None else parsed.stream,
        is_chat=is_chat,
    )


def write_request(request: Request) -> Json:
    fields: Json
    match request:
        case RunRequest():
            fields = _run_fields(request)
        case ResultRequest():
            fields = {"action": "result", **asdict(request.job), "stream": request.stream}
        case StopRequest():
            fields = {"action": "stop", **asdict(request.job)}
        case FileRequest():
            fields = {"action": "file", **asdict(request.job), "filename": request.filename, "offset": request.offset}
            fields["part"] = request.part
        case StatusRequest() | DeleteRequest():
            fields = {"action": "status" if isinstance(request, StatusRequest) else "delete", **asdict(request.job)}
        case SteerRequest(job, prompt):
            fields = {"action": "finish" if prompt is None else "steer", **asdict(job), "prompt": prompt}
        case TranscriptRequest(job, offset, limit, conversation):
            fields = {"action": "transcript", **asdict(job), "offset": offset, "limit": limit}
            fields["conversation"] = conversation
        case ListRequest():
            fields = {"action": "list", **asdict(request)}
        case PlainRequest():
            fields = asdict(request)
        case _:
            assert_never(request)
    return {name: value for name, value in fields.items() if value is not None}


def _run_fields(request: RunRequest) -> Json:
    history: list[JsonValue] = [{"role": message.role, "content": message.text} for message in request.history]
    attachments: list[JsonValue] = [
        {"filename": file.filename, "content": files.encoded(file.data)} for file in request.attachments
    ]
    plain = ("conversation", "user", "mode", "model", "assistant", "key", "token_budget", "output_schema", "stream")
    return {
        "action": "detach" if request.detach else None,
        "message" if request.is_chat else "prompt": request.prompt,
        "evidence": request.evidence,
        "wrap_up": request.wrap_up or None,
        "history": history if history or request.is_chat else None,
        "clarification": request.reply and asdict(request.reply),
        "attachments": attachments or None,
        "objects": [asdict(stored) for stored in request.objects] or None,
        **{name: getattr(request, name) for name in plain},
    }
