"""Ten studies start detached. A different host collects their reports, knowing only the handles."""

import asyncio
import base64
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from cosmonapse import Dendrite

from cosmo_deerflow import DeerFlowAxon
from support import call, deerflow, memory_synapse, node

TOPICS = ("NATS", "Kafka", "MQTT", "AMQP", "Pulsar", "Redis", "ZeroMQ", "gRPC", "SQS", "NSQ")
PROMPT = "Write a short note on {} to report.md, and present that file to me.\n@artifact"


@asynccontextmanager
async def brain(url: str) -> AsyncIterator[Dendrite]:
    async with (
        memory_synapse() as synapse,
        # The runs are DeerFlow's, and go on without this host, so it need not wait for them as it stops.
        node(synapse, DeerFlowAxon(neuron_id="deerflow", deerflow_url=url, drain_s=0)),
        Dendrite(synapse=synapse) as orchestrator,
    ):
        yield orchestrator


async def start(orchestrator: Dendrite, topic: str) -> str:
    started = await call(orchestrator, "deerflow", action="detach", prompt=PROMPT.format(topic))
    return str(started["meta"]["handle"])


async def collect(orchestrator: Dendrite, topic: str, handle: str) -> None:
    study = await call(orchestrator, "deerflow", action="result", handle=handle)  # waits if the run is still going
    print(f"{topic}: {study['response']}")
    for file in study["meta"]["artifacts"]:
        # A file too large for one signal has no `content`; the action "file" gives it in pieces.
        title = base64.b64decode(file.get("content", "")).decode(errors="replace").partition("\n")[0]
        print(f"  {file['filename']}, {file['size']} bytes: {title}")


async def main() -> None:
    async with deerflow() as url:
        async with brain(url) as orchestrator:
            handles = await asyncio.gather(*(start(orchestrator, topic) for topic in TOPICS))
        print(f"Started {len(handles)} studies, and stopped the host.")
        async with brain(url) as orchestrator:
            await asyncio.gather(*(collect(orchestrator, *study) for study in zip(TOPICS, handles, strict=True)))


if __name__ == "__main__":
    asyncio.run(main())
