"""A job outlives a crash of the Gateway, and only a crash."""

import asyncio

import pytest

from tests.chaos.routes import ROUTES, send_each
from tests.chaos.scripts import Order, new_mark, order, todo, work
from tests.harness.callers import until, words
from tests.harness.proxy import START, Fault, Proxy

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
SILENT_S = 15  # a model call that a kill is to cut
STORING_S = 2  # DeerFlow stores a step while it takes the next


async def restart(deerflow):
    await deerflow.crash()
    await asyncio.sleep(1)
    await deerflow.start()


async def collect_again(ways, routes, endings):
    """The Neuron's jobs are apart from the Synadia agent's."""
    sides = [route if route == "task" else "text" for route in routes]
    return [await ways[side].result(ending.handles[0]) for side, ending in zip(sides, endings, strict=True)]


def planned(mode, *steps, **options):
    """In pro mode a to-do is open while `steps` are taken."""
    around = ([todo("in_progress")], [todo("completed")]) if mode == "pro" else ([], [])
    return order(*around[0], *steps, *around[1], mode=mode, **options)


@pytest.mark.parametrize("mode", ["flash", "pro"])
async def test_a_crash_in_a_model_call_or_a_tool_call_costs_only_that_call(new_fleet, deerflow, inspector, tool, mode):
    fleet, plan = new_fleet(), mode == "pro"
    await asyncio.gather(fleet.start(), fleet.start())
    in_model = [planned(mode, work("a"), work("b", sleep=SILENT_S), detach=detach) for detach in (False, True)]
    in_tool = [planned(mode, work("a"), work("b", 300), detach=detach) for detach in (False, True)]
    orders, routes = in_model + in_tool, ROUTES[::-1] if plan else ROUTES
    async with fleet.routes() as ways:
        tool.open.clear()
        sent = send_each(ways, orders, routes)
        await tool.has_calls("a", *orders)
        tool.open.set()
        await inspector.has_calls(2 + plan, *in_model)
        await tool.has_calls("b", *in_tool)
        await asyncio.sleep(STORING_S)
        await restart(deerflow)
        endings = await sent
        assert [ending.outcome for ending in endings] == [made.answer for made in orders], endings
        for host in fleet.hosts:
            host.kill()
        await fleet.start()
        collected = await collect_again(ways, routes, endings)
    assert [(it.outcome, it.tokens) for it in collected] == [(it.outcome, it.tokens) for it in endings]
    threads, calls = await fleet.stored(*orders), 3 + 2 * plan
    assert [thread.steps for thread in threads] == [["prompt", "resume"]] * 4
    assert [tool.calls[f"{made.mark} {name}"] for made in orders for name in "ab"] == [1] * 8
    assert [await inspector.model_calls(made.mark) for made in orders] == [calls + 1] * 2 + [calls] * 2
    for thread, ending in zip(threads, endings, strict=True):
        assert calls <= ending.tokens // 100 <= calls + 1, endings  # a call takes 100 and a few; 2.0 adds a title
        assert sum(int(line.get("tokens", 0)) for line in fleet.log_lines(thread.jobs[0].id)) == ending.tokens


async def test_a_crash_in_the_middle_of_the_answer_gives_it_whole_and_once(new_fleet, deerflow, inspector):
    fleet = new_fleet()
    await fleet.start()
    orders = [Order(mark := new_mark(), f"{mark} @tokens 60 0.2", key=None) for _ in ROUTES]
    async with fleet.routes() as ways:
        sent = send_each(ways, orders)
        await inspector.has_calls(1, *orders)
        await asyncio.sleep(1)
        await restart(deerflow)
        endings = await sent
        collected = await collect_again(ways, ROUTES, endings)
    assert [ending.outcome.strip() for ending in endings + collected] == [words(60).strip()] * 8
    assert [thread.steps for thread in await fleet.stored(*orders)] == [["prompt", "resume"]] * 4


async def test_a_crash_just_after_the_start_loses_no_prompt(new_fleet, deerflow, inspector):
    """A Gateway's first run takes a while to reach its first checkpoint. The second order has a turn before it."""
    fleet, first, second = new_fleet(), order(sleep=1), order(sleep=1)
    await fleet.start()
    async with fleet.routes() as ways:
        client = ways["client"].client
        earlier = await client.run("An earlier turn")
        await restart(deerflow)
        deerflow.stall_next_run()
        jobs = await asyncio.gather(
            client.start(second.prompt, conversation=earlier.conversation), client.start(first.prompt, key=first.key)
        )
        await restart(deerflow)
        assert [(await job.result()).text for job in jobs] == [second.answer, first.answer]
    assert [thread.steps[-2:] for thread in await fleet.stored(first, second)] == [["prompt", "resume"]] * 2


async def test_a_crash_before_the_start_is_answered_makes_one_job(new_fleet, deerflow):
    fleet, made = new_fleet(), order(sleep=5)
    async with Proxy(deerflow.at.url) as proxy:
        await fleet.start(env={"DEERFLOW_URL": proxy.url})
        proxy.on(START, Fault(stall=True))
        async with fleet.routes() as ways:
            sent = asyncio.create_task(ways["text"].insist(made, 120))
            await until(lambda: proxy.faults)
            await asyncio.sleep(0.5)
            await restart(deerflow)
            assert (await sent).outcome == made.answer
    assert [thread.steps for thread in await fleet.stored(made)] == [["prompt", "resume"]]


async def test_a_job_outlives_two_crashes_and_after_a_third_its_key_takes_it_on(new_fleet, deerflow, inspector, tool):
    fleet = new_fleet()
    await asyncio.gather(fleet.start(), fleet.start())
    twice = [order(work("a"), work("b", 300), work("c", 300)) for _ in range(2)]
    thrice = [order(work("a"), work("b", 300), work("c", 300), work("d", 300)) for _ in range(2)]
    async with fleet.routes() as ways:
        survivors, losers = (
            asyncio.gather(*(ways[route].insist(made, 600) for route, made in zip(routes, orders, strict=True)))
            for routes, orders in ((ROUTES[1::2], twice), (ROUTES[::2], thrice))
        )
        for name, orders in ("b", twice + thrice), ("c", twice + thrice), ("d", thrice):
            await tool.has_calls(name, *orders)
            if name == "d":
                assert [ending.outcome for ending in await survivors] == [made.answer for made in twice]
            await asyncio.sleep(STORING_S)
            await restart(deerflow)
        failed = await losers
        assert [thread.steps for thread in await fleet.stored(*twice, *thrice)] == [["prompt", "resume", "resume"]] * 4
        retried = [await ways["client"].send(made) for made in thrice]
    assert [ending.code for ending in failed] == ["RUN_FAILED"] * 2, failed
    assert all("send its key again" in ending.text and ending.tokens > 400 for ending in failed), failed
    assert [ending.outcome for ending in retried] == [made.answer for made in thrice]
    assert set(tool.calls.values()) == {1}


async def test_a_job_is_resumed_though_its_host_died_with_the_gateway(new_fleet, deerflow, inspector, tool):
    fleet, made = new_fleet(), order(work("a"), work("b", 300), key=None)
    host = await fleet.start()
    async with fleet.routes() as ways:
        handle = await ways["text"].detach(made)
        await tool.has_calls("b", made)
        await asyncio.sleep(STORING_S)
        host.kill()
        await restart(deerflow)
        await fleet.start()
        ending = await ways["client"].result(handle)
    assert ending.outcome == made.answer and ending.tokens > 300
    assert [thread.steps for thread in await fleet.stored(made)] == [["prompt", "resume"]]


async def test_a_graceful_shutdown_is_not_resumed_and_says_how_to_go_on(new_fleet, deerflow, inspector):
    """A real Gateway waits for open streams, unless its command has `--timeout-graceful-shutdown`."""
    fleet, orders = new_fleet(), [order(sleep=300, detach=at == 4) for at in range(5)]
    await fleet.start()
    async with fleet.routes() as ways:
        sent = send_each(ways, orders, [*ROUTES, "text"])
        await inspector.has_calls(1, *orders)
        await deerflow.shut_down()
        await deerflow.start()
        endings = await sent
    assert [ending.code for ending in endings] == ["RUN_CANCELLED"] * 5
    assert all("continue" in ending.text for ending in endings), endings
    await fleet.at_rest()
    assert [thread.steps for thread in await fleet.stored(*orders)] == [["prompt"]] * 5


async def test_without_resumes_a_crash_with_a_todo_open_is_no_answer(new_fleet, deerflow, inspector):
    fleet = new_fleet("--max-resumes", 0)
    steps = todo("in_progress"), {"text": "I will now begin."}
    live, left = (order(*steps, sleep=300, mode="pro", key=None) for _ in range(2))
    first = await fleet.start()
    async with fleet.routes() as ways:
        handle = await ways["text"].detach(left)
        first.kill()
        await fleet.start()
        sent = asyncio.create_task(ways["client"].send(live))
        await inspector.has_calls(3, live, left)
        await asyncio.sleep(1)
        await restart(deerflow)
        endings = [await sent]
        endings += [
            await ways[route].result(it) for route in ("client", "text") for it in (handle, *endings[0].handles)
        ]
    assert [(ending.code, ending.recoverable) for ending in endings] == [("RUN_FAILED", True)] * 5, endings
