"""Reads a terminal without holding up the event loop."""

import asyncio
import os
import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.text import Text


def discard_typed() -> None:
    """Drops what has been typed. Call it just before a question is shown, since that text is no answer to it."""
    with suppress(termios.error):  # the terminal is gone
        termios.tcflush(sys.stdin.fileno(), termios.TCIFLUSH)


@contextmanager
def without_echo(terminal: int) -> Iterator[None]:
    """Keeps what is typed meanwhile from being shown, since an echo would move the cursor of a LiveArea."""
    was_on = _set_echo(terminal, False)
    try:
        yield
    finally:
        if was_on:
            _set_echo(terminal, True)


def _set_echo(terminal: int, is_on: bool) -> bool:
    """Gives whether the echo was on. A background job changes nothing, since the terminal would stop it for that."""
    with suppress(termios.error, OSError):  # the terminal is gone, or is not this process's own
        if os.tcgetpgrp(terminal) == os.getpgrp():
            modes = termios.tcgetattr(terminal)
            local = modes[3] | termios.ECHO if is_on else modes[3] & ~termios.ECHO
            termios.tcsetattr(terminal, termios.TCSANOW, [*modes[:3], local, *modes[4:]])
            return bool(modes[3] & termios.ECHO)
    return False


async def typed_line() -> str:
    """A line with its end, or what was typed before Ctrl-D.

    It does not use `input`, since NATS must be served meanwhile and a reading thread could not be cancelled.
    """
    loop, descriptor, ready = asyncio.get_running_loop(), sys.stdin.fileno(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)
    return os.read(descriptor, 1 << 16).decode(errors="replace")  # a terminal gives one line at a time


class Keyboard:
    """The person who answers questions, a line at a time."""

    def __init__(self, console: Console) -> None:
        self.console = console

    def discard_typed(self) -> None:
        discard_typed()

    async def line(self, prompt: Text) -> str:
        """Shows `prompt` and reads a line. Raises EOFError at Ctrl-D."""
        self.console.print(prompt, end="", soft_wrap=True)
        typed = ""
        try:
            typed = await typed_line()
        finally:
            if not typed.endswith("\n"):
                self.console.print()
        if not typed:
            raise EOFError
        return typed.strip()
