"""Finding an agent, and finding it again."""

import asyncio
import secrets

import nats
import pytest
from synadia_ai.agent_service import AgentService
from synadia_ai.agents import Envelope

from cosmo_deerflow.synadia.finder import AgentFinder
from cosmo_deerflow.synadia.remote import NoAgent
from tests.harness.callers import until


class Bots:
    """Agents of one token, each of which answers with its owner."""

    def __init__(self, nc):
        self.nc, self.token, self.running, self.searches = nc, f"b{secrets.token_hex(4)}", {}, 0

    async def start(self, owner):
        service = self.running[owner] = AgentService(agent=self.token, owner=owner, session_name="one", nc=self.nc)
        service.on_prompt(lambda _, stream: stream.send(owner))
        await service.start()

    async def stop(self, owner):
        await self.running.pop(owner).stop()

    def finder(self, **options):
        async def connect():
            self.searches += 1
            return self.nc

        return AgentFinder(connect, self.token, grace_s=30, **options)


@pytest.fixture
async def bots(nats_server, monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.synadia.finder.LOOK_AGAIN_S", 0.01)
    bots = Bots(await nats.connect(nats_server.url))
    yield bots
    for owner in list(bots.running):
        await bots.stop(owner)
    await bots.nc.close()


async def greet(agent):
    async with agent.prompt(Envelope(prompt="hi")) as stream:
        return (await stream.follow()).value["response"]


async def test_an_agent_is_found_once_and_again_when_it_is_back_under_another_name(bots):
    finder = bots.finder()
    await bots.start("ann")
    assert ([await finder.call(greet) for _ in range(2)], bots.searches) == (["ann", "ann"], 1)
    await bots.stop("ann")
    await bots.start("bob")
    assert (await finder.call(greet), bots.searches) == ("bob", 2)


async def test_only_a_patient_call_waits_for_an_agent_that_is_away(bots):
    finder = bots.finder()
    with pytest.raises(NoAgent):
        await finder.call(greet)
    assert bots.searches == 1
    waiting = asyncio.create_task(finder.call(greet, patience_s=60))
    await until(lambda: bots.searches > 2)
    await bots.start("ann")
    assert await waiting == "ann"


async def test_a_pinned_finder_stays_with_its_first_agent(bots, monkeypatch):
    finder = bots.finder(pinned=True, keep_s=0)
    await bots.start("ann")
    first = await finder.agent()
    await bots.start("bob")
    again = await finder.agent()
    assert again is not first and again.address == first.address
    await bots.stop("ann")
    monkeypatch.setattr("cosmo_deerflow.synadia.remote.DISCOVERY_S", 0.2)
    assert await finder.agent() is again
