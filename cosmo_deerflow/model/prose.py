"""The paragraphs of a Markdown text that hold an address, less their code.

The Markdown parser is slow, so it is given only the blocks that need it. A block here starts at an unindented line
after a blank one. That ends every list item and quote, so only an open fence or HTML block reaches past it. A mark is
the start of an address, or of something that can make code of what follows. A block with no mark is never read.
"""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ahocorasick_rs import BytesAhoCorasick
    from markdown_it import MarkdownIt

SEARCHED_AT_ONCE = 1 << 20  # bounds the list of matches
PARAGRAPHS_AT_ONCE = 1000
SCHEME_BYTES = len("https:")
TAG_BYTES = len("   <textarea ")
DEFUSED = "\0"  # ends an address, and is taken out of a title

_OPENERS = {b"```", b"~~~", b"<!", b"<?", b"<pre", b"<script", b"<style", b"<textarea"}  # of what spans blank lines
_CODE_TAGS = {b"<code", b"</code", b"<pre", b"</pre"}
_SCHEMES = {scheme + colon for scheme in (b"http", b"https") for colon in (b":", b"\\", b"&")}  # escaped, or not
_MARKS = sorted(_OPENERS | _CODE_TAGS | _SCHEMES)
_MARK = re.compile(b"|".join(map(re.escape, _MARKS)), re.IGNORECASE)

_BLOCK_START = re.compile(rb"\n\r?\n(?=[^ \t\r\n])")
_LAST_BLOCK_START = re.compile(rb"(?s).*" + _BLOCK_START.pattern)
_INDENT = re.compile(rb"(?m)^[-*+>0-9.) ]*?(?:    |\t)")
_FENCE = re.compile(rb"(?m)^(?:`{3,}+(?=[^`\n]*+$)|~{3,}+)")
_BARE_FENCE = re.compile(rb"(?m)(?:(?<=^)|(?<=^ )|(?<=^  )|(?<=^   ))(?:`++|~++)[ \t]*+$")
_HTML_CODE = re.compile(rb"<(code|pre)\b[^<>]*+>(?:[^<]++|<(?!/?\1\b))*+</\1>", re.IGNORECASE)
_BACKTICKS = re.compile(rb"(`(?<!\\`)`*)")
_PARAGRAPH_BREAK = re.compile(rb"\n(?=[ \t]*+(?:[\n#|>]|[-*+] |\d++[.)] ))")


def has_address(text: bytes) -> bool:
    return any(mark in _SCHEMES for _, mark in _marks(text))


class Prose:
    """Is fed a text in pieces that may end anywhere. It keeps the last block, and those that have an address."""

    def __init__(self) -> None:
        self._unread: list[bytes | memoryview] = []
        self._kept: list[bytes] = []
        self._fence = b""  # that of the code block which is open
        self._html = b""  # the start of the HTML block that is open

    def feed(self, piece: bytes) -> None:
        rest = memoryview(piece)
        if blocks := _LAST_BLOCK_START.match(piece):
            self._unread.append(rest[: blocks.end()])
            self._read()
            rest = rest[blocks.end() :]
        self._unread.append(bytes(rest))

    def finish(self) -> Iterator[str]:
        """The paragraphs, many to a string."""
        self._read()
        paragraphs = _HTML_CODE.sub(b" ", b"\n\n".join(self._kept)).split(b"\n\n")
        self._kept.clear()
        for at in range(0, len(paragraphs), PARAGRAPHS_AT_ONCE):
            yield b"\n\n".join(paragraphs[at : at + PARAGRAPHS_AT_ONCE]).decode(errors="replace")

    def _read(self) -> None:
        text, done = b"".join(self._unread).removeprefix("\ufeff".encode()), 0
        self._unread.clear()
        if b"\r" in text:
            text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        for at, _ in _marks(text):
            if at >= done:
                done = self._read_mark(text, done, at)
        if self._html:
            self._read_blocks(text[done:])

    def _read_mark(self, text: bytes, done: int, at: int) -> int:
        """Reads the first mark after `done`, and says how far the text is done then."""
        if self._fence:
            if (closing := _BARE_FENCE.match(text, at)) and closing[0].startswith(self._fence):
                self._fence = b""
                return closing.end()
            return at
        passed = None if self._html else _LAST_BLOCK_START.match(text, done, at + 1)
        start = passed.end() if passed else done
        if not self._html and (opening := _FENCE.match(text, at)) and text.find(b"<", start, at) < 0:
            self._fence = opening[0]
            return opening.end()
        end = following.end() if (following := _BLOCK_START.search(text, at)) else len(text)
        self._read_blocks(text[start:end])
        return end

    def _read_blocks(self, text: bytes) -> None:
        marks = {mark for _, mark in _marks(text)}
        if self._html or marks & _OPENERS or ((b"    " in text or b"\t" in text) and _INDENT.search(text)):
            text = self._without_code_blocks(text)
        if marks & _SCHEMES or marks & _CODE_TAGS:
            self._kept.append(_marked_lines(_with_spans_defused(text)))

    def _without_code_blocks(self, text: bytes) -> bytes:
        """Also notes what is left open: that which would take in one more line."""
        before = [self._html] if self._html else []
        lines, self._html = [*before, *text.split(b"\n")], b""
        tokens = _block_parser().parse(b"\n".join([*lines, b"", b"more"]).decode(errors="replace"))
        last = tokens[-1]
        if last.type == "fence":
            self._fence = last.markup.encode()
        elif last.type == "html_block" and last.map:
            self._html = lines[last.map[0]][:TAG_BYTES]
        for token in tokens:
            if token.map and token.type in ("fence", "code_block"):
                lines[token.map[0] : token.map[1]] = [b""] * (token.map[1] - token.map[0])
        return b"\n".join(lines[len(before) :])


def _marks(text: bytes) -> Iterator[tuple[int, bytes]]:
    """The place of each, and the mark in lower case. `_MARK` alone would take a hundred times as long to find them."""
    for base in range(0, len(text), SEARCHED_AT_ONCE):
        for _, at, _ in _mark_starts().find_matches_as_indexes(text[base : base + SEARCHED_AT_ONCE + 2]):
            if mark := _MARK.match(text, base + at):
                yield base + at, mark[0].lower()


@functools.cache
def _mark_starts() -> "BytesAhoCorasick":
    """Finds the first three bytes of a mark, in any letter case. With more patterns it would not use SIMD."""
    from ahocorasick_rs import BytesAhoCorasick, MatchKind  # late: an idle host does without it

    cases = (zip(mark[:3], mark[:3].upper(), strict=True) for mark in _MARKS)
    starts = {bytes(start) for letters in cases for start in itertools.product(*letters)}
    return BytesAhoCorasick(starts, matchkind=MatchKind.LeftmostFirst)


@functools.cache
def _block_parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt  # late: most answers have no code

    return MarkdownIt().disable(["inline", "reference"])


def _with_spans_defused(text: bytes) -> bytes:
    """A span stays, since it may be part of a link's title, but `DEFUSED` goes into each of its marks."""
    if b"`" not in text:
        return text
    paragraphs = []
    for paragraph in _PARAGRAPH_BREAK.split(text):
        parts = _BACKTICKS.split(paragraph)  # runs of backticks are at the odd places
        last, opener = {parts[at]: at for at in range(1, len(parts), 2)}, b""
        for at, part in enumerate(parts):
            if at % 2 == 0:
                parts[at] = _MARK.sub(_defused, part) if opener else part
            elif part == opener:
                opener = b""
            elif not opener and last[part] > at:
                opener = part
        paragraphs.append(b"".join(parts))
    return b"\n".join(paragraphs)


def _defused(mark: re.Match[bytes]) -> bytes:
    return mark[0][:1] + DEFUSED.encode() + mark[0][1:]


def _marked_lines(text: bytes) -> bytes:
    if b"<" in text and b"</" in text:  # an HTML link may span lines. One byte is the quicker search
        return text
    lines, end = [], 0
    for at, _ in _marks(text):
        if at >= end:
            start, end = text.rfind(b"\n", 0, at) + 1, text.find(b"\n", at) + 1 or len(text)
            lines.append(text[start:end])
    return b"".join(lines)
