"""DeerFlow as a Synadia agent inside your own program, and a stock caller that streams its answer.

`cosmo-deerflow start` is the ready-made host, which also takes commands such as /detach.
"""

import asyncio

import nats
from synadia_ai.agents import Agents, DiscoverFilter, Query, ResponseChunk

from cosmo_deerflow import DeerFlowAxon, SynadiaDendrite
from support import RUN_TIMEOUT_S, deerflow, memory_synapse, nats_server, node

PROMPT = "Explain in two sentences what a message broker does.\n@tokens 12 0.05"


async def caller(nats_url: str) -> None:
    """Knows nothing of DeerFlow or cosmonapse."""
    async with await nats.connect(nats_url) as nc:
        agents = Agents(nc=nc)
        [agent] = await agents.discover(filter=DiscoverFilter(agent="df", owner="acme"))
        async for message in agent.prompt(PROMPT, max_wait_s=RUN_TIMEOUT_S):
            if isinstance(message, ResponseChunk):
                print(message.text, end="", flush=True)
            elif isinstance(message, Query):
                await message.reply("Use your own judgement.")
        print()
        await agents.close()


async def main() -> None:
    async with (
        deerflow() as url,
        nats_server() as nats_url,
        await nats.connect(nats_url, max_reconnect_attempts=-1) as nc,
        memory_synapse() as synapse,
        # There is one caller here, so DeerFlow's long-term memory may stay on.
        node(synapse, DeerFlowAxon(neuron_id="deerflow", deerflow_url=url, shared_memory=True)),
        SynadiaDendrite(synapse=synapse, nc=nc, neuron_id="deerflow", agent="df", owner="acme") as host,
    ):
        print(f"Serving {host.subject}")
        await caller(nats_url)


if __name__ == "__main__":
    asyncio.run(main())
