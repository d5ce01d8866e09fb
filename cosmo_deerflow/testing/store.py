"""Everything that one stand-in holds."""

from collections import defaultdict
from typing import Literal

from .eventlog import EventLog
from .mcp import McpTools
from .memory import Memories
from .options import Options
from .records import Files, JsonDict, Run, Thread, Version, now

Stage = Literal["start", "input"]


class Store:
    """The Gateway's database, disk and process state."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.version: Version = options.version
        self.threads: dict[str, Thread] = {}
        self.runs: dict[str, Run] = {}
        self.runs_by_thread: defaultdict[str, list[Run]] = defaultdict(list)
        """A thread's runs outlive it."""
        self.files: defaultdict[tuple[str, str], Files] = defaultdict(Files)
        """By user and thread id. DeerFlow takes uploads for a thread that does not exist yet."""
        self.logs: dict[str, EventLog] = {}
        """By run id, until `retain_s` after the run ends."""
        self.memories = Memories(options)
        self.mcp = McpTools(options)
        self.model_calls: list[str] = []
        """The user's side of each call that an agent made to the model."""
        self.outages: dict[str, int] = {}
        """The HTTP status with which the provider fails the calls that hold a text. With 0 it answers them."""
        self.script_errors: list[BaseException] = []
        self.stall: Stage | None = None
        """Where the next run stops and waits."""

    def create_thread(self, thread_id: str, user_id: str, metadata: JsonDict) -> Thread:
        files, runs = self.files[user_id, thread_id], self.runs_by_thread[thread_id]
        thread = self.threads[thread_id] = Thread(thread_id, metadata, user_id, files=files, runs=runs)
        empty: JsonDict = {"messages": [], "artifacts": [], "viewed_images": {}}
        thread.save(empty | {"delegations": [], "skill_context": []} if self.version == "2.1" else {})
        return thread

    def hand_over(self, thread: Thread, user_id: str) -> None:
        """The history goes to the new owner, and the files stay in the old one's folder."""
        thread.user_id, thread.files, thread.updated_at = user_id, self.files[user_id, thread.thread_id], now()

    def count_model_calls(self, containing: str) -> int:
        return sum(containing in text for text in self.model_calls)

    def recover(self) -> None:
        """What a new process finds, and makes of the runs that the last one left."""
        self.logs.clear()
        self.mcp.reset()
        for run in self.runs.values():
            run.outlived_worker = True
            run.events.clear()
            if run.status == "running":
                run.status, run.stop_reason, run.updated_at = "error", "orphan_recovered", now()
                if thread := self.threads.get(run.thread_id):
                    thread.status, thread.updated_at = "error", now()
        if self.options.database == "memory":
            self.threads.clear()
            self.runs.clear()
            self.runs_by_thread.clear()
