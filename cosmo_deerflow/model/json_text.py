"""Finds the JSON values in a model's answer, in time linear in its length."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from pydantic import JsonValue

MAX_DEPTH = 100

_FENCE = re.compile(r"^[ \t]*+(?:`{3,}+|~{3,}+)[\w+-]*+", re.MULTILINE)
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_NUMBER = r"-?\d++(?:\.\d++)?+(?:[eE][+-]?\d++)?+"
_WORD = rf"(?:{_NUMBER}|true|false|null|True|False|None|NaN|-?Infinity|\.\.\.)"
# What opens a value, or a model's attempt at one. `[citation:…]`, `{name}` and `[0, 1)` are prose.
_OPENER = (
    rf"""\{{(?=\s*+(?:["'}}/#]|\w++\s*+:|\Z))|\[(?=\s*+(?:{_WORD}\s*+,\s*+)*+(?:[\[{{"'/#]|{_WORD}?\s*+(?:\]|\Z)))"""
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


def candidates(answer: str) -> list[Candidate]:
    """The outermost values in `answer`, in order. Doubtful ones are left out if there is any other."""
    found = [each for part in _FENCE.split(answer.lstrip("\ufeff")) for each in _scan(part)]
    return [each for each in found if each.standing is not Standing.IN_A_SENTENCE] or found


def parse(text: str) -> JsonValue:
    """The value of `text`. Raises ValueError unless every wire can carry it."""
    if _extent(text, 0)[1] > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    value: JsonValue = json.loads(text, strict=False)  # models put raw line breaks in strings
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    return value


def _scan(part: str) -> Iterator[Candidate]:
    at = 0
    while match := _START.search(part, at):
        at = match.end()
        if match["alone"]:
            yield Candidate(match["alone"], Standing.PLAIN)
        elif match["led"]:
            yield Candidate(match["led"], Standing.IN_A_SENTENCE)
        elif match["opener"] or match["member"]:
            start = at - 1
            end, _ = _extent(part, start)
            if end is None:
                yield Candidate(part[start:], Standing.CUT)
                return
            at = end
            if match["member"]:  # of an object that lost its braces
                yield Candidate(part[match.start() : end], Standing.PLAIN)
            elif standing := _standing(part, start, end):
                yield Candidate(part[start:end], standing)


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
