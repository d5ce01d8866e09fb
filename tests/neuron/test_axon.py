"""DeerFlowAxon and DeerFlowNeuron on stock Dendrites and Synapses."""

import asyncio
import base64
import os
from contextlib import AsyncExitStack

import pytest
from cosmonapse import Axon, Dendrite, MemorySynapse, SignalType, connect_synapse
from cosmonapse.glia import Glia, TraceLimits, Verdict

from cosmo_deerflow import DeerFlowAxon, DeerFlowNeuron
from cosmo_deerflow.testing import Answer
from tests.harness.callers import code_of, dispatch, output_of, until, unwrapped, words


@pytest.fixture
async def host(dev_synapse, nats_server, standin):
    """Hosts Axons on a Synapse, and returns an orchestrator. They stop before the servers do."""
    async with AsyncExitStack() as stack:

        async def start(url, *axons, **worker_options):
            ends = [MemorySynapse()] * 2 if url == "memory" else [await connect_synapse(url) for _ in range(2)]
            for synapse in ends:
                stack.push_async_callback(synapse.close)
            worker = Dendrite(synapse=ends[0], role="worker", **worker_options)
            for axon in axons:
                worker.attach_axon(axon)
            await stack.enter_async_context(worker)
            await asyncio.sleep(0.05)  # no Synapse confirms a subscription
            return await stack.enter_async_context(Dendrite(synapse=ends[1], heartbeat_s=0))

        yield start


@pytest.fixture(params=["memory", "dev", "nats"])
def synapse_url(request, dev_synapse, nats_server):
    return {"memory": "memory", "dev": dev_synapse, "nats": nats_server.url}[request.param]


async def test_a_question_is_answered_on_every_synapse(host, synapse_url, gateway):
    orchestrator = await host(synapse_url, DeerFlowAxon(neuron_id="deerflow", **gateway.settings))
    async with await orchestrator.dispatch(neuron="deerflow", input={"prompt": "@options"}, scope="terminal") as path:
        await orchestrator.respond_to_clarification(await path.wait(60), answer="2")
        assert unwrapped(output_of(await path.wait(60))["response"]) == "echo: SQLite"


async def test_questions_of_the_same_instant_have_ids_of_their_own(host, standin):
    orchestrator = await host("memory", DeerFlowAxon(deerflow_url=standin.url))
    asked = await asyncio.gather(*(dispatch(orchestrator, prompt="@ask") for _ in range(50)))
    assert len({question.id for question in asked}) == 50


async def test_text_and_reasoning_stream_when_asked_for(host, gateway):
    orchestrator = await host("memory", DeerFlowAxon(**gateway.settings))
    said = {"text": "", "reasoning": "", "run": "", "usage": ""}
    async with await orchestrator.dispatch(neuron="deerflow", input={"prompt": "@think", "stream": True}) as path:
        async for signal in path:
            if signal.type is not SignalType.CONTEXT_SYNC:
                break
            said[signal.payload["snapshot"]["kind"]] += signal.payload["snapshot"].get("delta", "")
    assert said == {"text": "The answer.", "reasoning": "private reasoning", "run": "", "usage": ""}


async def test_the_plain_neuron_works_on_a_stock_axon(host, synapse_url, gateway):
    orchestrator = await host(synapse_url, Axon(neuron_id="deerflow", neuron_fn=DeerFlowNeuron(**gateway.settings)))
    async with await orchestrator.dispatch(neuron="deerflow", input={"prompt": "@ask"}) as path:
        await orchestrator.respond_to_clarification(await path.wait(60), answer="@history")
        assert "@ask" in output_of(await path.wait(60))["response"]


@pytest.mark.parametrize("stock", [True, False])
async def test_an_answer_that_quotes_a_tool_call_stays_an_answer(host, standin, stock):
    neuron = DeerFlowNeuron(deerflow_url=standin.url)
    axon = Axon(neuron_id="deerflow", neuron_fn=neuron) if stock else DeerFlowAxon(deerflow_url=standin.url)
    call = '<tool_call>{"name": "search", "arguments": {"q": "x"}}</tool_call>'
    assert call in output_of(await dispatch(await host("memory", axon), prompt=call))["response"]


async def test_the_neuron_can_be_called_directly_and_reads_the_environment(standin, monkeypatch):
    monkeypatch.setenv("DEERFLOW_URL", standin.url)
    async with DeerFlowNeuron() as neuron:
        assert (await neuron({"prompt": "@tokens 2"}, []))["response"] == words(2)
        for bad in (
            {},
            {"prompt": " "},
            {"prompt": 5},
            {"prompt": "\ud800"},
            {"clarification": {"answer": ["\ud800"]}},
            "hi",
            {"action": "result"},
        ):
            assert (await neuron(bad, []))["code"] == "BAD_INPUT"
    assert len(standin.runs) == 1


async def test_an_axon_serves_again_when_its_dendrite_is_started_again(standin):
    dendrite = Dendrite(synapse=MemorySynapse())
    dendrite.attach_axon(DeerFlowAxon(deerflow_url=standin.url))
    for _ in range(2):
        async with dendrite:
            assert output_of(await dispatch(dendrite, prompt="@tokens 1"))["response"] == "w0 "


def test_a_detached_run_outlives_the_event_loop_that_started_it(gateway):
    neuron = DeerFlowNeuron(**gateway.settings)

    async def collect(handle):
        async with neuron:
            return await neuron({"action": "result", "handle": handle})

    detached = asyncio.run(neuron({"action": "detach", "prompt": "@tokens 20 0.05"}))
    assert asyncio.run(collect(detached["meta"]["handle"]))["response"] == words(20)


async def test_stop_cancels_running_and_queued_runs(host, synapse_url, standin):
    orchestrator = await host(synapse_url, DeerFlowAxon(deerflow_url=standin.url, max_runs=1, max_queue=1))
    running = await orchestrator.dispatch(neuron="deerflow", input={"prompt": "@sleep 60"})
    await running.wait_for(SignalType.CONTEXT_SYNC, 30)
    queued = await orchestrator.dispatch(neuron="deerflow", input={"prompt": "never"})
    assert (await queued.wait_for(SignalType.CONTEXT_SYNC, 30)).payload["snapshot"] == {"kind": "queued"}
    full = (await dispatch(orchestrator, prompt="too many")).payload
    assert (full["code"], full["recoverable"]) == ("OVERLOADED", True)

    at_ack = []

    @orchestrator.on_signal(SignalType.STOPPED, trace_id=running.trace_id)
    async def note(ack):
        if ack.payload["cancelled"]:  # the orchestrator acknowledges too, for its Pathway
            at_ack.append(standin.runs[0].status)

    await orchestrator.ensure_subscribed(SignalType.STOPPED)
    await orchestrator.stop_trace(queued.trace_id)
    await orchestrator.stop_trace(running.trace_id)
    assert await until(lambda: at_ack) == ["interrupted"]
    assert output_of(await dispatch(orchestrator, prompt="@tokens 1"))["response"] == "w0 "
    assert [run.prompt for run in standin.runs] == ["@sleep 60", "@tokens 1"]


async def test_a_run_that_cannot_be_cancelled_is_not_reported_as_stopped(host, standin):
    orchestrator, seen = await host("memory", DeerFlowAxon(deerflow_url=standin.url)), []

    async def note(signal):
        seen.append(signal)

    task = await orchestrator.dispatch_task(neuron="deerflow", input={"prompt": "@sleep 60"})
    await until(lambda: standin.runs)
    standin.foreign_worker = True
    await orchestrator.synapse.subscribe("cosmonapse.default.*", note)
    await orchestrator.stop_trace(task.trace_id)
    [error] = await until(lambda: [signal for signal in seen if signal.type is SignalType.ERROR])
    await dispatch(orchestrator, action="models")
    assert error.payload["code"] == "STOP_FAILED" and SignalType.STOPPED not in [signal.type for signal in seen]


async def test_a_dendrite_that_stops_tells_its_caller_and_leaves_the_run(host, synapse_url, standin):
    axon = DeerFlowAxon(deerflow_url=standin.url, drain_s=0.1)
    waiting = asyncio.create_task(dispatch(await host(synapse_url, axon), prompt="@sleep 60"))
    await until(lambda: standin.runs)
    await axon.dendrite.stop()
    error = (await waiting).payload
    assert (error["code"], error["recoverable"], "/result h1_" in error["message"]) == ("SHUTTING_DOWN", True, True)
    assert standin.runs[0].status == "running"


async def test_other_axons_and_observers_on_the_dendrite_still_get_their_tasks(host, nats_server, standin):
    async def echo(input, context):
        return input

    axon, observed = DeerFlowAxon(deerflow_url=standin.url), []

    @axon.host.on_task_signal
    async def observe(task):
        observed.append(task)

    orchestrator = await host(nats_server.url, axon, Axon(neuron_id="echo", neuron_fn=echo))
    for _ in range(5):
        assert output_of(await dispatch(orchestrator, "echo", n=1)) == {"n": 1}
        assert output_of(await dispatch(orchestrator, prompt="@tokens 1"))["response"] == "w0 "
    assert len(observed) == 10


async def test_an_answer_too_large_for_the_dev_synapse_streams_and_is_read_in_pieces(host, dev_synapse, standin):
    orchestrator, streamed = await host(dev_synapse, DeerFlowAxon(deerflow_url=standin.url)), []
    async with await orchestrator.dispatch(
        neuron="deerflow", input={"prompt": "@tokens 20000", "stream": True}
    ) as path:
        path.on(SignalType.CONTEXT_SYNC)(lambda signal: streamed.append(signal.payload["snapshot"]))
        error = await path.wait(60)
    assert code_of(error) == "TOO_LARGE" and "".join(part.get("delta", "") for part in streamed) == words(20000)
    handle, answer = error.payload["message"].split()[-1], ""
    while piece := output_of(await dispatch(orchestrator, action="file", handle=handle, offset=len(answer)))[
        "response"
    ]:
        answer += piece
    assert answer == words(20000)


@pytest.mark.slow
async def test_a_50_mib_report_comes_exact_through_the_dev_synapse(host, dev_synapse, standin):
    orchestrator = await host(dev_synapse, DeerFlowAxon(deerflow_url=standin.url))
    report = os.urandom(50 << 20)
    standin.script = lambda turn: Answer("Done.", {"report.md": report})
    meta = output_of(await dispatch(orchestrator, prompt="Report"))["meta"]
    assert meta["artifacts"] == [{"filename": "report.md", "size": len(report)}]
    got = bytearray()
    while len(got) < len(report):
        piece = await dispatch(
            orchestrator, action="file", handle=meta["handle"], filename="report.md", offset=len(got)
        )
        got += base64.b64decode(output_of(piece)["meta"]["artifacts"][0]["content"])
    assert got == report


async def test_progress_does_not_bypass_an_enforcing_card(host, standin):
    card, seen = Glia(mode="enforce"), []

    @card.on_signal(direction="outbound", types=["AGENT_OUTPUT"])
    def no_reports(signal):
        return Verdict.deny("no reports") if "Report" in str(signal.payload) else None

    async def note(signal):
        seen.append(signal.encode())

    orchestrator = await host("memory", DeerFlowAxon(deerflow_url=standin.url, glia=card, tool_outputs=True))
    await orchestrator.synapse.subscribe("cosmonapse.default.*", note)
    assert output_of(await dispatch(orchestrator, prompt="@artifact", stream=True))["refused_by"] == "policy"
    assert seen and not any(b"Report" in signal or b"Writing" in signal for signal in seen)


async def test_a_trace_limit_ends_the_progress_but_not_the_run(host, standin):
    limits = Glia(mode="enforce", limits=TraceLimits(max_actions=3))
    orchestrator = await host("memory", DeerFlowAxon(deerflow_url=standin.url), glia=limits)
    assert output_of(await dispatch(orchestrator, prompt="@loop 5"))["response"] == "Loop done."


async def test_tool_outputs_are_shown_where_the_operator_allows(host, standin):
    orchestrator = await host("memory", DeerFlowAxon(deerflow_url=standin.url, tool_outputs=True))
    async with await orchestrator.dispatch(neuron="deerflow", input={"prompt": "@loop 1"}) as path:
        assert (await path.wait_for(SignalType.TOOL_RESULT, 30)).payload["result"] == "OK"
