"""The Gateway's records: users, threads, their checkpoints and files, and runs."""

import asyncio
import random
import re
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

JsonDict = dict[str, Any]  # a JSON object whose values the type checker leaves unchecked
Version = Literal["2.0", "2.1"]

MODELS = ("scripted", "scripted-2")
SAFE_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
DEFAULT_USER = "default"
USER_DATA = "/mnt/user-data"
HOME = "/srv/deer-flow/users"  # DeerFlow's replies and errors show paths on its own disk.

_RANDOM = random.Random()  # Its own generator, so that a test's `random.seed` cannot repeat ids.


def now() -> datetime:
    return datetime.now(UTC)


def new_id() -> str:
    """Shaped like a UUID. A run needs dozens, and `uuid4` costs several times as much."""
    x = f"{_RANDOM.getrandbits(128):032x}"
    return f"{x[:8]}-{x[8:12]}-4{x[13:16]}-a{x[17:20]}-{x[20:]}"


def has_nul(value: object) -> bool:
    """Whether a JSON value holds the one character that Postgres cannot take as text."""
    if isinstance(value, dict):
        return has_nul([*value, *value.values()])
    return any(map(has_nul, value)) if isinstance(value, list) else isinstance(value, str) and "\0" in value


class RunError(Exception):
    """A failure that ends a run with an `error` event. `name` is the exception that DeerFlow would report."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


@dataclass(frozen=True, slots=True)
class User:
    """The sender of a request."""

    user_id: str
    role: Literal["admin", "user", "internal"]
    email: str = ""
    owner: str | None = None
    """The user that the holder of the internal token names. On 2.0 `user_id` stays `default` all the same."""

    @property
    def acts_for(self) -> str:
        return self.owner or self.user_id


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A thread's state after one step."""

    checkpoint_id: str
    parent_id: str | None
    created_at: datetime
    values: JsonDict


@dataclass(eq=False)
class Run:
    """One run of the lead agent on a thread."""

    run_id: str
    thread_id: str
    prompt: str
    """The text of the last human message in the request."""
    metadata: JsonDict
    body: JsonDict = field(repr=False)
    status: Literal["running", "success", "error", "interrupted", "waiting_for_input"] = "running"
    stop_reason: str | None = None
    """Why a guard ended the run early. Only 2.1 reports it."""
    user_id: str = DEFAULT_USER
    outlived_worker: bool = field(default=False, repr=False)
    """Whether the Gateway has restarted since the run began."""
    model_failed: bool = field(default=False, repr=False)
    created_at: datetime = field(default_factory=now, repr=False)
    updated_at: datetime = field(default_factory=now, repr=False)
    totals: Counter[str] = field(default_factory=Counter, repr=False)
    """As the Gateway shows them, which lags while the run lasts."""
    events: list[JsonDict] = field(default_factory=list, repr=False)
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
    metadata: JsonDict
    user_id: str = DEFAULT_USER
    status: Literal["idle", "running", "error", "interrupted"] = "idle"
    title: str | None = None
    """As a search shows it, which is from the end of a run."""
    next_node: str | None = field(default=None, repr=False)
    """The step that a run is in, or did not finish."""
    failed_checkpoint_id: str | None = field(default=None, repr=False)
    """The latest checkpoint whose next step was cancelled."""
    pending: list[JsonDict] = field(default_factory=list, repr=False)
    """The results of a step that has not ended. 2.1's state shows them, and the next run drops them."""
    files: Files = field(default_factory=Files, repr=False)
    runs: list[Run] = field(default_factory=list, repr=False)
    """Oldest first."""
    checkpoints: list[Checkpoint] = field(default_factory=list, repr=False)
    created_at: datetime = field(default_factory=now, repr=False)
    updated_at: datetime = field(default_factory=now)

    @property
    def uploads(self) -> dict[str, bytes]:
        return self.files.uploads

    @uploads.setter
    def uploads(self, files: dict[str, bytes]) -> None:
        self.files.uploads = files

    @property
    def outputs(self) -> dict[str, bytes]:
        return self.files.outputs

    @outputs.setter
    def outputs(self, files: dict[str, bytes]) -> None:
        self.files.outputs = files

    @property
    def values(self) -> JsonDict:
        """The latest state. Checkpoints share their parts, so change it only through `save`."""
        return self.checkpoints[-1].values

    @property
    def messages(self) -> list[JsonDict]:
        return list(self.values.get("messages", ()))

    def save(self, values: JsonDict) -> None:
        parent_id = self.checkpoints[-1].checkpoint_id if self.checkpoints else None
        self.checkpoints.append(Checkpoint(new_id(), parent_id, now(), values))

    def apply(self, update: JsonDict) -> None:
        """Merge a node's update as LangGraph does: messages by id, artifacts as a union."""
        values = self.values | update
        values.pop("jump_to", None)
        if "messages" in update:
            by_id = {m["id"]: m for m in self.messages + update["messages"]}
            values["messages"] = [m for m in by_id.values() if m["type"] != "remove"]
        if "artifacts" in update:
            values["artifacts"] = list(dict.fromkeys(self.values.get("artifacts", []) + update["artifacts"]))
        self.save(values)
