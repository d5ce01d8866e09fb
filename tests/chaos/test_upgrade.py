"""What an earlier release stored goes on under this one. Each release runs from its own commit."""

import asyncio
import io
import json
import os
import subprocess
import sys
import tarfile
import time
from dataclasses import replace

import pytest

from cosmo_deerflow import Client
from tests.chaos.gateways import ONE_STAND_IN
from tests.chaos.rig import START_S
from tests.chaos.routes import AskRoute, send_each
from tests.chaos.scripts import ASK, new_mark, order, present, spender
from tests.harness.callers import attached, output_of
from tests.harness.processes import ROOT, Command

COMMITS = {"0.1.0": "aaa8f3a", "0.2.0": "5403f26"}
EACH_RELEASE = pytest.mark.parametrize("released", COMMITS, indirect=True)
EACH_LOGIN = pytest.mark.parametrize("token", [False, True], ids=["login", "token"])
pytestmark = [pytest.mark.slow, ONE_STAND_IN, pytest.mark.timeout(600)]


@pytest.fixture
def released(request, tmp_path):
    """The environment of a process that runs a release: the last, unless the test names one."""
    commit = COMMITS[getattr(request, "param", "0.2.0")]
    archive = subprocess.run(["git", "archive", commit, "cosmo_deerflow"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the commit {commit} in this clone")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / commit, filter="data")
    env = {"PYTHONPATH": str(tmp_path / commit), "PYTHONSAFEPATH": "1", "COSMO_DEERFLOW_JOB_STORE": ""}
    where = [sys.executable, "-c", "import cosmo_deerflow; print(cosmo_deerflow.__file__)"]
    assert commit in subprocess.check_output(where, env=os.environ | env, text=True)
    return env


async def stop(host):
    host.terminate()
    await asyncio.to_thread(host.process.wait, 60)


@EACH_RELEASE
@EACH_LOGIN
async def test_conversations_questions_and_handles_of_the_release_go_on(new_fleet, inspector, released, token):
    fleet = new_fleet("--drain-s", 0, "--query-timeout-s", 3, token=token)
    old = await fleet.start(env=released)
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


@EACH_RELEASE
async def test_a_run_of_the_release_is_still_stopped_and_held_to_its_deadline(new_fleet, released):
    fleet = new_fleet("--drain-s", 0, "--run-timeout-s", 30)
    old = await fleet.start(env=released)
    async with fleet.routes() as ways:
        stopped, _ = [(await ways["text"].caller.ask("/detach @sleep 300")).handle for _ in range(2)]
        old.kill()
        await fleet.start()
        assert await ways["client"].client.job(stopped).stop()
        threads = await fleet.at_rest(70)
    assert [run.status for thread in threads for run in thread.runs] == ["interrupted"] * 2


@EACH_LOGIN
async def test_keys_of_the_release_give_what_they_gave_and_pay_nothing(new_fleet, inspector, released, token):
    fleet = new_fleet("--query-timeout-s", 3, token=token)
    old, names = await fleet.start(env=released), ["text", "task"] * 4 + ["task"] * 2
    orders = [
        *(order() for _ in range(2)),
        *(order(typed=True) for _ in range(2)),
        *(order(ASK) for _ in range(2)),
        *(spender(budget=300) for _ in range(2)),
        order(*present("memo.md", "BUY"), conversation="case"),
        order(sleep=300, detach=True),
    ]
    asking = order(ASK, typed=True, reply=None)
    async with fleet.routes() as ways:
        neuron = Client.on(ways["task"].dendrite)
        await ways["task"].detach(orders[-1])
        await neuron.job(key=orders[-1].key).stop()
        before = await send_each(ways, orders, names)
        orders.append(order(conversation="case"))
        before.append(await ways["task"].send(orders[-1]))
        asked = await ways["task"].send(asking)
        await stop(old)
        calls = [await inspector.model_calls(made.mark) for made in orders]
        await fleet.start()

        after = await send_each(ways, orders, [*names, "task"])
        facts = [[(it.outcome, it.handles, it.tokens) for it in endings] for endings in (before, after)]
        assert facts[1] == facts[0]
        assert [it.code for it in after[6:10]] == ["BUDGET_EXCEEDED"] * 2 + [None, "RUN_CANCELLED"]
        assert await (await neuron.job(key=orders[8].key).result()).files["memo.md"].read() == b"BUY"
        assert (await ways["task"].send(replace(orders[1], prompt="Another"))).code == "KEY_CONFLICT"
        answered = await neuron.job(key=asking.key).result(on_question=lambda _: "Keep them")
        assert (answered.data, answered.handle) == (json.loads(asking.answer), asked.handles[0])
    assert [await inspector.model_calls(made.mark) for made in [*orders, asking]] == [*calls, 2]


@EACH_LOGIN
async def test_running_and_waiting_jobs_of_the_release_end_with_no_callers_help(
    new_fleet, inspector, released, token, job_store
):
    fleet = new_fleet("--max-runs", 2, queue=True, token=token, store=job_store)
    old, names = await fleet.start(env=released), ["text", "task"] * 3
    orders = [order(sleep=12), spender(budget=1500), order(), order(typed=True), order(key=None), order(key=None)]
    async with fleet.routes() as ways:
        handles = [await ways[name].detach(made) for name, made in zip(names, orders, strict=True)]
        reading = await ways["client"].client.start("@read f.txt", files=[("f.txt", b"apples")])
        assert [await inspector.model_calls(made.mark) for made in orders[2:]] == [0] * 4
        old.kill()
        await fleet.start()
        await inspector.has_calls(1, *orders)
        await fleet.at_rest()
        endings = [await ways[name].result(handle) for name, handle in zip(names, handles, strict=True)]
        assert "apples" in (await reading.result()).text
    assert [it.outcome for it in endings] == [made.answer if not made.budget else "BUDGET_EXCEEDED" for made in orders]
    calls = [await inspector.model_calls(made.mark) for made in orders]
    assert calls.pop(1) < 20 and calls == [1] * 5


@EACH_LOGIN
async def test_import_brings_the_list_of_the_release(new_fleet, inspector, released, token):
    fleet = new_fleet(token=token)
    old = await fleet.start(env=released)
    orders = [order(), order(key=None), order(ASK, reply=None), order(ASK), spender(budget=300)]
    orders += [order(conversation="case"), order(conversation="case", key=None)]
    async with fleet.routes() as ways:

        async def listed():
            jobs = await Client.on(ways["task"].dendrite).jobs()
            return [(job.id, job.key, job.handle, job.conversation, job.title, job.state, job.tokens) for job in jobs]

        for made in orders:
            await ways["task"].send(made)
        before = await listed()
        await stop(old)
        for _ in range(2):
            assert await fleet.run("import") == 0
        await fleet.start()
        assert await listed() == before and len(before) == len(orders)


@EACH_LOGIN
async def test_a_host_stands_by_beside_the_release_and_takes_over_within_seconds(new_fleet, inspector, released, token):
    fleet, names = new_fleet("--drain-s", 0, token=token), ["text", "task"] * 3
    old, orders = await fleet.start(env=released), [order() for _ in names]
    new = fleet.spawn()
    await asyncio.to_thread(new.wait_for, "(?s)standing by.*standing by", START_S)
    async with fleet.routes() as ways:
        assert [it.outcome for it in await send_each(ways, orders, names)] == [made.answer for made in orders]
        assert "run trace=" not in new.log and await fleet.run("import") == 1
        going = [order(sleep=8) for _ in range(2)]
        for name, made in zip(names, going, strict=False):
            await ways[name].detach(made)
        await stop(old)
        began = time.monotonic()
        await asyncio.to_thread(new.wait_for, "(?s)serving.*serving", START_S)
        assert time.monotonic() - began < 15
        endings = await send_each(ways, orders + going, names + names[:2])
    assert [it.outcome for it in endings] == [made.answer for made in orders + going]
    assert [await inspector.model_calls(made.mark) for made in orders + going] == [1] * 8


@EACH_LOGIN
async def test_signed_callers_keep_their_own_jobs_and_no_others(
    deerflow, inspector, signing_nats, released, token, tmp_path
):
    users, keyed, waiting, asking = signing_nats.users, order(), order(), order(ASK)
    listed = "".join(f'[callers.{name}]\nkey = "{users[name].key}"\n' for name in ("alice", "bob"))
    (config := tmp_path / "config.toml").write_text(listed)
    flags = ["--config-file", config, "--nats-context", users["host"].context, "--owner", owner := new_mark()]
    flags += ["--job-queue", owner, "--max-runs", 1, "--query-timeout-s", 3]
    env = deerflow.at.env | ({"DEER_FLOW_INTERNAL_AUTH_TOKEN": deerflow.at.token} if token else {})
    with Command("start", *flags, env=env | released) as old:
        await asyncio.to_thread(old.ready)
        async with users["alice"].calling(owner=owner) as alice, users["bob"].calling(owner=owner) as bob:
            first = await alice.ask(f"/key q3 {keyed.prompt}")
            named = await alice.ask("/continue case I am Ann")
            left_open = await alice.ask(asking.prompt)
            going = (await bob.ask("/detach @sleep 6")).handle
            await alice.ask(f"/detach /key later {waiting.prompt}")
            old.kill()
            with Command("import", *flags, env=env) as importing:
                assert await asyncio.to_thread(importing.process.wait, 120) == 0, importing.log
            with Command("start", *flags, env=env) as new:
                await asyncio.to_thread(new.ready)
                again = await alice.ask(f"/key q3 {keyed.prompt}")
                assert (again.answer, again.handle) == (keyed.answer, first.handle)
                assert (await alice.ask(f"/result {left_open.handle}", replies=["Keep them"])).answer == asking.answer
                assert (await alice.ask(f"/key later {waiting.prompt}")).answer == waiting.answer
                assert (await bob.ask(f"/result {going}")).answer
                assert "I am Ann" in (await alice.ask("/continue case @history")).answer
                assert "I am Ann" not in (await bob.ask("/continue case @history")).answer
                for job in first.handle, named.handle, "q3":
                    assert (await bob.ask(f"/result {job}")).code == 404
                hers, his = (await alice.ask("/list")).answer, (await bob.ask("/list")).answer
                made = [it.details("run")[0]["job_id"] for it in (first, named, left_open)]
                assert [(job in hers, job in his) for job in made] == [(True, False)] * 3
    assert [await inspector.model_calls(made.mark) for made in (keyed, waiting, asking)] == [1, 1, 2]


@EACH_RELEASE
@EACH_LOGIN
async def test_a_named_session_keeps_its_thread(new_fleet, released, token):
    fleet = new_fleet("--session", new_mark(), token=token)
    old = await fleet.start(env=released)
    async with fleet.routes() as ways:
        text = ways["text"].caller
        for prompt in "/new", "I am Ann", "/new", "I am Bob":
            assert (await text.ask(prompt)).answer
        await stop(old)
        await fleet.start()
        history = (await text.ask("@history")).answer
    assert "I am Bob" in history and "Ann" not in history


@EACH_RELEASE
async def test_the_released_ask_works_with_this_host(new_fleet, released, tmp_path):
    fleet, asking, plain = new_fleet(), order(ASK), order()
    await fleet.start()
    ask = AskRoute(fleet.nats_url, fleet.owner, os.environ | released)
    assert (await ask.run("--out-dir", tmp_path, "@artifact"))[:2] == (0, "Report ready.")
    assert (tmp_path / "report.md").read_text().startswith("# Report")
    _, handle, _ = await ask.run("--detach", plain.prompt)
    assert (await ask.run("--result", handle))[:2] == (0, plain.answer)
    _, handle, _ = await ask.run("--detach", asking.prompt)
    assert (await ask.run("--result", handle))[0] == 3
    assert (await ask.run("--result", handle, "Keep them"))[:2] == (0, asking.answer)
    status, _, errors = await ask.run("@fail 401")
    assert status == 1 and "model failed" in errors
