"""`ask` and `replay` as real processes, on pipes or on a terminal."""

import asyncio
import json
import os
import pty
import re
import sys
import termios
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from tests.harness.callers import until

COMMAND = (sys.executable, "-m", "cosmo_deerflow")
# All that we send a terminal ourselves: styles, erasing a line, cursor up, hiding and showing the cursor.
OWN_SEQUENCES = re.compile(r"\x1b\[(?:[\d;]*m|2K|1A|\?25[lh])")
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
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(*COMMAND, *map(str, args), **pipes, **options)
    try:
        out, err = await process.communicate(stdin)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    assert b"Traceback" not in err, err.decode()
    return Ran(process.returncode, out, err.decode())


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
        for part in re.split(r"(\x1b\[1A|\x1b\[2K|\n)", self.raw):
            if part == "\x1b[1A":
                at -= 1
            elif part == "\x1b[2K":
                rows[at] = ""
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
        await self._closed.wait()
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
    login = "import fcntl, runpy, termios; fcntl.ioctl(0, termios.TIOCSCTTY); runpy.run_module('cosmo_deerflow')"
    terminal.process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", login, *map(str, args)),
        stdin=theirs,
        stdout=stdout or theirs,
        stderr=theirs,
        start_new_session=True,
        cwd=cwd,
        env=env | {"TERM": "xterm-256color", "COLUMNS": "100", "LINES": "30"},
    )
    os.close(theirs)
    asyncio.get_running_loop().add_reader(ours, terminal.read)
    try:
        yield terminal
    finally:
        with suppress(ProcessLookupError):
            terminal.process.kill()
        await terminal.process.wait()
        asyncio.get_running_loop().remove_reader(ours)
        os.close(ours)
