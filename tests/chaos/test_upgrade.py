"""What an earlier release stored goes on under this one. TEST_RELEASED_PATH is a checkout of that release."""

import asyncio
import os

import pytest

from tests.chaos.gateways import ONE_STAND_IN
from tests.chaos.routes import AskRoute
from tests.chaos.scripts import ASK, order
from tests.harness.callers import attached, output_of

RELEASED = {"PYTHONPATH": os.environ.get("TEST_RELEASED_PATH", ""), "PYTHONSAFEPATH": "1"}
pytestmark = [
    pytest.mark.slow,
    ONE_STAND_IN,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not RELEASED["PYTHONPATH"], reason="TEST_RELEASED_PATH is not set"),
]


async def stop(host):
    host.terminate()
    await asyncio.to_thread(host.process.wait, 60)


@pytest.mark.parametrize("token", [False, True])
async def test_conversations_questions_and_handles_of_the_release_go_on(new_fleet, inspector, token):
    fleet = new_fleet("--drain-s", 0, "--query-timeout-s", 3, token=token)
    old = await fleet.start(env=RELEASED)
    asking, going = order(ASK, key=None, reply=None), order(sleep=20, key=None)
    asked_task, asked_answered = order(ASK, key=None), order(ASK, key=None)
    async with fleet.routes() as ways:
        text, dendrite = ways["text"].caller, ways["task"].dendrite

        def task(**input):
            return dendrite.dispatch_and_wait(neuron="deerflow", input=input, timeout_s=120)

        first = await text.ask("I am Ann @artifact", attachments=attached(("f.txt", b"apples")))
        named = output_of(await task(prompt="I am Bob", conversation="case 17"))
        left_open = await text.ask(asking.prompt)
        answered = await text.ask(asked_answered.prompt, replies=["Keep them"])
        question = await task(prompt=asked_task.prompt)
        detached = (await text.ask(f"/detach {going.prompt}")).handle
        await stop(old)
        assert " job=" not in old.log
        await fleet.start()

        assert (await ways["client"].result(detached)).outcome == going.answer
        assert (await text.ask(f"/result {first.handle}")).files == first.files != {}
        assert "I am Ann" in (await text.ask(f"/continue {first.conversation} @history")).answer
        assert "apples" in (await text.ask(f"/continue {first.conversation} @read f.txt")).answer
        assert (await ways["text"].result(first.handle)).outcome == "Report ready."
        assert "I am Bob" in output_of(await task(prompt="@history", conversation="case 17"))["response"]
        assert output_of(await task(action="result", handle=named["meta"]["handle"]))["response"] == named["response"]

        assert (await ways["client"].result(left_open.handle, "Keep them")).outcome == asking.answer
        assert (await ways["text"].result(left_open.handle)).outcome == asking.answer
        assert (await ways["text"].result(answered.details("run")[0]["handle"])).outcome == asked_answered.answer
        async with await dendrite.observe_pathway(question.trace_id) as path:
            await dendrite.respond_to_clarification(question, answer="Keep them")
            assert output_of(await path.wait(120))["response"] == asked_task.answer
    assert [await inspector.model_calls(made.mark) for made in (going, asking, asked_task)] == [1, 2, 2]


async def test_a_run_of_the_release_is_still_stopped_and_held_to_its_deadline(new_fleet):
    fleet = new_fleet("--drain-s", 0, "--run-timeout-s", 30)
    old = await fleet.start(env=RELEASED)
    async with fleet.routes() as ways:
        stopped, _ = [(await ways["text"].caller.ask("/detach @sleep 300")).handle for _ in range(2)]
        old.kill()
        await fleet.start()
        assert await ways["client"].client.job(stopped).stop()
        threads = await fleet.at_rest(70)
    assert [run.status for thread in threads for run in thread.runs] == ["interrupted"] * 2


async def test_both_releases_serve_one_conversation_during_a_rolling_upgrade(new_fleet):
    fleet = new_fleet()
    old, new = await asyncio.gather(fleet.start(env=RELEASED), fleet.start())
    async with fleet.routes() as ways:
        text, turns = ways["text"].caller, []
        conversation = (await text.ask("Turn none")).conversation
        while len(turns) < 4 or min(host.log.count("outcome=question") for host in (old, new)) < 1:
            made = order(ASK, key=None)
            asked = await text.ask(f"/continue {conversation} /detach {made.prompt}")
            async with asyncio.timeout(120):
                heard = await text.ask(f"/result {asked.handle}", replies=["Keep them"])
            assert heard.answer.endswith(made.answer)
            turns.append((made, heard.handle))
        for made, handle in turns * 2:
            assert (await text.ask(f"/result {handle}")).answer == made.answer
        history = (await text.ask(f"/continue {conversation} @history")).answer
    assert all(made.mark in history for made, _ in turns)
    await fleet.at_rest()


async def test_a_named_session_keeps_its_thread(new_fleet):
    fleet = new_fleet("--session", "default")
    old = await fleet.start(env=RELEASED)
    async with fleet.routes() as ways:
        text = ways["text"].caller
        for prompt in "/new", "I am Ann", "/new", "I am Bob":
            assert (await text.ask(prompt)).answer
        await stop(old)
        await fleet.start()
        history = (await text.ask("@history")).answer
    assert "I am Bob" in history and "Ann" not in history


async def test_the_released_ask_works_with_this_host(new_fleet, tmp_path):
    fleet, asking, plain = new_fleet(), order(ASK), order()
    await fleet.start()
    ask = AskRoute(fleet.nats_url, fleet.owner, os.environ | RELEASED)
    assert "--key" not in (await ask.run("--help"))[1]
    assert (await ask.run("--out-dir", tmp_path, "@artifact"))[:2] == (0, "Report ready.")
    assert (tmp_path / "report.md").read_text().startswith("# Report")
    _, handle, _ = await ask.run("--detach", plain.prompt)
    assert (await ask.run("--result", handle))[:2] == (0, plain.answer)
    _, handle, _ = await ask.run("--detach", asking.prompt)
    assert (await ask.run("--result", handle))[0] == 3
    assert (await ask.run("--result", handle, "Keep them"))[:2] == (0, asking.answer)
    status, _, errors = await ask.run("@fail 401")
    assert status == 1 and "model failed" in errors
