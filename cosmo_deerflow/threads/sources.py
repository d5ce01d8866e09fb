"""An answer's citations, and whether a tool of its conversation saw each."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.gateway.stream.seen import seen_urls
from cosmo_deerflow.model import ids, json_text, json_walk
from cosmo_deerflow.model.prose import SCHEME_BYTES, Prose, has_address
from cosmo_deerflow.model.results import Data, Source
from cosmo_deerflow.model.sources import citations, citations_of
from cosmo_deerflow.model.urls import normal_url


class AddressScan:
    """Looks for the start of an address in the pieces of a Markdown file. A file with none need not be parsed."""

    def __init__(self, name: str) -> None:
        self.has_found = False
        self._is_markdown = name.lower().endswith((".md", ".markdown"))
        self._tail = b""

    def feed(self, piece: bytes) -> None:
        if self._is_markdown and not self.has_found:
            self.has_found = has_address(self._tail + piece[:SCHEME_BYTES]) or has_address(piece)
            self._tail = piece[-SCHEME_BYTES:]


@dataclass(frozen=True, slots=True)
class Citation:
    """An address, as its readings by their marks, the most likely first."""

    title: str | None
    urls: dict[str, str]


def mark(url: str) -> str:
    return ids.digest("url", url, chars=12)


def cited_in(answer: str, data: Data | None, documents: Iterable[Prose]) -> list[Citation]:
    """`documents` are the presented Markdown files that may hold an address."""
    texts = [answer]
    if data:
        strings = map(str.strip, json_walk.strings(data.value, with_names=True))
        texts = [*strings, json_text.outside(answer, json_text.candidates(answer))]
    found = dict.fromkeys(chain.from_iterable(chain(map(citations, texts), map(citations_of, documents))))
    return [Citation(title, _by_mark(readings)) for title, readings in found]


def _by_mark(urls: Iterable[str]) -> dict[str, str]:
    marked: dict[str, str] = {}
    for url in urls:
        marked.setdefault(mark(normal_url(url)), url)
    return marked


async def checked(gateway: Gateway, thread_id: str, cited: list[Citation], seen: set[str]) -> tuple[Source, ...]:
    """`seen` has the marks that streams have shown. The state keeps no subagent's results, nor what is summarized."""
    if any(seen.isdisjoint(citation.urls) for citation in cited) and (state := await gateway.state(thread_id)):
        seen = {*seen, *map(mark, seen_urls(state.messages))}
    sources: dict[str, Source] = {}
    for citation in cited:
        url_mark = next((each for each in citation.urls if each in seen), next(iter(citation.urls)))
        if (known := sources.get(url_mark)) is None or known.title == known.url:
            url = known.url if known else citation.urls[url_mark]
            sources[url_mark] = Source(citation.title or url, url, url_mark in seen)
    return tuple(sources.values())
