"""Requests that must start no run."""

import asyncio
import json

import pytest
from synadia_ai.agents import Attachment

from tests.harness.callers import attached
from tests.harness.processes import cli
from tests.synadia.raw import refusal

FOREIGN = f"h1_{'a' * 24}_0a1b2c3d-0000-4000-8000-000000000000"
BAD = [
    (400, "empty", " \n", {}),
    (400, "base64", "hi", {"attachments": [Attachment(filename="a", content="!!!!")]}),
    *(
        (400, "Unsafe", "hi", {"attachments": attached((n, b"x"))})
        for n in ["../a", "..", "a\\b", "a\nb", "", "数" * 86]
    ),
    (400, "mode", "/mode turbo hi", {}),
    (400, "allowed_modes", "/mode ultra hi", {}),
    (400, "allowed_models", "hi", {"model": "scripted-2"}),
    (400, "allowed_assistants", "/assistant other hi", {}),
    (400, "assistant", "/assistant a/b hi", {}),
    (400, "action", "hi", {"action": "explode"}),
    (400, "stream", "hi", {"stream": "no"}),
    (400, "object_store", "hi", {"objects": [{"filename": "a", "object": "b"}]}),
    (400, "named session", "/new", {}),
    *((400, "Usage", text, {}) for text in ["/detach", "/result", "/stop a b", "/file h x n", "/file h -1 n"]),
    *((400, "Usage", text, {}) for text in ["/continue c", "/mode pro", "/models x", "/detach /result h"]),
    (400, "once", "/mode pro /mode flash hi", {}),
    *((404, "conversation", "hi", {"conversation": key}) for key in ["mine", "../x", "", 7, "c1_" + "0" * 32]),
    *((404, "handle", f"/{verb} {handle}", {}) for verb in ["result", "stop"] for handle in ["nope", FOREIGN]),
    (404, "handle", "x", {"action": "result", "handle": {"a": 1}}),
]


async def test_each_bad_request_gets_one_line_and_the_host_goes_on(standin, embed_host):
    host = await embed_host(standin, allowed_modes="pro", allowed_models="scripted", max_payload="4KB")
    async with host.caller() as caller:
        for code, cause, text, fields in BAD:
            heard = await caller.ask(text, **fields)
            assert (heard.code, cause in (heard.error or "")) == (code, True), (text, fields, heard.error)
        for payload, cause in [(b"x" * 5000, "max_payload 4KB. For larger"), (b'{"prompt": 5}', "prompt:")]:
            status, headers = await refusal(caller, payload)
            assert status["code"] == "BAD_INPUT"
            assert headers["Nats-Service-Error-Code"] == "400" and cause in headers["Nats-Service-Error"]
        assert (standin.runs, standin.threads) == ([], {})
        assert (await caller.ask("/models")).answer.splitlines() == [
            "Modes: pro, flash (default)",
            "Models: scripted (default)",
            "Assistants: lead_agent (default)",
        ]
        assert "/detach PROMPT" in (await caller.ask("/help")).answer
        assert (await caller.ask("/mode PRO /model scripted @tokens 1")).answer == "w0 "
    assert standin.runs[0].body["context"]["model_name"] == "scripted"


async def test_no_other_envelope_field_reaches_deerflow(standin, embed_host):
    host = await embed_host(standin)
    async with host.caller() as caller:
        fields = {"thread_id": "theirs", "messages": [{"role": "user", "content": "theirs"}], "config": "theirs"}
        assert (await caller.ask("@tokens 1", clarification={"answer": "theirs"}, **fields)).answer == "w0 "
    assert "theirs" not in json.dumps([standin.runs[0].body, list(standin.threads)])


async def test_an_unknown_model_is_bad_input(caller):
    heard = await caller.ask("/model nope hi")
    assert heard.code == 400 and "nope" in heard.error


@pytest.mark.slow
async def test_start_exits_while_long_term_memory_is_on(standin, nats_server):
    standin.memory = True
    flags = ["--owner", "me", "--nats-url", nats_server.url, "--deerflow-url", standin.url]
    result = await asyncio.to_thread(cli, "start", *flags)
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1
    assert all(way in result.stderr for way in ["--shared-memory", "--session", "memory off"])


@pytest.mark.parametrize("settings", [{"shared_memory": True}, {"session": "team"}])
async def test_memory_may_be_on_where_the_operator_shares_it(standin, embed_host, settings):
    standin.memory = True
    host = await embed_host(standin, **settings)
    async with host.caller() as caller:
        assert (await caller.ask("@tokens 1")).answer == "w0 "


async def test_memory_that_is_turned_on_later_gets_403(standin, embed_host):
    host = await embed_host(standin)
    standin.memory = True
    async with host.caller() as caller:
        while (heard := await caller.ask("@sleep 0.2")).code is None:
            pass  # what DeerFlow last said of its memory stands for two seconds
    assert heard.code == 403 and "--shared-memory" in heard.error
