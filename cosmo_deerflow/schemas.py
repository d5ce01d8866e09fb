"""Checks JSON Schemas, and answers and arguments against them, without ever stalling the event loop.

A schema is a caller's program: a pattern can backtrack for years, and `re` holds the GIL meanwhile. So a
check runs here only while each step is known to be short. Otherwise this module runs as a process, which
ends itself when its time is up.
"""

import asyncio
import faulthandler
import graphlib
import json
import math
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from functools import cache, lru_cache
from typing import Literal
from weakref import WeakValueDictionary

from jsonschema import Draft3Validator, Draft202012Validator, FormatChecker, ValidationError, validators
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from pydantic import JsonValue
from pydantic_core import SchemaError, SchemaValidator, core_schema
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from cosmo_deerflow.errors import BadInput, one_line, quoted
from cosmo_deerflow.model.json_text import Standing, candidates, parse
from cosmo_deerflow.model.requests import Schema
from cosmo_deerflow.model.results import Data

MAX_SCHEMA_BYTES = 64 * 1024
MAX_SCHEMA_DEPTH = 64  # of objects and arrays
CHECK_S, CHECK_S_PER_MB = 3.0, 10.0

_SMALL_SCHEMA, _SMALL_TEXT, _SMALL_MATCH, _IN_PROCESS_S = 4096, 32_768, 2_000_000, 0.02
# Keywords of which one step can take long. A nested `$schema` switches to a validator without our clock.
_UNBOUNDED = re.compile(r'"(?:patternProperties|unevaluatedProperties|unevaluatedItems|\$schema)":')
_REFS = ("$ref", "$dynamicRef", "$recursiveRef")
_SAME_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_PROBLEMS_TOLD = 5
_workers = ThreadPoolExecutor(8, "schema")
_WORKERS_OF_A_SCHEMA = 2  # so that many jobs with one slow schema leave room for others
_shares = WeakValueDictionary[tuple[object, str], asyncio.Semaphore]()
_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


@dataclass(frozen=True, slots=True)
class Misfit:
    """Why a value does not fit a schema, in one line that a model can act on."""

    problem: str


async def check_schema(schema: Schema, name: str = "output_schema") -> None:
    """Raises BadInput, which calls the schema `name`, unless values can be checked against it."""
    try:
        if _is_too_deep(schema):
            raise BadInput(f"{name} is nested more than {MAX_SCHEMA_DEPTH} deep.")
        size = len(json.dumps(schema, allow_nan=False, ensure_ascii=False, separators=(",", ":")).encode())
    except (TypeError, ValueError) as error:
        raise BadInput(f"{name} is not JSON: {error}") from None
    if size > MAX_SCHEMA_BYTES:
        raise BadInput(f"{name} is too large: {size} bytes, and the limit is {MAX_SCHEMA_BYTES}.")
    if size <= _SMALL_SCHEMA:
        verdict = await asyncio.to_thread(_check, schema)
    else:
        verdict = await _in_a_process("check", schema, "")
    if isinstance(verdict, Misfit):
        raise BadInput(f"{name} cannot be used: {verdict.problem}")


def instruction(schema: Schema) -> str:
    """What a prompt gains, so that its answer fits `schema`."""
    return _escaped(
        "Give your final answer as one JSON value that fits the JSON Schema below, in the message itself and with "
        "no other text. Write the value, not the schema. Put any citations inside its strings.\n"
        + json.dumps(schema, ensure_ascii=False)
    )


def repair_prompt(schema: Schema, misfit: Misfit) -> str:
    """The next prompt on a thread whose answer did not fit."""
    return (
        f"Your last answer could not be used: {_escaped(misfit.problem)}\n"
        f"Correct it from what you already have, and give it again in full. {instruction(schema)}"
    )


async def read_data(schema: Schema, text: str) -> Data | Misfit:
    """The last whole JSON value in `text` that fits `schema`, which `check_schema` has passed."""
    if len(text) <= _SMALL_TEXT and not _UNBOUNDED.search(json.dumps(_body(schema))):
        token = _deadline.set(time.thread_time() + _IN_PROCESS_S)
        try:
            with suppress(_MayTakeLong):
                return _read(schema, text)
        finally:
            _deadline.reset(token)
    return await _in_a_process("read", schema, text)


async def misfit_of(schema: Schema, value: JsonValue) -> Misfit | None:
    """Why `value` does not fit `schema`, if it does not."""
    verdict = await read_data(schema, json.dumps(value))
    return verdict if isinstance(verdict, Misfit) else None


def _escaped(text: str) -> str:
    """`text` with JSON's escape for the at sign, so that no word of a schema reads as a mention."""
    return text.replace("@", "\\u0040")


def _is_too_deep(value: object, depth: int = 1) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return depth > MAX_SCHEMA_DEPTH or any(_is_too_deep(each, depth + 1) for each in inner)


def _body(schema: Schema) -> Schema:
    return {keyword: value for keyword, value in schema.items() if keyword != "$schema"}


def _dialect(schema: Schema) -> type[Validator]:
    named = {"$schema": str(schema.get("$schema"))}
    return validators.validator_for(named, default=Draft202012Validator)


def _check(schema: Schema) -> Data | Misfit:
    try:
        problem = next(_schema_problems(schema), None)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:  # what the metaschemas let through
        problem = f"it is malformed ({error})"
    return Misfit(one_line(problem, 400)) if problem else Data(None)


def _schema_problems(schema: Schema) -> Iterator[str]:
    dialect = _dialect(schema)
    if dialect is Draft3Validator:
        yield "draft 3 is not supported"
    meta = dialect(dialect.META_SCHEMA, registry=Registry())
    if error := best_match(meta.iter_errors(schema)):
        yield _told(error)
    specification = specification_with(dialect.META_SCHEMA["$schema"])
    root = specification.create_resource(schema)
    inside = [(root, Registry().with_resource(root.id() or "", root).crawl().resolver(root.id() or ""))]
    referred = inside[:0]
    same_value: dict[int, list[int]] = {}  # for each subschema, those that it applies to the very same value
    while inside or referred:
        is_unchecked = not inside  # a $ref may lead to a place that the metaschema took for plain data
        resource, resolver = (inside or referred).pop()
        node = resource.contents
        if isinstance(node, bool) or id(node) in same_value:
            continue
        if is_unchecked and not meta.is_valid(node):
            yield "a $ref leads to something that is not a schema"
        edges = same_value[id(node)] = [id(each) for each in _applied_in_place(node)]
        inside += [(each, resolver.in_subresource(each)) for each in resource.subresources()]
        for ref in (node[keyword] for keyword in _REFS if keyword in node):
            try:
                target = resolver.lookup(ref)
            except (Unresolvable, ValueError, TypeError):
                yield f"$ref {quoted(ref)} is not within the schema, and none is ever fetched"
                return
            edges.append(id(target.contents))
            referred.append((specification.create_resource(target.contents), target.resolver))
        try:
            for pattern in node.get("patternProperties", ()):
                re.compile(pattern)
            if (pattern := node.get("pattern")) and not _linear_matcher(pattern):
                re.compile(pattern)
        except (re.error, OverflowError) as error:
            yield f"the pattern {quoted(pattern)} is not a regular expression ({error})"
    try:
        graphlib.TopologicalSorter(same_value).prepare()
    except graphlib.CycleError:
        yield "a $ref leads back to itself without going into a property or an item, so it would loop for ever"


def _applied_in_place(node: Schema) -> Iterator[JsonValue]:
    for keyword, value in node.items():
        if keyword in _SAME_VALUE:
            yield from value if isinstance(value, list) else [value]
        elif keyword in ("dependentSchemas", "dependencies") and isinstance(value, dict):
            yield from value.values()


def _read(schema: Schema, text: str) -> Data | Misfit:
    found = candidates(text)
    if not found:
        return Misfit("it holds no JSON value")
    if found[-1].standing is Standing.CUT:
        return Misfit("its JSON stops before the closing bracket")
    validator = _clocked(_dialect(schema))(_body(schema), registry=Registry(), format_checker=_formats)
    verdicts: dict[str, Data | Misfit] = {}
    for each in reversed(found):
        if each.text not in verdicts:
            verdict = verdicts[each.text] = _judge(validator, each.text)
            if isinstance(verdict, Data) and each.standing is Standing.PLAIN:
                return verdict
    fitting = [verdict for verdict in verdicts.values() if isinstance(verdict, Data)]
    if len(fitting) > 1:
        return Misfit("its sentences hold several values, and it is not clear which is the answer")
    return fitting[0] if fitting else verdicts[max(verdicts, key=len)]


def _judge(validator: Validator, text: str) -> Data | Misfit:
    _require_short()
    try:
        value = parse(text)
    except ValueError as error:
        return Misfit(one_line(f"it is not valid JSON: {error}"))
    try:
        errors = zip(range(_PROBLEMS_TOLD), validator.iter_errors(value), strict=False)
        problems = [_told(best_match([error]) or error) for _, error in errors]
    except (RecursionError, OverflowError):
        return Misfit("it is nested too deeply, or has too large a number, to be checked")
    return Misfit(one_line("; ".join(problems))) if problems else Data(value)


def _told(error: ValidationError) -> str:
    """Where and why. jsonschema begins with the whole value, which could crowd out the reason."""
    why = error.message.replace(repr(error.instance), quoted(error.instance), 1)
    return f"at {one_line(error.json_path, 100)}: {one_line(why, 250)}"


_formats = FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
_formats.checks("date-time", ValueError)(lambda text: not isinstance(text, str) or bool(datetime.fromisoformat(text)))


class _MayTakeLong(Exception):
    """The check must move to a process."""


def _require_short(is_short: bool = True) -> None:
    deadline = _deadline.get()
    if deadline < math.inf and (not is_short or time.thread_time() > deadline):
        raise _MayTakeLong


@lru_cache(64)
def _linear_matcher(pattern: str) -> SchemaValidator | None:
    """pydantic's engine never backtracks. It has no look-around and no back-references."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))
    except SchemaError:
        return None


def _pattern(validator: Validator, pattern: str, value: JsonValue, schema: Schema) -> Iterator[ValidationError]:
    if isinstance(value, str):
        repeats = math.prod(int(count) or 1 for count in re.findall(r"(\d{1,9})[,\s]*+\}", pattern))
        _require_short(len(pattern) * repeats * (len(value) + 100) <= _SMALL_MATCH)
        matcher = _linear_matcher(pattern)
        _require_short(matcher is not None)
        if not (matcher.isinstance_python(value) if matcher else re.search(pattern, value)):
            yield ValidationError(f"{value!r} does not match {pattern!r}")


_Keyword = Callable[..., Iterator[ValidationError] | None]


@cache
def _clocked(dialect: type[Validator]) -> type[Validator]:
    """`dialect`, looking at the clock before each keyword."""

    def clocked(name: str, keyword: _Keyword) -> _Keyword:
        def step(validator: Validator, rule: JsonValue, value: JsonValue, schema: Schema) -> Iterator[ValidationError]:
            _require_short(name != "uniqueItems" or len(repr(value)) < 1000)  # it compares every pair
            yield from keyword(validator, rule, value, schema) or ()

        return step

    keywords: dict[str, _Keyword] = {**dialect.VALIDATORS, "pattern": _pattern}
    extend: Callable[..., type[Validator]] = validators.extend
    return extend(dialect, {name: clocked(name, keyword) for name, keyword in keywords.items()})


async def _in_a_process(job: Literal["check", "read"], schema: Schema, text: str) -> Data | Misfit:
    limit_s = CHECK_S + CHECK_S_PER_MB * len(text) / 1e6

    def run() -> Data | Misfit:
        order = json.dumps([job, schema, text, limit_s]).encode()
        done = subprocess.run([sys.executable, "-P", "-m", __name__], input=order, capture_output=True)
        if done.returncode == 0:
            problem, value = json.loads(done.stdout)
            return Misfit(problem) if problem else Data(value)
        if done.stderr.startswith(b"Timeout"):
            return Misfit(f"checking it took more than {limit_s:.0f} s: a pattern or the schema is too slow")
        return Misfit(one_line("checking it failed: " + done.stderr.decode(errors="replace").strip().split("\n")[-1]))

    loop = asyncio.get_running_loop()
    async with _shares.setdefault((loop, json.dumps(schema)), asyncio.Semaphore(_WORKERS_OF_A_SCHEMA)):
        return await loop.run_in_executor(_workers, run)


def _work() -> None:
    job, schema, text, limit_s = json.load(sys.stdin)
    faulthandler.dump_traceback_later(limit_s, exit=True)  # its watchdog needs no GIL
    verdict = _check(schema) if job == "check" else _read(schema, text)
    json.dump([verdict.problem, None] if isinstance(verdict, Misfit) else [None, verdict.value], sys.stdout)


if __name__ == "__main__":
    _work()
