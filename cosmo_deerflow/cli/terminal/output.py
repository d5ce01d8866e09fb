"""Where records go: to the screen, to a pipe, to a file."""

import asyncio
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

import click
from rich.console import Console

from cosmo_deerflow.cli.terminal import lines, records
from cosmo_deerflow.cli.terminal.escape import escape_controls, escape_line
from cosmo_deerflow.cli.terminal.jsonl import record_line
from cosmo_deerflow.cli.terminal.keyboard import Keyboard
from cosmo_deerflow.cli.terminal.records import Record
from cosmo_deerflow.cli.terminal.screen import Screen

FRAME_S = 0.1
COMMAND = "cosmo-deerflow ask"


def write_stdout(data: bytes) -> None:
    try:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise  # click ends quietly, as `| head` expects
    except OSError as error:
        raise click.ClickException(f"stdout cannot be written: {error.strerror}") from None


def plain_console(file: IO[str]) -> Console:
    # FORCE_COLOR must not turn a pipe into a terminal.
    return Console(file=file, force_terminal=file.isatty(), markup=False, emoji=False, highlight=False)


class View:
    """What stdout and stderr get of the records.

    On a terminal, stdout shows the run. Otherwise it gets only the answer or the records, and stderr gets the rest.
    """

    def __init__(self, *, as_json: bool = False, may_ask: bool = False, command: str | None = COMMAND) -> None:
        for stream in (sys.stdout, sys.stderr):
            stream.reconfigure(errors="replace")  # type: ignore[union-attr]
        self.shows_text = sys.stdout.isatty() and not as_json
        self.console = plain_console(sys.stdout if self.shows_text else sys.stderr)
        self.is_interactive = may_ask and os.isatty(0) and self.console.is_terminal
        self.as_json = as_json
        is_live = self.console.is_terminal and not self.console.is_dumb_terminal and not as_json
        self.screen = Screen(self.console, is_live=is_live, is_interactive=self.is_interactive, command=command)

    def show(self, record: Record) -> None:
        if self.as_json:
            write_stdout(record_line(record))
        if isinstance(record, records.End):
            self._end(record)
        elif self._is_for_screen(record):
            self.screen.show(record)

    def _is_for_screen(self, record: Record) -> bool:
        if self.as_json:
            return isinstance(record, records.Question | records.Reply)
        return self.shows_text or not isinstance(record, records.Text | records.Retry)

    def _end(self, end: records.End) -> None:
        self.screen.close()
        if end.partial and not (self.shows_text or self.as_json):  # on stdout it would pass for the answer
            self.console.print(lines.note("The text so far, which is not the whole answer:", "yellow"))
            self.console.print(escape_controls(end.partial), soft_wrap=True)
        if end.outcome in ("refused", "failed"):
            plain_console(sys.stderr).print(lines.note(f"error: {end.reason}", "red"), soft_wrap=True)
        elif not (self.shows_text or self.as_json):
            # The answer was held back until now, so that a pipe never gets half an answer.
            text = f"{escape_line(end.handle or '')}\n" if end.outcome == "detached" else end.answer or ""
            write_stdout(text.encode())
            if text and not text.endswith("\n"):
                self.console.print()  # on stderr, which may end up in the same place
        self.screen.show(end)


class Output:
    """Numbers and times a live run's records, and passes them to a View and to `file`."""

    def __init__(self, view: View, file: IO[bytes] | None = None, keyboard: Keyboard | None = None) -> None:
        self.keyboard = keyboard or (Keyboard(view.console) if view.is_interactive else None)
        self.recording_error: str | None = None
        self._view = view
        self._file = file
        self._began = time.monotonic()
        self._count = 0

    def show(self, record: Record) -> None:
        record.seq, record.t = self._count, round(time.monotonic() - self._began, 3)
        self._count += 1
        if self._file and not self.recording_error:
            try:
                self._file.write(record_line(record))
                self._file.flush()
            except OSError as error:  # a full disk is no reason to lose the run
                self.recording_error = str(error.strerror)
        self._view.show(record)

    def doing(self, activity: str) -> None:
        self._view.screen.doing = activity

    def count(self, tokens: int) -> None:
        self._view.screen.tokens = tokens

    async def animate(self) -> None:
        while True:
            began = time.monotonic()
            self._view.screen.draw(began - self._began)
            # However slow the drawing, most of the time is left for reading chunks.
            await asyncio.sleep(max(FRAME_S, 3 * (time.monotonic() - began)))


class _LogToStatus(logging.Handler):
    """Shows our own warnings as statuses. It drops those of libraries, which log an agent's errors unescaped."""

    def __init__(self, show: Callable[[Record], None]) -> None:
        super().__init__(logging.WARNING)
        self.addFilter(logging.Filter("cosmo_deerflow"))
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        self._show(records.Status(status=record.getMessage()))


@contextmanager
def logging_to(output: Output) -> Iterator[None]:
    logging.getLogger().addHandler(handler := _LogToStatus(output.show))
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
