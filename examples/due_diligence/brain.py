import asyncio
import sys

import nats
from config import NAMESPACE, SYNAPSE_URL
from cosmonapse import Dendrite, connect_synapse
from synadia_ai.agent_service import AgentService

from neurons import planner, pricing, reviewer


async def main(deal, *companies):
    synapse, nc = await connect_synapse(SYNAPSE_URL), await nats.connect(SYNAPSE_URL)
    legal = AgentService(agent="legal", owner="acme", session_name="default", nc=nc)
    legal.on_prompt(lambda envelope, stream: stream.send(f"{int('Globex' in envelope.prompt)} lawsuits"))
    await legal.start()
    nodes = [Dendrite(synapse=synapse, namespace=NAMESPACE) for _ in range(3)]
    for node, neuron in zip(nodes, (planner, pricing, reviewer), strict=True):
        node.attach_axon(neuron.AXON)
    async with nodes[0], nodes[1], nodes[2], Dendrite(synapse=synapse, namespace=NAMESPACE) as terminal:
        input = {"deal": deal, "companies": companies}
        print((await terminal.dispatch_and_wait(neuron="planner", input=input, timeout_s=None)).payload)


asyncio.run(main(*sys.argv[1:]))
