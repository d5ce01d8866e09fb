"""Stored records: `run-v1.jsonl` stands for users' files, so it must never be changed to suit the code."""

import io
import json
from pathlib import Path
from typing import get_args

import pytest
from jsonschema import Draft202012Validator
from langchain_core.messages import AIMessageChunk, RemoveMessage
from tinkerfin_native_stream import NativeStreamPart, RuntimeInterruptEnvelope

from cosmo_deerflow.cli.terminal import records
from cosmo_deerflow.cli.terminal.jsonl import MAX_LINE_BYTES, read_records, record_line
from cosmo_deerflow.errors import BadInput
from tests.client.running import on_terminal, piped

FIXTURE = Path(__file__).with_name("run-v1.jsonl")
DATA = FIXTURE.read_bytes()
LINES = DATA.splitlines(keepends=True)


def read(data):
    return list(read_records(io.BytesIO(data), "run.jsonl"))


def test_a_version_1_file_holds_every_record_type_and_is_written_back_as_it_was():
    run = read(DATA)
    assert set(map(type, run)) == set(get_args(records.Record))
    assert b"".join(map(record_line, run)) == DATA


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"\xef\xbb\xbf" + DATA, id="BOM"),
        pytest.param(DATA.replace(b"\n", b"\r\n"), id="CRLF"),
        pytest.param(b"\n" + DATA.replace(b"\n", b"\n \n"), id="blank lines"),
        pytest.param(DATA.rstrip(), id="no last newline"),
        pytest.param(DATA.replace(b"\\u2028", "\u2028".encode()), id="bare U+2028"),
        pytest.param(DATA.replace(b'"seq"', b'"later":1,"seq"'), id="fields of a later release"),
    ],
)
def test_a_file_saved_another_way_reads_the_same(data):
    assert read(data) == read(DATA)


@pytest.mark.parametrize(
    ("data", "line", "problem"),
    [
        (b"", 1, "no records"),
        (b"".join(LINES[:5]), 5, "cut short"),
        (DATA[:-20], 24, "cut short"),
        (b"".join(LINES[:3] + LINES[4:]), 4, "a line is missing"),
        (b"".join(LINES[1:]), 1, "must come first"),
        (DATA + DATA, 25, "one run"),
        (LINES[0] + b"\n[1]\n", 3, "one JSON object"),
        (LINES[0] + b"[" * 100_000, 2, "damaged"),
        (DATA.decode().encode("utf-16"), 1, "not UTF-8"),
        (DATA.replace(b'"version":1', b'"version":2'), 1, "upgrade"),
        (DATA.replace(b'"queued"', b'"other"'), 2, "not a valid record"),
        (DATA.replace(b'"size":1033', b'"size":"1033"'), 23, "size"),
        (DATA.replace(b'"t":0.8', b'"t":NaN'), 2, "damaged"),
        (DATA.replace(b'{"description":"prices"}', b'{"n":1e999}'), 10, "finite"),
        (DATA.replace(b"One question.", b"\\ud800"), 4, "damaged"),
        (DATA.replace(b'"type":"object"', b'"type":"thing"'), 5, "JSON Schema"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_with_its_line_number(data, line, problem):
    with pytest.raises(BadInput, match=rf"^run.jsonl, line {line}: .*{problem}"):
        read(data)


def test_a_line_has_a_size_limit():
    with pytest.raises(BadInput, match="line 2: the line is longer"):
        read(LINES[0] + bytes(MAX_LINE_BYTES + 1))


async def test_a_cut_file_gives_a_pipe_nothing_but_the_error():
    ran = await piped("replay", "-", "--format", "tinkerfin", stdin=b"".join(LINES[:-1]))
    assert (ran.code, ran.out, ran.err.count("\n")) == (1, b"", 1)
    assert "line 23" in ran.err


async def test_replay_shows_the_run_on_a_terminal():
    async with on_terminal("replay", FIXTURE, "--speed", "10") as terminal:
        assert await terminal.ended() == 0
    assert [row for row in terminal.screen.split("\n") if row] == [
        "> Plan a trip",
        "Handle: h1_first",
        "One question.",
        "? Trip details?",
        "- city: City (required)",
        "Reply with `name: value` lines, or a JSON object.",
        '> {"city": "Tromsø"}',
        "✗ web_search  Tromsø in March",
        "✓ subagent completed  prices",
        "That message was abandoned. It starts again.",
        "lost NATS at nats://localhost:4222; reconnecting",
        "Part of the answer was lost on the way: its hash does not match. Fetching the result again.",
        "Go in March.",
        "Pack wool. 🦌",
        "↓ Saved report (2).md  1.0 kB",
        "Plan  1 of 2 done",
        "  ✓ Search",
        "  ▸ Write",
        "Done in 8.4 s, 1,234 tokens (1,200 in, 34 out)",
        "Continue: cosmo-deerflow ask --continue c1_trip PROMPT",
    ]


async def test_tinkerfin_turns_the_export_into_frames_that_tell_the_same_run():
    ran = await piped("replay", FIXTURE, "--format", "tinkerfin")
    parts = [NativeStreamPart.model_validate_json(line).to_frame().canonical for line in ran.out.splitlines()]
    messages = {}
    for message in (part.data.message for part in parts if part.type == "messages"):
        if isinstance(message, RemoveMessage):
            del messages[message.id]
        else:
            messages[message.id] = messages[message.id] + message if message.id in messages else message
    assert [(message.type, message.content) for message in messages.values() if message.content] == [
        ("human", "Plan a trip"),
        ("AIMessageChunk", "One question."),
        ("human", '{"city": "Tromsø"}'),
        ("tool", "timed out"),
        ("AIMessageChunk", json.loads(LINES[-1])["answer"]),
    ]
    calls = [call for m in messages.values() if isinstance(m, AIMessageChunk) for call in m.tool_calls]
    assert [(call["name"], call["args"]) for call in calls] == [
        ("web_search", {"query": "Tromsø in March"}),
        ("task", {"description": "prices"}),
    ]
    asking, planning = (part for part in parts if part.type == "values")
    assert planning.data["todos"][0] == {"content": "Search", "status": "completed"}
    envelope = RuntimeInterruptEnvelope.model_validate(asking.interrupts[0].value)
    assert (envelope.kind, envelope.message) == ("input_required", "Trip details?")
    validator = Draft202012Validator(envelope.response_schema)
    assert validator.is_valid({"city": "Tromsø"}) and not validator.is_valid({})
