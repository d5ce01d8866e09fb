"""Later DeerFlow releases, as the stand-in plays them from their source, and other ways to set up the bus."""

import asyncio
import io
import json
import secrets

import nats
import pytest
from cosmonapse import Dendrite, MemorySynapse

from cosmo_deerflow import BridgeError, Client, DeerFlowAxon, DeerFlowNeuron
from cosmo_deerflow.bus.objects import Bucket
from cosmo_deerflow.testing import StandInGateway
from tests.harness.callers import code_of, dispatch
from tests.harness.gateways import LOGIN, TOKEN
from tests.harness.processes import NatsServer, free_port


async def test_a_login_that_is_refused_for_a_proxys_basic_header_says_so_and_the_token_works():
    async with StandInGateway(login=LOGIN, internal_token=TOKEN, refuses_basic=True) as standin:
        url = standin.url.replace("//", "//proxy:s3cret@")
        login = {"deerflow_username": LOGIN[0], "deerflow_password": LOGIN[1]}
        for settings in login, {"deerflow_cookie": "access_token=any"}:
            async with DeerFlowNeuron(deerflow_url=url, **settings) as neuron:
                error = await neuron({"prompt": "hi"})
            assert error["code"] == "LOGIN_FAILED" and "Basic" in error["message"] and "s3cret" not in str(error)
        async with DeerFlowNeuron(deerflow_url=url, deerflow_token=TOKEN) as neuron:
            assert (await neuron({"prompt": "@tokens 1"}))["response"] == "w0 "


async def test_a_run_that_waits_for_approval_says_so_and_a_stop_rejects_its_calls(standin, embed_host):
    standin.needs_approval = {"write_file"}
    write = ["write_file", {"description": "x", "path": "/mnt/user-data/outputs/a.md", "content": "x"}]
    prompt = "@play " + json.dumps([{"calls": [write]}, {"text": "Never.", "sleep": 30}])
    async with (await embed_host(standin)).caller() as caller:
        paused = await caller.ask(prompt)
        assert "approves" in paused.error and paused.details("error")[0]["recoverable"] is False
        blocked = await caller.ask(f"/continue {paused.conversation} @tokens 1")
        assert blocked.code == 409 and "approves" in blocked.error and paused.handle in blocked.error
        assert (await caller.ask(f"/stop {paused.handle}")).answer == "The run is stopped."
        assert (await caller.ask(f"/continue {paused.conversation} @tokens 1")).answer == "w0 "
    [thread] = standin.threads.values()
    assert [run.status for run in thread.runs] == ["success", "interrupted", "success"] and not thread.outputs


async def test_a_run_that_deerflow_starts_by_itself_answers_no_question(standin):
    async with DeerFlowNeuron(deerflow_url=standin.url) as neuron:
        context = (await neuron({"prompt": "@ask"}))["context"]
        await standin.add_background_run(context["thread_id"], origin="schedule")
        assert (await neuron({"action": "result", "handle": context["handle"]}))["question"] == "Which city?"
        assert "Oslo" in (await neuron({"clarification": context | {"answer": "Oslo"}}))["response"]


async def test_a_nul_is_bad_input_wherever_it_would_reach_deerflow(caller, orchestrator):
    history = [{"role": "user", "content": "a\0"}, {"role": "user", "content": "hi"}]
    asked = (await dispatch(orchestrator, prompt="@form")).payload["context"]
    for input in {"prompt": "a\0b"}, {"messages": history}, {"clarification": asked | {"answer": {"city": "\0"}}}:
        error = await dispatch(orchestrator, **input)
        assert code_of(error) == "BAD_INPUT" and "NUL" in error.payload["message"]
    assert (await caller.ask("a\0b")).code == 400
    assert "Oslo" in (await caller.ask("@ask", replies=["\0", "Oslo"])).answer


async def test_an_account_that_requires_max_bytes_gets_our_stream_and_our_bucket(standin, embed_host, tmp_path):
    limits = "jetstream: {max_file: 100MB, max_bytes_required: true}"
    with NatsServer(
        config=f"jetstream: on\naccounts: {{A: {{users: [{{user: a}}], {limits}}}}}\nno_auth_user: a"
    ) as server:
        queue = {"job_queue": "JOBS", "job_store": f"sqlite:///{tmp_path}/jobs.db"}
        host = await embed_host(standin, nats_url=server.url, object_store="uploads", **queue)
        async with Client.connect(nats_url=server.url, owner=host.owner) as client:
            assert "FILE: x" in (await client.run("@read a.txt", files=[("a.txt", b"x" * 2_000_000)])).text
        await host.stop()


@pytest.mark.slow
async def test_in_a_cluster_the_bucket_has_three_replicas():
    ports = [free_port() for _ in range(3)]
    routes = ",".join(f"nats://127.0.0.1:{port}" for port in ports)
    flags = "-js", "--cluster_name", "c", "--routes", routes
    servers = [NatsServer(*flags, "-n", f"n{port}", "--cluster", f"nats://127.0.0.1:{port}") for port in ports]
    with servers[0], servers[1], servers[2]:
        await asyncio.to_thread(servers[0].child.wait_for, "metadata leader")
        await asyncio.sleep(3)  # the leader places streams only on servers whose status it has heard
        async with await nats.connect(servers[0].url) as nc:
            bucket = Bucket("uploads", lambda: asyncio.sleep(0, nc))
            await bucket.open()
            await bucket.fetch(await bucket.put(io.BytesIO(b"x")), got := io.BytesIO())
            assert (got.getvalue(), (await nc.jetstream().stream_info("OBJ_uploads")).config.num_replicas) == (b"x", 3)


class SlowToJoin(MemorySynapse):
    """As on Kafka, a new subscription misses what is sent for a while."""

    delay_s = 0

    async def subscribe(self, subject, handler, **options):
        joins_at = asyncio.get_running_loop().time() + self.delay_s

        async def once_joined(signal):
            if asyncio.get_running_loop().time() >= joins_at:
                await handler(signal)

        return await super().subscribe(subject, once_joined, **options)


async def test_no_task_is_sent_until_its_reply_can_be_heard(standin, monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.synapse.liveness.ABSENT_S", 1)
    dendrite = Dendrite(synapse=(synapse := SlowToJoin()), namespace=f"n{secrets.token_hex(4)}")
    dendrite.attach_axon(DeerFlowAxon(deerflow_url=standin.url))
    async with dendrite:
        synapse.delay_s = 1.5
        assert (await Client.on(dendrite).run("@tokens 1")).text == "w0 "
        synapse.delay_s = 60
        monkeypatch.setattr("cosmo_deerflow.synapse.driver.JOIN_TRIES", 2)
        with pytest.raises(BridgeError, match="no TASK was sent"):
            await Client.on(dendrite).run("@tokens 1")
    assert len(standin.runs) == 1
