"""Keyed jobs while everything is killed, paused and delayed at random, on hosts whose clocks differ.

TEST_CHAOS_JOBS and TEST_CHAOS_SEED give the size and the seed. TEST_CHAOS_CLUSTER=1 uses three NATS servers, and
TEST_CHAOS_JOBS_PER_KILL paces the kills. The seed fixes the jobs and the order of kills, though not their timing.
"""

import asyncio
import json
import os
import time
from collections import Counter
from contextlib import nullcontext
from itertools import islice, product
from random import Random

import pytest

from cosmo_deerflow import Client
from tests.chaos import ledger
from tests.chaos.rig import nats_cluster, skewed
from tests.chaos.scripts import ASK, order, present, work
from tests.chaos.storm import LATEST_REQUEST_S, Callers, Killer, Task
from tests.harness.postgres import PostgresServer
from tests.harness.processes import NatsServer
from tests.harness.proxy import Proxy

JOBS = int(os.environ.get("TEST_CHAOS_JOBS", 50))
SEED = int(os.environ.get("TEST_CHAOS_SEED", 1))
JOBS_PER_KILL = int(os.environ.get("TEST_CHAOS_JOBS_PER_KILL", 2))
MAX_RESUMES = 2
ROUTES = "client", "task", "text"
SCRIPTS = {"plain": [], "tools": [work("a"), work("b", 0.5)], "question": [ASK], "both": [work("a"), ASK]}
SCRIPTS |= {"file": present("memo.md", "The memo of MARK"), "schema": [work("a")], "stop": [work("a", sleep=2), ASK]}

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500 + 2 * JOBS)]


@pytest.fixture
def servers(request):
    if os.environ.get("TEST_CHAOS_CLUSTER"):
        with nats_cluster(request.getfixturevalue("nats_210")) as nodes:
            yield nodes
    else:
        with NatsServer("-js") as server:
            yield [server]


@pytest.fixture(params=["sqlite", "postgres"])
def postgres(request):
    """A server that the test may kill, or None."""
    with PostgresServer() if request.param == "postgres" else nullcontext() as server:
        yield server


def draw_tasks(random, fleets):
    """Jobs that present a file come in pairs, which write to one path in one conversation."""
    while True:
        kind, fleet, conversation = random.choice(["plain", *SCRIPTS]), random.choice(fleets), f"c{random.random()}"
        for _ in range(1 + (kind == "file")):
            options = {"sleep": round(random.uniform(0, 3), 1), "detach": random.random() < 0.5}
            made, route = order(*SCRIPTS[kind], typed=kind == "schema", **options), random.choice(ROUTES)
            if kind == "file":
                made.conversation, route = conversation, "task"
            made.stop_after_s = random.uniform(0.05, 4) if kind == "stop" else None
            yield Task(made, fleet, route, kind)


def job_faults(task, jobs, runs, tool_calls):
    """Each way in which what happened to a job breaks a promise. `runs` are all that name its mark or its id."""
    made, ending = task.order, task.ending
    if len(jobs) != 1 or {run.record.job for run in runs} - {jobs[0].id}:
        yield "it is not one job"
        return
    [job], steps = jobs, Counter(run.record.step for run in runs)
    if steps["prompt"] > 1 or steps["answer"] > (ASK in SCRIPTS[task.kind]) or steps["repair"]:
        yield "it was started, answered or repaired once too often"
    if len({run.record.tag for run in runs}) != len(runs):
        yield "one of its runs was started twice"
    if any(run.record.resumes > MAX_RESUMES for run in runs):
        yield "it was resumed too often"
    if any(tool_calls[f"{made.mark} {name}"] > 1 + lost(runs) for name in "ab"):
        yield "it repeated a tool call"
    if len(ending.handles) > 1 or not (ending.code or ending.handles[0].endswith(job.id)):
        yield "it has not one handle"
    if ending.code is None:
        read = json.loads if made.typed else str
        if (read(ending.text), job.state) != (read(made.answer), "completed"):
            yield "its answer or its state is wrong"
    elif ending.code == "RUN_CANCELLED":
        if (task.kind, job.state) != ("stop", "cancelled"):
            yield "it was cancelled, though not by a stop"
    elif (ending.code, job.state, job.run.resumes, lost(runs[-1:])) != ("RUN_FAILED", "failed", MAX_RESUMES, 1):
        yield "it failed, though its resumptions were not used up"


def lost(runs):
    """A crash loses at most the call that it cuts, or whose reply was not yet stored."""
    return sum(run.status == "error" for run in runs)


async def cost_faults(tasks, threads, inspector, tool_calls):
    """The faults of all jobs, and the number of model calls. A call counts for every prompt of its thread."""
    found, calls, by_key = [], 0, {task.order.key: task for task in tasks}
    for task in tasks:
        jobs = [job for thread in threads for job in thread.jobs if job.key.text == task.order.key]
        ids = [job.id for job in jobs]
        runs = [run for one in threads for run in one.runs if task.order.mark in run.input or run.record.job in ids]
        found += [f"{fault}: {task}\n{jobs}\n{runs}" for fault in job_faults(task, jobs, runs, tool_calls)]
    for thread in (thread for thread in threads if thread.jobs):
        own = [by_key[job.key.text] for job in thread.jobs]
        calls += (made := max([await inspector.model_calls(task.order.mark) for task in own]))
        if made > sum(len(SCRIPTS[task.kind]) + 1 for task in own) + lost(thread.runs):
            found.append(f"it made {made} model calls: {own}\n{thread}")
    return found, calls


async def file_faults(fleet, tasks):
    """Each memo is fetched once all have been written. A crash can cut the read or the write of a job's own memo,
    and its model then presents what the thread has."""
    found, by_key = [], {task.order.key: task for task in tasks if task.kind == "file"}
    async with fleet.routes() as ways:
        for thread in await fleet.threads():
            written = [[]]
            for job in (job for job in thread.jobs if job.key.text in by_key):
                written.append([f"The memo of {by_key[job.key.text].order.mark}".encode()])
                if job.state == "completed":
                    result = await Client.on(ways["task"].dendrite).job(key=job.key.text).result()
                    memos = [await file.read() for file in result.files.values()]
                    if memos not in (written if job.run.number > 1 else written[-1:]):
                        found.append(f"it has the files {memos}: {job}")
    return found


async def queue_faults(fleet, threads):
    """Hosts have 40 s to publish what a dead one did not."""
    ends, until = {job.id: job.state for thread in threads for job in thread.jobs}, time.monotonic() + 40
    while True:
        published = {job: events[-1]["state"] for job, events in (await fleet.events()).items()}
        found = [
            f"{job} is {end}, and its last event {published.get(job)}" for job, end in ends.items() - published.items()
        ]
        if not found or time.monotonic() > until:
            return found
        await asyncio.sleep(2)


async def test_every_job_ends_in_its_answer_or_a_named_error_and_none_starts_twice(
    deerflow, inspector, servers, tool, postgres, new_fleet, capsys, tmp_path
):
    random, flags = Random(SEED), ["--drain-s", 1, "--max-resumes", MAX_RESUMES]
    await ledger.keep_versions(store := postgres.new_database() if postgres else f"sqlite:///{tmp_path}/jobs.db")
    queued = new_fleet(*flags, "--max-runs", 4, queue=True, store=store)
    fleets = [queued, plain := new_fleet(*flags, token=await inspector.takes_the_token(), store=store)]
    tasks = list(islice(draw_tasks(random, fleets), JOBS))
    callers = Callers(tasks, fleets, *((4, 60) if deerflow.at.is_real else (12, 25)))
    async with Proxy(deerflow.at.url) as proxy:
        envs = skewed(-30, tmp_path), skewed(30, tmp_path) | {"DEERFLOW_URL": proxy.url}
        places = list(product(fleets, envs))
        started = await asyncio.gather(*(fleet.start(env=env) for fleet, env in places))
        hosts = [[fleet, host, env] for (fleet, env), host in zip(places, started, strict=True)]
        done, began = asyncio.Event(), time.monotonic()
        killer = Killer(random, callers, hosts, servers, deerflow, proxy, postgres, JOBS_PER_KILL)
        supervising = asyncio.create_task(killer.supervise())
        async with asyncio.timeout(1200 + 2 * JOBS), asyncio.TaskGroup() as group:
            group.create_task(killer.work(done))
            await asyncio.gather(*map(callers.work, range(max(1, min(JOBS // 25, 3)))))
            done.set()
        took_s = time.monotonic() - began
        proxy.heal()
        await asyncio.sleep(LATEST_REQUEST_S + 2)  # for the last paused host, and the last late request

        queued_threads = await queued.at_rest()
        threads = [*queued_threads, *await plain.at_rest()]
        found, calls = await cost_faults(tasks, threads, inspector, tool.calls)
        writes, backward = await ledger.backward_moves(store)
        found += backward + await queue_faults(queued, queued_threads)
        found += await file_faults(queued, tasks) + await file_faults(plain, tasks)
        supervising.cancel()
    counts = {
        "endings": Counter(task.ending.code or "answer" for task in tasks),
        "kills": killer.kills,
        "runs": Counter(step for thread in threads for step in thread.steps),
        "sent again after": Counter(code for task in tasks for code in task.ending.breaks)
        + Counter({"a caller's death": sum(task.sendings - 1 for task in tasks)}),
    }
    with capsys.disabled():
        print(f"\n{JOBS} jobs, seed {SEED}, {took_s:.0f} s, {calls} model calls, {writes} writes, {len(found)} faults")
        print(*(f"  {name}: {dict(counted)}" for name, counted in counts.items()), sep="\n")
    assert writes > JOBS
    assert not found, "\n\n".join(found)
    assert not [log for log in killer.exits if "serving the Neuron" in log]
    assert not callers.crashes, callers.crashes[0]
