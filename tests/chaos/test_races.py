"""Hosts that pause, requests that arrive late, and clocks that differ.

Each host has a NATS server of its own, so that a test chooses which one gets a request. They share a job store.
"""

import asyncio
import re
import secrets
import signal
from contextlib import AsyncExitStack

import pytest

from tests.chaos.gateways import ONE_STAND_IN
from tests.chaos.rig import START_S, eventually, skewed
from tests.chaos.scripts import ASK, order, spender
from tests.harness.callers import orchestrating, until
from tests.harness.processes import Command, NatsServer
from tests.harness.proxy import START, Fault, Proxy

pytestmark = [pytest.mark.slow, ONE_STAND_IN, pytest.mark.timeout(400)]


class Replica:
    def __init__(self, process, nats, proxy, dendrite):
        self.process, self.nats, self.proxy, self._dendrite = process, nats, proxy, dendrite

    async def __call__(self, **input):
        """The output, the question or the error."""
        signal = await self._dendrite.dispatch_and_wait(neuron="deerflow", input=input, timeout_s=150)
        return signal.payload.get("output") or signal.payload

    def begin(self, **input):
        return asyncio.create_task(self(**input))

    async def states(self):
        return [job["state"] for job in (await self(action="list"))["meta"]["jobs"]]

    async def reaches(self, *states):
        async def look():
            return await self.states() == list(states)

        await eventually(look)

    def pause(self):
        self.process.process.send_signal(signal.SIGSTOP)

    def wake(self):
        self.process.process.send_signal(signal.SIGCONT)


@pytest.fixture
async def start(deerflow, job_store):
    namespace, started = f"t{secrets.token_hex(4)}", []
    async with AsyncExitStack() as stack:

        async def start(*flags, env=None):
            nats = stack.enter_context(NatsServer("-js"))
            proxy = await stack.enter_async_context(Proxy(deerflow.at.url))
            own = {"DEERFLOW_URL": proxy.url, "COSMO_DEERFLOW_JOB_STORE": job_store} | (env or {})
            flags = ["--no-synadia", "--nats-url", nats.url, "--namespace", namespace, *flags]
            started.append(process := stack.enter_context(Command("start", *flags, env=deerflow.at.env | own)))
            await asyncio.to_thread(process.wait_for, "serving the Neuron", START_S)
            return Replica(process, nats, proxy, await stack.enter_async_context(orchestrating(nats.url, namespace)))

        yield start
        print(*(process.log for process in started), sep="\n")
        assert not [process.log for process in started if "Traceback" in process.log]


async def test_a_host_that_is_paused_just_after_it_made_a_keys_thread_pays_nothing(start, inspector):
    paused, other, made = await start(), await start(), order()

    def pause_at_the_thread(request):
        if b'"thread_id":"cd-' in request and not made.detach:
            made.detach = True
            paused.pause()

    paused.proxy.choose = pause_at_the_thread
    first = paused.begin(prompt=made.prompt, key="k")
    await until(lambda: made.detach)
    second = await other(prompt=made.prompt, key="k")
    paused.wake()
    replies = [second, await first, await other(prompt=made.prompt, key="k")]
    assert [reply.get("response") for reply in replies] == [made.answer] * 3
    assert (await inspector.model_calls(made.mark), await other.states()) == (1, ["completed"])


async def test_a_job_that_was_stopped_while_its_first_host_was_paused_stays_stopped(start, inspector):
    paused, other, made = await start(), await start(), order(ASK | {"sleep": 3})
    handle = (await paused(prompt=made.prompt, key="k", action="detach"))["meta"]["handle"]
    paused.pause()
    await other.reaches("input_required")
    assert (await other(action="stop", key="k"))["meta"]["stopped"] is True
    paused.wake()
    await asyncio.sleep(4)
    assert await other.states() == ["cancelled"]
    assert (await other(clarification={"answer": "yes", "handle": handle})).get("code") == "ALREADY_ANSWERED"
    assert await inspector.model_calls(made.mark) == 1


async def test_a_late_write_of_a_question_does_not_undo_its_answer(start, job_store):
    async with AsyncExitStack() as stack:
        ways, env = [], {}
        if job_store.startswith("postgres"):  # on SQLite a write has no way on which it could be late
            ways.append(await stack.enter_async_context(Proxy(job_store)))
            env["COSMO_DEERFLOW_JOB_STORE"] = re.sub(r":\d+/", f":{ways[0].url.split(':')[2]}/", job_store)
        slow, other, made = await start(env=env), await start(), order(ASK | {"sleep": 1})
        held = []

        def hold_the_question(request):
            if b'"state":"input_required"' in request and not held:
                held.append(request)
                return Fault(hold_s=6)

        for way in (*ways, slow.proxy):
            way.choose = hold_the_question
        await slow(prompt=made.prompt, key="k", action="detach")
        asked = await other(action="result", key="k")
        assert (await other(clarification=asked["context"] | {"answer": "yes"})).get("response") == made.answer
        await asyncio.sleep(7 if held else 0)
        assert await other.states() == ["completed"]
        assert (await other(action="stop", key="k"))["meta"]["stopped"] is False
        assert (await other(action="result", key="k")).get("response") == made.answer


async def test_a_start_request_that_arrives_after_its_hosts_death_is_the_jobs_one_run(start, inspector):
    killed, other, made = await start(), await start(), order()
    killed.proxy.on(START, Fault(hold_s=20))
    first = killed.begin(prompt=made.prompt, key="k")
    await until(lambda: killed.proxy.faults)
    await asyncio.sleep(0.5)
    killed.process.kill()
    first.cancel()
    reply, _ = await asyncio.gather(other(prompt=made.prompt, key="k"), asyncio.sleep(24))
    assert (reply.get("response"), await inspector.model_calls(made.mark)) == (made.answer, 1)


async def test_a_job_is_stopped_by_its_key_while_its_start_request_is_on_its_way(start, inspector):
    slow, other, made = await start(), await start(), order(sleep=60)
    slow.proxy.on(START, Fault(hold_s=5))
    first = slow.begin(prompt=made.prompt, key="k")
    await until(lambda: slow.proxy.faults)
    stop = await other(action="stop", key="k")
    assert stop.get("meta", {}).get("stopped") is True, stop
    assert (await first).get("code") == "RUN_CANCELLED"
    runs = await inspector.call("GET", f"/api/threads/{stop['meta']['thread_id']}/runs")
    assert [run["status"] for run in runs] == ["interrupted"]


async def test_a_job_is_adopted_although_nats_stalled_between_its_turns(start, inspector):
    killed, other = await start("--job-queue", "Q"), await start("--job-queue", "Q")
    first, costly = order(ASK | {"sleep": 1}), spender()
    await killed(prompt=first.prompt, key="k", token_budget=1000, action="detach")
    killed.nats.child.process.send_signal(signal.SIGSTOP)
    asked = await other(action="result", key="k")
    owner = asyncio.create_task(other(clarification=asked["context"] | {"answer": costly.prompt}, action="detach"))
    await asyncio.sleep(1)
    killed.nats.child.process.send_signal(signal.SIGCONT)
    await owner
    await asyncio.sleep(0.5)
    other.process.kill()
    await killed.reaches("failed")
    assert (await killed(action="result", key="k"))["code"] == "BUDGET_EXCEEDED"
    assert await inspector.model_calls(costly.mark) < 35


async def test_one_key_makes_one_job_on_hosts_whose_clocks_differ(start, inspector, tmp_path):
    behind, ahead, made = await start(), await start(env=skewed(30, tmp_path)), order()
    behind.proxy.on(START, Fault(hold_s=3))
    first = behind.begin(prompt=made.prompt, key="k")
    await until(lambda: behind.proxy.faults)
    replies = [await ahead(prompt=made.prompt, key="k"), await first]
    assert [reply.get("response") for reply in replies] == [made.answer] * 2
    assert (await inspector.model_calls(made.mark), await ahead.states()) == (1, ["completed"])
