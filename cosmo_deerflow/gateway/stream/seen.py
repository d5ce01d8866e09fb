"""The URLs that tools really returned or fetched, as against those that a model only wrote. No I/O."""

import re
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from cosmo_deerflow.gateway.wire import Call, Message
from cosmo_deerflow.model import json_walk
from cosmo_deerflow.model.tool_calls import FETCHES, PROSE_TOOLS, SANDBOX_TOOLS, addresses_of
from cosmo_deerflow.model.urls import urls_in

# Subagents and earlier turns write there too, unseen. DeerFlow keeps long tool results under `.tool-results`.
_MODELS_FOLDER = re.compile(r"/mnt/user-data/(?:workspace|outputs)(?!/\.tool-results/)")


def _urls(value: object) -> set[str]:
    return {url for text in json_walk.strings(value) for url in urls_in(text)}


def _addresses(value: object) -> set[str]:
    return {url for fields in json_walk.objects(value) for url in addresses_of(fields)}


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


def seen_urls(messages: Iterable[Message], steps: list[Step] | None = None) -> set[str]:
    """The normalised URLs that a tool returned, or fetched without an error. `steps` gets the calls and results."""
    seen = SeenUrls(steps)
    for message in messages:
        seen.add(message)
    return seen.urls
