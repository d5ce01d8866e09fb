"""What the parts of one run share."""

from dataclasses import dataclass

from .emitter import Emitter
from .run_request import RunRequest
from .store import Run, Store, Thread, Version


@dataclass(frozen=True)
class RunContext:
    """One run, with its request, its thread and its stream."""

    store: Store
    thread: Thread
    run: Run
    request: RunRequest
    out: Emitter

    @property
    def version(self) -> Version:
        return self.store.version
