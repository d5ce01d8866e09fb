"""Which source each part of a tool's result belongs to."""

import json
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import msgspec

from cosmo_deerflow.evidence.quotes import Passage
from cosmo_deerflow.model import json_walk
from cosmo_deerflow.model.stored import Returned
from cosmo_deerflow.model.tool_calls import BUS_PREFIX, FETCHES, addresses_of
from cosmo_deerflow.model.urls import normal_url, urls_in

_MOVED = re.compile(r"\[Full \S+ output saved to (/mnt/user-data/outputs/\.tool-results/[\w.-]+) \((\d{1,12}) chars")
_BLANK_LINE = re.compile(r"\n[ \t]*\r?\n")
_URL_LINE = re.compile(r"(?im)^\W{0,6}(?:url|link|source)\W{1,6}(https?://\S+)")
_read_json = msgspec.json.Decoder(float_hook=str).decode  # a number keeps its digits


def moved_to(text: str) -> tuple[str, int] | None:
    """The path and the length of a long result, from the preview that DeerFlow gave in its place."""
    return (found[1], int(found[2])) if (found := _MOVED.search(text)) else None


def may_write_results(tool: str, args: Mapping[str, object]) -> bool:
    """Whether a call could change a file to which DeerFlow has moved a result."""
    target = args.get("command" if tool == "bash" else "path")
    return tool in ("write_file", "str_replace", "bash") and ".tool-results" in str(target)


def names_of(source: str) -> frozenset[str]:
    """What a model may mean by a source: a URL, a file or a tool."""
    if urls := frozenset(urls_in(source)):
        return urls
    source = source.strip()
    return frozenset({normal_url(f"https://{source}"), _name(source), _name(posixpath.basename(source))})


def passages(returned: Sequence[Returned], cited: frozenset[str]) -> Iterator[Passage]:
    writes = [(one.tool, json.loads(one.args)) for one in returned if one.kind == "write"]
    for one in returned:
        if one.kind == "upload":
            yield Passage(frozenset(map(_name, one.names)), one.text)
        elif one.kind == "result" and not any(_has_changed(one, *write) for write in writes if one.path):
            yield from _of_a_result(one, cited)


def _name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _has_changed(moved: Returned, tool: str, args: dict[str, object]) -> bool:
    """We may have fetched the file before that call or after it, and only its content tells which."""
    if tool == "bash":
        return True
    is_that_file = posixpath.normpath(str(args.get("path"))) == moved.path
    return is_that_file and str(args.get("content", args.get("new_str"))) in moved.text


def _of_a_result(one: Returned, cited: frozenset[str]) -> Iterator[Passage]:
    args = json.loads(one.args)
    is_fetch, is_search = bool(FETCHES.search(one.tool)), "search" in one.tool
    fetched = addresses_of(args) if is_fetch else []
    is_named = one.tool.startswith(BUS_PREFIX) or not (is_fetch or is_search)
    sources = {_name(name) for tool in one.names or [one.tool] for name in (tool, tool.removeprefix(BUS_PREFIX))}
    sources = sources if is_named else set()
    value: object = one.text
    with suppress(msgspec.DecodeError, RecursionError):
        value = _read_json(one.text)
    if isinstance(value, dict) and value.get("error"):
        return
    sent = _flattened(args)
    if not cited.isdisjoint(sources := sources | set(fetched if len(fetched) == 1 else ())):
        yield Passage(frozenset(sources), _flattened(value), sent)
    if len(fetched) == 1:  # a page does not speak for the addresses that it lists
        return
    for url, part in _listed(value) if is_search or not isinstance(value, str) else ():
        if url in cited:
            yield Passage(frozenset({url}), _flattened(part), "" if is_search else sent)


def _listed(value: object) -> Iterator[tuple[str, object]]:
    """The entries that have one address of their own: objects in JSON, or paragraphs of text with a URL line."""
    if isinstance(value, str):
        for paragraph in _BLANK_LINE.split(value):
            if len(urls := _URL_LINE.findall(paragraph)) == 1:
                yield normal_url(urls[0]), paragraph
    for entry in json_walk.objects(value):
        if len(urls := addresses_of(entry)) == 1:
            yield urls[0], {name: member for name, member in entry.items() if not _has_an_address(member)}


def _has_an_address(value: object) -> bool:
    return any(map(addresses_of, json_walk.objects(value)))


def _flattened(value: object) -> str:
    """A JSON value's names and values in their order, with no escapes."""
    words = (part for part in json_walk.parts(value, with_names=True) if not isinstance(part, dict | list))
    return " | ".join(word if isinstance(word, str) else json.dumps(word) for word in words)
