"""cosmonapse's own features, with DeerFlow as the Neuron."""

import asyncio
import json

import pytest
from click.testing import CliRunner
from cosmo.commands.validate import validate
from cosmonapse import Axon, ChatReceptor, Dendrite, SignalType, connect_synapse
from cosmonapse.glia import Glia, RepairPolicy, TraceLimits, Verdict

from cosmo_deerflow import BridgeError, DeerFlowAxon, DeerFlowNeuron
from tests.harness.callers import code_of, dispatch, output_of, unwrapped

LS = ["ls", {"description": "x", "path": "/mnt/user-data/workspace"}]


def play(*steps):
    return "@play " + json.dumps(steps)


def card_that(verdict, when, **scope):
    card = Glia(mode="enforce")
    card.on_signal(lambda signal: verdict if when(signal.payload) else None, **scope)
    return card


def reasking(when, **scope):
    return card_that(Verdict.deny("say pears"), when, direction="outbound", retry="reask", **scope)


def lacks_pears(payload):
    return "pears" not in payload["output"]["response"]


@pytest.fixture(params=["ours", "stock"])
def axon_with(request, owner):
    def make(settings, **keywords):
        if request.param == "ours":
            return DeerFlowAxon(scope=owner, **settings, **keywords)
        return Axon(neuron_id="deerflow", neuron_fn=DeerFlowNeuron(scope=owner, **settings), **keywords)

    return make


async def test_reask_continues_the_thread_with_the_reason(gateway, axon_with, hosted):
    front = await hosted(axon_with(gateway.settings, glia=reasking(lacks_pears, types=["AGENT_OUTPUT"])))
    first = output_of(await dispatch(front, prompt="@artifact", key="k"))
    assert "not accepted: say pears" in first["response"]
    assert [file["filename"] for file in first["meta"]["artifacts"]] == ["report.md"]
    assert first["meta"]["usage"]["input_tokens"] == 400  # three model calls, and the repair's
    again = output_of(await dispatch(front, prompt="@artifact", key="k"))
    history = output_of(await dispatch(front, prompt="@history", conversation=first["meta"]["conversation"]))
    assert again["meta"]["run_id"] == first["meta"]["run_id"]
    assert (history["response"].count("@artifact"), history["response"].count("say pears")) == (1, 1)


@pytest.mark.parametrize(
    "input",
    [
        {"prompt": "@ask"},
        {"prompt": "@fail 401"},
        {"prompt": "hi", "action": "detach"},
        {"message": "@ask", "history": []},
        {"prompt": "hi", "token_budget": 102},
    ],
)
async def test_reask_repeats_no_question_error_or_detach_and_keeps_the_budget(standin, axon_with, hosted, input):
    card = reasking(lambda _: True, types=["AGENT_OUTPUT", "CLARIFICATION", "ERROR"])
    front = await hosted(axon_with({"deerflow_url": standin.url}, glia=card))
    assert output_of(await dispatch(front, **input))["refused_by"] == "policy"
    assert len(standin.runs) == 1


async def test_the_repair_loop_and_its_hook_continue_the_thread(standin, hosted):
    axon = DeerFlowAxon(deerflow_url=standin.url, strict_output=True, repair=RepairPolicy())
    axon.detects_output(lambda raw: raw if "pears" in raw.get("response", "") else None)
    axon.repairs(lambda input, problem: {"prompt": "with pears"})
    assert "with pears" in output_of(await dispatch(await hosted(axon), prompt="hi"))["response"]
    assert [run.prompt for run in standin.runs] == ["hi", "with pears"] and len(
        {r.thread_id for r in standin.runs}
    ) == 1


@pytest.fixture
def replicas(standin, shared_nats, stack, owner):
    """Two DeerFlowAxons with a card each, on NATS, and their orchestrator."""

    async def start(make_card):
        for role in "worker", "worker", "orchestrator":
            synapse = await connect_synapse(shared_nats.url)
            stack.push_async_callback(synapse.close)
            dendrite = Dendrite(synapse=synapse, namespace=owner, role=role, heartbeat_s=0)
            if role == "worker":
                dendrite.attach_axon(DeerFlowAxon(deerflow_url=standin.url, glia=make_card(), drain_s=0))
            await stack.enter_async_context(dendrite)
            await synapse._nc.flush()
        return dendrite

    return start


@pytest.mark.parametrize(("direction", "kind"), [("inbound", "TASK"), ("outbound", "AGENT_OUTPUT")])
async def test_a_granted_escalation_gives_the_answer_once_through_any_replica(replicas, standin, direction, kind):
    front = await replicas(lambda: card_that(Verdict.escalate("ask"), bool, direction=direction, types=[kind]))
    for number in range(6):
        async with await front.dispatch(neuron="deerflow", input={"prompt": f"job {number}"}, scope="terminal") as path:
            asked = await path.wait(30)
            assert asked.type is SignalType.PERMISSION and len(standin.runs) == number + (direction == "outbound")
            await (front.grant_permission(asked) if number % 2 else front.respond_to_permission(asked, granted=True))
            final = await path.wait(30)
        assert (final.type, unwrapped(output_of(final)["response"])) == (SignalType.FINAL, f"echo: job {number}")
    async with await front.observe_pathway(asked.trace_id) as path:
        await front.respond_to_permission(asked, granted=True)
        assert code_of(await path.wait(30)) == "NOT_FOUND" and len(standin.runs) == 6


async def test_an_escalation_that_is_not_granted_runs_nothing(standin, axon_with, hosted):
    card = card_that(Verdict.escalate("ask"), lambda p: "prompt" in p["input"], direction="inbound", types=["TASK"])
    front = await hosted(axon := axon_with({"deerflow_url": standin.url}, glia=card))
    async with await front.dispatch(neuron="deerflow", input={"prompt": "hi"}) as path:
        await front.respond_to_permission(await path.wait(30), granted=False)
        error = (await path.wait(30)).payload
    cause = "not granted" if isinstance(axon, DeerFlowAxon) else "only a DeerFlowAxon"
    assert cause in error["message"] and standin.runs == []


def test_a_card_with_a_rule_against_tools_is_refused():
    rule = {"id": "no-bash", "verdict": "deny", "types": ["TOOL_CALL"], "tools": ["bash"], "always": True}
    with pytest.raises(BridgeError, match="'no-bash' cannot be enforced"):
        DeerFlowAxon(glia=Glia.load(json.dumps({"card_id": "c", "mode": "enforce", "policies": [rule]})))


@pytest.mark.parametrize("action", ["run", "detach"])
async def test_a_run_is_stopped_at_the_first_denied_tool_call(gateway, axon_with, hosted, action):
    card = card_that(Verdict.deny("no ls"), lambda p: p["tool"] == "ls", direction="outbound", types=["TOOL_CALL"])
    front = await hosted(axon_with(gateway.settings, glia=card))
    reply = await dispatch(front, action=action, prompt=play({"calls": [LS]}, {"sleep": 30, "text": "Done."}))
    if action == "run":
        assert code_of(reply) == "FORBIDDEN" and "'ls': no ls" in reply.payload["message"]
    async with asyncio.timeout(20):
        while output_of(await dispatch(front, action="list"))["meta"]["jobs"][0]["state"] != "cancelled":
            await asyncio.sleep(0.1)
    assert output_of(await dispatch(front, prompt="@artifact"))["response"] == "Report ready."


async def test_a_run_is_stopped_past_max_tool_calls(standin, hosted):
    card = Glia(mode="enforce", limits=TraceLimits(max_tool_calls=2))
    front = await hosted(DeerFlowAxon(deerflow_url=standin.url, glia=card))
    assert output_of(await dispatch(front, prompt="@loop 2"))["response"] == "Loop done."
    refused = await dispatch(front, prompt="@loop 3")
    assert "max_tool_calls is 2" in refused.payload["message"] and refused.payload["handle"]


async def test_what_a_context_fetcher_gives_reaches_the_model(standin, axon_with, hosted):
    async def fetch(reference):
        return ["Acme sells anvils.", {"customer": reference}]

    front = await hosted(axon_with({"deerflow_url": standin.url}, context_fetcher=fetch))
    await front.dispatch_and_wait(neuron="deerflow", input={"prompt": "hi"}, context_ref="acme", timeout_s=30)
    assert standin.runs[0].prompt == 'hi\n\nContext for this request:\n\nAcme sells anvils.\n\n{"customer":"acme"}'


async def test_nothing_runs_without_the_context_that_could_not_be_fetched(standin, hosted):
    async def fetch(reference):
        raise KeyError(reference)

    front = await hosted(DeerFlowAxon(deerflow_url=standin.url, context_fetcher=fetch))
    reply = await front.dispatch_and_wait(neuron="deerflow", input={"prompt": "hi"}, context_ref="x", timeout_s=30)
    assert "context_fetcher failed with KeyError" in reply.payload["message"] and standin.runs == []


@pytest.mark.parametrize(
    ("keyword", "message"), [("engrams", r"\[tools"), ("effectors", r"\[tools"), ("modee", "did you mean mode")]
)
def test_a_keyword_that_would_be_ignored_is_refused(keyword, message):
    with pytest.raises(BridgeError, match=message):
        DeerFlowAxon(**{keyword: [object()]})


@pytest.mark.parametrize(("scope", "shared"), [({"scope": "team"}, True), ({}, False)])
async def test_two_axons_share_conversations_and_handles_only_with_one_scope(standin, hosted, scope, shared):
    front = await hosted(*(DeerFlowAxon(neuron_id=name, deerflow_url=standin.url, **scope) for name in "ab"))
    first = output_of(await dispatch(front, "a", prompt="pears", conversation="c"))
    history = output_of(await dispatch(front, "b", prompt="@history", conversation="c"))["response"]
    found = await dispatch(front, "b", action="result", handle=first["meta"]["handle"])
    assert ("pears" in history, found.type is SignalType.AGENT_OUTPUT) == (shared, shared)


async def test_a_chat_is_told_of_a_presented_file(standin, hosted):
    chat = ChatReceptor(dendrite=await hosted(DeerFlowAxon(deerflow_url=standin.url)), neuron="deerflow")
    assert await chat.turn("@artifact") == "Report ready.\n\nFiles that come with this answer: report.md"


async def test_a_subclass_keeps_an_answer_that_quotes_a_tool_call(standin, hosted):
    class TeamNeuron(DeerFlowNeuron):
        pass

    call = '<tool_call>{"name": "ls", "arguments": {}}</tool_call>'
    front = await hosted(Axon(neuron_id="deerflow", neuron_fn=TeamNeuron(deerflow_url=standin.url)))
    assert output_of(await dispatch(front, prompt=play({"text": call})))["response"] == call


async def test_an_error_carries_its_job_and_is_still_a_valid_signal(standin, hosted, tmp_path):
    front = await hosted(DeerFlowAxon(deerflow_url=standin.url))
    error = await dispatch(front, prompt=play({"text": "The causes are", "finish": "length"}))
    assert (code_of(error), error.payload["usage"]["input_tokens"]) == ("INCOMPLETE", 100)
    assert (
        output_of(await dispatch(front, action="file", handle=error.payload["handle"]))["response"] == "The causes are"
    )
    (tmp_path / "signals.jsonl").write_bytes(error.encode() + b"\n")
    assert CliRunner().invoke(validate, [str(tmp_path / "signals.jsonl")]).exit_code == 0


async def test_a_replica_that_cannot_work_takes_tasks_only_while_no_other_can(standin, shared_nats, stack, owner):
    async def served_by():
        for synapse in synapses:
            await synapse._nc.flush()
        replies = [await dispatch(dendrite, action="models") for _ in range(24)]
        return {output_of(reply)["meta"]["assistants"][0] for reply in replies}

    axons, synapses = [DeerFlowAxon(deerflow_url=standin.url, assistant=name) for name in "ab"], []
    for axon in *axons, None:
        synapses.append(await connect_synapse(shared_nats.url))
        stack.push_async_callback(synapses[-1].close)
        dendrite = Dendrite(synapse=synapses[-1], namespace=owner)
        if axon:
            dendrite.attach_axon(axon)
        await stack.enter_async_context(dendrite)
    assert await served_by() == {"a", "b"}
    await axons[0].set_can_work(False)
    assert await served_by() == {"b"}
    await axons[1].set_can_work(False)
    await axons[0].set_can_work(False)
    assert await served_by() == {"a", "b"}
