"""One request, followed to its end and shown: what asking DeerFlow and asking another agent share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from enum import Enum, auto
from pathlib import Path

import click

from cosmo_deerflow.cli.terminal import records
from cosmo_deerflow.cli.terminal.interview import interview
from cosmo_deerflow.cli.terminal.output import Output
from cosmo_deerflow.cli.terminal.recorder import Recorder
from cosmo_deerflow.cli.terminal.records import End
from cosmo_deerflow.client import JobProgress, ResultFile
from cosmo_deerflow.errors import BridgeError
from cosmo_deerflow.model import events
from cosmo_deerflow.model.questions import Question

REFUSALS = ("BAD_INPUT", "BAD_SETTING", "SYNADIA_400")


def end_after(error: BridgeError) -> End:
    """The end of a call that has no job to tell of."""
    return End(outcome="refused" if error.code in REFUSALS else "failed", reason=error.message)


class CallState(Enum):
    """How far a call has come."""

    UNSENT = auto()
    SENT = auto()
    ASKING = auto()


class Call(ABC):
    """One prompt or command, from sending it to its `end` record."""

    def __init__(self, output: Output, out_dir: Path) -> None:
        self.state = CallState.UNSENT
        self._output = output
        self._out_dir = out_dir
        self._recorder = Recorder()

    @abstractmethod
    async def run(self) -> End:
        """Sends the request and follows it to its end. A BridgeError becomes that end, and is not raised."""

    @abstractmethod
    async def stop(self) -> End:
        """Ends what a cancelled `run` has left going."""

    @abstractmethod
    def left(self) -> End:
        """The end of a call that was given no time to `stop`."""

    def _show(self, event: JobProgress) -> None:
        if isinstance(event, events.UsageUpdate):
            self._output.count(event.usage.total_tokens)
        if record := self._recorder.record(event):
            self._output.show(record)

    def _show_unless_streamed(self, text: str) -> None:
        if not self._recorder.has_text:
            self._show(events.Text(text))

    async def _save(self, files: Iterable[ResultFile]) -> None:
        for file in files:
            self._output.doing(f"Fetching {file.name}")
            path = await file.save(self._out_dir)
            self._output.show(records.File(filename=file.name, size=file.size, path=click.format_filename(path)))
        self._output.doing("")

    async def _ask(self, question: Question) -> str | None:
        """What the person answers, or None if the question is left open."""
        self.state = CallState.ASKING
        self._recorder.restart_text()
        keyboard = self._output.keyboard
        if keyboard:
            keyboard.discard_typed()
        self._output.show(records.Question.of(question))
        typed = await interview(question, keyboard) if keyboard else None
        if typed is not None:
            self._output.show(records.Reply(text=typed))
            self.state = CallState.SENT
        return typed
