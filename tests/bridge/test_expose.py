"""Stock Neurons, republished for stock Synadia callers."""

import asyncio
import json
import subprocess
import sys
import time
from contextlib import AsyncExitStack

import pytest
from cosmonapse import Axon, Dendrite, Neuron, connect_synapse

from tests.harness.callers import attached, calling, until, unwrapped, words
from tests.harness.processes import SHARED, Child, cli, free_port
from tests.synadia.raw import refusal

needs_tools = pytest.mark.skipif(not SHARED.exists(), reason="the scripted model and the protocol checker are absent")


@pytest.fixture
async def exposed(nats_server, dev_synapse, run_command):
    """Hosts a Neuron as `my_fn` on a stock Dendrite, exposes it, and returns a caller."""
    async with AsyncExitStack() as stack:

        async def expose(neuron_fn, *flags, url=nats_server.url):
            async def host_neuron():
                expose.synapse = synapse = await connect_synapse(url)
                stack.push_async_callback(synapse.close)
                expose.worker = worker = Dendrite(synapse=synapse, namespace="dev", role="worker")
                worker.attach_axon(Axon(neuron_id="my_fn", neuron_fn=neuron_fn))
                await stack.enter_async_context(worker)

            expose.host_neuron = host_neuron
            await host_neuron()
            where = ["--nats-url", nats_server.url, "--synapse", url, "--owner", "me"]
            expose.host = await run_command("expose", "my_fn", *where, *flags)
            return await stack.enter_async_context(calling(nats_server.url, "my-fn"))

        yield expose


async def echo(input, context):
    return input


async def sleeper(input, context):
    sleeper.started.append(input)
    try:
        await asyncio.sleep(float(input["prompt"]))
    except asyncio.CancelledError:
        sleeper.cancelled.append(input)
        raise
    return {"response": "woke"}


@pytest.fixture(autouse=True)
def _fresh_sleeper():
    sleeper.started, sleeper.cancelled = [], []


async def test_text_passes_untouched_and_output_without_a_response_is_json(exposed):
    caller = await exposed(echo, "--input-key", "text")
    heard = await caller.ask("/help 数据", mode="pro", attachments=attached(("a.txt", b"hi")))
    assert json.loads(heard.answer) == {"text": "/help 数据", "attachments": [{"filename": "a.txt", "content": "aGk="}]}


async def test_a_clarification_is_a_query(exposed):
    async def picky(input, context):
        if "clarification" in input:
            return {"response": f"{input['clarification']['question']} {input['clarification']['answer']}"}
        return {"__clarification__": True, "question": "Size?", "context": {"options": ["S", "L"]}}

    assert (await (await exposed(picky)).ask("shirt", replies=["2"])).answer == "Size? L"


async def test_only_a_clear_yes_grants_a_permission(exposed):
    async def careful(input, context):
        if "permission" in input:
            return {"response": str(input["permission"]["granted"])}
        return {"__permission__": True, "action": "delete it", "reason": "it is old"}

    caller = await exposed(careful)
    for reply, granted in [("yes", True), (" Yes.\r\n", True), ("no", False), ("yes?", False), ("yes, but", False)]:
        heard = await caller.ask("tidy", replies=[reply])
        assert heard.answer == str(granted) and "delete it\nReason: it is old" in heard.questions[0].prompt


async def test_a_neurons_failure_is_an_error_with_its_text(exposed):
    async def broken(input, context):
        raise ValueError("no such city\r\nX-Injected: 1")

    heard = await (await exposed(broken)).ask("hi")
    assert (heard.code, heard.error) == (500, "no such city X-Injected: 1")


async def test_a_request_too_large_for_the_dev_synapse_is_refused(exposed, dev_synapse):
    caller = await exposed(echo, url=dev_synapse)
    assert (await caller.ask("数" * 11_000)).code == 400
    assert (await caller.ask("still there")).answer == '{"prompt": "still there"}'


async def test_a_neuron_that_dies_gives_an_error(exposed, dev_synapse):
    caller = await exposed(sleeper, url=dev_synapse)
    _, listening = caller.begin("600")
    await until(lambda: sleeper.started)
    exposed.worker._running = False  # so that nothing says goodbye
    await exposed.synapse.close()
    assert "absent or has died" in (await listening).error


async def test_a_neuron_that_is_restarted_gives_an_error_for_the_prompt_that_it_lost(exposed, dev_synapse):
    caller = await exposed(sleeper, url=dev_synapse)
    _, listening = caller.begin("600")
    await until(lambda: sleeper.started)
    exposed.worker._running = False
    await exposed.synapse.close()
    await asyncio.sleep(4)
    await exposed.host_neuron()
    assert "died or was cut off" in (await listening).error
    assert (await caller.ask("0")).answer == "woke"


async def test_a_neuron_that_blocks_its_event_loop_is_not_taken_for_dead(exposed):
    async def blocker(input, context):
        time.sleep(5)
        await asyncio.sleep(9)
        return {"response": "done"}

    caller = await exposed(blocker)
    await asyncio.sleep(0.3)  # for its answer to the adapter's first probe
    assert (await caller.ask("go")).answer == "done"


async def test_a_neuron_that_is_not_there_yet_gives_an_error(nats_server, run_command):
    await run_command("expose", "ghost", "--nats-url", nats_server.url, "--owner", "me")
    async with calling(nats_server.url, "ghost") as caller:
        assert "'ghost' is absent" in (await caller.ask("hi")).error


async def test_an_unknown_id_lists_the_neurons_that_were_found(exposed, nats_server):
    await exposed(echo)
    result = await asyncio.to_thread(cli, "expose", "my_fm", "--nats-url", nats_server.url, "--owner", "me")
    assert result.returncode == 1 and result.stderr.endswith("Found: my_fn\n")


async def test_the_limits_and_the_drain_are_those_of_deerflow(exposed, dev_synapse):
    flags = ["--max-runs", 1, "--max-queue", 1, "--run-timeout-s", 2, "--drain-s", 0.2]
    caller = await exposed(sleeper, *flags, url=dev_synapse)
    late, queued, refused = await asyncio.gather(*map(caller.ask, ["60", "0", "0"]))
    assert "run_timeout_s" in late.error and (queued.statuses[0], queued.answer, refused.code) == (
        "queued",
        "woke",
        429,
    )
    _, listening = caller.begin("61")
    await until(lambda: len(sleeper.started) == 3)
    exposed.host.terminate()
    assert "shut down" in (await listening).error
    assert await until(lambda: sleeper.cancelled[1:]) and [c["prompt"] for c in sleeper.cancelled] == ["60", "61"]


async def test_an_unsigned_caller_is_refused_where_senders_are_listed(exposed):
    caller = await exposed(echo, "--allowed-senders", "U" + "A" * 55)
    assert (await refusal(caller, b"hi"))[1]["Nats-Service-Error-Code"] == "401"


@needs_tools
async def test_a_provider_neuron_passes_the_protocol_check(exposed, nats_server):
    port = free_port()
    with Child(sys.executable, SHARED / "tools/scripted_model.py", port):
        caller = await exposed(Neuron(source="openai", model="m", api_key="k", endpoint=f"http://127.0.0.1:{port}/v1"))
        assert (await caller.ask("@tokens 3")).answer == words(3)
        check = [sys.executable, SHARED / "tools/protocol_check.py", nats_server.url, "my-fn"]
        result = await asyncio.to_thread(subprocess.run, check, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


async def test_deerflow_on_another_host_streams_asks_and_returns_files(served, run_command):
    owner = f"{served.name}x"
    await run_command("expose", "deerflow", "--nats-url", served.nats_url, "--namespace", served.name, "--owner", owner)
    async with calling(served.nats_url, "deerflow", owner) as caller:
        heard = await caller.ask("@options", replies=["@artifact"])
        assert (
            heard.answer == "One question. \n\nWriting it. \n\nReport ready." and len(heard.files["report.md"]) == 1033
        )
        assert (await caller.ask("@tokens 5000")).answer == words(5000)
        assert "@options" not in unwrapped((await caller.ask("@history", conversation=heard.conversation)).answer)


async def test_exposed_deerflow_keeps_callers_apart_from_its_memory(standin, start_host, run_command, nats_server):
    standin.memory = True
    await start_host(standin, "--no-synadia")
    await run_command("expose", "deerflow", "--nats-url", nats_server.url, "--owner", "me")
    async with calling(nats_server.url, "deerflow") as caller:
        assert (await caller.ask("hi")).code == 403
