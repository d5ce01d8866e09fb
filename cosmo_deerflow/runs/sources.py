"""An answer's citations, and whether a tool of its conversation saw each."""

from collections.abc import Iterable, Sequence

from cosmo_deerflow.gateway.stream.seen import seen_urls
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.files import File
from cosmo_deerflow.model.results import Source
from cosmo_deerflow.model.sources import citations, normal_url
from cosmo_deerflow.runs import records
from cosmo_deerflow.runs.downloads import MAX_INLINE_BYTES, named
from cosmo_deerflow.runs.records import Metadata
from cosmo_deerflow.runs.store import Conversation

REMEMBERED_URLS = 4000


def _mark(url: str) -> str:
    return ids.digest("url", url, chars=12)


def _marks(conversation: Conversation) -> list[str]:
    return str(conversation.metadata.get(records.SEEN) or "").split()


def note_seen(conversation: Conversation, urls: Iterable[str]) -> Metadata:
    """The thread's state keeps neither subagents' tool results nor what is summarized."""
    known = _marks(conversation)
    fresh = sorted(set(map(_mark, urls)).difference(known))
    return {records.SEEN: " ".join([*known, *fresh][-REMEMBERED_URLS:])} if fresh else {}


async def sources(
    conversation: Conversation, texts: Sequence[str], paths: Sequence[str], files: Sequence[File], seen: set[str]
) -> tuple[Source, ...]:
    """`seen` holds the URLs that the run's own stream showed."""
    gateway, thread_id, texts = conversation.gateway, conversation.thread_id, list(texts)
    for file in files:
        if file.filename.lower().endswith((".md", ".markdown")):
            data = file.data
            if data is None:
                piece = await gateway.download(thread_id, named(paths)[file.filename], 0, MAX_INLINE_BYTES)
                data = piece.data if piece else b""
            texts.append(data.decode("utf-8-sig", errors="replace"))
    cited: dict[str, tuple[str, str]] = {}
    for title, url in (citation for part in texts for citation in citations(part)):
        cited.setdefault(_mark(normal_url(url)), (title, url))
    marks = {*_marks(conversation), *map(_mark, seen)}
    if cited.keys() - marks and (state := await gateway.state(thread_id)):
        marks.update(map(_mark, seen_urls(state.messages)))
    return tuple(Source(title, url, mark in marks) for mark, (title, url) in cited.items())
