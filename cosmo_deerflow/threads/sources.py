"""An answer's citations, and whether a tool of its conversation saw each."""

from collections.abc import Iterable, Iterator

from pydantic import JsonValue

from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.gateway.stream.seen import seen_urls
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.results import Source
from cosmo_deerflow.model.sources import citations, normal_url

Cited = dict[str, tuple[str, str]]
"""Titles and URLs, by the mark of the URL."""


def mark(url: str) -> str:
    return ids.digest("url", url, chars=12)


def cited_in(answer: str, data: JsonValue, documents: Iterable[bytes]) -> Cited:
    """`documents` are the presented files that are Markdown."""
    texts = list(_strings(data))
    texts += [answer] if not texts or "\\" not in answer else []  # JSON's escapes would spoil a URL
    texts += (document.decode("utf-8-sig", errors="replace") for document in documents)
    cited: Cited = {}
    for title, url in (citation for text in texts for citation in citations(text)):
        cited.setdefault(mark(normal_url(url)), (title, url))
    return cited


def _strings(value: JsonValue) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else []:
        yield from _strings(part)


async def checked(gateway: Gateway, thread_id: str, cited: Cited, seen: set[str]) -> tuple[Source, ...]:
    """`seen` has the marks that streams have shown. The state keeps no subagent's results, nor what is summarized."""
    if cited.keys() - seen and (state := await gateway.state(thread_id)):
        seen = {*seen, *map(mark, seen_urls(state.messages))}
    return tuple(Source(title, url, url_mark in seen) for url_mark, (title, url) in cited.items())
