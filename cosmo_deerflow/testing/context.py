"""What the parts of one run share."""

from dataclasses import dataclass

from .emitter import Emitter
from .progress import Progress
from .records import Run, Thread, Version
from .run_request import RunRequest
from .script import Script
from .store import Stage, Store


@dataclass(frozen=True)
class RunContext:
    """One run, with its request, its thread and its stream."""

    store: Store
    thread: Thread
    run: Run
    request: RunRequest
    out: Emitter
    progress: Progress
    script: Script | None
    stall: Stage | None

    @property
    def version(self) -> Version:
        return self.store.version
