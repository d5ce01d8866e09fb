"""The commands as real processes, on pipes or on a terminal."""

import asyncio
import json
import os
import pty
import re
import termios
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from tempfile import TemporaryFile

from tests.harness.callers import until
from tests.harness.forked import Forked

# All that we send a terminal ourselves: styles, erasing a line or all below, cursor up, and cursor and wrap modes.
OWN_SEQUENCES = re.compile(r"\x1b\[(?:[\d;]*m|2K|J|1A|\?(?:7|25)[lh])")
CONTROLS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e]")
HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m\x1b]8;;http://example.com\x1b\\\u202eEND"


@dataclass
class Ran:
    code: int
    out: bytes
    err: str

    @property
    def records(self):
        return [json.loads(line) for line in self.out.decode().splitlines()]

    def of(self, kind):
        return [record for record in self.records if record["type"] == kind]

    def after(self, flag):
        """The handle or conversation that stderr tells the user to pass."""
        return re.findall(rf"{flag} (\S+)", self.err)[-1]


async def piped(*args, stdin=b"", **options):
    """`stdin` is its bytes, or a descriptor."""
    with TemporaryFile() as given, TemporaryFile() as out, TemporaryFile() as err:
        if isinstance(stdin, bytes):
            os.pwrite(given.fileno(), stdin, 0)
        process = Forked(
            args, [given.fileno() if isinstance(stdin, bytes) else stdin, out.fileno(), err.fileno()], **options
        )
        try:
            code = await process.wait()
        finally:
            process.kill()
        out.seek(0)
        err.seek(0)
        ran = Ran(code, out.read(), err.read().decode())
    assert "Traceback" not in ran.err, ran.err
    return ran


class Terminal:
    def __init__(self, descriptor):
        self.process = None
        self._descriptor = descriptor
        self._bytes = b""
        self._closed = asyncio.Event()

    @property
    def raw(self):
        return self._bytes.decode(errors="replace")

    @property
    def text(self):
        """All that was ever drawn."""
        return OWN_SEQUENCES.sub("", self.raw)

    @property
    def screen(self):
        """What is left standing, scrollback included."""
        rows, at = [""], 0
        for part in re.split(r"(\x1b\[1A|\x1b\[2K|\x1b\[J|\n)", self.raw):
            if part == "\x1b[1A":
                at -= 1
            elif part == "\x1b[2K":
                rows[at] = ""
            elif part == "\x1b[J":
                del rows[at + 1 :]
            elif part == "\n":
                at += 1
                rows += [""] * (at + 1 - len(rows))
            else:
                rows[at] += OWN_SEQUENCES.sub("", part).replace("\r", "")
        return "\n".join(row.rstrip() for row in rows).strip()

    async def shows(self, text):
        try:
            await until(lambda: text in self.text)
        except TimeoutError:
            raise AssertionError(f"no {text!r} in:\n{self.screen}") from None

    async def answer(self, prompt, typed):
        await self.shows(prompt)
        self.type(typed + "\n")

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    async def ended(self):
        try:
            await asyncio.wait_for(self._closed.wait(), 30)
        except TimeoutError:
            raise AssertionError(f"still running:\n{self.screen}") from None
        assert "Traceback" not in self.text, self.screen
        return await self.process.wait()

    def read(self):
        data = b""
        with suppress(OSError):  # Linux's way to say that the other side is closed
            data = os.read(self._descriptor, 1 << 16)
        self._bytes += data
        if not data:
            asyncio.get_running_loop().remove_reader(self._descriptor)
            self._closed.set()


@asynccontextmanager
async def on_terminal(*args, stdout=None, cwd=None, env=os.environ):
    """The terminal is the process's own, so a typed Ctrl-C becomes a signal."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (30, 100))
    terminal = Terminal(ours)
    env = env | {"TERM": "xterm-256color", "COLUMNS": "100", "LINES": "30", "PROMPT_TOOLKIT_NO_CPR": "1"}
    terminal.process = Forked(args, [theirs, stdout.fileno() if stdout else theirs, theirs], cwd, env)
    os.close(theirs)
    asyncio.get_running_loop().add_reader(ours, terminal.read)
    try:
        yield terminal
    finally:
        terminal.process.kill()
        await terminal.process.wait()
        asyncio.get_running_loop().remove_reader(ours)
        os.close(ours)
