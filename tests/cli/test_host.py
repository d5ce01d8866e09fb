"""What a host refuses to serve, and what it says of its health."""

import asyncio

import httpx
import pytest

from cosmo_deerflow.errors import BadSetting, Forbidden, Unreachable
from cosmo_deerflow.testing import StandInGateway
from tests.harness.callers import code_of, dispatch, orchestrating, output_of, until, words
from tests.harness.gateways import LOGIN, GatewayAt
from tests.harness.processes import free_port

KEY = "U" + "A" * 55
LISTS = [{"allowed_senders": [KEY]}, {"callers": {"ann": {"key": KEY}}}]


@pytest.fixture(autouse=True)
def _quick_checks(monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.host.health.CHECK_EVERY_S", 0.2)
    monkeypatch.setattr("cosmo_deerflow.host.health.LEAST_GAP_S", 0.1)
    monkeypatch.setattr("cosmo_deerflow.threads.accounts.MEMORY_CHECK_S", 0)


async def get(host, path):
    async with httpx.AsyncClient(verify=False) as http:
        return await http.get(f"http://127.0.0.1:{host.settings.metrics_port}{path}")


async def becomes(host, status):
    """The text of /readyz, once it has that status. The host stays alive all the while."""
    async with asyncio.timeout(30):
        while (ready := await get(host, "/readyz")).status_code != status:
            await asyncio.sleep(0.05)
    assert (await get(host, "/healthz")).status_code == 200
    return ready.text


@pytest.mark.parametrize("listed", LISTS, ids=["allowed_senders", "callers"])
@pytest.mark.parametrize("way", ["namespace", "alone", "same url", "same server"])
async def test_with_a_list_the_neuron_is_refused_on_the_same_nats(standin, embed_host, shared_nats, listed, way):
    settings = {
        "namespace": {"namespace": "dev"},
        "alone": {"synadia": False},
        "same url": {"synapse": shared_nats.url},
        "same server": {"synapse": shared_nats.url.replace("127.0.0.1", "localhost")},
    }[way]
    with pytest.raises(BadSetting, match=r"same NATS connection.*Serve it apart, with --synapse"):
        await embed_host(standin, **listed, **settings)


async def test_with_a_list_the_neuron_is_served_on_a_synapse_of_its_own(standin, embed_host, nats_server, dev_synapse):
    for url in (nats_server.url, dev_synapse):
        host = await embed_host(standin, allowed_senders=[KEY], synapse=url)
        async with orchestrating(url) as orchestrator:
            assert output_of(await dispatch(orchestrator, prompt="@tokens 1"))["response"] == words(1)
        await host.stop()


@pytest.mark.parametrize("settings", [{"synadia": False}, {"namespace": "dev", "session": "team"}])
async def test_the_neuron_is_refused_while_memory_is_on(standin, embed_host, settings):
    standin.memory = True
    with pytest.raises(Forbidden, match="long-term memory is on"):
        await embed_host(standin, **settings)


async def test_memory_that_is_turned_on_later_stops_the_neuron_until_it_is_off(standin, embed_host):
    host = await embed_host(standin, synadia=False, namespace="later", metrics_port=free_port())
    async with host.orchestrator() as orchestrator:
        standin.memory = True
        assert code_of(await dispatch(orchestrator, prompt="hi")) == "FORBIDDEN" and not standin.runs
        assert "long-term memory is on" in await becomes(host, 503)
        standin.memory = False
        assert await becomes(host, 200) and output_of(await dispatch(orchestrator, prompt="hi"))


@pytest.mark.parametrize(("mode", "serves"), [("middleware", True), ("tool", False)])
async def test_memory_that_is_not_injected_passes_unless_it_is_a_tool(standin, embed_host, mode, serves):
    standin.memory, standin.memory_injection, standin.memory_mode = True, False, mode
    [host] = await asyncio.gather(embed_host(standin, synadia=False), return_exceptions=True)
    assert isinstance(host, Forbidden) != serves


@pytest.mark.slow
async def test_a_replica_with_a_wrong_password_takes_work_only_while_no_other_can(embed_host):
    async with StandInGateway(login=LOGIN) as standin:
        bad = await embed_host(GatewayAt(standin.url, (LOGIN[0], "s3cret")), namespace="two", metrics_port=free_port())
        async with bad.caller() as caller, bad.orchestrator() as orchestrator:

            async def failures():
                heard = await asyncio.gather(*(caller.ask("hi") for _ in range(12)))
                signals = await asyncio.gather(*(dispatch(orchestrator, prompt="hi") for _ in range(12)))
                return sum(bool(each.error) for each in heard), sum(each.type.value == "ERROR" for each in signals)

            async def settles_at(expected):
                async with asyncio.timeout(30):
                    while await failures() != expected:
                        await asyncio.sleep(0.1)
                assert await failures() == expected

            assert await failures() == (12, 12) and bad.log.count("outcome=login_failed") == 24
            figures = (await get(bad, "/metrics")).text
            for caller_label in ("unsigned", "workflow"):
                assert f'prompts_failed_total{{caller="{caller_label}",outcome="login_failed"}} 12.0' in figures
            assert "gateway_reachable 0.0" in figures and "deerflow_password" in await becomes(bad, 503)
            good = await embed_host(GatewayAt(standin.url, LOGIN), namespace="two")
            await settles_at((0, 0))
            await good.stop()
            async with asyncio.timeout(30):
                while "deerflow_password" not in (await caller.ask("hi")).error:
                    await asyncio.sleep(0.1)
        assert standin.logins == 2 and "s3cret" not in bad.log
        await bad.stop()


async def test_what_the_adapter_or_the_neuron_refuses_is_logged_and_counted_once(standin, embed_host):
    host = await embed_host(standin, namespace="counted", metrics_port=free_port())
    async with host.caller() as caller, host.orchestrator() as orchestrator:
        assert [(await caller.ask(text)).code for text in ("/budget x hi", "/mode turbo hi", "/key k hi")] == [400] * 3
        assert code_of(await dispatch(orchestrator, prompt="hi", conversaton="x")) == "BAD_INPUT"
    figures = (await get(host, "/metrics")).text
    assert 'prompts_failed_total{caller="unsigned",outcome="bad_input"} 3.0' in figures
    assert 'prompts_failed_total{caller="workflow",outcome="bad_input"} 1.0' in figures
    assert host.log.count("outcome=bad_input") == 4


async def test_readyz_follows_deerflow_nats_and_the_drain(standin, embed_host, nats_server):
    host = await embed_host(standin, nats_url=nats_server.url, metrics_port=free_port(), drain_s=30)
    assert await becomes(host, 200) == "ok\n"
    await standin.crash()
    assert "DeerFlow" in await becomes(host, 503) and "gateway_reachable 0.0" in (await get(host, "/metrics")).text
    await standin.restart()
    await becomes(host, 200)
    nats_server.stop()
    assert "NATS at" in await becomes(host, 503)
    await asyncio.to_thread(nats_server.start)
    await becomes(host, 200)
    async with host.caller() as caller:
        heard, listening = caller.begin("@tokens 600 0.1")
        await until(lambda: heard.text)
        stopping = asyncio.create_task(host.stop())
        assert "draining" in await becomes(host, 503)
        await asyncio.to_thread(GatewayAt(standin.url).call, "POST", cancel_path(standin.runs[-1]))
        await asyncio.gather(stopping, listening)


def cancel_path(run):
    return f"/api/threads/{run.thread_id}/runs/{run.run_id}/cancel"


async def test_start_names_the_in_memory_back_end_and_a_missing_assistant(standin, embed_host):
    standin.database = "memory"
    host = await embed_host(standin, allowed_assistants=["analyst"])
    assert "in-memory back end" in host.log and "DeerFlow has no assistant 'analyst'" in host.log
    async with host.caller() as caller:
        assert "analyst" in (await caller.ask("/assistant analyst hi")).error


async def test_an_unreachable_synapse_is_named(standin, embed_host):
    with pytest.raises(Unreachable, match=r"The Synapse at cosmo://127\.0\.0\.1:\d+ is unreachable"):
        await embed_host(standin, synapse=f"cosmo://127.0.0.1:{free_port()}")


async def test_a_host_ends_although_nats_is_away(standin, embed_host, nats_server):
    host = await embed_host(standin, nats_url=nats_server.url, namespace="away")
    nats_server.stop()
    await host.wait_for("lost NATS")
    await host.stop()
    await until(lambda: not any("_attempt_reconnect" in repr(task) for task in asyncio.all_tasks()), 10)
    await asyncio.to_thread(nats_server.start)
