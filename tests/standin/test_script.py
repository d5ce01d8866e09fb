"""Scripting the model in Python, and the pytest fixture."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from cosmo_deerflow.testing import Answer, Failure, Question, StandInGateway, ToolCall, ToolResult

from .conftest import VERSIONS
from .mcp_server import TOKEN, McpServer
from .raw import Client

USERS_TEST = """
import asyncio, sys, urllib.request, pytest

def test_the_plugin_is_cheap_until_used():
    assert "aiohttp" not in sys.modules and "pydantic" not in sys.modules

@pytest.mark.deerflow_gateway(skills={"pricing": "Prices things."})
def test_it_serves_a_plain_test(deerflow_gateway):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert b"Prices things." in opener.open(deerflow_gateway.url + "/api/skills").read()

async def ask(url):
    from cosmo_deerflow import DeerFlowNeuron
    neuron = DeerFlowNeuron(deerflow_url=url)
    try:
        return await neuron({"prompt": "hi", "key": "k"}, [])
    finally:
        await neuron.aclose()

@pytest.mark.parametrize("answer", ["One", "Two"])
def test_each_test_has_a_job_store_of_its_own(deerflow_gateway, answer, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    deerflow_gateway.script = lambda turn: answer
    assert asyncio.run(ask(deerflow_gateway.url))["response"] == answer
    assert not list(tmp_path.iterdir())
"""


@pytest.mark.parametrize("version", VERSIONS)
async def test_a_script_sees_the_prompts_as_typed_and_the_uploads(serve, version):
    turns = []
    _, api = await serve(version=version, script=lambda turn: turns.append(turn) or "Seen @fail 500.")
    thread = await api.thread()
    await api.upload(thread, {"a.txt": b"1"})
    await api.run("<think>one", thread)
    assert (await api.run("two @sleep 600", thread)).tokens == ["Seen ", "@fail ", "500."]
    assert [(t.prompt, t.history, t.files) for t in turns] == [
        ("<think>one", [], {"a.txt": b"1"}),
        ("two @sleep 600", ["<think>one"], {"a.txt": b"1"}),
    ]


async def test_an_answers_files_are_presented_in_every_turn(serve):
    _, api = await serve(script=lambda turn: Answer("Here.", {"a.md": turn.prompt, "d/b.bin": b"\xff" * 200_000}))
    thread = await api.thread()
    for prompt in ("one", "two"):
        run = await api.run(prompt, thread)
        paths = run.updates("tools")[-1]["artifacts"]
        contents = [(await api.get(f"{thread}/artifacts{path}")).content for path in paths]
        assert (run.answer["content"], contents) == ("Here.", [prompt.encode(), b"\xff" * 200_000])
        assert (await api.json(run.path))["status"] == "success"


async def test_a_long_answer_arrives_whole_in_its_tokens(serve):
    text = " many\n words" * 5000
    _, api = await serve(script=lambda _: Answer(text, finish_reason="length"))
    run = await api.run("hi")
    assert ("".join(run.tokens), run.answer["response_metadata"]["finish_reason"]) == (text, "length")


async def test_the_reply_to_a_question_is_the_next_prompt(serve):
    async def script(turn):
        return f"{turn.history[0]} in {turn.prompt}" if turn.history else Question("Where?", ["Oslo", "Rome"])

    _, api = await serve(script=script)
    thread = await api.thread()
    assert (await api.run("Weather", thread)).results == ["🔀 Where?\n\n  1. Oslo\n  2. Rome"]
    assert (await api.run("Oslo", thread)).answer["content"] == "Weather in Oslo"


async def test_a_script_sees_the_results_of_its_calls(serve):
    seen = []

    def script(turn):
        seen[:] = turn.results
        return "Done." if turn.results else [ToolCall("web_search", {"query": "q"}), ToolCall("web_fetch")]

    async def search(args):
        return [{"title": args["query"]}]

    gateway, api = await serve(script=script, tools={"web_search": search, "web_fetch": lambda args: args["url"]})
    assert (await api.run("hi")).answer["content"] == "Done."
    found, fetched = seen
    assert found == ToolResult("web_search", json.dumps([{"title": "q"}], indent=2))
    assert (fetched.is_error, "failed with KeyError" in fetched.text) == (True, True)
    assert (gateway.model_calls("hi"), await api.json("/calls?with=hi"), gateway.model_calls("other")) == (2, 2, 0)


async def test_a_script_reads_an_mcp_result_as_plain_text(serve, monkeypatch):
    monkeypatch.setenv("BUS_TOKEN", TOKEN)
    async with McpServer().serving() as server:
        _, api = await serve(
            script=lambda turn: turn.results[0].text if turn.results else ToolCall("bus_streamed"),
            mcp_servers={"bus": server.entry | {"headers": {"Authorization": "$BUS_TOKEN"}}},
        )
        assert (await api.run("hi")).answer["content"] == "streamed"


async def test_a_script_also_plays_subagents(serve):
    def script(turn):
        if turn.is_subagent:
            return f"Did {turn.prompt}"
        task = {"description": "d", "prompt": "the part", "subagent_type": "general-purpose"}
        return turn.results[0].text if turn.results else ToolCall("task", task)

    _, api = await serve(script=script)
    run = await api.run("hi", context={"subagent_enabled": True})
    assert run.answer["content"] == "Task Succeeded. Result: Did the part"


async def test_a_script_can_fail_as_a_provider_or_leave_the_step_to_a_directive(serve):
    _, api = await serve(script=lambda turn: Failure(401) if turn.prompt == "fail" else None)
    assert (await api.run("fail")).answer["additional_kwargs"]["error_type"] == "AuthenticationError"
    assert (await api.run("@tokens 1")).tokens == ["w0 "]


@pytest.mark.parametrize(("script", "error"), [(lambda _: 1 / 0, ZeroDivisionError), (lambda _: {"a": 1}, TypeError)])
async def test_a_scripts_own_error_fails_the_run_and_is_raised_on_leaving(script, error):
    with pytest.raises(error):
        async with StandInGateway(script=script) as gateway, Client(gateway.url) as api:
            run = await api.run("hi")
    assert [event["name"] for event in run.data("error")] == [error.__name__]


async def test_on_its_own_thread_it_is_steered_from_any_loop():
    with StandInGateway() as gateway:
        gateway.script = lambda _: "Threaded."
        await gateway.restart()
        async with Client(gateway.url) as api:
            assert (await api.run("hi")).answer["content"] == "Threaded."
        with pytest.raises(OSError, match="address already in use"), StandInGateway(port=gateway.port):
            pass


async def test_the_fixture_needs_no_other_plugin(tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_TEST)
    plugin = ["--disable-plugin-autoload", "-p", "cosmo_deerflow.testing.pytest_plugin", "--strict-markers"]
    command = [sys.executable, "-m", "pytest", *plugin, "--rootdir", tmp_path, tmp_path]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert "4 passed" in done.stdout, done.stdout + done.stderr


def test_the_manuals_example_passes():
    manual = (Path(__file__).parents[2] / "docs" / "stand-in.md").read_text()
    example = {}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], example)
    with StandInGateway() as gateway:
        example["test_the_answer_uses_the_search"](gateway)
    assert list(gateway.threads[gateway.runs[0].thread_id].outputs) == ["report.md"]
