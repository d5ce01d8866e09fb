"""A key makes one run, however many send it and whenever a host dies."""

import asyncio
import re
from dataclasses import replace

import pytest

from tests.chaos.gateways import ONE_STAND_IN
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
    """Lets `passing` writes through, and holds up the answer to the next."""

    def __init__(self, passing):
        self.seen = []
        self.tripped = asyncio.Event()
        self._passing = passing

    def __call__(self, request):
        if self.tripped.is_set() or not (found := re.match(WRITE, request)):
            return None
        self.seen.append(found[0].decode())
        if len(self.seen) <= self._passing:
            return None
        self.tripped.set()
        return Fault(stall=True)

    @property
    def is_last(self):
        return self.seen[-1].endswith("/stream")


@pytest.mark.parametrize("how", ["attached", "detached"])
async def test_a_host_killed_at_each_write_of_a_keyed_start_leaves_one_run(new_fleet, deerflow, inspector, how):
    """Each write takes effect, and its host never learns so. To be cut before a write is the same as to be cut
    after the one before. Each moment has a fleet of its own, so that no adoption's writes are counted."""

    async def kill_at(wire, fleet, made):
        async with Proxy(deerflow.at.url) as proxy:
            host = await fleet.start(env={"DEERFLOW_URL": proxy.url})
            async with fleet.routes() as ways:
                proxy.choose = wire
                sending = asyncio.create_task(ways["text"].send(made))
                await asyncio.wait_for(wire.tripped.wait(), 60)
                await asyncio.sleep(0.3)  # for the request's body to pass
                host.kill()
                sending.cancel()

    async def send_again(fleet, made):
        await fleet.start()
        async with fleet.routes() as ways:
            assert (await ways["text"].insist(made, 90)).outcome == made.answer
        await fleet.at_rest()
        assert [thread.steps for thread in await fleet.stored(made)] == [["prompt"]]
        assert await inspector.model_calls(made.mark) == 1

    async with asyncio.TaskGroup() as checks:
        for passing in range(20):
            fleet, made = new_fleet(queue=how == "detached"), order(sleep=1, detach=how != "attached")
            await kill_at(wire := Tripwire(passing), fleet, made)
            checks.create_task(send_again(fleet, made))
            if wire.is_last:
                break
    assert wire.is_last and passing >= 1, wire.seen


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
    """They are all sent the question at once, and each must be stored with the job."""
    fleet, made = new_fleet(queue=True), order(ASK | {"sleep": 4})
    await asyncio.gather(fleet.start(), fleet.start())
    async with fleet.routes() as ways:
        endings = await send_each(ways, [made] * 6, ["task"] * 6)
    assert {ending.outcome for ending in endings} - {"ALREADY_ANSWERED"} == {made.answer}, endings
    assert [thread.steps for thread in await fleet.stored(made)] == [["prompt", "answer"]]
