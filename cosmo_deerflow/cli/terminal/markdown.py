"""Markdown that is still arriving, as lines that are printed once and a short rest that is drawn again and again.

A finished block is not rendered again, and a long one only after it has grown by a share, so the work stays linear.
"""

import re
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.markdown import ListItem, Markdown, TableElement
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from cosmo_deerflow.cli.terminal.escape import escape_controls

Lines = list[list[Segment]]

LONG_BLOCK_CHARS = 6000
CITATION = "citation:"
# Rich would drop HTML and an image's address, and a link's definition may come long after its use: all show as text.
_PARSER = MarkdownIt("js-default").disable(["reference", "image"])
_BLANK = re.compile(r"[\s▌]")  # what depends on where lines break: white space, and the bar beside a quote
_MAY_OPEN = re.compile(r"[`|]|~~|\*(?!\s)|(?<!\w)_(?!\s)|<\S*\Z|\[(?![^\[\]]*\][^(])")  # markup that may yet be closed
_MARKERS_ONLY = re.compile(r"[\s\d.)=*+#>`~_-]*")


class _WholeTable(TableElement):
    """A table whose cells fold. Rich would cut off what does not fit a cell, such as a source's address."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for part in super().__rich_console__(console, options):
            for column in part.columns if isinstance(part, Table) else []:
                column.overflow = "fold"
            yield part


class _SteadyItem(ListItem):
    """A list item whose indent depends only on its own number. Rich would widen all as the list grows past nine."""

    def render_number(self, console: Console, options: ConsoleOptions, number: int, last_number: int) -> RenderResult:
        return super().render_number(console, options, number, number // 10)


class _Markdown(Markdown):
    """Rich's Markdown, with our tables and list items."""

    elements: ClassVar = Markdown.elements | {"table_open": _WholeTable, "list_item_open": _SteadyItem}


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


def _markdown(blocks: list[Token], references: References) -> Markdown:
    markdown = _Markdown("", hyperlinks=False)  # a hyperlink could hide where it leads
    markdown.parsed = blocks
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


def _certain(text: str) -> list[Token]:
    """The tokens of unfinished `text`, up to the first markup whose meaning later text may change."""
    whole_lines, _, partial = text.rpartition("\n")
    blocks = _PARSER.parse(whole_lines if _MARKERS_ONLY.fullmatch(partial) else text)
    if any(block.type in ("table_open", "hr") for block in blocks):  # these are laid out for their whole width
        return []
    last = next((block for block in reversed(blocks) if block.nesting >= 0), None)
    inline = (last and last.children) or []
    for at, token in enumerate(inline):
        if token.type == "text" and token.level == 0 and (found := _MAY_OPEN.search(token.content)):
            token.content = token.content[: found.start()]
            del inline[at + 1 :]
            break
    return blocks


def _is_painted(segment: Segment) -> bool:
    return bool(segment.text.strip() or (segment.style and segment.style.bgcolor))


def _trimmed(console: Console, renderable: RenderableType) -> Lines:
    """The lines without blank edges, which a narrower window would wrap too. A code block's are painted, and stay."""
    lines = console.render_lines(renderable, pad=False)
    for line in lines:
        while line and not _is_painted(line[-1]):
            line.pop()
        if line and not (line[-1].style and line[-1].style.bgcolor):
            line[-1] = Segment(line[-1].text.rstrip(), line[-1].style)
    filled = [at for at, line in enumerate(lines) if line]
    return lines[filled[0] : filled[-1] + 1] if filled else []


def _visible(line: list[Segment]) -> str:
    """The characters of a line that would also be there if the text were wrapped at another width."""
    return _BLANK.sub("", "".join(segment.text for segment in line))


def _after(taken: str, lines: Lines) -> tuple[Lines, str]:
    """`lines` without the visible characters that were `taken` from their start, and what is left of `taken`.

    Those may have been wrapped at another width. If they differ from `lines`, all from there on is given again.
    """
    done = 0
    for at, line in enumerate(lines):
        if done == len(taken):
            return lines[at:], ""
        visible = _visible(line)
        if not taken.startswith(visible, done):
            shared = next(n for n, char in enumerate(visible) if not taken.startswith(char, done + n))
            chars = [Segment(char, segment.style) for segment in line for char in segment.text]
            places = [place for place, char in enumerate(chars) if not _BLANK.match(char.text)]
            return [list(Segment.simplify(chars[: places[0]] + chars[places[shared] :])), *lines[at + 1 :]], ""
        done += len(visible)
    return [], taken[done:]


class MarkdownStream:
    """One message after another, as lines for a terminal whose width may change. Each word is taken only once."""

    def __init__(self, console: Console) -> None:
        self.references = References()
        self._console = console
        self.discard()

    def discard(self) -> None:
        """Drops what has not been taken."""
        self._open = ""  # the text from the start of the first unfinished block
        self._fresh: list[str] = []  # what has come since `_open` was last read
        self._taken = ""  # the visible characters of `_open` that have been taken
        self._tail_at = 0  # about where those end in `_open`
        self._parsed_chars = self._settled_chars = 0  # the length of `_open` at each kind of take
        self._preview: tuple[int, Lines] | None = None  # with the width that it was made for

    @property
    def is_mid_block(self) -> bool:
        """Whether the next lines go on from those taken last, with no blank line to put between them."""
        return bool(self._taken)

    def add(self, text: str) -> None:
        self._fresh.append(escape_controls(text))
        self._preview = None

    def take_finished(self) -> Lines:
        """The rest of the blocks that more text cannot change."""
        self._gather()
        # A long block is looked at again only when it has doubled.
        if len(self._open) <= (2 * self._parsed_chars if self._parsed_chars > LONG_BLOCK_CHARS else self._parsed_chars):
            return []
        *whole_lines, partial = self._open.split("\n")  # half a line may look like the start of another block
        blocks = _PARSER.parse("\n".join(whole_lines))
        cut = max((token.map[0] for token in blocks if token.level == 0 and token.map), default=0)
        self._open = "\n".join([*whole_lines[cut:], partial])
        self._parsed_chars, self._preview = len(self._open), None
        if not cut:
            return []
        self._settled_chars = self._tail_at = 0
        lines, self._taken = _after(self._taken, self._lines(_PARSER.parse("\n".join(whole_lines[:cut]))))
        return lines

    def take_settled(self) -> Lines:
        """The lines of the unfinished block that more text cannot change. Its last line is never among them."""
        self._gather()
        if len(self._open) <= self._settled_chars * (1.1 if self._settled_chars > LONG_BLOCK_CHARS else 1):
            return []
        self._settled_chars, lines = len(self._open), self._lines(_certain(self._open))
        filled = [at for at, line in enumerate(lines) if _visible(line)]
        settled = lines[: filled[-2] + 1] if len(filled) > 1 else []
        if fresh := _after(self._taken, settled)[0]:
            self._taken, self._preview = "".join(map(_visible, settled)), None
            self._tail_at = len(self._open) - len("".join(segment.text for segment in lines[filled[-1]]).strip())
        return fresh

    def take_all(self) -> Lines:
        self._gather()
        text, taken = self._open, self._taken
        self.discard()
        return _after(taken, self._lines(_PARSER.parse(text)))[0] if text else []

    def preview(self) -> Lines:
        """What has not been taken. Of a long block it gives only the end, as plain text."""
        if self._preview is None or self._preview[0] != self._console.width:
            self._gather()
            if len(self._open) <= LONG_BLOCK_CHARS:
                lines = _after(self._taken, self._lines(_PARSER.parse(self._open)))[0]
            elif len(tail := self._open[self._tail_at :]) <= LONG_BLOCK_CHARS:
                lines = _trimmed(self._console, Text(tail))
            else:  # starting on a whole line, where there is one, keeps the wrapping still
                lines = _trimmed(self._console, Text(tail[-LONG_BLOCK_CHARS:].split("\n", 1)[-1]))
            self._preview = self._console.width, lines
        return self._preview[1]

    def _lines(self, blocks: list[Token]) -> Lines:
        return _trimmed(self._console, _markdown(blocks, self.references))

    def _gather(self) -> None:
        if self._fresh:
            self._open, self._fresh = "".join([self._open, *self._fresh]), []
