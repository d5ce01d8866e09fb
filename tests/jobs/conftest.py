import asyncio
import base64
import json
import secrets
import sqlite3
from contextlib import AsyncExitStack, closing

import pytest

from cosmo_deerflow import DeerFlowNeuron
from cosmo_deerflow.jobs.service import JobService
from cosmo_deerflow.testing import StandInGateway
from tests.harness.gateways import GatewayAt
from tests.harness.proxy import Fault, Proxy


@pytest.fixture(autouse=True)
def _quick_housekeeping(monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.jobs.scheduler.TICK_S", 0.1)
    monkeypatch.setattr("cosmo_deerflow.jobs.changes.POLL_S", 0.05)
    monkeypatch.setattr("cosmo_deerflow.jobs.follower.GATEWAY_POLL_S", 0.05)
    monkeypatch.setattr("cosmo_deerflow.jobs.leases.TROUBLE_S", 0.2)
    monkeypatch.setattr("cosmo_deerflow.jobs.events.POLL_S", 0.2)


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.store.jobs.LEASE_S", 1.2)
    monkeypatch.setattr("cosmo_deerflow.jobs.leases.FRESH_S", 0.1)
    monkeypatch.setattr("cosmo_deerflow.gateway.launch.LOOK_S", 0.2)
    monkeypatch.setattr("cosmo_deerflow.gateway.launch.CANCEL_DELAYS_S", (0, 0.05))
    monkeypatch.setattr("cosmo_deerflow.gateway.http.RETRY_DELAYS_S", (0.01,))


@pytest.fixture(params=["2.0", "2.1"])
async def either(request):
    """A stand-in of each version in this process, which a test can crash."""
    async with StandInGateway(version=request.param, progress_s=0) as gateway:
        yield gateway


@pytest.fixture
def scope():
    return f"t{secrets.token_hex(4)}"


class Replica:
    """A Neuron that is called directly."""

    def __init__(self, neuron):
        self.neuron = neuron
        self.reports = []
        neuron.service.runtime.reports.on_run.append(self.reports.append)

    def lose_store(self):
        """Cuts it off from the store, until the function that this gives is called."""
        database = self.neuron.service.runtime.database

        async def away(*work, **_):
            raise database.failure("it is away")

        database._run = away
        return lambda: delattr(database, "_run")

    async def __call__(self, prompt=None, **input):
        return await self.neuron(input | ({} if prompt is None else {"prompt": prompt}))

    async def ok(self, prompt=None, **input):
        reply = await self(prompt, **input)
        assert "code" not in reply, reply
        return reply

    async def detach(self, prompt, **input):
        return (await self.ok(prompt, action="detach", **input))["meta"]

    async def answer(self, question, answer, **input):
        return await self(clarification=question["context"] | {"answer": answer}, **input)

    async def jobs(self, **page):
        return (await self.ok(action="list", **page))["meta"]["jobs"]

    async def status(self, started):
        return (await self.ok(action="status", handle=started["handle"]))["meta"]["job"]

    async def until_calls(self, started, count):
        """Waits until that many of the job's tool calls have their results."""
        async with asyncio.timeout(45):
            while sum(call["is_error"] is not None for call in (await self.status(started))["tool_calls"]) < count:
                await asyncio.sleep(0.05)

    async def until_state(self, job_id, state):
        async with asyncio.timeout(45):
            while not (found := [job for job in await self.jobs() if (job["id"], job["state"]) == (job_id, state)]):
                await asyncio.sleep(0.1)
        return found[0]


@pytest.fixture
async def replica(scope, job_store):
    """Starts Neurons that share one scope and one job store. Keywords are settings."""
    async with AsyncExitStack() as stack:

        async def start(gateway, session=None, listed=(), **settings):
            where = gateway.settings if isinstance(gateway, GatewayAt) else {"deerflow_url": gateway.url}
            neuron = await stack.enter_async_context(
                DeerFlowNeuron(**{"scope": scope, "drain_s": 0, "job_store": job_store} | where | settings)
            )
            if session or listed:
                name = neuron.service.store.scope
                neuron.service = JobService(neuron.service.runtime, name, session=session, listed=listed)
            await neuron.service.start()
            return Replica(neuron)

        yield start


@pytest.fixture
async def doomed(either, replica, monkeypatch):
    """A host, and a way to cut it off from the Gateway and the store for good: to other hosts that is its death."""
    monkeypatch.setattr("cosmo_deerflow.jobs.leases.PATIENCE_S", 0)
    async with Proxy(either.url) as proxy:

        async def start(**settings):
            async def die(*, cut=True):
                host.lose_store()
                proxy.choose = lambda request: Fault(forward=False)
                if cut:
                    await proxy.cut_all()

            host = await replica(either, deerflow_url=proxy.url, **settings)
            host.die, host.proxy = die, proxy
            return host

        yield start


async def runs_in(gateway, thread_id):
    """The thread's runs, oldest first."""
    return (await asyncio.to_thread(gateway.call, "GET", f"/api/threads/{thread_id}/runs")).json()[::-1]


def play(*replies):
    return "@play " + json.dumps(replies)


def note(number, **reply):
    """A reply that makes one tool call."""
    arguments = {"description": "note", "path": f"/mnt/user-data/workspace/n{number}.txt", "content": "x"}
    return {"calls": [["write_file", arguments]], **reply}


STALLED = {"text": "Too late.", "sleep": 40, "if_told": "The report."}
ENDLESS = play(*(note(number, sleep=0.25, if_told="The report.") for number in range(45)))


def copy_of(request, job_store):
    """The URL of a backup of that store."""
    if job_store.startswith("postgres"):
        return request.getfixturevalue("shared_postgres").new_database(like=job_store)
    copy = f"{job_store}.{secrets.token_hex(4)}"
    with closing(sqlite3.connect(job_store.removeprefix("sqlite:///"))) as database:
        database.execute("VACUUM INTO ?", [copy.removeprefix("sqlite:///")])
    return copy


def contents(reply):
    return {file["filename"]: base64.b64decode(file["content"]).decode() for file in reply["meta"]["artifacts"]}


def question(text, **reply):
    return {"calls": [["ask_clarification", {"question": text, "clarification_type": "missing_info"}]], **reply}
