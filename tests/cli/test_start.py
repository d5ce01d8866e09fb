import asyncio

import httpx
import psutil

from tests.harness.callers import calling, dispatch, orchestrating, output_of
from tests.harness.processes import free_port


async def test_local_needs_no_set_up_and_leaves_nothing_running(standin, run_command):
    standin.memory = True
    host = await run_command("start", "--local", "--deerflow-url", standin.url)
    [server] = psutil.Process(host.process.pid).children()
    try:
        assert {connection.laddr.ip for connection in server.net_connections()} == {"127.0.0.1"}
        async with calling(host.wait_for(r"NATS is at (\S+)")[1]) as caller:
            assert (await caller.ask("@tokens 1")).answer == "w0 "
    finally:
        host.terminate()
    assert await asyncio.to_thread(host.process.wait, 30) == 0 and not server.is_running()
    assert "--session default" in host.log


async def test_the_neuron_alone_needs_no_nats(standin, run_command, dev_synapse):
    await run_command("start", "--no-synadia", "--synapse", dev_synapse, "--deerflow-url", standin.url)
    async with orchestrating(dev_synapse) as orchestrator:
        assert output_of(await dispatch(orchestrator, prompt="@tokens 1"))["response"] == "w0 "


async def test_metrics_count_runs_on_loopback(standin, start_host, nats_server):
    port = free_port()
    host = await start_host(standin, "--metrics-port", port)
    async with calling(nats_server.url) as caller:
        await caller.ask("hi")
        await caller.ask("@fail 401")
    lines = httpx.get(f"http://127.0.0.1:{port}/metrics").text.splitlines()
    for line in ('runs_total{outcome="answer"} 1.0', 'runs_total{outcome="model_failed"} 1.0', "tokens_total 102.0"):
        assert f"cosmo_deerflow_{line}" in lines
    listening = [c.laddr for c in psutil.Process(host.process.pid).net_connections() if c.status == "LISTEN"]
    assert listening == [("127.0.0.1", port)]
