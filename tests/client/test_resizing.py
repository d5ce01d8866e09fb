"""A run in a window that changes its size. tmux is the terminal, since it wraps old lines anew as most do."""

import asyncio
import os
import re
import shlex
import shutil
import subprocess
from tempfile import TemporaryDirectory

import pytest
from synadia_ai.agents import StatusChunk

from tests.client.scripted import scripted, status
from tests.harness.callers import until
from tests.harness.processes import BIN

pytestmark = pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")

WORDS = [f"w{number}." for number in range(300)]
WIDE = [f"数据{number}。" for number in range(300)]
TEXTS = {
    "paragraph": [f"{word} " for word in WORDS],
    "wide": WIDE,
    "list": [f"\n- **{word}** " if at % 30 == 0 else f"{word} " for at, word in enumerate(WORDS)],
    "table": [{0: "| a |\n|---|\n| "}.get(at, " " if at % 15 else "\n| ") + word for at, word in enumerate(WORDS)],
    "code": ["```\n" + WORDS[0], *(f"\n{word}" if at % 15 == 0 else f" {word}" for at, word in enumerate(WORDS[1:]))],
}


class Window:
    """The one pane of a tmux server of our own."""

    def __init__(self, folder):
        self._folder = folder

    def tmux(self, *args):
        command = ["tmux", "-u", "-f", os.devnull, "-S", f"{self._folder}/socket", *map(str, args)]
        env = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES", "TMUX")}
        ran = subprocess.run(command, env=env | {"LC_ALL": "C.UTF-8"}, capture_output=True, text=True, check=True)
        return ran.stdout

    def run(self, *args, width):
        line = shlex.join([str(BIN / "cosmo-deerflow"), *args])
        self.tmux("new-session", "-d", "-x", width, "-y", 30, f"{line}; echo exit $?; cat")

    @property
    def text(self):
        """What is left standing, scrollback included."""
        return self.tmux("capture-pane", "-p", "-S", "-")

    async def shows(self, text):
        await until(lambda: text in "".join(self.text.split()))


@pytest.fixture
def window():
    with TemporaryDirectory() as folder:  # a socket's path must be short
        yield (window := Window(folder))
        window.tmux("kill-server")


async def shown_after(change, pieces, window, nats_url, width):
    """The screen after an answer in the middle of which `change` is called."""
    go_on, end = asyncio.Event(), asyncio.Event()

    async def script(_, stream):
        await stream.send(StatusChunk(status="Thinking"))
        await stream.send(status("plan", steps=[{"content": "Write it", "status": "in_progress"}]))
        await stream.send("".join(pieces[:150]))
        await go_on.wait()
        await stream.send("".join(pieces[150:]))
        await end.wait()

    async with scripted(nats_url, script, is_deerflow=False) as agent:
        try:
            window.run("ask", *agent.flags, "hi", width=width)
            await window.shows("149")
            change()
            go_on.set()
            await window.shows("299")
        finally:
            go_on.set()
            end.set()
        await window.shows("exit0")
    return window.text


def assert_all_is_there_once(screen):
    assert re.findall(r"(?:w|数据)(\d+)", "".join(screen.split())) == list(map(str, range(300))), screen
    assert [screen.count(word) for word in ("Thinking", "Write it", "Working")] == [1, 1, 0], screen


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [*((kind, 100, 45) for kind in TEXTS), ("paragraph", 45, 120), ("wide", 45, 120)],
)
async def test_a_resized_window_has_every_word_once(window, shared_nats, kind, before, after):
    def resize():
        window.tmux("resize-window", "-x", after)

    assert_all_is_there_once(await shown_after(resize, TEXTS[kind], window, shared_nats.url, before))


async def test_enter_during_a_run_leaves_no_stale_line(window, shared_nats):
    def press_enter():
        window.tmux("send-keys", *["Enter"] * 3)

    assert_all_is_there_once(await shown_after(press_enter, TEXTS["paragraph"], window, shared_nats.url, 100))
