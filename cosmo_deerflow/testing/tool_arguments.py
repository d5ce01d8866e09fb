"""How LangChain reads a tool call's arguments: strictly from a whole reply, and generously from a stream."""

import json
import re

from .records import JsonDict

_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*("?)|[\[\]{}]', re.DOTALL)


def parse_arguments(raw: str, *, streamed: bool) -> JsonDict | None:
    """`None` makes the call an invalid one."""
    parsed = _loads(raw or "{}")
    if parsed is None and streamed:
        parsed = _salvage(raw)
    return parsed if isinstance(parsed, dict) else None


def _loads(text: str) -> object:
    try:
        return json.loads(text, strict=False)
    except ValueError:
        return None


def _salvage(raw: str) -> object:
    """Closes what is open, and drops characters from the end until the rest parses: `{path: .` becomes `{}`."""
    closers = ""
    for token in _STRING_OR_BRACKET.finditer(raw):
        if token[1] == "":
            raw = raw[: token.end()] + '"'
        elif token[0] in ("{", "["):
            closers = {"{": "}", "[": "]"}[token[0]] + closers
        elif token[0] in ("}", "]"):
            if not closers.startswith(token[0]):
                return None
            closers = closers[1:]
    attempts = (_loads(raw[:length] + closers) for length in range(len(raw), 0, -1))
    return next((parsed for parsed in attempts if parsed is not None), None)
