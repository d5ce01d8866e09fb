"""What is typed in `chat` while a job runs."""

import asyncio
import os
import select
import sys
from collections.abc import Callable
from typing import Self

from cosmo_deerflow.cli.terminal import records
from cosmo_deerflow.cli.terminal.call import CallState
from cosmo_deerflow.cli.terminal.job_call import JobCall
from cosmo_deerflow.cli.terminal.output import Output
from cosmo_deerflow.errors import BridgeError
from cosmo_deerflow.synadia.commands import is_command

LOOK_S = 0.05  # the lines of one paste come closer together than this


class Steerer:
    """Sends each line to the job as a steer. It polls the keyboard, since a question may need to read it.

    A line that the job can no longer take is left `unsent`, since as a prompt it would be paid for.
    """

    def __init__(self, call: JobCall, output: Output, stop: Callable[[], None]) -> None:
        self._call = call
        self._output = output
        self._stop = stop
        self._waiting: list[str] = []
        self._kept: list[str] = []
        self._is_over = asyncio.Event()

    @property
    def unsent(self) -> str:
        return "\n".join([*self._kept, *self._waiting])

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._watch())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._is_over.set()
        await self._task

    async def _watch(self) -> None:
        over = asyncio.create_task(self._is_over.wait())
        while not over.done():
            await asyncio.wait([over], timeout=LOOK_S)
            if self._call.state is not CallState.ASKING and not self._read() and not over.done():
                await self._send()

    def _read(self) -> bool:
        """Whether more was typed. A terminal gives only whole lines."""
        count = len(self._waiting)
        while select.select([sys.stdin], [], [], 0)[0] and (typed := os.read(sys.stdin.fileno(), 1 << 16)):
            self._waiting += filter(None, [typed.decode(errors="replace").strip()])
        return len(self._waiting) > count

    async def _send(self) -> None:
        if not (self._waiting and (job := self._call.running)):
            return
        text, self._waiting = "\n".join(self._waiting), []
        try:
            if text == "/stop":
                self._stop()
            elif text == "/finish":
                await job.finish()
                self._say("Asked it to write up what it has.")
            elif is_command(text) or text in ("/quit", "/exit", "/jobs") or text.startswith("/attach"):
                self._kept.append(text)
            else:
                await job.steer(text)
                self._say(f"Steered: {text}")
        except BridgeError as error:
            self._kept.append(text)
            self._say(f"Not sent: {error.cause}")

    def _say(self, line: str) -> None:
        self._output.show(records.Status(status=line))
