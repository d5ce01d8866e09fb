"""What the examples share: a DeerFlow, a NATS server, and calling the other Neurons.

The stand-in has no model: it follows the `@word` on a prompt's last line, which a real model passes over.
"""

import asyncio
import os
import re
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from cosmonapse import Axon, Dendrite, MemorySynapse, Signal, SignalType, Synapse

from cosmo_deerflow.testing import StandInGateway

RUN_TIMEOUT_S = 3600  # cosmonapse waits 30 s unless told otherwise, and research takes longer


@asynccontextmanager
async def deerflow() -> AsyncIterator[str]:
    """The URL in DEERFLOW_URL, or else a stand-in's."""
    if url := os.environ.get("DEERFLOW_URL"):
        yield url
        return
    print("Using the scripted stand-in. Set DEERFLOW_URL to use a real DeerFlow.\n")
    async with StandInGateway(version="2.0") as gateway:
        yield gateway.url


@asynccontextmanager
async def nats_server() -> AsyncIterator[str]:
    """The URL of a new server, on a free port of the loopback address."""
    program = shutil.which("nats-server") or shutil.which("/usr/sbin/nats-server")
    if program is None:
        raise SystemExit("nats-server is not installed: `apt-get install nats-server` or `brew install nats-server`")
    server = await asyncio.create_subprocess_exec(
        program, "-a", "127.0.0.1", "-p", "-1", stderr=asyncio.subprocess.PIPE
    )
    assert server.stderr
    try:
        log = await server.stderr.readuntil(b"Server is ready")
        yield "nats://" + re.findall(r"client connections on (\S+)", log.decode())[0]
    finally:
        if server.returncode is None:
            server.terminate()
        await server.wait()


@asynccontextmanager
async def memory_synapse() -> AsyncIterator[Synapse]:
    synapse = MemorySynapse()
    await synapse.connect()
    try:
        yield synapse
    finally:
        await synapse.close()


def node(synapse: Synapse, axon: Axon) -> Dendrite:
    """A Dendrite for one Axon. On NATS a stock Dendrite takes one TASK at a time, so Axons should not share."""
    dendrite = Dendrite(synapse=synapse, dendrite_id=f"{axon.neuron_id}-node", role="worker")
    dendrite.attach_axon(axon)
    return dendrite


def output_of(reply: Signal) -> dict[str, Any]:
    """Raises if the Neuron failed, or asked a question that the example does not expect."""
    if reply.type is not SignalType.AGENT_OUTPUT:
        raise RuntimeError(f"{reply.type.value}: {reply.payload.get('message') or reply.payload.get('question')}")
    return dict(reply.payload["output"])


async def call(orchestrator: Dendrite, neuron: str, **input: Any) -> dict[str, Any]:
    return output_of(await orchestrator.dispatch_and_wait(neuron=neuron, input=input, timeout_s=RUN_TIMEOUT_S))
