"""DeerFlow's question is answered by another Neuron, and a native Synadia agent reviews its report."""

import asyncio
from typing import Any

import nats
from cosmonapse import Axon, Dendrite
from synadia_ai.agent_service import AgentService, PromptStream
from synadia_ai.agents import Attachment, Envelope

from cosmo_deerflow import Client, DeerFlowAxon, Question, SynadiaAxon
from support import call, deerflow, memory_synapse, nats_server, node

PROMPT = "Ask me whether we use PostgreSQL or SQLite, then write a short backup guide for it.\n@options"


async def architect(input: dict[str, Any], context: list[Any]) -> dict[str, Any]:
    """A Neuron that knows the team's choices."""
    choice = next((option for option in input["options"] if "SQLite" in option), "SQLite")
    return {"response": f"{choice}. Present the guide as report.md.\n@artifact"}


async def review(envelope: Envelope, stream: PromptStream) -> None:
    """A Synadia agent that knows nothing of cosmonapse."""
    for file in envelope.attachments or []:
        lines = file.to_bytes().decode().splitlines()
        verdict = "approved" if lines and lines[0].startswith("#") else "needs a title"
        await stream.send(f"{file.filename} has {len(lines)} lines: {verdict}. ")
    if not envelope.attachments:
        await stream.send("There is no report to review.")


async def main() -> None:
    async with deerflow() as url, nats_server() as nats_url, await nats.connect(nats_url) as nc:
        reviewer = AgentService(agent="reviewer", owner="acme", session_name="default", nc=nc)
        reviewer.on_prompt(review)
        await reviewer.start()
        async with (
            memory_synapse() as synapse,
            node(synapse, DeerFlowAxon(neuron_id="deerflow", deerflow_url=url)),
            node(synapse, Axon(neuron_id="architect", neuron_fn=architect)),
            node(synapse, SynadiaAxon("reviewer.acme.default", neuron_id="reviewer", nc=nc)),
            Dendrite(synapse=synapse) as orchestrator,
            Client.on(orchestrator) as client,
        ):

            async def consult(question: Question) -> str:
                print(f"deerflow: {question.question} {list(question.options)}")
                answer = (await call(orchestrator, "architect", options=list(question.options)))["response"]
                print(f"architect: {answer}")
                return str(answer)

            report = await client.run(PROMPT, on_question=consult)
            print(f"deerflow: {report.text}")
            files = [Attachment.from_bytes(name, await file.read()).model_dump() for name, file in report.files.items()]
            verdict = await call(orchestrator, "reviewer", prompt="Review this.", attachments=files)
            print(f"reviewer: {verdict['response']}")
        await reviewer.stop()


if __name__ == "__main__":
    asyncio.run(main())
