"""Finds the JSON values in a model's answer, in time linear in its length, and keeps every digit of their numbers."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum, auto
from typing import Any

import msgspec

MAX_DEPTH = 100
MAX_NUMBER_CHARS = 1000

_FENCE = re.compile(r"^[ \t]*+(?:`{3,}+|~{3,}+)[\w+-]*+", re.MULTILINE)
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_NUMBER = r"-?\d++(?:\.\d++)?+(?:[eE][+-]?\d++)?+"
_WORD = rf"(?:{_NUMBER}|true|false|null|True|False|None|NaN|-?Infinity|\.\.\.)"
# What opens a value, or a model's attempt at one. `[citation:…]`, `{name}` and `[0, 1)` are prose.
_OPENER = (
    rf"""\{{(?=\s*+(?:["'“}}/#]|\w++\s*+:|\Z))|\[(?=\s*+(?:{_WORD}\s*+,\s*+)*+(?:[\[{{"'“/#]|{_WORD}?\s*+(?:\]|\Z)))"""
)
_START = re.compile(
    rf"""(?P<line>^[ \t]*+(?P<alone>{_STRING}|{_NUMBER}|true|false|null)[ \t\r]*+$)
       | (?P<member>^[ \t]*+{_STRING}[ \t]*+:[ \t]*+[\[{{])
       | (?P<link>\[(?i:citation):[^\[\]\n]*+(?:\[[^\[\]\n]*+\][^\[\]\n]*+)*+\])
       | (?P<lead>(?::|\bis\b|\bare\b):?+[ *`]*+(?![ *`]))(?P<led>{_STRING}|{_NUMBER}|true|false|null)
         (?=[*`]*+(?:[.,;!]?+[ \r]*+$|[.,;!][ ]|[ ][(\[]))
       | (?P<opener>{_OPENER})""",
    re.MULTILINE | re.VERBOSE,
)
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', re.DOTALL)
_FOOTNOTE = re.compile(r"\[[\d\s,]*+\]|\{\s*+\}")
_LEADS = re.compile(r"(?::|\bis|\bare)[ *`]*\Z")
_LINE_START, _LINE_END = re.compile(r"(?:\A|\n)[ \t]*\Z"), re.compile(r"[ \t\r]*+(?:\n|\Z)")
_LOOK_BEHIND = 40
# Escapes that JSON takes, where the model wrote TeX, a regular expression or a Windows path.
_LOST_BACKSLASH = re.compile(
    r"""\\[bf]\w{0,20} | \\r[A-Za-z]{1,20} | \b[C-H]:\\[nt][a-z]{1,20}
      | \\(?:times|theta|tilde|tau|tanh|tfrac|triangle|therefore|nabla|neq|notin|newline)(?![A-Za-z])
      | \\text[a-z]{0,4}\{
      | \$[^$"\\\s]{0,40}\ ?\\(?:to|top|tan|ne|neg|ni|not|nu)(?![A-Za-z.])(?=[^$"]{0,200}\$)""",
    re.VERBOSE,
)
_ENCODER = msgspec.json.Encoder(decimal_format="number")


class Standing(Enum):
    """How sure it is that a piece of text is meant as the answer."""

    PLAIN = auto()
    IN_A_SENTENCE = auto()  # a scalar, or what could be a footnote
    CUT = auto()


@dataclass(frozen=True, slots=True)
class Candidate:
    """A piece of an answer that is, or tries to be, one whole JSON value."""

    text: str
    standing: Standing
    start: int


def candidates(answer: str) -> list[Candidate]:
    """The outermost values in `answer`, in order."""
    answer = " " + answer[1:] if answer.startswith("\ufeff") else answer
    edges = [0, *(edge for fence in _FENCE.finditer(answer) for edge in fence.span()), len(answer)]
    return [
        each for start, end in zip(edges[::2], edges[1::2], strict=True) for each in _scan(answer[start:end], start)
    ]


def outside(answer: str, found: Iterable[Candidate]) -> str:
    """What is left of `answer` without those."""
    spans = sorted((each.start, each.start + len(each.text)) for each in found)
    edges = [0, *(edge for span in spans for edge in span), len(answer)]
    return "\n".join(answer[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


def parse(text: str) -> Any:
    """The value of `text`, with a Decimal where a float would round. Raises ValueError unless every wire can carry
    it, and it has all that `text` says."""
    if depth_of(text) > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    # Models put raw line breaks in strings.
    value = json.loads(text, strict=False, parse_float=_number, parse_constant=_number, object_pairs_hook=_object)
    _ENCODER.encode(value)  # refuses half of a surrogate pair
    return value


def to_text(value: object, indent: int = 0) -> str:
    """JSON in which a Decimal is a number. With no `indent` it is one line."""
    return msgspec.json.format(_ENCODER.encode(value), indent=indent).decode()


def depth_of(text: str) -> int:
    return _extent(text, 0)[1]


def lost_backslash(text: str) -> str | None:
    """The first piece of JSON `text` whose backslash was most likely meant as one."""
    return found[0] if (found := _LOST_BACKSLASH.search(text.replace("\\\\", "  "))) else None


def _number(text: str) -> float | Decimal:
    rounded = float(text)
    is_zero = not text.lower().partition("e")[0].strip("-0.")
    if len(text) > MAX_NUMBER_CHARS or not (is_zero or 0 < abs(rounded) < float("inf")):
        raise ValueError(f"{text[:30]} is no number that JSON can carry")
    return rounded if is_zero or Decimal(text) == Decimal(repr(rounded)) else Decimal(text)


def _object(members: list[tuple[str, object]]) -> dict[str, object]:
    if len(last := dict(members)) < len(members):
        for name in (name for name, value in members if value != last[name]):
            raise ValueError(f"it gives {name[:80]!r} twice, with different values")
    return last


def _scan(part: str, offset: int) -> Iterator[Candidate]:
    at = 0
    while match := _START.search(part, at):
        at = match.end()
        if match["alone"]:
            yield Candidate(match["alone"], Standing.PLAIN, offset + match.start("alone"))
        elif match["led"]:
            yield Candidate(match["led"], Standing.IN_A_SENTENCE, offset + match.start("led"))
        elif match["opener"] or match["member"]:
            start = at - 1
            end, _ = _extent(part, start)
            if end is None:
                yield Candidate(part[start:], Standing.CUT, offset + start)
                return
            at = end
            if match["member"]:  # of an object that lost its braces
                yield Candidate(part[match.start() : end], Standing.PLAIN, offset + match.start())
            elif standing := _standing(part, start, end):
                yield Candidate(part[start:end], standing, offset + start)


def _standing(part: str, start: int, end: int) -> Standing | None:
    if part.startswith("(", end):  # the text of a link
        return None
    if not _FOOTNOTE.fullmatch(part, start, end):
        return Standing.PLAIN
    before = part[max(0, start - _LOOK_BEHIND) : start]
    if _LINE_START.search(before) and _LINE_END.match(part, end):
        return Standing.PLAIN
    is_list = part.count(",", start, end) > 1 or (start == 0 and "," in part[:end])
    return Standing.IN_A_SENTENCE if is_list or _LEADS.search(before) else None


def _extent(text: str, start: int) -> tuple[int | None, int]:
    """Where the first bracket from `start` closes, if it does, and how deep it goes."""
    depth = deepest = 0
    for token in _TOKEN.finditer(text, start):
        first = text[token.start()]
        if first in "[{":
            depth += 1
            deepest = max(deepest, depth)
        elif first != '"':
            depth -= 1
            if depth == 0:
                return token.end(), deepest
    return None, deepest
