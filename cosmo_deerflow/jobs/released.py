"""What 0.1.0 and 0.2.0 kept in DeerFlow's threads in place of a job store. Only the importer reads it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import msgspec
from msgspec.structs import replace

from cosmo_deerflow import schemas
from cosmo_deerflow.errors import GatewayError
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.jobs.reader import Verdict
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.files import Upload
from cosmo_deerflow.model.jobs import Failure, Step
from cosmo_deerflow.model.requests import ChatMessage, RunOptions
from cosmo_deerflow.model.results import JobState, Misfit
from cosmo_deerflow.threads import records
from cosmo_deerflow.threads.runs import ListedRun
from cosmo_deerflow.usage import Usage

OPEN = "cosmo_deerflow_open"  # a host owes the conversation work
STOPPED = "cosmo_deerflow_stopped"  # the run that must not be resumed or repaired
SEEN = "cosmo_deerflow_seen"
REASKED = "cosmo_deerflow_reasked"
POINTER = "cosmo_deerflow_pointer"  # of a `ci-` thread, which stands for a conversation under a caller's user
KIND = "cosmo_deerflow_kind"  # of a claim (`cl-`), a waiting prompt (`cq-`) or a note to erase (`ce-`)
_JOB, _ASK = "cosmo_deerflow_job_", "cosmo_deerflow_ask_"


@dataclass(frozen=True, slots=True)
class JobRecord:
    """Where a job stood. `counted` is the latest run at whose end it asked or ended."""

    id: str
    state: JobState
    created: float
    updated: float
    sender: str = ""
    anonymous: bool = False
    run_id: str | None = None
    counted: str | None = None
    one_handle: bool = False
    successor: str | None = None
    key: str | None = None
    budget: int | None = None
    output_schema: str | None = None  # the key of the metadata under which it lies
    usage: Usage = Usage()
    total_usage: Usage = Usage()
    error: Failure | None = None
    v: Literal[1] = 1


@dataclass(frozen=True, slots=True)
class Pointer:
    """The way to a conversation, from a `ci-` or a `cq-` thread."""

    user: str | None
    thread_id: str
    v: Literal[1] = 1


@dataclass(frozen=True, slots=True)
class WaitingPrompt:
    """The file `prompt.json` of a `cq-` thread."""

    text: str
    options: RunOptions
    step: Step = "prompt"
    history: tuple[ChatMessage, ...] = ()
    uploads: tuple[Upload, ...] = ()


@dataclass(frozen=True, slots=True)
class EraseNote:
    """A user whose memory is to be erased again."""

    user: str
    asked: float
    due: tuple[float, ...]
    v: Literal[1] = 1


@dataclass(frozen=True, slots=True)
class EndRecord:
    """The thread as a run left it. Later runs may summarize its messages away."""

    checkpoint_id: str
    files: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class FilesRecord:
    """What a run presented, in a thread that had files before it."""

    files: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class AskRecord:
    """One CLARIFICATION, and how its asker wanted the reply."""

    run_id: str
    finalize: bool
    stream: bool


@dataclass(frozen=True, slots=True)
class _Reasks:
    asks: dict[str, AskRecord]


def jobs(metadata: Mapping[str, object]) -> dict[str, JobRecord]:
    """A record that cannot be read must not hide the others."""
    found = {}
    for key in metadata:
        with suppress(GatewayError):
            if key.startswith(_JOB) and (record := records.read(JobRecord, metadata, key)):
                found[record.id] = record
    return found


def asks(metadata: Mapping[str, object]) -> Iterator[tuple[str, AskRecord]]:
    for key in metadata:
        if key.startswith(_ASK) and (record := records.read(AskRecord, metadata, key)):
            yield key.removeprefix(_ASK), record
    if again := records.read(_Reasks, metadata, "cosmo_deerflow_reasks"):
        yield from again.asks.items()


def with_notes(listed: ListedRun, metadata: Mapping[str, object]) -> ListedRun:
    """The run with what was noted of it in its thread's metadata."""
    end = records.read(EndRecord, metadata, f"cosmo_deerflow_end_{listed.id}")
    shown = records.read(FilesRecord, metadata, f"cosmo_deerflow_files_{listed.id}")
    files = (*listed.run.files, *(shown.files if shown else ()), *(end.files if end else ()))
    run = replace(listed.run, files=tuple(dict.fromkeys(files)), end_checkpoint=end.checkpoint_id if end else None)
    return ListedRun(listed.info, run)


def ask_flag(ask_id: str) -> str:
    return f"cosmo_deerflow_asked_{ask_id}"


def queue_kind(scope: str, job_queue: str) -> str:
    return f"deerflow.queue.{job_queue}.{ids.digest('queue', scope, chars=16)}"


def waiting_thread(scope: str, job_id: str) -> str:
    return "cq-" + ids.digest("queued", scope, job_id)


async def waiting_prompt(holder: Gateway, scope: str, job_id: str) -> WaitingPrompt | None:
    piece = await holder.download(waiting_thread(scope, job_id), "/mnt/user-data/uploads/prompt.json", 0, 1 << 32)
    return msgspec.json.decode(piece.data, type=WaitingPrompt) if piece else None


async def as_completed(verdict: Verdict, schema: str | None) -> Verdict:
    """0.2.0 asked less of an answer, and a job that it completed keeps the one that its caller was given."""
    if not (verdict.outcome and verdict.error):
        return verdict
    data = await schemas.read_last(json.loads(schema), verdict.outcome.answer) if schema else None
    return verdict if isinstance(data, Misfit) else Verdict(verdict.outcome, data)
