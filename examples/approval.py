"""A person approves a costly run. An Engram remembers the grant, so the second run does not ask.

Answer at the prompt, or pipe the answer in: `echo yes | python examples/approval.py`.
"""

import asyncio
import sys
from typing import Any

from cosmonapse import Axon, Dendrite, EngramBinding, InMemoryEngram, SignalType

from cosmo_deerflow import Client, DeerFlowAxon
from support import deerflow, memory_synapse, node, output_of

ACTION = "run DeerFlow in ultra mode"


async def gate(input: dict[str, Any], context: list[Any], recall: Any = None, imprint: Any = None) -> dict[str, Any]:
    """The Axon passes `recall` and `imprint` to a Neuron that names them."""
    if decision := input.get("permission"):
        if decision["granted"]:
            grant = {"content": "granted"}
            await imprint("grants", op="upsert", merge_key=decision["action"], entry=grant, await_ack=True)
        return {"allowed": decision["granted"]}
    if await recall("grants", query={"merge_key": input["action"]}):
        print("The Engram remembers the grant.")
        return {"allowed": True}
    return {"__permission__": True, "action": input["action"], "reason": "Its subagents use many tokens."}


async def is_allowed(orchestrator: Dendrite) -> bool:
    async with await orchestrator.dispatch(neuron="gate", input={"action": ACTION}) as pathway:
        while (reply := await pathway.wait()).type is SignalType.PERMISSION:
            print(f"May I {reply.payload['action']}? {reply.payload['reason']} [y/N]", flush=True)
            answer = await asyncio.to_thread(sys.stdin.readline)
            await orchestrator.respond_to_permission(reply, granted=answer.strip().lower() in ("y", "yes"))
    return bool(output_of(reply)["allowed"])


async def main() -> None:
    bindings = [EngramBinding(name="grants", directed_id="grants")]
    async with deerflow() as url, memory_synapse() as synapse:
        memory = Dendrite(synapse=synapse, dendrite_id="grants-node", role="worker")
        memory.attach_engram(InMemoryEngram(engram_id="grants"))  # a SqliteEngram would outlive the process
        async with (
            memory,
            node(synapse, Axon(neuron_id="gate", neuron_fn=gate, engrams=bindings)),
            node(synapse, DeerFlowAxon(neuron_id="deerflow", deerflow_url=url)),
            Dendrite(synapse=synapse) as orchestrator,
            Client.on(orchestrator) as client,
        ):
            for topic in ("NATS", "Kafka"):
                if not await is_allowed(orchestrator):
                    print("Not approved, so nothing was run.")
                    return
                study = await client.run(f"Describe {topic} briefly.", mode="ultra")
                print(f"{topic}: {study.text}")


if __name__ == "__main__":
    asyncio.run(main())
