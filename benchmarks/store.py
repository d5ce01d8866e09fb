"""Times the same work on an empty job store and on one with many finished jobs, in alternate rounds."""

import asyncio
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import replace

import click
import uvloop
from msgspec import structs
from pydantic import SecretStr

from benchmarks import report, rig
from benchmarks.callers import WorkflowCaller
from cosmo_deerflow import Client
from cosmo_deerflow.deerflow import namespace_scope
from cosmo_deerflow.host.local_nats import local_nats
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.jobs import STOPPED, Adopt, End, Job, Progress
from cosmo_deerflow.settings.runs import RunSettings
from cosmo_deerflow.store.database import query
from cosmo_deerflow.store.jobs import JobStore
from cosmo_deerflow.store.opening import database_for
from cosmo_deerflow.store.postgres import Postgres

PAGE = 50
PROMPT = "Size up the market for solid-state batteries in Europe, and name its leaders. " * 5 + "@tokens 400"
SAMPLES, SAMPLING_S = 30, 3  # a round takes fewer of what is slow
AT_ONCE = 10_000  # rows that one statement adds
_NUMBERS = """WITH RECURSIVE numbers (n) AS
    (SELECT CAST($1 AS BIGINT) UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < $2)"""
_COPIES = (
    """INSERT INTO cosmo_jobs SELECT 'old' || n, scope, realm, 'old' || n, 0, 'old' || n, caller, state, owner, lease,
        updated - 1 - n / 10.0, size, version, body FROM numbers, cosmo_jobs WHERE id = $3""",
    """INSERT INTO cosmo_runs SELECT 'old' || n, 1, 'old' || n, words, later_words, prompt, output
        FROM numbers, cosmo_runs WHERE job = $3""",
    """INSERT INTO cosmo_conversations SELECT scope, 'old' || n, realm, used - 1 - n / 10.0, erasing, seen, title, body
        FROM numbers, cosmo_conversations
        WHERE (scope, thread_id) = (SELECT scope, thread_id FROM cosmo_jobs WHERE id = $3)""",
)
Work = dict[str, Callable[[], Awaitable[float]]]


class _Credentials:
    """The token, and the login of a DeerFlow that needs none."""

    login, uses_token = "", True


async def _timed(work: Awaitable[object]) -> float:
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


async def _fill(store: JobStore, like: Job, jobs: int) -> None:
    """Copies of one finished job, each with a key, a run and a conversation of its own."""
    for first in range(0, jobs, AT_ONCE):
        for copy in _COPIES:
            await store.database.write(query(f"{_NUMBERS} {copy}", first, min(first + AT_ONCE, jobs), like.id))
    if isinstance(store.database, Postgres):  # as its autovacuum does while a store grows
        await store.database.write(query("ANALYZE"))


async def _adoption_s(store: JobStore, like: Job) -> float:
    """Finding a lapsed lease and taking it. The job is the token's, so that the store's host leaves it alone."""
    job_id = ids.job_id_of(ids.new_key())
    where = replace(like.conversation, thread_id=job_id, user="user")
    await store.add(structs.replace(like, id=job_id, conversation=where, key=None, state="running", version=0), None)
    await asyncio.sleep(0.002)  # SQLite's clock counts milliseconds
    began = time.perf_counter()
    [(job, lease)], _ = await store.due()
    adopted = await store.update(job, Adopt(lease), "adopter")
    took_s = time.perf_counter() - began
    await store.update(adopted or job, End(Progress(job.usage, job.total_usage), STOPPED), "adopter")
    return took_s


@asynccontextmanager
async def _prepared(nats_url: str, namespace: str, url: str, jobs: int) -> AsyncIterator[Work]:
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        gateway = await enter(rig.gateway())
        flags = ["--no-synadia", "--namespace", namespace, "--job-store", url, "--delete-threads-after-days", "30"]
        await enter(rig.host("ours", nats_url, gateway, *flags))
        client = Client.on((await enter(WorkflowCaller.open(nats_url, namespace))).dendrite)
        for number in range(PAGE):
            last = await client.run(PROMPT, key=f"key {number}")
        database = await enter(aclosing(database_for(RunSettings(job_store=SecretStr(url)))))
        store = JobStore(database, namespace_scope(namespace, "deerflow"), _Credentials())
        [(like, _)] = await store.page(None, 0, 1)
        await _fill(store, like, jobs)

        yield {
            "A prompt": lambda: _timed(client.run("@tokens 20")),
            "A keyed prompt": lambda: _timed(client.run("@tokens 20", key=ids.new_key())),
            f"A page of {PAGE} jobs": lambda: _timed(client.jobs(limit=PAGE)),
            "A page of a state that no job is in": lambda: _timed(client.jobs(state="failed")),
            "A search that finds nothing": lambda: _timed(client.jobs(search="sodium batteries")),
            "A status": lambda: _timed(client.job(last.handle).status()),
            "A quota check": lambda: _timed(store.standing(like.caller)),
            "An adoption": lambda: _adoption_s(store, like),
        }


async def measure(urls: tuple[str, ...], jobs: int, rounds: int) -> report.Rounds:
    figures: report.Rounds = defaultdict(lambda: defaultdict(list))
    async with local_nats() as nats_url, AsyncExitStack() as stack:
        sides = {
            side: await stack.enter_async_context(_prepared(nats_url, side, url, count))
            for side, url, count in zip(("empty", "full"), urls, (0, jobs), strict=True)
        }
        for number in range(rounds):
            for side in sorted(sides, reverse=bool(number % 2)):
                for name, work in sides[side].items():
                    await asyncio.sleep(0.1)
                    took_s = list[float]()
                    while len(took_s) < SAMPLES and sum(took_s) < SAMPLING_S:
                        took_s.append(await work())
                    figures[name][side].append(1000 * statistics.median(took_s))
    return figures


@click.command()
@click.option("--jobs", default=1_000_000, show_default=True, type=click.IntRange(1))
@click.option("--rounds", default=9, show_default=True, type=click.IntRange(1))
@click.option("--job-stores", nargs=2, help="The URLs of two empty databases. By default, two temporary SQLite files.")
def main(jobs: int, rounds: int, job_stores: tuple[str, str] | None) -> None:
    """Print medians in ms, with the least and the most of the rounds."""
    with tempfile.TemporaryDirectory() as folder:
        figures = uvloop.run(measure(job_stores or tuple(f"sqlite:///{folder}/{n}.db" for n in "ab"), jobs, rounds))
    click.echo(f"| Measure, ms | No old jobs | {jobs:,} old jobs | Times |\n| --- | --- | --- | --- |")
    for name, sides in figures.items():
        times = statistics.median(sides["full"]) / statistics.median(sides["empty"])
        click.echo(f"| {name} | {report.cell(sides['empty'])} | {report.cell(sides['full'])} | {times:.2f} |")


main()
