"""The addresses that Markdown gives outside its code, with the titles of those that are links."""

import functools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from cosmo_deerflow.model.urls import addresses, unescaped

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

# No part can run past the start of another link, so matching takes linear time. Each ends where its address begins.
_TITLED = re.compile(
    r"""\[(?P<title>(?:[^\[\]\n]|\[[^\[\]\n]*+\])*+)\](?:\(\ ?<?|:\ *+<?)(?=https?://)
      | href=["']?(?=https?://[^<>]{0,2000}+>(?P<text>[^<>]*+)</a>)""",
    re.IGNORECASE | re.VERBOSE,
)
_SPACED = re.compile(r"(?<=\]\(<)https?://[^<>\n]*+(?=>)", re.IGNORECASE)
_BLOCK_MARKS = ("```", "~~~", "    ", "\t")
_HTML_CODE = re.compile(r"<(code|pre)\b[^<>]*+>(?:[^<]|<(?!/?\1\b))*+</\1>", re.IGNORECASE)
_BACKTICKS = re.compile(r"((?<!\\)`+)")
_PARAGRAPH_BREAK = re.compile(r"\n(?=[ \t]*+(?:[\n#|>]|[-*+] |\d++[.)] ))")
_LINE_BREAK = re.compile(r"\r\n?")
_MARK = "citation:"


def citations(text: str) -> Iterator[tuple[str | None, tuple[str, ...]]]:
    """The title, if it has one, and the readings of each address."""
    if not _may_cite(text):
        return
    prose = "\n\n".join(filter(_may_cite, _without_code(text).split("\n\n")))  # the patterns are slow on a long text
    prose = _SPACED.sub(lambda url: url[0].replace(" ", "%20"), unescaped(prose))
    titles = {link.end(): (link["title"] or link["text"] or "").strip() for link in _TITLED.finditer(prose)}
    for address in addresses(prose):
        title, url = titles.get(address.start, ""), address.readings[0]
        after = prose[address.start + len(url) :][: 6 + len(url)] if prose[address.start - 1] == "[" else ""
        if not after.lstrip(".…").startswith(f"]({url}"):  # else it is a link's title, and its address cut short
            yield (title[len(_MARK) :].strip() if title.lower().startswith(_MARK) else title) or None, address.readings


def _may_cite(text: str) -> bool:
    return "http" in text.lower()


@functools.cache
def _block_parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt  # late: most answers have no code

    return MarkdownIt().disable(["inline", "reference"])


def _without_code(text: str) -> str:
    text = _LINE_BREAK.sub("\n", text.removeprefix("\ufeff"))
    if any(mark in text for mark in _BLOCK_MARKS):
        lines = text.split("\n")
        for token in _block_parser().parse(text):
            if token.map and token.type in ("fence", "code_block"):
                lines[token.map[0] : token.map[1]] = [""] * (token.map[1] - token.map[0])
        text = "\n".join(lines)
    text = _HTML_CODE.sub(" ", text)
    return "\n".join(map(_without_spans, _PARAGRAPH_BREAK.split(text))) if "`" in text else text


def _without_spans(paragraph: str) -> str:
    """Only spans that hold an address go, since a link's title may have code."""
    parts = _BACKTICKS.split(paragraph)  # runs of backticks are at the odd places
    last = {parts[at]: at for at in range(1, len(parts), 2)}
    opener = ""
    for at, part in enumerate(parts):
        if at % 2 == 0:
            parts[at] = " " if opener and _may_cite(part) else part
        elif part == opener:
            opener = ""
        elif not opener and last[part] > at:
            opener = part
    return "".join(parts)
