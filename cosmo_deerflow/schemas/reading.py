"""Decides which value is a reply's answer. Whatever leaves doubt, or would lose something, is a Misfit."""

import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from cosmo_deerflow.errors import one_line, quoted
from cosmo_deerflow.model import json_text
from cosmo_deerflow.model.json_text import Candidate, Standing
from cosmo_deerflow.model.results import Data, Misfit
from cosmo_deerflow.schemas.checker import Checker, Node, path_of

_QUOTED_NAME = re.compile(r"""["“']([^"“”'\n]{1,200})["”']\s*+[:\uff1a]""")
_ANY_NAME = re.compile(r"""(?<![\w-])([\w-]++)["”']?\s*+[:=\uff1a]""")
_OPEN = ("additionalProperties", "patternProperties", "unevaluatedProperties")
_SEVERAL = Misfit("it holds more than one value, or a part outside its brackets. Give the one answer, and no example")


def fit(checker: Checker, text: str) -> Data | Misfit:
    """For a text that is one JSON value."""
    try:
        value = json_text.parse(text)
    except ValueError as error:
        return Misfit(one_line(f"it is not valid JSON: {error}"))
    checker.require_brief(len(text), json_text.depth_of(text))
    return Misfit(one_line("; ".join(problems))) if (problems := checker.problems(value)) else Data(value)


def read(checker: Checker, reply: str) -> Data | Misfit:
    found = json_text.candidates(reply)
    if not found:
        return Misfit("it holds no JSON value")
    echoes = [each for each in found if _is_the_schema(checker, each.text)]
    if not (found := [each for each in found if each not in echoes]):
        return Misfit("it repeats the schema. Give a value that fits the schema")
    if found[-1].standing is Standing.CUT:
        return Misfit("its JSON stops before the closing bracket")
    verdicts = {text: fit(checker, text) for text in {each.text for each in found}}
    plain = [each for each in found if each.standing is not Standing.IN_A_SENTENCE] or found
    if not (fitting := [each for each in plain if isinstance(verdicts[each.text], Data)]):
        return verdicts[max((each.text for each in plain), key=len)]
    answer = fitting[-1]
    for other in found:
        if verdicts[other.text] != verdicts[answer.text] and _is_rival(checker, other, answer, verdicts[other.text]):
            verdict = verdicts[other.text]
            return Misfit(f"{_SEVERAL.problem}. Of one: {verdict.problem}") if isinstance(verdict, Misfit) else _SEVERAL
    if not checker.names.isdisjoint(_QUOTED_NAME.findall(json_text.outside(reply, [*found, *echoes]))):
        return _SEVERAL
    if escape := json_text.lost_backslash(answer.text):
        meant = "write each backslash twice, or as \\u00XX if you do mean a control character"
        return Misfit(f"JSON reads the start of {escape} as a control character: {meant}")
    problems: list[str] = []
    value = _as_declared(checker, [checker.schema], json_text.parse(answer.text), (), problems)
    if problems:
        return Misfit(one_line("; ".join(problems)))
    return Data.of(answer.text if checker.problems(value) else json_text.to_text(value))


def read_last(checker: Checker, reply: str) -> Data | Misfit:
    found = sorted(json_text.candidates(reply), key=lambda each: each.standing is Standing.PLAIN)
    for each in reversed(found):
        if isinstance(fit(checker, each.text), Data):
            return Data.of(each.text)
    return read(checker, reply)


def read_arguments(checker: Checker, text: str) -> Data | Misfit:
    """Models send null for what they mean to leave out, and a list or an object as a string of JSON."""
    try:
        text = json_text.to_text(_as_meant(checker, [checker.schema], json_text.parse(text)))
    except (ValueError, RecursionError) as error:
        return Misfit(one_line(f"it is not valid JSON: {error}"))
    return verdict if isinstance(verdict := fit(checker, text), Misfit) else Data.of(text)


def _as_meant(checker: Checker, schemas: Sequence[object], value: Any) -> Any:
    nodes = checker.applying(schemas)
    if isinstance(value, str) and "string" not in (types := _types(nodes)) and types & {"array", "object"}:
        with suppress(ValueError):
            value = json_text.parse(value)
    if isinstance(value, list):
        return [_as_meant(checker, [_item_schema(node, at) for node in nodes], item) for at, item in enumerate(value)]
    if not (isinstance(value, dict) and nodes):
        return value
    required = _required(nodes)
    members = {name: [_member_schema(node, name) for node in nodes] for name in value}
    return {
        name: _as_meant(checker, members[name], member)
        for name, member in value.items()
        if member is not None or name in required or "null" in _types(checker.applying(members[name]))
    }


def _types(nodes: Sequence[Node]) -> set[str]:
    named = (node.get("type", []) for node in nodes)
    return {kind for kinds in named for kind in ([kinds] if isinstance(kinds, str) else kinds)}


def _required(nodes: Sequence[Node]) -> set[str]:
    return {name for node in nodes if isinstance(node.get("required"), list) for name in node["required"]}


def _is_the_schema(checker: Checker, text: str) -> bool:
    """Models that repeat a schema often leave some of it out."""
    try:
        value, schema = json_text.parse(text), checker.schema
    except ValueError:
        return False
    if not (value and isinstance(value, dict)):
        return False
    has_a_part = any(value.get(name) == schema.get(name) != {} for name in ("properties", "$defs") if name in schema)
    is_a_part = not value.keys() <= checker.names and all(schema.get(name) == part for name, part in value.items())
    return value == schema or has_a_part or is_a_part


def _is_rival(checker: Checker, other: Candidate, answer: Candidate, verdict: Data | Misfit) -> bool:
    """Whether the model may have meant `other`. A footnote is no rival, nor is JSON that is about something else."""
    if other.standing is Standing.IN_A_SENTENCE:
        return isinstance(verdict, Data) and not (other.text.startswith("[") and "," not in other.text)
    names = {name.casefold() for name in checker.names}
    if isinstance(verdict, Data) or not names or not names.isdisjoint(_ANY_NAME.findall(other.text.casefold())):
        return True
    return other.start > answer.start and other.text[0] == answer.text[0]


def _as_declared(
    checker: Checker, schemas: Sequence[object], value: Any, path: tuple[str | int, ...], problems: list[str]
) -> Any:
    """`value`, with a number as a string where a float would round it and the schema takes one, as for a Decimal.

    An object that lacks a property, and has one that the schema does not know, may have it under the wrong name or at
    the wrong level. That goes into `problems`.
    """
    if not isinstance(value, dict | list | Decimal):
        return value
    nodes = checker.applying(schemas)
    if isinstance(value, Decimal):
        return str(value) if "string" in _types(nodes) else value
    if isinstance(value, list):
        return [
            _as_declared(checker, [_item_schema(node, at) for node in nodes], item, (*path, at), problems)
            for at, item in enumerate(value)
        ]
    known = dict.fromkeys(name for node in nodes for name in node.get("properties", ()))
    is_open = any(node.get(keyword, False) is not False for node in nodes for keyword in _OPEN)
    required = _required(nodes)
    unknown = [name for name in value if name not in known and name not in required]
    if unknown and not is_open and len(problems) < 5 and (absent := [name for name in known if name not in value]):
        lacks = one_line(", ".join(absent), 200)
        problems.append(
            f"at {path_of(path)}: the schema has no property {quoted(unknown[0])}, and you left out {lacks}"
        )
    return {
        name: _as_declared(checker, [_member_schema(node, name) for node in nodes], member, (*path, name), problems)
        for name, member in value.items()
    }


def _member_schema(node: Node, name: str) -> object:
    return node.get("properties", {}).get(name, node.get("additionalProperties"))


def _item_schema(node: Node, at: int) -> object:
    first, rest = node.get("prefixItems", []), node.get("items")
    if isinstance(rest, list):  # before 2020-12
        first, rest = rest, node.get("additionalItems")
    return first[at] if at < len(first) else rest
