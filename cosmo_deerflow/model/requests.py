"""What a caller may ask for, and what is known of the caller."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal

from pydantic import JsonValue

from cosmo_deerflow.errors import BadInput
from cosmo_deerflow.model.events import Emit, ignore
from cosmo_deerflow.model.files import Attachment, StoredObject
from cosmo_deerflow.model.results import JobState
from cosmo_deerflow.model.tool_calls import Chain

Mode = Literal["flash", "thinking", "pro", "ultra"]
EvidenceMode = Literal["report", "require"]
Schema = dict[str, JsonValue]

MAX_PROMPT_CHARS = 4_000_000
MAX_FILES = 100
MAX_KEY_CHARS = 1024
MAX_PAGE, MAX_OFFSET, DEFAULT_PAGE = 200, 100_000, 50
# On 2.0 any other name leaves a run that never starts and blocks its thread.
ASSISTANT_PATTERN = r"^[A-Za-z0-9_-]{1,64}$"


@dataclass(frozen=True, slots=True)
class RunOptions:
    """What a run is made with."""

    mode: Mode
    model: str | None
    assistant: str


@dataclass(frozen=True, slots=True)
class ChatMessage:
    """One earlier message of a conversation, as the caller tells it."""

    role: str
    text: str


@dataclass(frozen=True, slots=True)
class Reply:
    """The answer to a question, with whatever the caller passed back to say which question."""

    answer: JsonValue
    question: str = ""
    handle: str | None = None
    run_id: str | None = None


@dataclass(frozen=True, slots=True)
class RunRequest:
    """A prompt that starts a job, or a `reply` that takes one on."""

    prompt: str = ""
    reply: Reply | None = None
    history: tuple[ChatMessage, ...] = ()
    attachments: tuple[Attachment, ...] = ()
    objects: tuple[StoredObject, ...] = ()
    conversation: str | None = None
    mode: Mode | None = None
    model: str | None = None
    assistant: str | None = None
    key: str | None = None
    token_budget: int | None = None
    output_schema: Schema | None = None
    evidence: EvidenceMode | None = None
    user: str | None = None  # whose memory it has, within its namespace
    wrap_up: bool = False
    detach: bool = False
    stream: bool | None = None
    is_chat: bool = False  # a ChatReceptor's turn

    @property
    def size(self) -> int:
        """About the bytes that it holds while it waits."""
        texts = (self.prompt, str(self.reply.answer) if self.reply else "", *(said.text for said in self.history))
        return sum(text.__sizeof__() for text in texts) + sum(len(file.data) for file in self.attachments)


@dataclass(frozen=True, slots=True)
class JobRef:
    """A job as a caller names it: by a `handle` (or its id), or by its `key`."""

    handle: str | None = None
    key: str | None = None


@dataclass(frozen=True, slots=True)
class ResultRequest:
    """A request for where a job stands: it is followed until it asks or ends."""

    job: JobRef
    stream: bool | None = None


@dataclass(frozen=True, slots=True)
class StopRequest:
    """A request to cancel a job."""

    job: JobRef


def check_offset(offset: int, size: int) -> None:
    if offset > size:
        raise BadInput(f"The offset {offset} is past the end, at {size}")


@dataclass(frozen=True, slots=True)
class FileRequest:
    """A request for a piece of a job's file or, with no `filename`, of its text or of all the `rest` of its result."""

    job: JobRef
    filename: str | None = None
    offset: int = 0
    part: Literal["rest"] | None = None


@dataclass(frozen=True, slots=True)
class StatusRequest:
    """A request for all that is known of a job now. It never waits."""

    job: JobRef


@dataclass(frozen=True, slots=True)
class SteerRequest:
    """Words for a job that is under way or, with None, the order to write up what it has."""

    job: JobRef
    prompt: str | None


@dataclass(frozen=True, slots=True)
class DeleteRequest:
    """A request to erase a job's whole conversation."""

    job: JobRef


@dataclass(frozen=True, slots=True)
class TranscriptRequest:
    """A request for a piece of a conversation's Markdown: the job's, or the one named. `limit` counts its jobs."""

    job: JobRef
    offset: int = 0
    limit: int | None = None
    conversation: str | None = None


@dataclass(frozen=True, slots=True)
class ListRequest:
    """A request for a page of the caller's jobs: those in `state`, active `since` then, that hold the text `search`."""

    offset: int = 0
    limit: int = DEFAULT_PAGE
    state: JobState | None = None
    since: str | None = None
    search: str | None = None


@dataclass(frozen=True, slots=True)
class PlainRequest:
    """An action that takes nothing, or only the `conversation` or the `user` whose memory is meant."""

    action: Literal["models", "new", "skills", "memory", "forget"]
    conversation: str | None = None
    user: str | None = None


JobRequest = (
    ResultRequest | StopRequest | FileRequest | StatusRequest | SteerRequest | DeleteRequest | TranscriptRequest
)
Request = RunRequest | JobRequest | ListRequest | PlainRequest


@dataclass(frozen=True, slots=True)
class Caller:
    """Who asks. The default is an orchestrator, trusted like all others of its namespace."""

    sender: str = ""  # a verified user NKey
    anonymous: bool = False  # nothing tells it from other callers, so what it presents must be unguessable
    private: bool = False  # it must not share DeerFlow's long-term memory with other callers

    @property
    def is_workflow(self) -> bool:
        return not (self.sender or self.anonymous)

    @property
    def label(self) -> str:
        """Whose turn its work takes, and whose limits count. All unsigned callers are one."""
        return self.sender or ("unsigned" if self.anonymous else "workflow")


@dataclass(slots=True)
class QuestionLink:
    """What ties an answer to its question, for a caller who passes nothing of the question back."""

    asks: str | None  # the id that a question to this caller will have; without one, its text stands for it
    answers: str | None  # the id of the question that this request answers
    finalize: bool  # the caller waits for a FINAL. An answer gets this from its question


async def _nothing() -> None:
    pass


@dataclass(frozen=True, slots=True)
class RequestContext:
    """Where a request came from, and how much a reply can hold on its way back."""

    caller: Caller = Caller()
    trace_id: str = ""
    chain: Chain = Chain()
    emit: Emit = ignore
    file_bytes: int = 1 << 62  # of one file or piece
    reply_bytes: int = 1 << 62  # of all files
    pushes_partial: bool = False  # a failed job's text and files so far are sent as events
    caller_vanished: Callable[[], bool] = field(default=lambda: False)  # rather than stopped the run
    confirm_caller: Callable[[], Awaitable[None]] = field(default=_nothing)  # raises if it has left
    link: QuestionLink | None = None
