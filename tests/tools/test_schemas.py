import asyncio
import json
import subprocess
import sys
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from cosmo_deerflow import schemas
from cosmo_deerflow.errors import BadInput
from cosmo_deerflow.model.json_text import candidates
from cosmo_deerflow.model.results import Data
from cosmo_deerflow.schemas import Misfit, check_schema, correction, instruction, read_arguments, read_data, worker

NAMED = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
NUMBERS = {"type": "array", "items": {"type": "integer"}}
OPTIONAL = {"type": "object", "properties": {"name": {"type": "string"}, "staff": {"type": "integer"}}}
EXAMPLE = 'For example {"name": "x", "staff": 0}. Mine:\n'
ACME = {"name": "Acme"}


async def misfit_of(schema, value):
    return verdict if isinstance(verdict := await read_arguments(schema, value), Misfit) else None


class Unit(BaseModel):
    name: str
    parts: list["Unit"] = []
    parent: "Unit | None" = None


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (NAMED, '\ufeff{"name": "Acme"}\r\n', ACME),
        (NAMED, 'Here:\r\n```JSON\r\n{"name": "Acme"}\r\n```\r\nDone [1].', ACME),
        (NAMED, '```json {"name": "Acme"}```', ACME),
        (NAMED, 'In [0, 1) of {x}, "so [citation:A [2]](http://a/b): {"name": "Acme"} (see [3]) :-[', None),
        (NAMED, 'In [0, 1) of {x}, "so [citation:A [2]](http://a/b): {"name": "Acme"} (see [3]).', ACME),
        (NAMED, 'Draft {"name": "A"}, final {"name": "Acme"}, not {"nom": 1}.', None),
        (NAMED, '```\n{"name": "A\n```\nAgain:\n```\n{"name": "Acme"}\n```', None),
        (NAMED, '{"name": "a } ``` \\" ["}', {"name": 'a } ``` " ['}),
        (NAMED, '{"name": "two\nlines"}', {"name": "two\nlines"}),
        (NAMED, '{"company": {"name": "Acme"}}', None),
        (NAMED, '[{"name": "Acme"}, {"name": "B', None),
        (NAMED, '[{"name": "Acme"},]', None),
        (NAMED, '{company: {"name": "Acme"}}', None),
        (NAMED, '"company": {"name": "Acme"}', None),
        (NAMED, 'Like {"name": "example"}:\n{"name": "Ac', None),
        (NAMED, '{"name": "Acme", "n": NaN}', None),
        (NAMED, '{"name": "Acme", "n": 1e999}', None),
        (NAMED, '{"name": "\\ud800"}', None),
        (NUMBERS, "The primes are [2, 3], as in [1] and [4](http://a).", [2, 3]),
        (NUMBERS, "[2, 3]\n\n[1] http://a", [2, 3]),
        (NUMBERS, "```\n[]\n```\nSources: [1]", []),
        (NUMBERS, '["two"]\nSources: [1]', None),
        (NUMBERS, "I found nothing [1].", None),
        ({"type": "integer"}, "The answer is 42 (as of 2024) [1].", 42),
        ({"type": "integer"}, "It is 4 million.", None),
        ({"type": "integer"}, "It is 4,000.", None),
        ({"type": "integer"}, "One is 4, and the other is 5.", None),
        ({"type": "boolean"}, "Verdict: **false**.", False),
        ({"type": "string"}, '"a [1] {\\"b\\": 2}"', 'a [1] {"b": 2}'),
        ({"type": "string", "format": "date"}, '"March 2020"', None),
        (OPTIONAL, EXAMPLE + '{"name": "Acme", "staff": 12,}', None),
        (OPTIONAL, EXAMPLE + '{"name": "Acme", "staff": "twelve"}', None),
        (OPTIONAL, EXAMPLE + "{'name': 'Acme', 'staff': 12}", None),
        (OPTIONAL, EXAMPLE + "{“name”: “Acme”}", None),
        (OPTIONAL, EXAMPLE + '[{"name": "Acme", "staff": 12}]', None),
        (OPTIONAL, EXAMPLE + '"name": "Acme", "staff": 12}', None),
        (OPTIONAL, '{name: "Acme"}, in the form {"name": "x"}', None),
        (OPTIONAL, '{"name": "Acme"}\n{"name": "Beta"}', None),
        (OPTIONAL, '{"name": "Acme"}, "staff": 12}', None),
        (OPTIONAL, '{"name": "Acme", "name": "Beta"}', None),
        (OPTIONAL, '{"company": {"name": "Acme", "staff": 12}}', None),
        (OPTIONAL, '{"name": "Acme", "employees": 12}', None),
        ({"items": {"anyOf": [OPTIONAL, {"type": "null"}]}}, '[{"Name": "Acme"}]', None),
        (OPTIONAL, json.dumps(OPTIONAL), None),
        (OPTIONAL, '{"type": "object", "properties": {"name": "Acme", "staff": 12}}', None),
        ({"type": "object", "title": "Facts"}, '{"type": "object"}', None),
        ({"type": "integer"}, "Such as:\n0\nThe answer is 42.", None),
        (OPTIONAL, f'For {json.dumps(OPTIONAL)}:\n{{"name": "Acme"}}', ACME),
        (OPTIONAL, '{"name": "Acme"}\nOnce more:\n{ "name":"Acme" }', ACME),
        (NAMED, 'I searched for {"query": "acme"}.\n**Name**: Acme\n{"name": "Acme"}\nTags: ["a"]', ACME),
        (NAMED, '{"name": "Acme", "note": "more"}', ACME | {"note": "more"}),
        (OPTIONAL | {"additionalProperties": True}, '{"ceo": "Wile"}', {"ceo": "Wile"}),
        (OPTIONAL, "{}", {}),
        (NAMED, r'{"name": "$\frac{a}{b}$"}', None),
        (NAMED, r'{"name": "3 \times 4"}', None),
        (NAMED, r'{"name": "$\rho$"}', None),
        (NAMED, r'{"name": "$a \ne b$"}', None),
        (NAMED, r'{"name": "\bword\b"}', None),
        (NAMED, r'{"name": "C:\temp"}', None),
        (NAMED, r'{"name": "$\\frac{a}{b}$ in C:\\temp"}', {"name": r"$\frac{a}{b}$ in C:\temp"}),
        (NAMED, r'{"name": "$5\r\nnot $6\ne.g.\tto A:\nnow"}', {"name": "$5\r\nnot $6\ne.g.\tto A:\nnow"}),
        ({"multipleOf": 0.01}, "19.99", 19.99),
        ({"multipleOf": 0.01}, "19.995", None),
        ({}, "1e-999", None),
        ({"format": "date-time"}, '"2026-03-01T09:30:00"', None),
        ({"format": "date-time"}, '"2026-03-01t09:30:00z"', "2026-03-01t09:30:00z"),
        ({"format": "uri"}, '"acme dot com"', None),
        ({"pattern": r"^\d+$"}, '"\u0663"', None),
        ({"pattern": "^a$"}, r'"a\n"', None),
        ({"name": "Company", "strict": True, "schema": NAMED}, '{"name": 5}', None),
        ({"type": "json_schema", "json_schema": {"name": "Company", "schema": NAMED}}, '{"name": "Acme"}', ACME),
        ({}, "[" * 101 + "]" * 101, None),
    ],
)
async def test_the_answers_own_value_is_found_and_never_a_part_of_one(schema, text, value):
    found = await read_data(schema, text)
    assert isinstance(found, Misfit) if value is None else found == Data(value)


@pytest.mark.parametrize("digits", ["1234567890123456.78", "1234567890123456.75", "0.1000000000000000055"])
async def test_a_number_keeps_every_digit(digits):
    assert await read_data({"items": {"type": "number"}}, f"[{digits}]") == Data([float(digits)], f"[{digits}]")
    assert await read_data({"items": {"type": ["number", "string"]}}, f"[{digits}, 1.5]") == Data([digits, 1.5])


def test_the_limit_is_cpu_time_so_a_check_that_gets_none_is_not_ended():
    order = json.dumps(["read_arguments", json.dumps(NUMBERS), json.dumps([1] * 50_000), 0.5])
    command = [sys.executable, "-m", "cosmo_deerflow.schemas.worker"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        process.stdin.write(order)
        process.stdin.close()
        begun = process.stdout.read(1)  # it now waits for room in the pipe, with its timer set
        time.sleep(0.7)
        assert json.loads(begun + process.stdout.read())[:2] == [None, [1] * 50_000]


async def test_null_is_a_value():
    assert await read_data({"type": "null"}, "null") == Data(None)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(VALUES, st.sampled_from(["%s", "See [1]:\n```json\n%s\n```\nBye {you}."]), st.sampled_from([None, 2]))
def test_any_value_is_found_whole(value, frame, indent):
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    assert [each.text for each in candidates(frame % text)] == [text]


@pytest.mark.parametrize("piece", ["[", "{ ", ': "', "[1,", "[citation:", "[x", "\n ", " ", '\\"', ":*"])
def test_a_long_run_of_one_piece_is_no_value(piece):
    assert len(candidates("x" + piece * 50_000 + "x")) <= 1


async def test_a_misfit_says_where_and_why_however_long_the_value():
    misfit = await misfit_of(NAMED, {"name": ["x" * 5000]})
    assert misfit.problem.startswith('at $.name: ["xx') and misfit.problem.endswith('is not of type "string"')


async def test_a_recursive_pydantic_model_works():
    schema = Unit.model_json_schema()
    await check_schema(schema)
    assert await misfit_of(schema, {"name": "a", "parts": [{"name": "b"}]}) is None
    assert await misfit_of(schema, {"name": "a", "parts": [{}]}) == Misfit(
        'at $.parts[0]: "name" is a required property'
    )


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "objekt"}, r"at \$.type"),
        ({"description": "x" * 70_000}, "too large"),
        (nested(70), "nested more than 64"),
        ({"const": float("nan")}, "not JSON"),
        ({"properties": {"a": {"$ref": "http://127.0.0.1:1/a.json"}}}, "ever fetched"),
        ({"$id": "http://127.0.0.1:1/", "$ref": "a.json"}, "ever fetched"),
        ({"$ref": "#/$defs/gone"}, "not within"),
        ({"$ref": "#/const", "const": {"$ref": "file:///a"}}, "ever fetched"),
        ({"$ref": "#/const", "const": {"type": 5}}, "not a schema"),
        ({"$ref": "#"}, "loop"),
        ({"$defs": {"a": {"anyOf": [{"$ref": "#/$defs/b"}]}, "b": {"not": {"$ref": "#/$defs/a"}}}}, "loop"),
        ({"$schema": "https://example.com/mine", "type": "object"}, "none of drafts"),
        ({"items": {"$schema": "http://json-schema.org/draft-03/schema#"}}, "none of drafts"),
        ({"name": "string", "staff": "integer"}, "checks nothing"),
        ({"name": "Company", "schema": {"type": "objekt"}}, r"at \$.type"),
        ({"pattern": "("}, "regular expression"),
        ({"patternProperties": {"(": {}}}, "regular expression"),
        ({"description": "x" * 5000, "required": 1}, r"at \$.required"),
    ],
)
async def test_a_bad_schema_is_refused_with_its_cause(schema, cause):
    with pytest.raises(BadInput, match=cause):
        await check_schema(schema)


async def test_the_deepest_schema_and_an_older_draft_are_taken():
    await check_schema(nested(63))
    older = {"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"$ref": "#"}], "type": "array"}
    await check_schema(older)
    assert await misfit_of(older, [[], 1]) is None
    assert await misfit_of(older, [1])


async def test_a_pattern_that_would_backtrack_gets_a_true_verdict():
    assert "does not match" in (await misfit_of({"pattern": "^(a+)+$"}, "a" * 60 + "!")).problem


DOUBLING = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
SLOW = {"not": {"contains": {"pattern": r"^(?=a)(a+)+\1$"}}}, ["a" * 16 + "!"] * 3000


async def test_a_slow_check_is_ended_and_others_go_on_meanwhile(monkeypatch):
    monkeypatch.setattr(schemas, "CHECK_S", 0.2)
    monkeypatch.setattr(schemas, "CHECK_S_PER_MB", 0)
    slow = asyncio.create_task(misfit_of(*SLOW))
    await asyncio.sleep(0)
    assert await misfit_of(NAMED, ACME) is None and not slow.done()
    assert "too slow" in (await slow).problem


@pytest.mark.slow
async def test_many_checks_of_one_slow_schema_leave_a_process_for_another():
    slow = [asyncio.create_task(misfit_of(*SLOW)) for _ in range(40)]
    await asyncio.sleep(0)
    assert await misfit_of({"pattern": "^(?=a)"}, "a") is None
    assert sum(check.cancel() for check in slow) > 32


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"$ref": "#/$defs/0", "$defs": DOUBLING | {"40": {}}}, 1),
        ({"allOf": [{"items": {"$ref": "#"}}] * 2}, json.loads("[" * 40 + "]" * 40)),
        ({"patternProperties": {"^(a+)+$": {}}}, {"a" * 60 + "!": 1}),
    ],
)
def test_a_check_that_might_take_long_is_never_begun_in_the_host(schema, value):
    with pytest.raises(schemas.MayTakeLong):
        worker.do("read_arguments", json.dumps(schema), json.dumps(value), briefly=True)


async def test_a_long_answer_is_checked_too():
    value = {"name": "é" * 50_000}
    assert await read_data(NAMED, f"Here: {json.dumps(value)}") == Data(value)


def test_prompts_hold_the_schema_and_no_at_sign():
    schema = {"properties": {"@id": {"pattern": "\\@"}}}
    assert json.loads(instruction(schema).splitlines()[-1]) == schema
    assert "@" not in correction("'@id' is missing")
