"""The addresses that Markdown gives outside its code, with the titles of those that are links."""

import re
from collections.abc import Iterator

from cosmo_deerflow.model.prose import DEFUSED, Prose, has_address
from cosmo_deerflow.model.urls import addresses, unescaped

Cited = tuple[str | None, tuple[str, ...]]  # the title, if it has one, and the readings of an address

# No part can run past the start of another link, so matching takes linear time. Each ends where its address begins.
_LINK = re.compile(r"\[((?:[^\[\]\n]++|\[[^\[\]\n]*+\])*+)\](?:\( ?<?|: *+<?)(?=https?://)", re.IGNORECASE)
_HTML_LINK = re.compile(r"""=(?<=href=)["']?(?=https?://[^<>]{0,2000}+>([^<>]*+)</a>)""", re.IGNORECASE)
_SPACED = re.compile(r"<(?<=\]\(<)https?://[^<>\n]*+(?=>)", re.IGNORECASE)
_MARK = "citation:"


def citations(text: str) -> Iterator[Cited]:
    if has_address(encoded := text.encode(errors="surrogatepass")):
        (prose := Prose()).feed(encoded)
        yield from citations_of(prose)


def citations_of(prose: Prose) -> Iterator[Cited]:
    for paragraphs in prose.finish():
        text = _SPACED.sub(lambda url: url[0].replace(" ", "%20"), unescaped(paragraphs))
        titles = {link.end(): link[1] for kind in (_LINK, _HTML_LINK) for link in kind.finditer(text)}
        for address in addresses(text):
            title, url = titles.get(address.start, "").replace(DEFUSED, "").strip(), address.readings[0]
            end = address.start + len(url)
            after = text[end : end + 6 + len(url)] if text[address.start - 1] == "[" else ""
            if not after.lstrip(".…").startswith(f"]({url}"):  # else it is a link's title, and its address cut short
                title = title[len(_MARK) :].strip() if title.lower().startswith(_MARK) else title
                yield title or None, address.readings
