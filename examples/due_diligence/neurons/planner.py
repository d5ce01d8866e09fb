import asyncio
from dataclasses import asdict

from cosmonapse import Axon
from pydantic import BaseModel

from cosmo_deerflow import BridgeError, Client


class Company(BaseModel):
    price_eur: int
    lawsuits: int
    summary: str


def policy(question):
    return "No." if question.clarification_type == "risk_confirmation" else "Assume Europe, and the last full year."


async def study(deerflow, deal, name):
    prompt = f"Consult the pricing and legal tools, research, and cite your sources. The company: {name}"
    try:  # with its key, a second run joins or collects the job
        job = await deerflow.start(prompt, key=f"{deal}/{name}", token_budget=200_000, output=Company)
        result = await job.result(on_question=policy)
    except BridgeError as error:
        return name, {"error": error.message}
    return name, result.data.model_dump() | {"sources": [asdict(source) for source in result.sources]}


async def plan(input, context):
    async with Client.on(AXON.dendrite) as deerflow:
        studies = await asyncio.gather(*(study(deerflow, input["deal"], name) for name in input["companies"]))
    return (await AXON.dendrite.dispatch_and_wait(neuron="reviewer", input=dict(studies))).payload["output"]


AXON = Axon(neuron_id="planner", neuron_fn=plan)
