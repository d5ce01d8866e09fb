"""Checks JSON Schemas, and answers and arguments against them, without ever stalling the event loop.

A schema is a caller's program: checking a value can take years, and the library holds the GIL meanwhile. So a check
runs here only if it is known to be short. Otherwise it gets a process, which ends when its CPU time is up.
"""

import asyncio
import importlib
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Literal
from weakref import WeakValueDictionary

from pydantic import JsonValue

from cosmo_deerflow.errors import BadInput, one_line
from cosmo_deerflow.model.requests import Schema
from cosmo_deerflow.model.results import Data, Misfit

MAX_SCHEMA_BYTES = 64 * 1024
MAX_SCHEMA_DEPTH = 64  # of objects and arrays
CHECK_S, CHECK_S_PER_MB = 3.0, 10.0  # of CPU time
Task = Literal["check", "read", "read_last", "read_arguments"]

_INSTRUCTION = (
    "Give your final answer as one JSON value that fits the JSON Schema below, in the message itself and with "
    "no other text. Write the value, not the schema. Put any citations inside its strings.\n"
)
_WITH_EVIDENCE = (
    'Give your final answer as one JSON object, in the message itself and with no other text: {"data": VALUE, '
    '"evidence": [{"field": POINTER, "source": SOURCE, "quote": QUOTE}]}. Every field of VALUE that is not null needs '
    "an entry. POINTER is a JSON Pointer into VALUE, such as /staff or /sites/0, and may name a whole object or list. "
    "SOURCE is the URL of a page or of a search result, the name of an attached file, or the name of a bus_ tool. "
    "QUOTE is one unbroken passage, copied word for word from what a tool returned from that source, and holds every "
    "number of the field. Quotes are checked. Your own notes and a subagent's summary are no source, so have subagents "
    "report exact quotes with their sources. VALUE fits the JSON Schema below; write the value, not the schema.\n"
)
_WORKER = f"{__name__}.worker"
_workers = ThreadPoolExecutor(8, "schema")
_WORKERS_OF_A_SCHEMA = 2  # so that many jobs with one slow schema leave room for others
_shares = WeakValueDictionary[tuple[object, str], asyncio.Semaphore]()
# What providers' APIs put around a schema.
_WRAPPING = frozenset({"type", "name", "description", "strict"})
_WRAPPED = frozenset({"response_format", "json_schema", "schema", "function", "parameters", "input_schema"})


class MayTakeLong(Exception):
    """The check must move to a process."""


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
    if isinstance(verdict := await _do("check", schema, ""), Misfit):
        raise BadInput(f"{name} cannot be used: {verdict.problem}")


async def read_data(schema: Schema, answer: str) -> Data | Misfit:
    """The value that a model gives as its `answer`, if that leaves no doubt. `check_schema` has passed `schema`."""
    return await _do("read", schema, answer)


async def read_last(schema: Schema, answer: str) -> Data | Misfit:
    """The last value that has the schema's shape. It is the data of a job that 0.2.0 completed."""
    return await _do("read_last", schema, answer)


async def read_arguments(schema: Schema, arguments: JsonValue) -> Data | Misfit:
    """A model's arguments for a tool, as it meant them."""
    return await _do("read_arguments", schema, json.dumps(arguments))


def unwrapped(schema: Schema) -> Schema:
    """The schema inside a wrapper such as OpenAI's `{"name", "strict", "schema"}`, or else `schema` itself."""
    others = [name for name in schema if name not in _WRAPPING]
    if len(others) == 1 and others[0] in _WRAPPED and isinstance(inner := schema[others[0]], dict):
        return unwrapped(inner)
    return schema


def canonical(schema: JsonValue) -> JsonValue:
    """`schema` with the lists sorted whose order means nothing, as they may have come from a set."""
    if isinstance(schema, list):
        return list(map(canonical, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        name: sorted(value, key=lambda member: json.dumps(member, sort_keys=True))
        if name in ("enum", "required", "type") and isinstance(value, list)
        else canonical(value)
        for name, value in schema.items()
    }


def instruction(schema: Schema, *, with_evidence: bool = False) -> str:
    """What a prompt gains, so that its answer fits `schema`."""
    return _escaped(
        (_WITH_EVIDENCE if with_evidence else _INSTRUCTION) + json.dumps(unwrapped(schema), ensure_ascii=False)
    )


def without_instruction(prompt: str) -> str:
    return prompt.rsplit(f"\n\n{_INSTRUCTION}", 1)[0].rsplit(f"\n\n{_WITH_EVIDENCE}", 1)[0]


def correction(problem: str, which: str = "Your last answer") -> str:
    """The next prompt on a thread whose answer was refused. The `instruction` is to follow it."""
    return _escaped(
        f"{which} could not be used: {problem}\nCorrect it from what you already have, and give it again in full."
    )


def _escaped(text: str) -> str:
    """`text` with JSON's escape for the at sign, so that no word of a schema reads as a mention."""
    return text.replace("@", "\\u0040")


def _is_too_deep(value: object, depth: int = 1) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return depth > MAX_SCHEMA_DEPTH or any(_is_too_deep(each, depth + 1) for each in inner)


async def _do(task: Task, schema: Schema, text: str) -> Data | Misfit:
    encoded = json.dumps(unwrapped(schema))
    if _WORKER not in sys.modules:  # late, since the library takes 15 MiB
        await asyncio.to_thread(importlib.import_module, _WORKER)
    from cosmo_deerflow.schemas import worker

    with suppress(MayTakeLong):
        return worker.do(task, encoded, text, briefly=True)
    loop = asyncio.get_running_loop()
    async with _shares.setdefault((loop, encoded), asyncio.Semaphore(_WORKERS_OF_A_SCHEMA)):
        return await loop.run_in_executor(_workers, _in_a_process, task, encoded, text)


def _in_a_process(task: Task, schema: str, text: str) -> Data | Misfit:
    limit_s = CHECK_S + CHECK_S_PER_MB * len(text) / 1e6
    order = json.dumps([task, schema, text, limit_s]).encode()
    done = subprocess.run([sys.executable, "-P", "-m", _WORKER], input=order, capture_output=True)
    if done.returncode == 0:
        problem, value, exact = json.loads(done.stdout)
        return Misfit(problem) if problem else Data(value, exact)
    if done.returncode == -signal.SIGPROF:
        return Misfit(f"checking it took more than {limit_s:.0f} s of CPU time: a pattern or the schema is too slow")
    return Misfit(one_line("checking it failed: " + done.stderr.decode(errors="replace").strip().split("\n")[-1]))
