"""The URLs that tools really returned or fetched, as against those that a model only wrote. No I/O."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec

from cosmo_deerflow.gateway.wire import Call, Message
from cosmo_deerflow.model.tool_calls import FETCHES, PROSE_TOOLS, SANDBOX_TOOLS, URL_FIELDS
from cosmo_deerflow.model.urls import normal_url, urls_in

# Subagents and earlier turns write there too, unseen. DeerFlow keeps long tool results under `.tool-results`.
_MODELS_FOLDER = re.compile(r"/mnt/user-data/(?:workspace|outputs)(?!/\.tool-results/)")


def _strings(value: object) -> Iterator[tuple[str, str]]:
    """Each string in a JSON value, with the key that it stands under."""
    pending = [("", value)]
    while pending:
        key, value = pending.pop()
        if isinstance(value, str):
            yield key, value
        elif isinstance(value, dict):
            pending += value.items()
        elif isinstance(value, list):
            pending += ((key, item) for item in value)


def _urls(value: object) -> set[str]:
    return {url for _, text in _strings(value) for url in urls_in(text)}


def _addresses(value: object) -> set[str]:
    """The URLs that are the whole of a field meant for one."""
    fields = (text for key, text in _strings(value) if key in URL_FIELDS)
    return {normal_url(text) for text in fields if text.lower().startswith(("http://", "https://"))}


Step = tuple[Call, str | None]
"""A call as it is made, or with the text that it returned."""


class SeenUrls:
    """Collects the normalised URLs from messages that come in their order and, in a list that it is given, `steps`."""

    def __init__(self, steps: list[Step] | None = None) -> None:
        self.steps = steps
        self.urls: set[str] = set()
        self._calls: dict[str | None, Call] = {}  # that await their result
        self._written: set[str] = set()

    def add(self, message: Message) -> None:
        for call in message.tool_calls:
            self._calls[call.id] = call
            self._written |= _urls(call.args)
            self._note(call, None)
        if message.type == "tool":
            call = self._calls.pop(message.tool_call_id, Call(name=message.name or ""))
            if call.name not in PROSE_TOOLS and not message.is_tool_error:
                self.urls |= self._returned(call, message.text)
                self._note(call, message.text if call.id else None)  # without its call, an echo would not show

    @classmethod
    def steps_of(cls, messages: Iterable[Message]) -> list[Step]:
        seen = cls(steps := list[Step]())
        for message in messages:
            seen.add(message)
        return steps

    def _note(self, call: Call, text: str | None) -> None:
        if self.steps is not None:
            self.steps.append((call, text))

    def _returned(self, call: Call, text: str) -> set[str]:
        if call.name in SANDBOX_TOOLS:
            return set() if _MODELS_FOLDER.match(str(call.args.get("path"))) else set(urls_in(text)) - self._written
        result: object = text
        with suppress(msgspec.DecodeError, RecursionError):
            result = msgspec.json.decode(text)
        if isinstance(result, dict) and result.get("error"):
            return set()
        found = _urls(result) - _urls(call.args)
        if FETCHES.search(call.name):
            return found | _addresses(call.args)
        return found | _addresses(result) if "search" in call.name else found


def seen_urls(messages: Iterable[Message]) -> set[str]:
    """The normalised URLs that a tool returned, or fetched without an error."""
    seen = SeenUrls()
    for message in messages:
        seen.add(message)
    return seen.urls
