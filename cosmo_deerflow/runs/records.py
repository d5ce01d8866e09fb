"""What we store in DeerFlow's thread and run metadata, which is our only database.

PATCH merges top-level keys and has no compare-and-set, so each fact has a key of its own. Search matches
only plain values, so what is searched for lies beside the records. docs/architecture.md has the format.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Literal, TypeVar

from pydantic import BaseModel, JsonValue, ValidationError

from cosmo_deerflow.errors import GatewayError
from cosmo_deerflow.model.questions import Question
from cosmo_deerflow.model.requests import RunOptions
from cosmo_deerflow.model.results import JobEvent, JobState
from cosmo_deerflow.usage import Usage

MAIN = "cosmo_deerflow"
SCOPE = "cosmo_deerflow_scope"
SESSION = "cosmo_deerflow_session"
RETIRED = "cosmo_deerflow_retired"
QUESTION = "cosmo_deerflow_question"
REASKED = "cosmo_deerflow_reasked"
REASKS = "cosmo_deerflow_reasks"
FOLLOWED = "cosmo_deerflow_followed"
STOPPED = "cosmo_deerflow_stopped"
SEEN = "cosmo_deerflow_seen"
KEY = "cosmo_deerflow_key"
LATEST = "cosmo_deerflow_latest"
OPEN = "cosmo_deerflow_open"
POINTER = "cosmo_deerflow_pointer"
KIND = "cosmo_deerflow_kind"
JOB_PREFIX = "cosmo_deerflow_job_"
OWNER_PREFIX = "cosmo_deerflow_by_"

Metadata = dict[str, JsonValue]
Step = Literal["prompt", "answer", "repair", "resume"]


class Record(BaseModel):
    """One stored value."""

    def dump(self) -> Metadata:
        """Defaults are left out: DeerFlow repeats a run's metadata with each token."""
        version: Metadata = {"v": 1} if "v" in type(self).model_fields else {}
        return version | self.model_dump(mode="json", exclude_defaults=True)


class ThreadRecord(Record):
    """The conversation that a thread holds."""

    v: Literal[1] = 1
    locator: str
    conversation: str
    made: bool = True  # False for a named session's thread that was there before us


class RunRecord(Record):
    """A run's place in its thread and in its job. It cannot be changed once the run exists."""

    v: Literal[1] = 1
    tag: str  # finds the run if the request that started it got no answer
    deadline: float  # Unix time
    choice: RunOptions
    detached: bool = False
    # Where the thread stood before the run, which tells its messages and files from earlier ones.
    after_message: str | None = None
    after_files: int = 0
    job: str | None = None
    step: Step = "prompt"
    lost: tuple[str, ...] = ()  # of a resumption: the runs whose turn it takes on
    files: tuple[str, ...] = ()  # what the answer that is being repaired presented
    resumes: int = 0
    repairs: int = 0
    spent: Usage = Usage()  # by the job's earlier runs
    lead_spent: Usage = Usage()


class ErrorRecord(Record):
    """Why a job failed."""

    code: str
    cause: str
    recoverable: bool = False


class JobRecord(Record):
    """Where a job stands. The host that follows it writes this."""

    v: Literal[1] = 1
    id: str
    state: JobState
    sender: str = ""
    anonymous: bool = False
    created: float
    updated: float
    host: str | None = None
    run_id: str | None = None  # its latest run, a few seconds late
    counted: str | None = None  # the latest run at whose end it asked or ended
    one_handle: bool = False  # its handle names the job, and not each run
    successor: str | None = None  # the job whose prompt closed its question: as its answer, unless it has an error
    key: str | None = None
    budget: int | None = None
    output_schema: str | None = None  # the key under which it lies
    usage: Usage = Usage()  # the lead agent's
    total_usage: Usage = Usage()
    error: ErrorRecord | None = None
    events: list[JobEvent] = []  # the latest, to be published again if a host dies first


class KeyRecord(Record):
    """The job of a key. It binds only once that job is queued or has a run."""

    v: Literal[1] = 1
    job: str
    locator: str
    fingerprints: list[str]


class PointerRecord(Record):
    """The way from one of the service user's threads to a conversation."""

    v: Literal[1] = 1
    user: str | None
    thread_id: str


class EndRecord(Record):
    """The thread as a run left it. Later runs may summarize its messages away."""

    checkpoint_id: str
    files: list[str] = []


class FilesRecord(Record):
    """What a run presented, in a thread that had files before it."""

    files: list[str]


class QuestionRecord(Record):
    """The thread's latest question. It is open while its run is the thread's latest."""

    run_id: str
    question: Question
    choice: RunOptions


class AskRecord(Record):
    """One CLARIFICATION, and how its asker wanted the reply."""

    run_id: str
    finalize: bool
    stream: bool


class ReasksRecord(Record):
    """The latest CLARIFICATIONs that `result` sent for a question that had been asked before."""

    asks: dict[str, AskRecord]


R = TypeVar("R", bound=Record)


def end_key(run_id: str) -> str:
    return f"cosmo_deerflow_end_{run_id}"


def files_key(run_id: str) -> str:
    return f"cosmo_deerflow_files_{run_id}"


def ask_flag(ask_id: str) -> str:
    return f"cosmo_deerflow_asked_{ask_id}"


def ask_key(ask_id: str) -> str:
    return f"cosmo_deerflow_ask_{ask_id}"


def schema_key(digest: str) -> str:
    return f"cosmo_deerflow_schema_{digest}"


def read(shape: type[R], metadata: Mapping[str, object], key: str = MAIN) -> R | None:
    if metadata.get(key) is None:
        return None
    try:
        return shape.model_validate(metadata[key])
    except ValidationError as error:
        raise GatewayError(
            "DeerFlow holds metadata that this release cannot read: upgrade cosmo-deerflow on this host"
        ) from error


def job(metadata: Mapping[str, object], job_id: object) -> JobRecord | None:
    return read(JobRecord, metadata, f"{JOB_PREFIX}{job_id}")


def latest_job(metadata: Mapping[str, object]) -> JobRecord | None:
    """The only one that can be queued, running or waiting for an answer."""
    return job(metadata, metadata.get(LATEST))


def last_successor(metadata: Mapping[str, object], record: JobRecord) -> JobRecord:
    """The job itself, or the one in which it goes on since another job's prompt answered its question."""
    while record.successor and not record.error and (successor := job(metadata, record.successor)):
        record = successor
    return record


def jobs(metadata: Mapping[str, object]) -> Iterator[JobRecord]:
    """A later release's record must not hide the others."""
    for key in metadata:
        with suppress(GatewayError):
            if key.startswith(JOB_PREFIX) and (record := read(JobRecord, metadata, key)):
                yield record


def storable(value: JsonValue) -> JsonValue:
    """On Postgres, one NUL in any thread's metadata breaks every search of that user."""
    match value:
        case str():
            return value.replace("\0", "\ufffd").encode(errors="replace").decode()
        case list():
            return list(map(storable, value))
        case dict():
            return {key: storable(item) for key, item in value.items()}
    return value
