"""What the stand-in remembers: threads, their checkpoints and files, and runs."""

import asyncio
import random
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from .eventlog import EventLog

Json = dict[str, Any]
Version = Literal["2.0", "2.1"]

MODELS = ("scripted", "scripted-2")
THREAD_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
USER_DATA = "/mnt/user-data"
HOME = "/srv/deer-flow/users/default"  # DeerFlow's replies and errors show paths on its own disk.

_RANDOM = random.Random()  # Its own generator, so that a test's `random.seed` cannot repeat ids.


def now() -> datetime:
    return datetime.now(UTC)


def new_id() -> str:
    """Shaped like a UUID. A run needs dozens, and `uuid4` costs several times as much."""
    x = f"{_RANDOM.getrandbits(128):032x}"
    return f"{x[:8]}-{x[8:12]}-4{x[13:16]}-a{x[17:20]}-{x[20:]}"


@dataclass(frozen=True, slots=True)
class Checkpoint:
    checkpoint_id: str
    parent_id: str | None
    created_at: datetime
    values: Json


@dataclass(eq=False)
class Run:
    run_id: str
    thread_id: str
    prompt: str
    """The text of the last human message in the request."""
    metadata: Json
    body: Json = field(repr=False)
    status: Literal["running", "success", "error", "interrupted"] = "running"
    stop_reason: str | None = None
    """Why a guard ended the run early. Only 2.1 reports it."""
    model_failed: bool = field(default=False, repr=False)
    created_at: datetime = field(default_factory=now, repr=False)
    updated_at: datetime = field(default_factory=now, repr=False)
    totals: Counter[str] = field(default_factory=Counter, repr=False)
    events: list[Json] = field(default_factory=list, repr=False)
    task: asyncio.Task[None] | None = field(default=None, repr=False)

    def cancel(self) -> None:
        if self.status == "running" and self.task:
            self.status = "interrupted"
            self.task.cancel()

    def record(self, event_type: str, category: str, content: object, **metadata: object) -> None:
        self.events.append(
            {
                "thread_id": self.thread_id,
                "run_id": self.run_id,
                "event_type": event_type,
                "category": category,
                "content": content,
                "metadata": metadata,
                "seq": len(self.events) + 1,
                "created_at": now().isoformat(),
            }
        )

    def count_call(self, caller: Literal["lead_agent", "subagent", "middleware"], usage: Mapping[str, int]) -> None:
        self.totals["total_input_tokens"] += usage["input_tokens"]
        self.totals["total_output_tokens"] += usage["output_tokens"]
        self.totals["total_tokens"] += usage["total_tokens"]
        self.totals[f"{caller}_tokens"] += usage["total_tokens"]
        self.totals["llm_call_count"] += caller != "subagent"


@dataclass
class Files:
    """The three folders of a thread's sandbox, each with its files by their path in it."""

    uploads: dict[str, bytes] = field(default_factory=dict)
    outputs: dict[str, bytes] = field(default_factory=dict)
    workspace: dict[str, bytes] = field(default_factory=dict)

    def locate(self, path: str) -> tuple[dict[str, bytes], str] | None:
        """The folder that a normalized sandbox path is in, and the rest of the path."""
        folder, _, name = path.removeprefix(f"{USER_DATA}/").partition("/")
        folders = {"uploads": self.uploads, "outputs": self.outputs, "workspace": self.workspace}
        return (folders[folder], name) if folder in folders and path.startswith("/") else None


@dataclass(eq=False)
class Thread:
    """A conversation: its metadata, files, runs and checkpoints."""

    thread_id: str
    metadata: Json
    files: Files = field(default_factory=Files, repr=False)
    runs: list[Run] = field(default_factory=list, repr=False)
    """Oldest first."""
    checkpoints: list[Checkpoint] = field(default_factory=list, repr=False)
    created_at: datetime = field(default_factory=now, repr=False)
    updated_at: datetime = field(default_factory=now)

    @property
    def uploads(self) -> dict[str, bytes]:
        return self.files.uploads

    @property
    def outputs(self) -> dict[str, bytes]:
        return self.files.outputs

    @property
    def status(self) -> str:
        return self.runs[-1].status if self.runs and self.runs[-1].status != "success" else "idle"

    @property
    def values(self) -> Json:
        """The latest state. Checkpoints share their parts, so change it only through `save`."""
        return self.checkpoints[-1].values

    @property
    def messages(self) -> list[Json]:
        return list(self.values.get("messages", ()))

    def save(self, values: Json) -> None:
        parent_id = self.checkpoints[-1].checkpoint_id if self.checkpoints else None
        self.checkpoints.append(Checkpoint(new_id(), parent_id, now(), values))

    def apply(self, update: Json) -> None:
        """Merge a node's update as LangGraph does: messages by id, artifacts as a union."""
        values = self.values | update
        values.pop("jump_to", None)
        if "messages" in update:
            by_id = {m["id"]: m for m in self.messages + update["messages"]}
            values["messages"] = [m for m in by_id.values() if m["type"] != "remove"]
        if "artifacts" in update:
            values["artifacts"] = list(dict.fromkeys(self.values.get("artifacts", []) + update["artifacts"]))
        self.save(values)


@dataclass
class Store:
    version: Version
    buffer_events: int
    heartbeat_s: float
    retain_s: float
    memory: bool
    foreign_worker: bool = False
    threads: dict[str, Thread] = field(default_factory=dict)
    runs: dict[str, Run] = field(default_factory=dict)
    logs: dict[str, EventLog] = field(default_factory=dict)
    """By run id, until `retain_s` after the run ends."""
    model_calls: list[str] = field(default_factory=list)
    """The user's side of each call that an agent made to the model."""
    early_uploads: dict[str, dict[str, bytes]] = field(default_factory=dict)
    """DeerFlow takes uploads for a thread that does not exist yet."""

    def create_thread(self, thread_id: str, metadata: Json) -> Thread:
        thread = self.threads[thread_id] = Thread(thread_id, metadata, Files(self.early_uploads.pop(thread_id, {})))
        empty: Json = {"messages": [], "artifacts": [], "viewed_images": {}}
        thread.save(empty | {"delegations": [], "skill_context": []} if self.version == "2.1" else {})
        return thread

    def uploads(self, thread_id: str) -> dict[str, bytes]:
        thread = self.threads.get(thread_id)
        return thread.uploads if thread else self.early_uploads.setdefault(thread_id, {})

    def count_model_calls(self, containing: str) -> int:
        return sum(containing in text for text in self.model_calls)
