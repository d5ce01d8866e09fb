"""Keyed jobs while everything is killed at random.

TEST_CHAOS_JOBS and TEST_CHAOS_SEED give the size and the seed. TEST_CHAOS_CLUSTER=1 uses three NATS servers, and
TEST_CHAOS_JOBS_PER_KILL paces the kills. The seed fixes the jobs and the order of kills, though not their timing.
"""

import asyncio
import os
import time
from collections import Counter
from random import Random

import pytest

from tests.chaos.rig import nats_cluster
from tests.chaos.scripts import ASK, order, work
from tests.chaos.storm import Callers, Killer, Task
from tests.harness.processes import NatsServer

JOBS = int(os.environ.get("TEST_CHAOS_JOBS", 50))
SEED = int(os.environ.get("TEST_CHAOS_SEED", 1))
JOBS_PER_KILL = int(os.environ.get("TEST_CHAOS_JOBS_PER_KILL", 2))
MAX_RESUMES = 2
SCRIPTS = {"plain": [], "tools": [work("a"), work("b", 0.5)], "question": [ASK], "both": [work("a"), ASK]}

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500 + 2 * JOBS)]


@pytest.fixture
def servers(request):
    if os.environ.get("TEST_CHAOS_CLUSTER"):
        with nats_cluster(request.getfixturevalue("nats_210")) as nodes:
            yield nodes
    else:
        with NatsServer("-js") as server:
            yield [server]


def draw_task(random, fleets):
    kind = random.choice(["plain", *SCRIPTS])
    made = order(*SCRIPTS[kind], sleep=round(random.uniform(0, 3), 1), detach=random.random() < 0.5)
    return Task(made, random.choice(fleets), random.choice(["client", "task", "text"]), kind)


def faults(task, threads, model_calls, tool_calls):
    """Each way in which what happened to a job breaks a promise."""
    made, ending = task.order, task.ending
    if len(threads) != 1 or len(threads[0].jobs) != 1:
        yield "it has not one thread and one job"
        return
    [thread], [job] = threads, threads[0].jobs
    steps, last = Counter(thread.steps), thread.runs[-1]
    if steps["prompt"] != 1 or steps["answer"] > (ASK in SCRIPTS[task.kind]):
        yield "it was started, or answered, twice"
    if steps["resume"] > MAX_RESUMES:
        yield "it was resumed too often"
    # A crash loses at most the model call that it cuts, or whose reply was not yet stored.
    lost = sum(run.status == "error" for run in thread.runs)
    if model_calls > len(SCRIPTS[task.kind]) + 1 + lost:
        yield f"it made {model_calls} model calls"
    if any(tool_calls[f"{made.mark} {name}"] > 1 + lost for name in "ab"):
        yield "it repeated a tool call"
    if len(ending.handles) != 1 or not ending.handles[0].endswith(job.id):
        yield "it has not one handle"
    if ending.code is None:
        if (ending.text, job.state) != (made.answer, "completed"):
            yield "its answer or its state is wrong"
    elif (ending.code, last.status, last.resumes, job.state) != ("RUN_FAILED", "error", MAX_RESUMES, "failed"):
        yield "it failed, though its resumptions were not used up"


async def queue_faults(fleet, threads):
    """Hosts have 40 s to publish what a dead one did not, and to empty the queue."""
    ends, until = {job.id: job.state for thread in threads for job in thread.jobs}, time.monotonic() + 40
    while True:
        published = {job: events[-1]["state"] for job, events in (await fleet.events()).items()}
        found = [
            f"{job} is {end}, and its last event {published.get(job)}" for job, end in ends.items() - published.items()
        ]
        found += [f"{message} is still in the queue" for message in await fleet.queued()]
        if not found or time.monotonic() > until:
            return found
        await asyncio.sleep(2)


async def test_every_job_ends_in_its_answer_or_a_named_error_and_none_starts_twice(
    deerflow, inspector, servers, tool, new_fleet, capsys
):
    random, flags = Random(SEED), ["--drain-s", 1, "--max-resumes", MAX_RESUMES]
    queued, plain = fleets = [new_fleet(*flags, "--max-runs", 3, queue=True), new_fleet(*flags, token=True)]
    await asyncio.gather(*(fleet.start() for fleet in fleets * 2))
    tasks = [draw_task(random, fleets) for _ in range(JOBS)]
    callers = Callers(tasks, fleets, *((4, 60) if deerflow.at.is_real else (12, 20)))
    done, began = asyncio.Event(), time.monotonic()
    killer = Killer(random, callers, fleets, servers, deerflow, JOBS_PER_KILL)
    supervising = asyncio.create_task(killer.supervise())
    async with asyncio.timeout(1200 + 2 * JOBS), asyncio.TaskGroup() as group:
        group.create_task(killer.work(done))
        await asyncio.gather(*map(callers.work, range(max(1, min(JOBS // 25, 3)))))
        done.set()
    took_s = time.monotonic() - began

    queued_threads = await queued.at_rest()
    threads, found, calls = [*queued_threads, *await plain.at_rest()], [], 0
    found += await queue_faults(queued, queued_threads)
    supervising.cancel()
    for task in tasks:
        own = [thread for thread in threads if any(task.order.mark in run.input for run in thread.runs)]
        calls += (own_calls := await inspector.model_calls(task.order.mark))
        found += [f"{fault}: {task}\n{own}" for fault in faults(task, own, own_calls, tool.calls)]
    counts = {
        "endings": Counter(task.ending.code or "answer" for task in tasks),
        "kills": killer.kills,
        "runs": Counter(step for thread in threads for step in thread.steps),
        "sent again after": Counter(code for task in tasks for code in task.ending.breaks)
        + Counter({"a caller's death": sum(task.sendings - 1 for task in tasks)}),
    }
    with capsys.disabled():
        print(f"\n{JOBS} jobs, seed {SEED}, {took_s:.0f} s, {calls} model calls, {len(found)} faults")
        print(*(f"  {name}: {dict(counted)}" for name, counted in counts.items()), sep="\n")
    assert not found, "\n\n".join(found)
    assert not [log for log in killer.exits if "serving the Neuron" in log]
    assert not callers.crashes, callers.crashes[0]
