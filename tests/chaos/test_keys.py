"""A key makes one run, however many send it and whenever a host dies."""

import asyncio
import re
from dataclasses import replace

import pytest

from tests.chaos.gateways import ONE_STAND_IN
from tests.chaos.rig import eventually
from tests.chaos.routes import ASKED, ROUTES, send_each
from tests.chaos.scripts import ASK, order
from tests.harness.callers import until
from tests.harness.proxy import START, Fault, Proxy

pytestmark = [pytest.mark.slow, ONE_STAND_IN, pytest.mark.timeout(600)]
WRITE = rb"(POST|PATCH|DELETE) /api/threads(?!/search)\S*"


@pytest.mark.parametrize("queue", [False, True])
async def test_twenty_at_once_through_three_replicas_make_one_run(new_fleet, inspector, queue):
    fleet = new_fleet(queue=queue)
    await asyncio.gather(*(fleet.start() for _ in range(3)))
    async with fleet.routes() as ways:
        for names in ["client", "text"] * 9 + ["ask"] * 2, ["task"] * 20:
            made = order(sleep=2)
            copies = [replace(made, detach=number % 3 == 0) for number in range(20)]
            endings = await send_each(ways, copies, names)
            assert [ending.outcome for ending in endings] == [made.answer] * 20
            assert len({(*ending.handles, ending.tokens) for ending in endings}) == 1
            assert [thread.steps for thread in await fleet.stored(made)] == [["prompt"]]
            assert await inspector.model_calls(made.mark) == 1


async def test_a_job_sent_again_after_its_host_died_gets_its_open_question_and_does_not_answer_it(new_fleet):
    fleet, orders = new_fleet("--query-timeout-s", 2), [order(ASK, reply=None) for _ in ROUTES]
    first = await fleet.start()
    async with fleet.routes() as ways:
        asked = await send_each(ways, orders)
        first.kill()
        await fleet.start()
        again = await send_each(ways, orders)
        assert [(it.questions, it.code) for it in again] == [(1, ASKED), (1, ASKED), (1, "TIMED_OUT"), (1, ASKED)]
        assert [thread.steps for thread in await fleet.stored(*orders)] == [["prompt"]] * 4
        answered = await send_each(ways, [replace(made, reply="Keep them") for made in orders])
    assert [ending.outcome for ending in answered] == [made.answer for made in orders]
    assert [ending.handles for ending in answered] == [ending.handles for ending in asked]
    for thread in await fleet.stored(*orders):
        assert thread.steps == ["prompt", "answer"] and "Keep them" in thread.runs[1].input


class Tripwire:
    """Holds up the n-th write that each order's start makes. Orders are sent one after another."""

    def __init__(self):
        self.seen = []
        self.tripped = asyncio.Event()
        self._left = self._fault = None

    def arm(self, writes, fault):
        self._left, self._fault = writes, fault
        self.seen.clear()
        self.tripped.clear()

    def __call__(self, request):
        if self._left is not None and (found := re.match(WRITE, request)):
            self.seen.append(re.sub(r"-[0-9a-f]{32}", "", found[0].decode()))
            if len(self.seen) > self._left:
                self._left = None
                self.tripped.set()
                return self._fault
        return None


@pytest.mark.parametrize("how", ["attached", "detached", "queued"])
async def test_a_host_killed_at_each_write_of_a_keyed_start_leaves_one_run(new_fleet, deerflow, inspector, how):
    """Each write takes effect, and its host never learns so. A start that is cut before a write is the same
    as one that is cut after the write before."""
    fleet, wire, orders = new_fleet("--max-runs", 1 if how == "queued" else 50, queue=how == "queued"), Tripwire(), []
    async with Proxy(deerflow.at.url) as proxy:
        proxy.choose = wire
        for writes in range(20):
            host = await fleet.start(env={"DEERFLOW_URL": proxy.url})
            async with fleet.routes() as ways:
                await ways["text"].send(order(key=None))  # the host has logged in
                if how == "queued":
                    blocker = await ways["text"].detach(order(sleep=300, key=None))
                orders.append(made := order(sleep=1, detach=how != "attached"))
                wire.arm(writes, Fault(stall=True))
                sending = asyncio.create_task(ways["text"].send(made))
                await asyncio.wait_for(wire.tripped.wait(), 60)
                await asyncio.sleep(0.3)  # for the request's body to pass
                host.kill()
                sending.cancel()
            if how == "queued":
                await _cancel_directly(fleet, inspector, blocker)
            if wire.seen[-1].startswith("DELETE"):  # it gives up its claim last
                break
    assert len(orders) >= 4, wire.seen
    await fleet.start("--max-runs", 50)
    async with fleet.routes() as ways:
        endings = await asyncio.gather(*(ways["text"].insist(made, 60) for made in orders))
    assert [ending.outcome for ending in endings] == [made.answer for made in orders]
    assert [thread.steps for thread in await fleet.stored(*orders)] == [["prompt"]] * len(orders)
    assert [await inspector.model_calls(made.mark) for made in orders] == [1] * len(orders)
    if how == "queued":

        async def is_empty():
            return not await fleet.queued()

        await eventually(is_empty)


async def _cancel_directly(fleet, inspector, handle):
    for thread in await fleet.threads():
        for run in thread.runs:
            if run.id in handle:
                await inspector.cancel(thread.id, run.id)


async def test_a_sigterm_during_a_slow_start_does_not_cancel_the_job(new_fleet, deerflow):
    fleet, orders = new_fleet("--drain-s", 0), [order(sleep=20, detach=detach) for detach in (False, True)]
    async with Proxy(deerflow.at.url) as proxy:
        host = await fleet.start(env={"DEERFLOW_URL": proxy.url})
        proxy.on(START, Fault(stall=True), times=2)
        async with fleet.routes() as ways:
            sent = send_each(ways, orders, ["text"] * 2)
            await until(lambda: proxy.faults == 2, 60)
            host.terminate()
            assert [ending.code for ending in await sent] == ["SHUTTING_DOWN"] * 2
            await asyncio.to_thread(host.process.wait, 60)
            await fleet.start()
            endings = await send_each(ways, orders, ["text"] * 2)
    assert [ending.outcome for ending in endings] == [made.answer for made in orders]
    assert [thread.steps for thread in await fleet.stored(*orders)] == [["prompt"]] * 2


async def test_each_of_several_tasks_that_wait_for_one_job_can_answer_its_question(new_fleet):
    """They are all sent the question at once, and each must be stored with the thread."""
    fleet, made = new_fleet(queue=True), order(ASK | {"sleep": 4})
    await asyncio.gather(fleet.start(), fleet.start())
    async with fleet.routes() as ways:
        endings = await send_each(ways, [made] * 6, ["task"] * 6)
    assert {ending.outcome for ending in endings} - {"ALREADY_ANSWERED"} == {made.answer}, endings
    assert [thread.steps for thread in await fleet.stored(made)] == [["prompt", "answer"]]
