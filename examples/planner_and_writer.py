"""A planner splits a topic, DeerFlow studies the parts at once, and a writer merges the results."""

import asyncio
from typing import Any

from cosmonapse import Axon, Dendrite

from cosmo_deerflow import Client, DeerFlowAxon
from support import call, deerflow, memory_synapse, node


async def planner(input: dict[str, Any], context: list[Any]) -> dict[str, Any]:
    angles = ("history", "strengths", "limits")
    return {"questions": [f"Sum up the {angle} of {input['topic']} in one paragraph." for angle in angles]}


async def writer(input: dict[str, Any], context: list[Any]) -> dict[str, Any]:
    sections = [f"## {question}\n\n{finding}" for question, finding in input["findings"].items()]
    return {"response": "\n\n".join([f"# {input['topic']}", *sections])}


async def main(topic: str) -> None:
    async with (
        deerflow() as url,
        memory_synapse() as synapse,
        node(synapse, Axon(neuron_id="planner", neuron_fn=planner)),
        node(synapse, DeerFlowAxon(neuron_id="deerflow", deerflow_url=url)),
        node(synapse, Axon(neuron_id="writer", neuron_fn=writer)),
        Dendrite(synapse=synapse) as orchestrator,
        Client.on(orchestrator) as client,
    ):
        questions = (await call(orchestrator, "planner", topic=topic))["questions"]
        studies = await asyncio.gather(*(client.run(question) for question in questions))
        findings = {question: study.text for question, study in zip(questions, studies, strict=True)}
        print((await call(orchestrator, "writer", topic=topic, findings=findings))["response"])


if __name__ == "__main__":
    asyncio.run(main("NATS"))
