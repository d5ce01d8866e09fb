import asyncio
import json

import nats
import pytest

from cosmo_deerflow.errors import BadSetting
from cosmo_deerflow.testing import StandInGateway
from tests.harness.callers import inline, words
from tests.harness.gateways import LOGIN, TOKEN, GatewayAt
from tests.harness.processes import NatsServer


@pytest.fixture
def queued(replica, shared_nats, scope):
    async def start(gateway, **settings):
        return await replica(gateway, **{"job_queue": scope, "nats_url": shared_nats.url, "max_runs": 1} | settings)

    return start


async def messages(url, stream):
    async with await nats.connect(url) as nc:
        state = (await nc.jetstream().stream_info(stream)).state
        if not state.messages:
            return []
        subscription = await nc.jetstream().subscribe(">", stream=stream, ordered_consumer=True)
        return [await subscription.next_msg(10) for _ in range(state.messages)]


async def test_a_full_host_queues_a_job_and_publishes_each_change(gateway, queued, shared_nats, scope):
    host = await queued(gateway)
    first = await host.detach("@sleep 30")
    second = await host.detach("@read f.txt", key="secret-key", attachments=[inline("f.txt", b"secret text")])
    assert (await host.detach("@read f.txt", key="secret-key", attachments=[inline("f.txt", b"secret text")])) == second
    assert [job["state"] for job in await host.jobs()] == ["queued", "running"]

    waiting = asyncio.create_task(host.ok(action="result", handle=second["handle"]))
    await host.ok(action="stop", handle=first["handle"])
    answer = await waiting
    assert ("secret text" in answer["response"], answer["meta"]["handle"]) == (True, second["handle"])

    await host.neuron.aclose()
    published = await messages(shared_nats.url, f"{scope}_EVENTS")
    events = [json.loads(message.data) for message in published]
    assert [message.subject for message in published] == [f"deerflow.jobs.df.{scope}.{e['job_id']}" for e in events]
    assert {frozenset(event) for event in events} == {frozenset({"v", "job_id", "state", "time", "tokens"})}
    states = {job["job_id"]: [e["state"] for e in events if e["job_id"] == job["job_id"]] for job in (first, second)}
    assert list(states.values()) == [["running", "cancelled"], ["queued", "running", "completed"]]
    assert events[-1]["tokens"] == answer["meta"]["total_usage"]["total_tokens"]


async def test_stop_removes_a_queued_job(standin, queued):
    host = await queued(standin)
    first, second = await host.detach("@sleep 30"), await host.detach("never", conversation="case")
    assert (await host("hi", action="detach", conversation="case"))["handle"] == second["handle"]
    assert (await host.ok(action="stop", handle=second["handle"]))["meta"]["stopped"] is True
    await host.ok(action="stop", handle=first["handle"])
    assert (await host(action="result", handle=second["handle"]))["code"] == "RUN_CANCELLED"
    await host.ok("hi", conversation="case")
    assert [run.prompt for run in standin.runs] == ["@sleep 30", "hi"]


async def test_queued_jobs_survive_every_host_and_nats_and_run_once(standin, queued):
    with NatsServer("-js") as server:
        old = await queued(standin, nats_url=server.url)
        blocker = await old.detach("@sleep 30")
        jobs = [await old.detach(f"@tokens {number}") for number in range(1, 9)]
        await old.neuron.aclose()
        server.stop()
        server.start()
        hosts = [await queued(standin, nats_url=server.url, max_runs=2) for _ in range(3)]
        answers = await asyncio.gather(*(hosts[0].ok(action="result", handle=job["handle"]) for job in jobs))
        assert [answer["response"] for answer in answers] == [words(number) for number in range(1, 9)]
        await hosts[0].ok(action="stop", handle=blocker["handle"])
        assert len(standin.runs) == 9
        await asyncio.gather(*(host.neuron.aclose() for host in hosts))


async def test_a_queued_jobs_time_starts_when_it_does(standin, queued):
    host = await queued(standin, run_timeout_s=1.5)
    await host.detach("@sleep 30")
    job = await host.detach("@sleep 0.3")
    assert "echo" in (await host.ok(action="result", handle=job["handle"]))["response"]


async def test_an_answer_can_wait_in_the_queue(standin, queued):
    host = await queued(standin)
    asked = await host("@ask")
    blocker = await host.detach("@sleep 30")
    waiting = await host.answer(asked, "@tokens 2", action="detach")
    assert (await host.answer(asked, "again", action="detach"))["code"] == "ALREADY_ANSWERED"
    await host.ok(action="stop", handle=blocker["handle"])
    for handle in (asked["context"]["handle"], waiting["meta"]["handle"]):
        assert (await host.ok(action="result", handle=handle))["response"] == words(2)


@pytest.mark.parametrize(("limit", "value"), [("MAX_QUEUED_JOBS", 4), ("MAX_QUEUED_BYTES", 5000)])
async def test_a_full_queue_refuses(standin, queued, monkeypatch, limit, value):
    monkeypatch.setattr(f"cosmo_deerflow.store.jobs.{limit}", value)
    host = await queued(standin)
    await host.detach("@sleep 30")
    replies = [await host("x" * 1000, action="detach") for _ in range(3)]
    assert [reply.get("code") for reply in replies] == [None, None, "OVERLOADED"]
    assert [job["state"] for job in await host.jobs()] == ["queued", "queued", "running"]


async def test_a_job_that_waits_too_long_expires(standin, queued, monkeypatch):
    host = await queued(standin)
    await host.detach("@sleep 30")
    job = await host.detach("never")
    monkeypatch.setattr("cosmo_deerflow.jobs.scheduler.MAX_WAIT_S", 0)
    assert (await host(action="result", handle=job["handle"]))["code"] == "TIMED_OUT"
    assert (await host.jobs())[0]["state"] == "expired"


async def test_an_event_that_nats_missed_is_published_when_it_is_back(standin, queued, scope):
    with NatsServer("-js") as server:
        host = await queued(standin, nats_url=server.url)
        server.stop()
        await host.ok("hi")
        server.start()
        async with asyncio.timeout(30):
            while len(published := await messages(server.url, f"{scope}_EVENTS")) < 2:
                await asyncio.sleep(0.1)
        assert [json.loads(message.data)["state"] for message in published] == ["running", "completed"]
        await host.neuron.aclose()


async def test_the_queue_says_that_it_needs_jetstream(standin, queued, nats_server):
    with pytest.raises(BadSetting, match="JetStream"):
        await queued(standin, nats_url=nats_server.url)


async def test_the_queue_says_that_it_needs_a_store(standin, queued, monkeypatch):
    monkeypatch.delenv("COSMO_DEERFLOW_JOB_STORE")
    with pytest.raises(BadSetting, match="job_queue needs job_store"):
        await queued(standin, job_store=None)


async def test_a_refused_prompt_publishes_no_event(standin, queued, shared_nats, scope):
    host = await queued(standin)
    assert (await host("hi", model="none-such"))["code"] == "BAD_INPUT"
    await host.neuron.aclose()
    assert await messages(shared_nats.url, f"{scope}_EVENTS") == []


async def test_a_queued_job_that_deerflow_refuses_fails_with_the_cause(standin, queued):
    host = await queued(standin)
    first, second = await host.detach("@sleep 30"), await host.detach("hi", model="none-such")
    await host.ok(action="stop", handle=first["handle"])
    error = await host(action="result", handle=second["handle"])
    assert (error["code"], "none-such" in error["message"]) == ("BAD_INPUT", True)


async def test_a_queued_job_waits_out_a_gateway_that_is_down(standin, queued):
    old = await queued(standin)
    await old.detach("@sleep 0.1")
    job = await old.detach("@tokens 2")
    await old.neuron.aclose()
    await standin.crash()
    new = await queued(standin, max_runs=2)
    await asyncio.sleep(0.5)
    assert (await new.jobs())[0]["state"] == "queued"
    await standin.restart()
    assert (await new.ok(action="result", handle=job["handle"]))["response"] == words(2)


async def test_a_job_that_was_queued_before_the_token_was_set_still_runs(queued):
    async with StandInGateway(login=LOGIN, internal_token=TOKEN, progress_s=0) as standin:
        gateway = GatewayAt(standin.url, LOGIN)
        old = await queued(gateway)
        await old.detach("@sleep 30")
        waiting = await old.detach("@tokens 2")
        await old.neuron.aclose()
        new = await queued(gateway, deerflow_token=TOKEN, max_runs=2)
        assert (await asyncio.wait_for(new.ok(action="result", handle=waiting["handle"]), 10))["response"] == words(2)
        await new.neuron.aclose()


async def test_an_answer_waits_in_the_queue_and_its_job_goes_on(standin, queued):
    host = await queued(standin)
    asked = await host("@ask")
    blocking = await host.detach("@sleep 30")
    answered = (await host.answer(asked, "@tokens 2", action="detach"))["meta"]
    assert (await host.answer(asked, "again", action="detach"))["code"] == "ALREADY_ANSWERED"
    await host.ok(action="stop", handle=blocking["handle"])
    for handle in answered["handle"], asked["context"]["handle"]:
        reply = await host.ok(action="result", handle=handle)
        assert (reply["response"], reply["meta"]["job_id"]) == (words(2), asked["context"]["job_id"])
