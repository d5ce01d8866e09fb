"""NATS, the host or the caller goes away."""

import asyncio
import json

import pytest
from cosmonapse import SignalType

from tests.harness.callers import calling, dispatch, orchestrating, output_of, until, words
from tests.harness.processes import NatsServer, free_port
from tests.harness.proxy import Proxy


async def restart(server, away_s=0.5):
    server.stop()
    await asyncio.sleep(away_s)
    await asyncio.to_thread(server.start)


async def test_a_restart_mid_answer_is_an_error_that_leads_to_the_whole_answer(standin, nats_server, embed_host):
    await embed_host(standin, nats_url=nats_server.url)
    async with calling(nats_server.url) as caller:
        heard, listening = caller.begin("@tokens 100 0.02")
        await until(lambda: heard.text)
        await restart(nats_server)
        assert (await listening).code == 500 and "lost" in heard.error and f"/result {heard.handle}" in heard.error
        assert (await caller.ask(f"/result {heard.handle}")).answer == words(100)
    assert len(standin.runs) == 1


@pytest.mark.slow
async def test_a_restart_before_any_text_loses_nothing_on_either_side(standin, nats_server, start_host):
    await start_host(standin, "--namespace", "dev")
    async with calling(nats_server.url) as caller, orchestrating(nats_server.url) as orchestrator:
        _, listening = caller.begin("@tokens 20 0.05", stream=False)
        waiting = asyncio.create_task(dispatch(orchestrator, prompt="@tokens 20 0.05"))
        await until(lambda: len(standin.runs) == 2)
        await restart(nats_server, away_s=2)
        assert (await listening).answer == output_of(await waiting)["response"] == words(20)


async def test_a_caller_who_alone_was_cut_off_gets_no_clean_end(standin, nats_server, embed_host):
    await embed_host(standin, nats_url=nats_server.url)
    async with Proxy(nats_server.url) as proxy, calling(proxy.url) as caller:
        heard, listening = caller.begin("@tokens 200 0.01")
        await until(lambda: heard.text)
        await proxy.cut_all()
        await listening
    assert "lost" in heard.error if heard.error else heard.answer == words(200)


@pytest.mark.slow
async def test_the_agent_is_found_and_beats_again_after_an_outage(standin, nats_server, embed_host):
    await embed_host(standin, nats_url=nats_server.url)
    await restart(nats_server, away_s=3)
    async with calling(nats_server.url) as caller:
        beats = await caller.nc.subscribe("agents.hb.df.*.*")
        assert (await caller.ask("@tokens 1")).answer == "w0 "
        assert json.loads((await beats.next_msg(30)).data)["gateway_reachable"]


async def test_callers_on_both_sides_hear_from_us_while_the_model_is_silent(
    standin, nats_server, embed_host, monkeypatch
):
    monkeypatch.setattr("cosmo_deerflow.synadia.stream.ACK_EVERY_S", 0.2)
    monkeypatch.setattr("cosmo_deerflow.synapse.liveness.KEEPALIVE_S", 1)
    await embed_host(standin, namespace="dev", deerflow_timeout_s=2, nats_url=nats_server.url)
    async with calling(nats_server.url) as caller, orchestrating(nats_server.url) as orchestrator:
        path = await orchestrator.dispatch(neuron="deerflow", input={"prompt": "@sleep 3"})
        chunks = [message async for message in caller.agent.prompt("@sleep 3", timeout=2)]
        assert chunks[-1].status.startswith("summary:")
        kinds = [(await path.wait_for(SignalType.CONTEXT_SYNC, 5)).payload["snapshot"]["kind"] for _ in range(2)]
        assert kinds == ["run", "keepalive"] and "echo" in output_of(await path.wait(30))["response"]


@pytest.mark.slow
async def test_sigterm_finishes_short_runs_and_leaves_long_ones_going(standin, start_host, nats_server):
    host = await start_host(standin, "--drain-s", 3, "--namespace", "dev", "--max-runs", 3)
    async with calling(nats_server.url) as caller, orchestrating(nats_server.url) as orchestrator:
        (_, short), (_, long) = caller.begin("@tokens 30 0.05"), caller.begin("@tokens 140 0.05")
        workflow = asyncio.create_task(dispatch(orchestrator, prompt="@sleep 60"))
        await until(lambda: len(standin.runs) == 3)
        waiting, queued = caller.begin("queued")
        await until(lambda: waiting.statuses)
        host.terminate()
        assert ((await queued).code, (await caller.ask("new")).code) == (429, 429)
        assert (await dispatch(orchestrator, prompt="new")).payload["recoverable"]
        assert (await short).answer == words(30)
        cut_off = await long
        assert cut_off.code == 500 and "shut down" in cut_off.error and f"/result {cut_off.handle}" in cut_off.error
        assert (await workflow).payload["code"] == "SHUTTING_DOWN"
        assert await asyncio.to_thread(host.process.wait, 30) == 0 and "Traceback" not in host.log
        await start_host(standin)
        assert (await caller.ask(f"/result {cut_off.handle}")).answer == words(140)
    assert sorted(run.status for run in standin.runs) == ["running", "success", "success"]


@pytest.mark.slow
async def test_sigterm_ends_a_host_whose_nats_is_away(standin, start_host, nats_server):
    host = await start_host(standin, "--drain-s", 0.5, "--namespace", "dev")
    async with calling(nats_server.url) as caller, orchestrating(nats_server.url) as orchestrator:
        await orchestrator.dispatch_task(neuron="deerflow", input={"prompt": "@tokens 900 0.05", "stream": True})
        _, listening = caller.begin("@tokens 900 0.05")
        await until(lambda: len(standin.runs) == 2)
        listening.cancel()
    nats_server.child.kill()
    await until(lambda: "reconnecting" in host.log)
    host.terminate()
    assert await asyncio.to_thread(host.process.wait, 60) == 0 and "Traceback" not in host.log


@pytest.mark.slow
async def test_a_draining_host_leaves_new_work_to_its_replica(standin, start_host, nats_server):
    leaving = await start_host(standin, "--namespace", "dev")
    async with calling(nats_server.url) as caller, orchestrating(nats_server.url) as orchestrator:
        heard, listening = caller.begin("@tokens 120 0.05")
        await until(lambda: heard.text)
        await start_host(standin, "--namespace", "dev")
        leaving.terminate()
        await asyncio.sleep(1.5)  # it first asks who else is there
        for _ in range(10):
            assert (await caller.ask("@tokens 1")).answer == "w0 "
            assert output_of(await dispatch(orchestrator, prompt="@tokens 1"))["response"] == "w0 "
        assert (await listening).answer == words(120)


@pytest.mark.parametrize("prompt", ["@sleep 60", "@tokens 900 0.05"])
async def test_a_vanished_callers_run_is_cancelled(standin, nats_server, embed_host, prompt):
    await embed_host(standin, caller_grace_s=1, nats_url=nats_server.url)
    async with calling(nats_server.url) as caller:
        heard, listening = caller.begin(prompt)
        await until(lambda: heard.statuses)
        listening.cancel()
    await until(lambda: standin.runs[0].status == "interrupted")


async def test_a_vanished_callers_run_goes_on_for_one_who_follows_it(standin, nats_server, embed_host):
    hosts = [await embed_host(standin, caller_grace_s=1, nats_url=nats_server.url) for _ in range(2)]
    async with calling(nats_server.url) as follower:
        async with calling(nats_server.url) as caller:
            heard, listening = caller.begin("@tokens 120 0.025")
            await until(lambda: heard.text)
            listening.cancel()
        assert (await follower.ask(f"/result {heard.handle}")).answer == words(120)
    assert any("The caller's connection is gone" in host.log for host in hosts) and len(standin.runs) == 1


async def test_a_detached_run_outlives_a_follower_who_vanishes(standin, nats_server, embed_host):
    await embed_host(standin, caller_grace_s=0.4, nats_url=nats_server.url)
    async with calling(nats_server.url) as caller:
        heard, listening = caller.begin(f"/result {(await caller.ask('/detach @tokens 30 0.05')).handle}")
        await until(lambda: heard.text)
        listening.cancel()
    assert await until(lambda: standin.runs[0].status != "running" and standin.runs[0].status) == "success"


async def test_a_host_that_may_use_only_the_sdks_inboxes_still_hears_of_a_lost_chunk(standin, embed_host):
    allowed = '["agents.>", "$SRV.>", "_INBOX.agents.>"]'
    permissions = f"{{publish: {allowed}, subscribe: {allowed}}}"
    users = f"{{user: host, password: pw, permissions: {permissions}}}, {{user: anyone, password: pw}}"
    with NatsServer(config=f"authorization {{users: [{users}]}}\nno_auth_user: anyone") as server:
        host = await embed_host(standin, nats_url=server.url.replace("//", "//host:pw@"))
        async with calling(server.url) as caller:
            assert (await caller.ask("@ask", replies=["@tokens 1"])).answer.endswith("w0 ")
            inbox = await caller.nc.subscribe("_INBOX.agents.mine")
            await caller.nc.publish(caller.agent.prompt_subject, b"@tokens 100 0.02", reply=inbox.subject)
            while b"response" not in (await inbox.next_msg(30)).data:
                pass
            await inbox.unsubscribe()
            await asyncio.sleep(0.5)
            inbox = await caller.nc.subscribe(inbox.subject)
            while (message := await inbox.next_msg(30)).data and not message.headers:
                pass
            assert "lost" in message.headers["Nats-Service-Error"]
        await host.stop()
    assert "ermissions" not in host.log


async def test_a_route_that_fails_between_slow_tokens_is_an_error(standin, embed_host, nats_210):
    """It is back before the next token, so only a chunk of the host's own can bounce."""
    route = free_port()
    cluster = "cluster {{name: c, listen: 127.0.0.1:{}, no_advertise: true, pool_size: -1, routes: [{}]}}"
    with NatsServer(config=cluster.format(route, ""), program=nats_210) as near:
        host = await embed_host(standin, nats_url=near.url)
        async with Proxy(f"nats://127.0.0.1:{route}") as proxy:
            with NatsServer(config=cluster.format(free_port(), f'"{proxy.url}"'), program=nats_210) as far:
                async with calling(far.url) as caller:
                    heard, listening = caller.begin("@tokens 3 2")
                    await until(lambda: heard.text)
                    await proxy.cut_all()
                    assert "lost" in (await listening).error
        await host.stop()


async def test_every_detach_at_a_shutdown_gets_a_handle_or_starts_nothing(gateway, embed_host):
    host = await embed_host(gateway, drain_s=25 if gateway.is_real else 0)
    async with host.caller() as caller:
        asking = [caller.begin(f"/detach @sleep {number}") for number in range(8)]
        await until(lambda: any(heard.statuses for heard, _ in asking))
        await host.stop()
        replies = await asyncio.gather(*(listening for _, listening in asking))
    assert {heard.code for heard in replies} <= {None, 429}
    assert all(heard.answer == heard.handle for heard in replies if heard.code is None)
    assert not any(heard.details("run") for heard in replies if heard.code)
