"""Ten studies, each paid for once: kill this program at any moment, run it again, and it joins the same jobs.

`python examples/detached_studies.py [BATCH]`. The jobs are kept in DeerFlow, so set DEERFLOW_URL to try that:
the stand-in that is used otherwise ends with the program. Another BATCH name starts the studies afresh.
"""

import asyncio
import sys

from cosmonapse import Dendrite

from cosmo_deerflow import BridgeError, Client, DeerFlowAxon
from support import deerflow, memory_synapse, node

TOPICS = ("NATS", "Kafka", "MQTT", "AMQP", "Pulsar", "Redis", "ZeroMQ", "gRPC", "SQS", "NSQ")
PROMPT = "Write a short note on {} to report.md, and present that file to me.\n@artifact"


async def main(batch: str = "brokers") -> int:
    async with (
        deerflow() as url,
        memory_synapse() as synapse,
        # The runs are DeerFlow's, and go on without this host, so it need not wait for them as it stops.
        node(synapse, DeerFlowAxon(neuron_id="deerflow", deerflow_url=url, drain_s=0)),
        Dendrite(synapse=synapse) as orchestrator,
        Client.on(orchestrator) as client,
    ):
        jobs = [
            await client.start(PROMPT.format(topic), key=f"{batch}/{topic}", on_question=lambda _: "You decide.")
            for topic in TOPICS
        ]
        print(f"{len(jobs)} studies are started or joined.", flush=True)
        failures = 0
        async for job in client.as_completed(jobs):
            try:
                study = await job.result()
            except BridgeError as error:
                failures += 1
                print(f"{job.key} failed: {error}")
                continue
            print(f"{job.key}: {study.text}")
            for file in study.files.values():
                title = (await file.read()).decode(errors="replace").partition("\n")[0]
                print(f"  {file.name}, {file.size} bytes: {title}")
        return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*sys.argv[1:2])))
