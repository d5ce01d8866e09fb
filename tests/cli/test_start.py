import asyncio
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from cosmo_deerflow import BridgeError, Client
from cosmo_deerflow.errors import BadSetting
from cosmo_deerflow.host.local_nats import claimed_store
from tests.harness.callers import calling, dispatch, orchestrating, output_of, until, words
from tests.harness.processes import free_port


async def test_local_needs_no_set_up_lets_in_its_user_alone_and_leaves_nothing(
    standin, run_command, tmp_path, monkeypatch
):
    standin.memory = True
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    host = await run_command("start", "--local", "--deerflow-url", standin.url, env={"XDG_STATE_HOME": str(tmp_path)})
    [server] = psutil.Process(host.process.pid).children()
    try:
        assert {connection.laddr.ip for connection in server.net_connections()} == {"127.0.0.1"}
        url, url_file = host.wait_for(r"NATS is at (\S+)")[1], Path(host.wait_for(r"which is in (\S+)")[1])
        async with calling(private_url := url_file.read_text().strip()) as caller:
            assert (await caller.ask("@tokens 1")).answer == "w0 "
        monkeypatch.setattr("cosmo_deerflow.synadia.remote.STALL_S", 3600)  # with no owner, it waits for no other
        async with Client.connect(nats_url=url) as client:
            assert (await client.run("@tokens 1", key="q3/acme")).text == "w0 "
        assert urlsplit(private_url).username not in host.log + str(server.cmdline())
        assert url_file.stat().st_mode & 0o077 == 0
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
        with pytest.raises(BridgeError, match="credentials"):
            await Client.connect(nats_url=url).__aenter__()
    finally:
        host.terminate()
    assert await asyncio.to_thread(host.process.wait, 30) == 0 and not server.is_running()
    assert "--session default" in host.log and "memory is shared" in host.log


async def test_a_job_queued_under_local_survives_a_killed_host(standin, run_command, tmp_path):
    async def start():
        flags = ["--local", "--owner", "me", "--max-runs", 1, "--deerflow-url", standin.url]
        host = await run_command("start", *flags, env={"XDG_STATE_HOME": str(tmp_path), "COSMO_DEERFLOW_JOB_STORE": ""})
        return host, Path(host.wait_for(r"which is in (\S+)")[1]).read_text().strip()

    host, url = await start()
    [server] = psutil.Process(host.process.pid).children()
    async with calling(url) as caller:
        running, queued = [(await caller.ask(f"/detach {text}")).answer for text in ("@tokens 600 0.1", "@tokens 2")]
    host.kill()
    await until(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)
    assert len(standin.runs) == 1 and list(tmp_path.glob("cosmo-deerflow/jobs/*.db"))
    async with calling((await start())[1]) as caller:
        assert (await caller.ask(f"/result {queued}")).answer == words(2)
        await caller.ask(f"/stop {running}")


def test_two_local_servers_never_share_a_store(tmp_path):
    with claimed_store(tmp_path / "store") as first, claimed_store(tmp_path / "store") as second:
        assert (first.name, second.name) == ("store", "store-2")
    with claimed_store(tmp_path / "store") as again:
        assert again == first


async def test_job_queue_without_jetstream_says_so(standin, embed_host, nats_server):
    with pytest.raises(BadSetting, match="job_queue needs JetStream"):
        await embed_host(standin, nats_url=nats_server.url, job_queue="JOBS")


async def test_start_serves_the_tools_when_they_have_a_port(standin, start_host, tmp_path):
    port, config = free_port(), tmp_path / "config.toml"
    config.write_text(f"tools_port = {port}\ntools_token = '{'t' * 32}'\n[tools.price]\nneuron = 'pricing'")
    host = await start_host(standin, "--config-file", config)
    await asyncio.to_thread(host.wait_for, "serving agents.prompt")
    assert httpx.post(f"http://127.0.0.1:{port}/mcp").status_code == 401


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
