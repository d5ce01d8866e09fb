import asyncio
import base64
import json
import secrets
from contextlib import AsyncExitStack

import pytest

from cosmo_deerflow import DeerFlowNeuron
from cosmo_deerflow.jobs.service import JobService
from cosmo_deerflow.testing import StandInGateway
from tests.harness.gateways import GatewayAt


@pytest.fixture(autouse=True)
def _quick_housekeeping(monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.jobs.sweeper.SWEEP_S", 0.3)
    monkeypatch.setattr("cosmo_deerflow.jobs.follower.GATEWAY_POLL_S", 0.05)
    monkeypatch.setattr("cosmo_deerflow.jobs.worker.POLL_S", 0.2)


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
        neuron.service.runtime.on_run.append(self.reports.append)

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

    async def until_state(self, job_id, state):
        async with asyncio.timeout(45):
            while not (found := [job for job in await self.jobs() if (job["id"], job["state"]) == (job_id, state)]):
                await asyncio.sleep(0.1)
        return found[0]


@pytest.fixture
async def replica(scope):
    """Starts Neurons that share one scope. Keywords are settings."""
    async with AsyncExitStack() as stack:

        async def start(gateway, session=None, **settings):
            where = gateway.settings if isinstance(gateway, GatewayAt) else {"deerflow_url": gateway.url}
            neuron = await stack.enter_async_context(
                DeerFlowNeuron(**{"scope": scope, "drain_s": 0} | where | settings)
            )
            if session:
                neuron.service = JobService(neuron.service.runtime, scope, session=session)
            await neuron.service.start()
            return Replica(neuron)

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


def present(name, content):
    """The replies that write a file and present it."""
    path = f"/mnt/user-data/outputs/{name}"
    # DeerFlow 2.1 lets a model overwrite only a file that it has read.
    calls = [
        ["read_file", {"description": "read", "path": path}],
        ["write_file", {"description": "write", "path": path, "content": content}],
        ["present_files", {"filepaths": [path]}],
    ]
    return [{"calls": [call]} for call in calls]


def contents(reply):
    return {file["filename"]: base64.b64decode(file["content"]).decode() for file in reply["meta"]["artifacts"]}


def question(text, **reply):
    return {"calls": [["ask_clarification", {"question": text, "clarification_type": "missing_info"}]], **reply}
