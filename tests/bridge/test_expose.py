"""Stock Neurons, republished for stock Synadia callers."""

import asyncio
import json
import re
import subprocess
import sys
import time

import nats
import pytest
from cosmonapse import Axon, Dendrite, Neuron, connect_synapse

from cosmo_deerflow import BridgeError, DeerFlowAxon, SynadiaDendrite
from cosmo_deerflow.synadia.commands import PassThrough
from cosmo_deerflow.synapse import liveness
from tests.harness.callers import attached, calling, until, unwrapped, words
from tests.harness.processes import SHARED, Child, cli, free_port
from tests.synadia.raw import refusal

needs_tools = pytest.mark.skipif(not SHARED.exists(), reason="the scripted model and the protocol checker are absent")


async def echo(input, context):
    return input


async def picky(input, context):
    if "clarification" in input:
        return {"response": f"{input['clarification']['question']} {input['clarification']['answer']}"}
    return {"__clarification__": True, "question": "Size?", "context": {"options": ["S", "L"]}}


async def sleeper(input, context):
    sleeper.started.append(input["prompt"])
    try:
        await (sleeper.wake.wait() if input["prompt"] == "wait" else asyncio.sleep(float(input["prompt"])))
    except asyncio.CancelledError:
        sleeper.cancelled.append(input["prompt"])
        raise
    return {"response": "woke"}


@pytest.fixture(autouse=True)
def _fresh_sleeper():
    sleeper.started, sleeper.cancelled, sleeper.wake = [], [], asyncio.Event()


@pytest.fixture
def connect(dev_synapse, stack):
    async def connect():
        synapse = await connect_synapse(dev_synapse)
        stack.push_async_callback(synapse.close)
        return synapse

    return connect


@pytest.fixture
def far_neuron(connect, hosted, monkeypatch):
    """Hosts a function on the dev Synapse. The adapter's patience is a quarter of what it would be."""
    for name, seconds in ("PROBE_EVERY_S", 0.25), ("ABSENT_S", 0.75), ("DEAD_S", 3):
        monkeypatch.setattr(liveness, name, seconds)

    async def host(neuron_fn):
        return await hosted(Axon(neuron_id="it", neuron_fn=neuron_fn), synapse=await connect())

    return host


async def kill(worker):
    worker._running = False  # so that nothing says goodbye
    await worker.synapse.close()


async def test_text_passes_untouched_and_output_without_a_response_is_json(expose):
    caller = await expose(echo, translator=PassThrough("text"))
    heard = await caller.ask("/help 数据", mode="pro", attachments=attached(("a.txt", b"hi")))
    assert json.loads(heard.answer) == {"text": "/help 数据", "attachments": [{"filename": "a.txt", "content": "aGk="}]}


async def test_the_rest_of_an_output_comes_as_a_status(expose):
    async def pricing(input, context):
        return {"response": "Priced.", "price": 42, "meta": {"currency": "EUR"}}

    heard = await (await expose(pricing)).ask("hi")
    assert (heard.answer, heard.details("output")) == ("Priced.", [{"price": 42}])
    assert heard.details("summary")[0]["meta"] == {"currency": "EUR"}


@pytest.mark.slow
async def test_the_command_takes_a_json_object_as_the_input_and_a_description(run_command, shared_nats, stack, owner):
    synapse = await connect_synapse(shared_nats.url)
    stack.push_async_callback(synapse.close)
    worker = Dendrite(synapse=synapse, namespace=owner, role="worker")
    worker.attach_axon(Axon(neuron_id="my_fn", neuron_fn=echo))
    await stack.enter_async_context(worker)
    where = ["--nats-url", shared_nats.url, "--namespace", owner, "--owner", owner]
    await run_command("expose", "my_fn", *where, "--json-input", "--description", "Prices a SKU")
    async with calling(shared_nats.url, "my-fn", owner) as caller:
        assert caller.agent.description == "Prices a SKU"
        assert json.loads((await caller.ask('{"sku": "A", "n": 2}')).answer) == {"sku": "A", "n": 2}
        for bad in "hi", "[1]", '{"n": NaN}', '{"permission": {"granted": true}}':
            assert (await caller.ask(bad)).code == 400
    unknown = await asyncio.to_thread(cli, "expose", "my_fm", *where)
    assert unknown.returncode == 1 and unknown.stderr.endswith("Found: my_fn\n")


async def test_a_clarification_is_a_query(expose):
    assert (await (await expose(picky)).ask("shirt", replies=["2"])).answer == "Size? L"


async def test_only_a_clear_yes_grants_a_permission(expose):
    async def careful(input, context):
        if "permission" in input:
            return {"response": str(input["permission"]["granted"])}
        return {"__permission__": True, "action": "delete it", "reason": "it is old", "context": {"held": "back"}}

    caller = await expose(careful)
    for reply, granted in [("yes", True), (" Yes.\r\n", True), ("no", False), ("yes?", False), ("yes, but", False)]:
        heard = await caller.ask("tidy", replies=[reply])
        assert heard.answer == str(granted) and "delete it\nReason: it is old" in heard.questions[0].prompt
    assert "back" not in "".join(heard.statuses)


async def test_a_neurons_failure_is_an_error_with_its_text_and_is_logged_and_counted(expose, caplog):
    async def broken(input, context):
        raise ValueError("no such city\r\nX-Injected: 1")

    caller, failures = await expose(broken), []
    caller.adapter.on_failure.append(lambda *failure: failures.append(failure))
    heard = await caller.ask("hi")
    assert (heard.code, heard.error) == (500, "no such city X-Injected: 1")
    assert heard.details("error")[0]["code"] == "NEURON_EXCEPTION"
    await caller.ask(" ")
    assert failures == [("unsigned", "FAILED"), ("unsigned", "BAD_INPUT")]
    assert len(re.findall(r"prompt trace=trc_\w+ outcome=\w+ caller=unsigned", caplog.text)) == 2


async def test_a_request_too_large_for_the_dev_synapse_is_refused(expose, far_neuron, connect):
    await far_neuron(echo)
    caller = await expose(None, synapse=await connect())
    assert (await caller.ask("数" * 11_000)).code == 400
    assert (await caller.ask("still there")).answer == '{"prompt": "still there"}'


async def test_a_neuron_that_dies_gives_an_error(expose, far_neuron, connect):
    worker = await far_neuron(sleeper)
    _, listening = (await expose(None, synapse=await connect())).begin("600")
    await until(lambda: sleeper.started)
    await kill(worker)
    assert "absent or has died" in (await listening).error


async def test_a_neuron_that_is_restarted_gives_an_error_for_the_prompt_that_it_lost(expose, far_neuron, connect):
    worker = await far_neuron(sleeper)
    caller = await expose(None, synapse=await connect())
    await until(lambda: caller.adapter._prompts.neuron.probe._present)
    _, listening = caller.begin("600")
    await until(lambda: sleeper.started)
    await kill(worker)
    await asyncio.sleep(1)
    await far_neuron(sleeper)
    assert "died or was cut off" in (await listening).error
    assert (await caller.ask("0")).answer == "woke"


@pytest.mark.slow
async def test_a_neuron_that_blocks_its_event_loop_is_not_taken_for_dead(expose, far_neuron, connect, dev_synapse):
    async def blocker(input, context):
        time.sleep(1.25)
        await asyncio.sleep(2.25)
        done.set()
        return {"response": "done"}

    async def serve_apart():
        synapse = await connect_synapse(dev_synapse)
        worker = Dendrite(synapse=synapse, role="worker")
        worker.attach_axon(Axon(neuron_id="it", neuron_fn=blocker))
        async with worker:
            await until(done.is_set)
            await asyncio.sleep(0.1)
        await synapse.close()

    done = asyncio.Event()
    caller = await expose(None, synapse=await connect())
    apart = asyncio.create_task(asyncio.to_thread(asyncio.run, serve_apart()))
    await until(lambda: caller.adapter._prompts.neuron.probe._present)
    assert (await caller.ask("go")).answer == "done"
    await apart


async def test_a_neuron_that_is_not_there_yet_gives_an_error(expose, far_neuron, connect):
    assert "'it' is absent" in (await (await expose(None, synapse=await connect())).ask("hi")).error


async def test_the_limits_and_the_drain_are_those_of_deerflow(expose):
    caller = await expose(sleeper, max_runs=1, max_queue=1, run_timeout_s=0.5)
    late, queued, refused = await asyncio.gather(*map(caller.ask, ["60", "0", "0"]))
    assert "run_timeout_s" in late.error
    assert (queued.statuses[0], queued.answer, refused.code) == ("queued", "woke", 429)
    _, listening = caller.begin("61")
    await until(lambda: len(sleeper.started) == 3)
    await caller.adapter.stop()
    assert "shut down" in (await listening).error
    assert await until(lambda: sleeper.cancelled[1:]) and sleeper.cancelled == ["60", "61"]


async def test_an_adapter_that_is_started_again_serves_again(expose):
    caller = await expose(sleeper)
    await caller.adapter.stop()
    await caller.adapter.start()
    assert (await caller.ask("0")).answer == "woke"


async def test_unanswered_questions_hold_no_slot_and_the_oldest_gives_way(expose, monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.synapse.open_questions.MAX_OPEN_QUESTIONS", 3)
    caller, waiting = await expose(picky, max_runs=1, max_queue=0), []
    for _ in range(3):
        waiting.append(caller.begin("shirt"))
        await until(lambda: waiting[-1][0].questions)
    assert (await caller.ask("shirt", replies=["1"])).answer == "Size? S"
    assert "too many others wait" in (await waiting[0][1]).error
    for heard, listening in waiting[1:]:
        await heard.questions[0].reply("2")
        assert (await listening).answer == "Size? L"


async def test_a_queued_prompt_whose_caller_has_gone_never_starts(expose, shared_nats, owner):
    caller = await expose(sleeper, max_runs=1)
    _, first = caller.begin("wait")
    await until(lambda: sleeper.started)
    async with calling(shared_nats.url, "it", owner) as leaving:
        heard, listening = leaving.begin("0.01")
        await until(lambda: heard.statuses)
        listening.cancel()
    heard, last = caller.begin("0")
    await until(lambda: heard.statuses)
    sleeper.wake.set()
    assert [(await first).answer, (await last).answer, sleeper.started] == ["woke", "woke", ["wait", "0"]]


@pytest.fixture
async def signed(signing_nats, stack, hosted, owner):
    """Republishes the sleeper where callers can sign, and returns a function that gives a user's caller."""

    async def expose(**settings):
        nc = await nats.connect(signing_nats.url)
        stack.push_async_callback(nc.close)
        synapse = (await hosted(Axon(neuron_id="it", neuron_fn=sleeper))).synapse
        adapter = SynadiaDendrite(synapse=synapse, nc=nc, neuron_id="it", agent="it", owner=owner, **settings)
        await stack.enter_async_context(adapter)
        return lambda name: stack.enter_async_context(signing_nats.users[name].calling("it", owner))

    return expose


async def test_waiting_callers_are_served_round_robin_and_one_cannot_fill_the_queue(signed):
    caller_of = await signed(max_runs=1, max_queue=3)
    alice, bob = await caller_of("alice"), await caller_of("bob")
    asking = []
    for caller, text in [(alice, "wait"), (alice, "0.001"), (alice, "0.002"), (alice, "0.003"), (bob, "0")]:
        heard, listening = caller.begin(text)
        await until(lambda heard=heard, text=text: heard.statuses or text in sleeper.started)
        asking.append(listening)
    sleeper.wake.set()
    assert [heard.code for heard in await asyncio.gather(*asking)] == [None, None, None, 429, None]
    assert sleeper.started == ["wait", "0", "0.001", "0.002"]


async def test_with_named_callers_only_those_and_allowed_senders_may_call(signed, signing_nats):
    keys = {name: user.key for name, user in signing_nats.users.items()}
    caller_of = await signed(callers={"alice": {"key": keys["alice"]}}, allowed_senders=[keys["bob"]])
    assert [(await (await caller_of(name)).ask("0")).answer for name in ("alice", "bob")] == ["woke"] * 2
    carol = await caller_of("carol")
    refused = await carol.ask("0")
    assert refused.code == 403 and keys["carol"] in refused.error and "[callers.NAME]" in refused.error
    assert refused.details("error")[0]["code"] == "FORBIDDEN" and len(sleeper.started) == 2
    assert (await refusal(carol, b"0"))[1]["Nats-Service-Error-Code"] == "401"


async def test_an_unsigned_caller_is_refused_where_senders_are_listed(expose):
    caller = await expose(echo, allowed_senders=["U" + "A" * 55])
    assert (await refusal(caller, b"hi"))[1]["Nats-Service-Error-Code"] == "401"


async def test_a_misspelt_keyword_gets_the_nearest(expose):
    with pytest.raises(BridgeError, match="did you mean max_runs"):
        await expose(echo, max_run=1)


async def test_a_replica_that_cannot_work_takes_prompts_only_while_no_other_can(expose):
    def saying(name):
        async def neuron(input, context):
            return {"response": name}

        return neuron

    async def served_by():
        return {(await caller.ask("hi")).answer for _ in range(24)}

    caller, other = await expose(saying("first")), await expose(saying("second"))
    await caller.adapter.set_can_work(False)
    assert await served_by() == {"second"}
    await other.adapter.set_can_work(False)
    await caller.adapter.set_can_work(False)
    assert await served_by() == {"first", "second"}
    await caller.adapter.set_can_work(True)
    await other.adapter.set_can_work(False)
    assert await served_by() == {"first"}


async def test_a_standby_that_can_work_takes_a_session_from_a_host_that_cannot(expose, monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.standby.CHECK_EVERY_S", 0.05)
    stuck, standby = await expose(echo, session="team"), await expose(sleeper, session="team")
    await stuck.adapter.set_can_work(False)
    await until(lambda: standby.adapter._service and not stuck.adapter._service)
    assert (await stuck.ask("0")).answer == "woke"


@needs_tools
@pytest.mark.slow
async def test_a_provider_neuron_passes_the_protocol_check(expose, shared_nats, owner):
    port = free_port()
    with Child(sys.executable, SHARED / "tools/scripted_model.py", port):
        caller = await expose(Neuron(source="openai", model="m", api_key="k", endpoint=f"http://127.0.0.1:{port}/v1"))
        async with asyncio.timeout(30):
            while (heard := await caller.ask("@tokens 3")).error:  # the model is still starting
                await asyncio.sleep(0.1)
        assert heard.answer == words(3)
        check = [sys.executable, SHARED / "tools/protocol_check.py", shared_nats.url, f"it.{owner}"]
        result = await asyncio.to_thread(subprocess.run, check, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.fixture
def expose_deerflow(embed_host, expose, shared_nats, stack, owner):
    async def start(gateway, **settings):
        await embed_host(gateway, synadia=False, namespace=owner, neuron_id="it", **settings)
        synapse = await connect_synapse(shared_nats.url)
        stack.push_async_callback(synapse.close)
        return await expose(None, synapse=synapse, namespace=owner)

    return start


async def test_deerflow_on_another_host_streams_asks_and_returns_files(gateway, expose_deerflow):
    caller = await expose_deerflow(gateway)
    heard = await caller.ask("@options", replies=["@artifact"])
    assert heard.answer == "One question. \n\nWriting it. \n\nReport ready." and len(heard.files["report.md"]) == 1033
    assert (await caller.ask("@tokens 500")).answer == words(500)
    assert "@options" not in unwrapped((await caller.ask("@history", conversation=heard.conversation)).answer)


async def test_exposed_deerflow_keeps_callers_apart_from_its_memory(standin, expose, owner):
    standin.memory = True
    assert (await (await expose(DeerFlowAxon(deerflow_url=standin.url))).ask("hi")).code == 403
