import secrets
from contextlib import AsyncExitStack

import nats
import pytest
from cosmonapse import Axon, Dendrite, MemorySynapse

from cosmo_deerflow import SynadiaDendrite
from tests.harness.callers import calling


@pytest.fixture
async def stack(dev_synapse):
    """Closed before the dev Synapse's server is."""
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def owner():
    return f"t{secrets.token_hex(4)}"


@pytest.fixture
async def nc(shared_nats, stack):
    connection = await nats.connect(shared_nats.url)
    stack.push_async_callback(connection.close)
    return connection


@pytest.fixture
def hosted(stack):
    """Puts Axons on a stock Dendrite of their own, and returns it."""

    async def host(*axons, synapse=None):
        dendrite = Dendrite(synapse=synapse or MemorySynapse(), heartbeat_s=0)
        for axon in axons:
            dendrite.attach_axon(axon)
        return await stack.enter_async_context(dendrite)

    return host


@pytest.fixture
def expose(shared_nats, nc, owner, stack, hosted):
    """Republishes a function or an Axon, and returns a stock caller, whose `adapter` is the SynadiaDendrite."""

    async def expose(neuron, *, synapse=None, agent="it", **keywords):
        axon = Axon(neuron_id="it", neuron_fn=neuron) if callable(neuron) else neuron
        synapse = synapse or (await hosted(axon)).synapse
        keywords = {"nc": nc, "owner": owner, "drain_s": 0.1} | keywords
        adapter = SynadiaDendrite(synapse=synapse, neuron_id=axon.neuron_id if axon else "it", agent=agent, **keywords)
        await stack.enter_async_context(adapter)
        caller = await stack.enter_async_context(calling(shared_nats.url, agent, owner))
        caller.adapter = adapter
        return caller

    return expose
