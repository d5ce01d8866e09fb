"""The rows at the end of a terminal's output that are drawn again and again."""

import sys
from contextlib import ExitStack

from rich.console import Console, RenderableType
from rich.segment import SegmentLines

from cosmo_deerflow.cli.terminal.keyboard import without_echo

# It erases from the second column first: from the top left corner, tmux would copy the screen to its scrollback.
_ERASE = "\r \x1b[J\r\x1b[2K"
_UP = "\x1b[1A"
_HIDE_CURSOR, _SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"


class LiveArea:
    """Rows that each `draw` replaces. The cursor waits at their start, and everything after it is erased.

    Rich's Live waits at the end instead, and counts the rows back. That count is wrong once a terminal has been
    narrowed and has wrapped them anew.
    """

    def __init__(self, console: Console) -> None:
        self.is_drawn = False
        self._console = console
        self._opened: ExitStack | None = None

    def draw(self, content: RenderableType) -> None:
        rows = self._console.render_lines(content, pad=False)[-self._console.height :]
        with self._console.capture() as capture:
            self._console.print(SegmentLines(rows, new_lines=True))
        text = capture.get().removesuffix("\n")
        self._open()
        # With wrapping off, the count of rows holds even if the window or a character is not as wide as we think.
        self._write(_ERASE + _NO_WRAP + text + _WRAP + "\r" + _UP * text.count("\n"))
        self.is_drawn = True

    def erase(self) -> None:
        """Call before printing anything else."""
        if self.is_drawn:
            self.is_drawn = False
            self._write(_ERASE)

    def close(self) -> None:
        """Erases the rows, and gives the cursor and the echo back. A later `draw` takes them again."""
        opened, self._opened = self._opened, None
        with opened or ExitStack():
            self.erase()

    def _open(self) -> None:
        if self._opened is None:
            self._opened = ExitStack()
            if self._console.file is sys.stdout:  # otherwise a pager may be setting the terminal's modes
                self._opened.enter_context(without_echo(sys.stdout.fileno()))
            self._write(_HIDE_CURSOR)
            self._opened.callback(self._write, _SHOW_CURSOR)

    def _write(self, text: str) -> None:
        self._console.file.write(text)
        self._console.file.flush()
