"""Replicas share a store. A host whose address is served from another one stands by."""

import asyncio

import pytest
from cosmonapse import Dendrite, MemorySynapse

from cosmo_deerflow import Client, DeerFlowAxon
from cosmo_deerflow.standby import Claim
from cosmo_deerflow.testing import StandInGateway
from tests.harness.callers import dispatch, output_of, until, words
from tests.harness.gateways import LOGIN, GatewayAt
from tests.harness.processes import cli_here


@pytest.fixture(autouse=True)
def _quick_elections(monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.standby.CHECK_EVERY_S", 0.1)
    monkeypatch.setattr("cosmo_deerflow.synapse.axon.PATIENT_CENSUS_S", 0.6)
    monkeypatch.setattr("cosmo_deerflow.host.health.CHECK_EVERY_S", 0.6)


def stores(tmp_path):
    return [f"sqlite:///{tmp_path}/{name}.db" for name in "ab"]


async def ask_both_sides(host, count=6):
    async with host.caller() as caller, host.orchestrator() as orchestrator:
        for _ in range(count):
            assert (await caller.ask("@tokens 1")).answer == words(1)
            assert output_of(await dispatch(orchestrator, prompt="@tokens 1"))["response"] == words(1)


async def test_a_host_beside_another_store_stands_by_says_why_and_takes_over(standin, embed_host, tmp_path, scope):
    first, second = [await embed_host(standin, namespace=scope, job_store=url) for url in stores(tmp_path)]
    await until(lambda: second.log.count("another job store") == 2)
    await ask_both_sides(first)
    assert (first.log.count("outcome=answer"), second.host.obstacles()) == (12, [])
    async with first.orchestrator() as orchestrator:
        left = output_of(await dispatch(orchestrator, prompt="@tokens 20 0.1", key="k", action="detach"))["meta"]
        await first.stop()
        await second.wait_for("serving the Neuron")
        await second.wait_for(f"adopted job={left['job_id']}")
        assert output_of(await dispatch(orchestrator, prompt="@tokens 20 0.1", key="k"))["response"] == words(20)
    await ask_both_sides(second)
    assert len(standin.runs) == 25


@pytest.mark.slow
async def test_a_standby_takes_over_while_the_host_before_it_still_drains(standin, embed_host, tmp_path, scope):
    first, second = [await embed_host(standin, namespace=scope, job_store=url, drain_s=30) for url in stores(tmp_path)]
    async with first.caller() as caller:
        heard, listening = caller.begin("@tokens 50 0.1")
        await until(lambda: heard.text)
        stopping = asyncio.create_task(first.stop())
        await second.wait_for("serving the Neuron")
        await second.wait_for("serving agents.prompt")
        await asyncio.sleep(1)
        await ask_both_sides(second)
        assert not stopping.done() and (await listening).answer == words(50)
        await stopping


async def test_of_hosts_that_start_together_each_side_is_served_from_one_store(standin, embed_host, tmp_path, scope):
    hosts = await asyncio.gather(*(embed_host(standin, namespace=scope, job_store=url) for url in stores(tmp_path)))
    await until(lambda: sum(host.log.count("standing by") for host in hosts) >= 2)
    await asyncio.sleep(0.5)
    await ask_both_sides(hosts[0])
    for caller in "unsigned", "workflow":
        assert sorted(host.log.count(f"caller={caller}") for host in hosts) == [0, 6]


def test_the_rank_is_by_ability_then_age_then_id():
    claims = [Claim("z", 1), Claim("a", 2), Claim("b", 2), Claim("a", 0, can_work=False)]
    assert sorted([*claims[2:], *claims[:2]], key=lambda claim: claim.rank) == claims


async def test_one_that_can_work_outranks_one_that_cannot(embed_host, tmp_path, scope):
    async with StandInGateway(login=LOGIN) as standin:
        logins = [(LOGIN[0], "wrong"), LOGIN]
        stuck, able = [
            await embed_host(GatewayAt(standin.url, login), namespace=scope, job_store=url)
            for login, url in zip(logins, stores(tmp_path), strict=True)
        ]
        await until(lambda: stuck.log.count("standing by") == 2)
        await ask_both_sides(able)


async def test_a_host_that_stands_down_gives_up_its_leases(standin, replica):
    first, second = await replica(standin), await replica(standin)
    waiting = asyncio.create_task(first("@sleep 1"))
    await until(lambda: standin.runs)
    await asyncio.sleep(0.1)
    await first.neuron.service.set_serving(False)
    error = await waiting
    assert (error["code"], (await first("hi"))["code"]) == ("SHUTTING_DOWN", "OVERLOADED")
    await second.ok(action="result", handle=error["handle"])
    assert [report.outcome for report in first.reports + second.reports] == ["handed_over", "answer"]


async def test_an_axon_in_a_program_stands_by_too(standin, tmp_path):
    synapse, dendrites = MemorySynapse(), []
    for url in stores(tmp_path):
        dendrites.append(dendrite := Dendrite(synapse=synapse, role="worker"))
        dendrite.attach_axon(DeerFlowAxon(deerflow_url=standin.url, job_store=url))
    async with dendrites[0], dendrites[1], Dendrite(synapse=synapse) as orchestrator, Client.on(orchestrator) as client:
        for _ in range(6):
            await client.run("hi")
        assert [len(await client.jobs()) for _ in range(4)] == [6] * 4


async def test_import_refuses_beside_a_host_with_another_store(standin, embed_host, tmp_path):
    own, other = stores(tmp_path)
    host = await embed_host(standin, job_store=own)
    async with host.caller() as caller:
        await caller.ask("hi")
    flags = ["import", "--nats-url", host.nats_url, "--owner", host.owner, "--deerflow-url", standin.url]
    refused = await asyncio.to_thread(cli_here, *flags, "--job-store", other)
    assert (refused.returncode, "another job store" in refused.stderr) == (1, True)
    await host.stop()
    done = await asyncio.to_thread(cli_here, *flags, "--job-store", other)
    assert (done.returncode, "of 1 conversations" in done.stdout) == (0, True)
