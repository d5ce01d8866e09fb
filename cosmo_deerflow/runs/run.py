"""One run: finding it, and starting it."""

import secrets
from dataclasses import dataclass
from functools import partial

from pydantic import JsonValue

from cosmo_deerflow.gateway.follow import Follower
from cosmo_deerflow.gateway.launch import Launch
from cosmo_deerflow.gateway.wire import RunInfo, Upload
from cosmo_deerflow.model.events import Emit
from cosmo_deerflow.model.requests import ChatMessage, RunOptions
from cosmo_deerflow.runs import records
from cosmo_deerflow.runs.history import recall
from cosmo_deerflow.runs.records import RunRecord, Step
from cosmo_deerflow.runs.store import Conversation
from cosmo_deerflow.usage import Usage


@dataclass(frozen=True, slots=True)
class Prompt:
    """What a run is to be sent, with its files in the thread already. A queued job stores this."""

    text: str
    options: RunOptions
    step: Step = "prompt"
    history: tuple[ChatMessage, ...] = ()
    uploads: tuple[Upload, ...] = ()


@dataclass(frozen=True, slots=True)
class Run:
    """A run, as DeerFlow last listed it."""

    info: RunInfo
    record: RunRecord

    @property
    def id(self) -> str:
        return self.info.run_id

    @classmethod
    def of(cls, info: RunInfo) -> "Run":
        """One that was started in DeerFlow's UI has no record, and may answer a question of ours."""
        foreign = RunRecord(tag="", deadline=0, choice=RunOptions("flash", None, "lead_agent"), step="answer")
        return cls(info, records.read(RunRecord, info.metadata) or foreign)

    @property
    def spent(self) -> Usage:
        """The job's tokens up to the end of this run, as far as DeerFlow lists them."""
        return self.record.spent + self.info.usage


async def list_runs(conversation: Conversation) -> list[Run]:
    """The latest 100, newest first, without DeerFlow's own background runs."""
    listed = await conversation.gateway.runs(conversation.thread_id)
    return [Run.of(info) for info in listed if not info.is_background]


async def get_run(conversation: Conversation, run_id: str) -> Run | None:
    info = await conversation.gateway.run(conversation.thread_id, run_id)
    return Run.of(info) if info else None


async def latest_run(conversation: Conversation) -> Run | None:
    """A background run counts only while it keeps the thread busy."""
    info = await conversation.gateway.latest_run(conversation.thread_id)
    if info and info.is_background and not info.active:
        return next(iter(await list_runs(conversation)), None)
    return Run.of(info) if info else None


def new_tag() -> str:
    return secrets.token_hex(8)


def launcher(conversation: Conversation, record: RunRecord) -> Launch:
    def is_ours(info: RunInfo) -> bool:
        stored: JsonValue = info.metadata.get(records.MAIN)
        return isinstance(stored, dict) and stored.get("tag") == record.tag

    return Launch(conversation.gateway, conversation.thread_id, is_ours)


def follower(conversation: Conversation, run: Run, emit: Emit) -> Follower:
    ids = conversation.gateway, conversation.thread_id, run.id
    return Follower(*ids, partial(recall, *ids, run.record), emit)
