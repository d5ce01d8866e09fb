"""Words that a steer was told are accepted reach the model once, whatever is killed."""

import asyncio

import pytest

from tests.chaos.scripts import new_mark, order, work
from tests.chaos.test_resumption import STORING_S, restart
from tests.harness.callers import until
from tests.harness.proxy import START, Fault, Proxy

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]
BOTH = {"calls": [*work("a")["calls"], *work("b", 300)["calls"]]}


async def stored_results(inspector, thread):
    state = await inspector.call("GET", f"/api/threads/{thread.id}/state")
    return [message for message in state["values"]["messages"] if message["type"] == "tool"]


async def test_words_outlive_the_jobs_host_before_and_after_it_sent_them(new_fleet, deerflow, inspector, tool):
    fleet, moments = new_fleet("--deerflow-timeout-s", 5), ("before", "unsent", "sent")
    orders, words = [order(work("a"), work("b", 300)) for _ in moments], [new_mark() for _ in moments]
    async with Proxy(deerflow.at.url) as proxy:
        host = await fleet.start(env={"DEERFLOW_URL": proxy.url})
        async with fleet.routes() as ways:
            text = ways["text"]
            handles = [await text.detach(made) for made in orders]
            await tool.has_calls("b", *orders)
            for at, fault in (1, Fault(hold_s=600)), (2, Fault(stall=True)):
                proxy.on(START, fault)
                assert (await text.caller.ask(f"/steer {handles[at]} {words[at]}")).answer
                await until(lambda at=at: proxy.faults == at, 60)
            await asyncio.sleep(0.5)
            host.kill()
            await fleet.start()
            assert (await text.caller.ask(f"/steer {handles[0]} {words[0]}")).answer
            endings = [await text.result(handle) for handle in handles]
    assert [ending.outcome for ending in endings] == [made.answer for made in orders]
    assert [await inspector.model_calls(said) for said in words] == [1] * 3
    assert [thread.steps for thread in await fleet.stored(*orders)] == [["prompt", "steer"]] * 3
    assert set(tool.calls.values()) == {1}


async def test_words_and_finished_results_outlive_a_crash_of_the_gateway(new_fleet, deerflow, inspector, tool):
    fleet, steered, plain, words = new_fleet(), order(BOTH), order(BOTH), new_mark()
    await fleet.start()
    async with fleet.routes() as ways:
        text = ways["text"]
        handles = [await text.detach(made) for made in (steered, plain)]
        await tool.has_calls("b", steered, plain)
        await asyncio.sleep(STORING_S)
        await deerflow.crash()
        assert (await text.caller.ask(f"/steer {handles[0]} {words}")).answer
        await restart(deerflow)
        endings = [await text.result(handle) for handle in handles]
    assert [ending.outcome for ending in endings] == [steered.answer, plain.answer]
    assert await inspector.model_calls(words) == 1
    for thread in await fleet.stored(steered, plain):
        assert ["done" in str(result["content"]) for result in await stored_results(inspector, thread)] == [True]
