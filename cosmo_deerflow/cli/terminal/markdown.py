"""Markdown that is still arriving. A finished block is rendered once, so the work stays linear."""

from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.markdown import Markdown, TableElement
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from cosmo_deerflow.cli.terminal.escape import escape_controls

Lines = list[list[Segment]]

LONG_BLOCK_CHARS = 6000
CITATION = "citation:"
# Rich would drop HTML and an image's address, and a link's definition may come long after its use: all show as text.
_PARSER = MarkdownIt("js-default").disable(["reference", "image"])


class _WholeTable(TableElement):
    """A table whose cells fold. Rich would cut off what does not fit a cell, such as a source's address."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for part in super().__rich_console__(console, options):
            for column in part.columns if isinstance(part, Table) else []:
                column.overflow = "fold"
            yield part


class _Markdown(Markdown):
    """Rich's Markdown, with our tables."""

    elements: ClassVar = Markdown.elements | {"table_open": _WholeTable}


class References:
    """The addresses that were cited, numbered in order."""

    def __init__(self) -> None:
        self.titles: dict[str, str] = {}
        self._numbers: dict[str, int] = {}

    def number(self, url: str, title: str) -> int:
        if (spelling := _PARSER.normalizeLink(url)) not in self._numbers:
            self.titles[url] = title
        return self._numbers.setdefault(spelling, len(self.titles))

    def numbered(self, inline: list[Token]) -> list[Token]:
        """`inline` with each `[citation:Title](URL)` as its number."""
        kept: list[Token] = []
        opened_at = 0
        for token in inline:
            opened_at = len(kept) if token.type == "link_open" else opened_at
            kept.append(token)
            label = "".join(part.content for part in kept[opened_at:]) if token.type == "link_close" else ""
            if label.startswith(CITATION):
                number = self.number(str(kept[opened_at].attrs["href"]), label.removeprefix(CITATION).strip())
                kept[opened_at:] = [Token("text", "", 0, content=f"[{number}]")]
        return kept


def _markdown(text: str, references: References) -> Markdown:
    markdown = _Markdown("", hyperlinks=False)  # a hyperlink could hide where it leads
    markdown.parsed = _PARSER.parse(text)
    for block in markdown.parsed:
        block.children = block.children and references.numbered(block.children)
    tokens = list(markdown.parsed)
    while tokens:
        token = tokens.pop()
        tokens += token.children or []
        token.content = escape_controls(token.content)  # parsing decodes `&#13;`, and `%1B` in an autolink
        if token.type == "softbreak":  # models and /help mean their line ends
            token.type = "hardbreak"
    return markdown


def _trimmed(console: Console, renderable: RenderableType) -> Lines:
    lines = console.render_lines(renderable, pad=False)
    # A table has blank edges, which go. A code block has painted ones, which stay.
    filled = [at for at, line in enumerate(lines) if any(s.text.strip() or (s.style and s.style.bgcolor) for s in line)]
    return lines[filled[0] : filled[-1] + 1] if filled else []


class MarkdownStream:
    """One message after another, as lines for a terminal."""

    def __init__(self, console: Console) -> None:
        self.references = References()
        self._console = console
        self._open = ""  # from the start of the first block that has not been taken
        self._fresh: list[str] = []
        self._parsed_chars = 0
        self._preview: Lines | None = None

    def add(self, text: str) -> None:
        self._fresh.append(escape_controls(text))
        self._preview = None

    def take_finished(self) -> Lines:
        """The blocks that more text cannot change."""
        self._gather()
        # A long block is looked at again only when it has doubled.
        if len(self._open) <= (2 * self._parsed_chars if self._parsed_chars > LONG_BLOCK_CHARS else self._parsed_chars):
            return []
        *whole_lines, partial = self._open.split("\n")  # half a line may look like the start of another block
        blocks = _PARSER.parse("\n".join(whole_lines))
        cut = max((token.map[0] for token in blocks if token.level == 0 and token.map), default=0)
        self._open = "\n".join([*whole_lines[cut:], partial])
        self._parsed_chars, self._preview = len(self._open), None
        return _trimmed(self._console, _markdown("\n".join(whole_lines[:cut]), self.references)) if cut else []

    def take_all(self) -> Lines:
        self._gather()
        text = self._open
        self.discard()
        return _trimmed(self._console, _markdown(text, self.references)) if text else []

    def discard(self) -> None:
        self._open, self._fresh, self._parsed_chars, self._preview = "", [], 0, None

    def preview(self) -> Lines:
        """What has not been taken. Of a long block, only the end, as plain text."""
        if self._preview is None:
            self._gather()
            is_long = len(self._open) > LONG_BLOCK_CHARS
            # Starting on a whole line, where there is one, keeps the wrapping still.
            tail = self._open[-LONG_BLOCK_CHARS:].split("\n", 1)[-1]
            self._preview = _trimmed(self._console, Text(tail) if is_long else _markdown(self._open, self.references))
        return self._preview

    def _gather(self) -> None:
        if self._fresh:
            self._open, self._fresh = "".join([self._open, *self._fresh]), []
