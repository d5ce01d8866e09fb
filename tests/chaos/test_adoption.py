"""Another host follows the jobs of one that ends or dies: deadline, budget, event and log line."""

import asyncio
import time

import pytest

from tests.chaos.rig import eventually
from tests.chaos.routes import ROUTES
from tests.chaos.scripts import order, spender, work
from tests.harness.callers import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
ADOPTION_S = 30


@pytest.mark.parametrize("signal", ["kill", "terminate"])
async def test_a_lost_hosts_jobs_are_held_to_their_terms_and_counted_once(new_fleet, inspector, tool, signal):
    fleet = new_fleet("--run-timeout-s", 45, "--drain-s", 0, queue=True)
    first = await fleet.start()
    early, late = order(work(), sleep=4, key=None), order(work(), sleep=32)
    overdue, costly, attached = order(sleep=300), spender(budget=1000), order(work(), sleep=20)
    async with fleet.routes() as ways:
        unharmed = await ways["client"].send(order(work()))
        listening = asyncio.create_task(ways["text"].send(attached))
        handles = [await ways["text"].detach(made) for made in (overdue, late, early, costly)]
        await inspector.has_calls(2, early, late, attached)
        getattr(first, signal)()
        lost_at = time.monotonic()
        second = await fleet.start()
        listening.cancel()
        await until(lambda: second.log.count("adopted job=") == 5, lost_at + ADOPTION_S - time.monotonic())

        await fleet.at_rest(70)  # with no caller's help
        threads = await fleet.stored(overdue, late, early, costly, attached)
        jobs = [thread.jobs[0] for thread in threads]
        assert [job.state for job in jobs] == ["expired", "completed", "completed", "failed", "completed"]
        assert jobs[0].updated - jobs[0].created < 50
        endings = [await ways["client"].result(handle) for handle in handles] + [await ways["client"].send(attached)]
    assert [it.outcome for it in endings] == [
        "TIMED_OUT",
        late.answer,
        early.answer,
        "BUDGET_EXCEEDED",
        attached.answer,
    ]
    assert [endings[at].tokens for at in (1, 2, 4)] == [unharmed.tokens] * 3
    calls = await inspector.model_calls(costly.mark)
    assert calls < 45 and 100 * (calls - 1) <= endings[3].tokens <= 130 * (calls + 1)

    async def published():
        events = await fleet.events()
        return all(events[job.id][-1]["state"] == job.state for job in jobs) and events

    events = await eventually(published)
    for job, ending in zip(jobs, endings, strict=True):
        assert [int(line["tokens"]) for line in fleet.log_lines(job.id) if "tokens" in line] == [ending.tokens]
        assert events[job.id][-1]["tokens"] == ending.tokens


async def test_a_budget_ends_the_job_at_most_two_model_calls_late_on_every_route(new_fleet, inspector):
    fleet = new_fleet()
    await asyncio.gather(fleet.start(), fleet.start())
    orders = [(route, spender(budget=350, detach=detach)) for route in ROUTES for detach in (False, True)]
    async with fleet.routes() as ways:
        endings = await asyncio.gather(*(ways[route].send(made) for route, made in orders))
        again = await asyncio.gather(*(ways[route].send(made) for route, made in orders))
    await fleet.at_rest()
    assert [ending.code for ending in endings + again] == ["BUDGET_EXCEEDED"] * 16
    assert [ending.tokens for ending in again] == [ending.tokens for ending in endings]
    for (_, made), ending in zip(orders, endings, strict=True):
        calls = await inspector.model_calls(made.mark)
        assert calls <= 4 + 2  # a call takes some 110 tokens, so the fourth passes the budget
        assert max(350, 100 * (calls - 1)) < ending.tokens


async def test_a_budget_covers_subagents(new_fleet, inspector):
    fleet = new_fleet()
    await fleet.start()
    inner = spender()
    job = {"description": "sub", "prompt": inner.prompt, "subagent_type": "general-purpose"}
    made = order({"calls": [["task", job]]}, budget=600, mode="ultra")
    made.prompt = made.prompt.replace(inner.mark, inner.mark.replace("m", "\\u006d")).replace(
        " @play [{\\", " \\u0040play [{\\"
    )
    async with fleet.routes() as ways:
        ending = await ways["client"].send(made)
    calls = await inspector.model_calls(inner.mark)
    await asyncio.sleep(4)
    assert ending.code == "BUDGET_EXCEEDED" and ending.tokens > 600
    assert await inspector.model_calls(inner.mark) <= min(calls + 1, 5 + 10)  # the fifth passes it; one a second
