"""DeerFlow calling the tools in the middle of a run."""

import asyncio
import json
import re

import pytest

from tests.harness.callers import until
from tests.tools.conftest import TOKEN, call
from tests.tools.test_calls import aliases


@pytest.fixture
def is_open():
    return False


@pytest.mark.parametrize("by_subagent", [False, True])
async def test_the_lead_and_its_subagents_call_each_kind(server, caller_of, by_subagent):
    caller = await caller_of(server.settings, mode="ultra" if by_subagent else "flash")
    expected = {
        call("pricing", company="Acme"): "42",
        call("legal", prompt="Acme"): "cleared Acme",
        call("add", a=1200, b=34): "1234",
        call("notes", query="anvils"): "Acme sells anvils",
    }
    for prompt, result in expected.items():
        assert result in (await caller.ask(f"@sub {prompt[1:]}" if by_subagent else prompt)).answer


async def test_the_model_reads_each_failure_and_the_run_goes_on(server, caller_of):
    caller = await caller_of(server.settings)
    expected = {
        call("no_agent", prompt="x"): "No Synadia agent answers",
        call("no_engram", query="x"): "No answer from the engram",
        call("hasty", prompt="sleep 60"): "TIMED_OUT",
        call("pricing", company=5): "is not of type",
        call("helper", prompt="permit"): "a model may not grant",
    }
    for prompt, cause in expected.items():
        assert cause in (await caller.ask(prompt)).answer


async def test_a_question_is_answered_in_a_later_turn(server, caller_of):
    caller = await caller_of(server.settings)
    for tool, answer, result in ("helper", "EUR", "using EUR"), ("legal", "Peru", "law of Peru"):
        asked = await caller.ask(call(tool, prompt="ask"))
        reply = call("answer_question", question_id=re.search(r"q_\w{24}", asked.answer)[0], answer=answer)
        assert result in (await caller.ask(reply, conversation=asked.conversation)).answer


async def test_a_cancelled_run_sends_stop(server, caller_of, team):
    caller = await caller_of(server.settings)
    heard, asking = caller.begin(call("helper", prompt="sleep 60"))
    await until(lambda: team.inputs and heard.details("run"))
    await caller.ask(f"/stop {heard.handle}")
    await until(lambda: team.cancelled)
    assert (await asking).error


async def test_deerflow_calling_itself_is_refused_with_one_slot(serve, caller_of, team):
    tools = await aliases(team, "deerflow") | {"own": {"agent": f"df.{team.name}"}}
    caller = await caller_of((await serve(tools=tools)).settings, max_runs=1)
    for name in tools:
        assert "may not call itself" in (await caller.ask(call(name, prompt="hello"))).answer


@pytest.mark.slow
async def test_a_hundred_calls_of_one_turn_run_at_once(server, caller_of, team):
    caller = await caller_of(server.settings)
    calls = [["bus_legal", {"prompt": f"gather 100 {n}"}] for n in range(100)]
    batches = [calls[at : at + 10] for at in range(0, 100, 10)]
    asked = [caller.ask(f"@play {json.dumps([{'calls': batch}, {'text': 'done'}])}") for batch in batches]
    for heard in await asyncio.gather(*asked):
        assert heard.answer == "done" and [r["is_error"] for r in heard.details("tool_result")] == [False] * 10


@pytest.mark.slow
async def test_a_hundred_calls_to_one_neuron_each_get_their_own_result(server, caller_of, monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.tools.targets.AWAY_S", 30)  # the calls keep the Neuron's event loop busy too
    caller = await caller_of(server.settings, tool_outputs=True)

    async def ten(first):
        calls = [["bus_helper", {"prompt": f"n{n}."}] for n in range(first, first + 10)]
        heard = await caller.ask(f"@play {json.dumps([{'calls': calls}, {'text': 'done'}])}")
        sent = {use["id"]: use["input"]["prompt"] for use in heard.details("tool_use")}
        return [f"helped with {sent[got['tool_use_id']]}" in got["output"] for got in heard.details("tool_result")]

    assert await asyncio.gather(*map(ten, range(0, 100, 10))) == [[True] * 10] * 10


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["killed for good", "killed and restarted, on a stream", "drained"])
async def test_a_server_that_ends_never_hangs_the_run(serve, caller_of, team, run_command, tmp_path, fate):
    placeholder = await serve()
    await placeholder.stop()
    config = tmp_path / "config.toml"
    config.write_text(
        f'nats_url = "{team.nats_url}"\nnamespace = "{team.name}"\ntools_token = "{TOKEN}"\ndrain_s = 0\n'
        f'tools_port = {placeholder.settings.tools_port}\n[tools.helper]\nneuron = "helper"\n'
    )
    command = await run_command("tools", "--config-file", config)
    caller = await caller_of(placeholder.settings, {"Prefer": "none"} if "stream" in fate else {}, tool_outputs=True)
    _, asking = caller.begin(call("helper", prompt="sleep 100"))
    await until(lambda: team.inputs)
    await asyncio.sleep(1)  # the call is slow by now
    command.terminate() if fate == "drained" else command.kill()
    if "restarted" in fate:
        await run_command("tools", "--config-file", config)
    heard = await asyncio.wait_for(asking, 40)
    assert [result["is_error"] for result in heard.details("tool_result")] == [True]
    assert {"drained": "SHUTTING_DOWN", "killed for good": "Error"}.get(fate, "was restarted") in heard.answer
