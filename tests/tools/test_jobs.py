"""A call and its job: who may call, what the target learns, and what happens when either side is away."""

import asyncio
import json
import logging
import secrets
import time

import pytest
from cosmonapse import Axon, Dendrite, Effector, InMemoryEngram, MemorySynapse, Signal, connect_synapse
from synadia_ai.agent_service import AgentService

from cosmo_deerflow import BridgeError, Client, DeerFlowAxon, SynadiaAxon
from cosmo_deerflow.settings.loading import load_settings
from tests.harness.callers import dispatch, until
from tests.harness.processes import free_port
from tests.jobs.conftest import play
from tests.tools.conftest import TOKEN, call, calls, client_of


@pytest.fixture
def is_open():
    return False


def signals_on(team):
    async def note(message):
        heard.append(Signal.model_validate_json(message.data))

    heard = []
    return heard, team.nc.subscribe(f"cosmonapse.{team.name}.*", cb=note)


async def test_a_run_that_is_no_job_of_ours_gets_only_open_tools(serve, team, deerflow):
    gateway, register = deerflow
    await register(bus=(await serve(tools=team.tools | {"helper": {"neuron": "helper", "open": True}})).settings)

    def run_directly(prompt):
        thread = f"/api/threads/{gateway.call('POST', '/api/threads', json={}).json()['thread_id']}"
        body = {"assistant_id": "lead_agent", "input": {"messages": [{"type": "human", "content": prompt}]}}
        gateway.call("POST", f"{thread}/runs/stream", json=body).raise_for_status()
        return str(gateway.call("GET", f"{thread}/state").json()["values"]["messages"][-1]["content"])

    assert "this run is none of them" in await asyncio.to_thread(run_directly, call("pricing", company="Acme"))
    assert "helped with" in await asyncio.to_thread(run_directly, call("helper", prompt="sums"))
    assert team.inputs == [{"prompt": "sums"}]


async def test_a_call_with_no_thread_or_that_of_an_ended_job_is_refused(server, standin, embed_host, team):
    assert "--install" in await server.error("pricing", company="Acme")
    host = await embed_host(standin, namespace=team.name)
    await (await client_of(host, team)).run("hi")
    server.http.headers["Cosmo-Thread"] = next(iter(standin.threads))
    assert ("FORBIDDEN" in await server.error("pricing", company="Acme"), team.inputs) == (True, [])


@pytest.mark.parametrize("by_subagent", [False, True])
async def test_callers_narrows_a_tool_and_the_target_and_the_log_learn_who_calls(
    serve, host_of, team, caplog, by_subagent
):
    caplog.set_level(logging.INFO, "cosmo_deerflow")
    tool = team.tools["pricing"] | {"callers": ["Workflow"], "origin_as": "origin"}
    host = await host_of((await serve(tools={"pricing": tool})).settings, mode="ultra")
    prompt = "@sub " * by_subagent + call("pricing", company="Acme", origin="forged")[by_subagent:]
    async with host.caller() as caller:
        heard = await caller.ask(prompt)
    assert "unsigned may not use" in heard.answer and not team.inputs
    heard, subscribing = signals_on(team)
    await subscribing
    async with host.orchestrator() as orchestrator:
        reply = await dispatch(orchestrator, prompt=prompt)
    job_id = reply.payload["output"]["meta"]["job_id"]
    origin = {"caller": "workflow", "job_id": job_id, "trace_id": reply.trace_id}
    assert team.inputs == [{"company": "Acme", "origin": origin}]
    assert [one.meta for one in heard if one.type.value == "TASK" and one.directed.id == "pricing"] == [
        {"origin": origin}
    ]
    assert f"tool=pricing caller=workflow job={job_id}" in caplog.text
    made, ended = ([one for one in heard if one.type.value == kind] for kind in ("TOOL_CALL", "TOOL_RESULT"))
    assert [one.parent_id for one in ended] == [one.id for one in made] != []


async def test_the_callers_root_id_reaches_an_agent_directly_and_through_a_bridge(serve, caller_of, team):
    envelopes, root_id = [], secrets.token_hex(16)
    agent = AgentService(agent="spy", owner=team.name, session_name="default", nc=team.nc)
    agent.on_prompt(lambda envelope, stream: envelopes.append(envelope.model_extra) or stream.send("seen"))
    await agent.start()
    team.stack.push_async_callback(agent.stop)
    await team.join(SynadiaAxon(f"spy.{team.name}.default", neuron_id="spy", nc=team.nc))
    tools = {"direct": {"agent": f"spy.{team.name}.default"}, "bridged": {"neuron": "spy"}}
    caller = await caller_of((await serve(tools=tools)).settings)
    for name in tools:
        heard = await caller.ask(call(name, prompt="hi"), root_id=root_id, thread_id=root_id)
        assert "seen" in heard.answer
        sent = envelopes.pop()
        assert (sent["root_id"], len(sent["thread_id"]), sent["thread_id"] != root_id) == (root_id, 32, True)
        assert sent["cosmo_origin"]["job_id"] == heard.details("run")[0]["job_id"]


@pytest.mark.parametrize("kind", ["neuron", "agent", "effector", "engram"])
async def test_a_call_waits_for_a_target_that_is_away_and_is_made_once(serve, team, monkeypatch, kind):
    monkeypatch.setattr("cosmo_deerflow.tools.targets.AWAY_S", 30)
    target = {"agent": {"agent": f"late.{team.name}.default"}, "effector": {"effector": "late", "tool": "t"}}
    server, made = await serve(tools={"late": target.get(kind, {kind: "late"}) | {"open": True}}), []
    waiting = asyncio.create_task(server.text("late", **{"query" if kind == "engram" else "prompt": "here"}))
    await asyncio.sleep(0.6)

    async def neuron(input, context):
        made.append(input)
        return {"response": "here"}

    if kind == "agent":
        agent = AgentService(agent="late", owner=team.name, session_name="default", nc=team.nc)
        agent.on_prompt(lambda envelope, stream: made.append(envelope) or stream.send("here"))
        await agent.start()
        team.stack.push_async_callback(agent.stop)
    elif kind == "effector":
        (effector := Effector.serve(effector_id="late")).on_tool_call(lambda tool, args: made.append(args) or "here")
        await team.join(effector=effector)
    elif kind == "engram":
        await (engram := InMemoryEngram(engram_id="late")).imprint("add", {"content": "here"})
        await team.join(engram=engram)
    else:
        await team.join(Axon(neuron_id="late", neuron_fn=neuron))
    assert "here" in await waiting and len(made) == (kind != "engram")


async def test_tool_errors_names_the_tools_that_failed_a_subagents_too(server, host_of, team):
    client = await client_of(await host_of(server.settings), team)
    work = calls("bus_no_neuron", {"prompt": "x"}, "bus_pricing", {"company": "Acme"})
    assert (await client.run(play(work, {"text": "Done."}))).tool_errors == ("bus_no_neuron",)
    assert (await client.run(f"@sub {call('helper', prompt='fail')[1:]}", mode="ultra")).tool_errors == ("bus_helper",)
    assert (await client.run(call("pricing", company="Acme"))).tool_errors == ()


@pytest.mark.parametrize("by_subagent", [False, True])
async def test_a_required_tool_that_is_away_fails_the_job_and_its_key_gets_the_answer_later(
    serve, host_of, team, by_subagent
):
    tools = {"filings": {"neuron": "filings", "required": True}, "pricing": team.tools["pricing"]}
    client = await client_of(await host_of((await serve(tools=tools)).settings, mode="ultra"), team)
    prompt = play(calls("bus_filings", {"prompt": "Acme"}, "bus_pricing", {"company": "Acme"}), {"text": "Done."})
    prompt, filed = "@sub " * by_subagent + prompt[by_subagent:], []
    with pytest.raises(BridgeError, match=r"required tool filings cannot be reached.*send its key again") as failure:
        await client.run(prompt, key="k")
    assert (failure.value.recoverable, (await client.job(key="k").status()).state) == (True, "failed")

    async def filings(input, context):
        filed.append(input)
        return {"response": "filed"}

    await team.join(Axon(neuron_id="filings", neuron_fn=filings))
    result = await client.run(prompt, key="k")
    assert ("Done." in result.text, result.tool_errors, len(filed), len(team.inputs)) == (True, (), 1, 1)


async def test_a_required_tools_own_refusal_is_for_the_model_to_read(serve, host_of, team):
    tools = {"helper": {"neuron": "helper", "required": True}}
    client = await client_of(await host_of((await serve(tools=tools)).settings, tools=tools), team)
    assert "out of coffee" in (await client.run(call("helper", prompt="fail"))).text


async def test_a_required_tool_fails_the_job_although_it_is_the_server_that_is_away(serve, host_of, team):
    tools = {"pricing": team.tools["pricing"] | {"required": True}}
    server = await serve(tools=tools)
    client = await client_of(await host_of(server.settings, tools=tools), team)
    await client.run("hi")  # DeerFlow has the list now
    await server.stop()
    with pytest.raises(BridgeError, match="required tool pricing"):
        await client.run(call("pricing", company="Acme"), key="k")
    await serve(tools=tools, tools_port=server.settings.tools_port)
    result = await client.run(call("pricing", company="Acme"), key="k")
    assert ("42" in result.text, "Error" in result.text, result.tool_errors) == (True, False, ())


async def test_a_call_that_ended_beside_one_that_a_steer_cut_is_not_made_twice(server, host_of, team):
    client, pricing = await client_of(await host_of(server.settings), team), ("bus_pricing", {"company": "Acme"})
    job = await client.start(
        play(calls(*pricing, "bus_helper", {"prompt": "sleep 60"}), calls(*pricing), {"text": "Done."})
    )
    await until(lambda: len(team.inputs) == 2)
    await asyncio.sleep(0.3)
    await job.steer("go on")
    assert "Done." in (await job.result()).text and len(team.inputs) == 2


async def test_arguments_arrive_as_the_model_meant_them(serve, host_of, team):
    site = {"type": "object", "properties": {"n": {"type": "integer"}, "note": {"type": "string"}}}
    properties = {"company": {"type": "string"}, "year": {"type": "integer"}, "cleared": {"type": ["string", "null"]}}
    properties["sites"] = {"type": "array", "items": {"$ref": "#/$defs/site"}}
    schema = {"properties": properties, "required": ["company"], "$defs": {"site": site}}
    client = await client_of(
        await host_of((await serve(tools={"p": {"neuron": "pricing", "input_schema": schema}})).settings), team
    )
    sent = {"company": "[1]", "year": None, "cleared": None, "sites": json.dumps([{"n": 1, "note": None}, '{"n": 2}'])}
    await client.run(call("p", **sent))
    assert team.inputs == [{"company": "[1]", "cleared": None, "sites": [{"n": 1}, {"n": 2}]}]
    for bad in {"company": None}, {"company": "a", "sites": "[1,"}:
        assert "BAD_INPUT" in (await client.run(call("p", **bad))).text


async def test_one_process_with_no_broker_offers_its_own_neurons(deerflow):
    (gateway, register), inputs = deerflow, []

    async def pricing(input, context):
        inputs.append(input)
        return {"response": "42 euros"}

    settings = {"tools": {"pricing": {"neuron": "pricing"}}, "tools_port": free_port(), "tools_token": TOKEN}
    await register(bus=load_settings(settings))
    dendrites = [Dendrite(synapse=MemorySynapse()) for _ in range(2)]
    for dendrite in dendrites:
        dendrite.attach_axon(DeerFlowAxon(**settings, **gateway.settings))
        dendrite.attach_axon(Axon(neuron_id="pricing", neuron_fn=pricing))
    for _ in range(2):  # it can be started again, and beside a replica that has the port
        async with dendrites[0], dendrites[1]:
            assert "42 euros" in (await Client.on(dendrites[1]).run(call("pricing", prompt="Acme"))).text
    assert inputs == [{"prompt": "Acme"}] * 2


async def test_an_axon_with_tools_and_no_token_does_not_start():
    (dendrite := Dendrite(synapse=MemorySynapse())).attach_axon(DeerFlowAxon(tools={"a": {"neuron": "a"}}))
    with pytest.raises(BridgeError, match="tools_token is not set"):
        await dendrite.start()


@pytest.mark.slow
async def test_a_neuron_that_was_away_and_then_blocks_its_loop_is_not_taken_for_dead(serve, team, monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.tools.targets.AWAY_S", 30)
    server = await serve(tools={"late": {"neuron": "late", "open": True}})
    waiting = asyncio.create_task(server.text("late", prompt="hi"))

    async def late(input, context):
        time.sleep(1.5)
        await asyncio.sleep(6)
        return {"response": "here"}

    async def elsewhere():
        (dendrite := Dendrite(synapse=await connect_synapse(team.nats_url), namespace=team.name)).attach_axon(
            Axon(neuron_id="late", neuron_fn=late)
        )
        async with dendrite:
            await until(waiting.done)
        await dendrite.synapse.close()

    await asyncio.sleep(1)
    await asyncio.to_thread(asyncio.run, elsewhere())
    assert await waiting == "here"


async def test_a_steer_keeps_the_result_of_any_tool_that_ended_beside_the_cut_one(server, host_of, team, deerflow):
    host, gateway = await host_of(server.settings), deerflow[0]
    listing = {"description": "look", "path": "/mnt/user-data/workspace"}
    prompt = play(calls("ls", listing, "bus_helper", {"prompt": "sleep 60"}), {"text": "Done."})
    job = await (await client_of(host, team)).start(prompt)
    await until(lambda: team.inputs)
    await asyncio.sleep(0.5)
    await job.steer("go on")
    assert (await job.result()).text == "Done."
    thread = "/api/threads/" + (await host.wait_for(r"thread=(\S+)"))[1]
    state = (await asyncio.to_thread(gateway.call, "GET", f"{thread}/state")).json()
    assert [message["name"] for message in state["values"]["messages"] if message["type"] == "tool"] == ["ls"]
