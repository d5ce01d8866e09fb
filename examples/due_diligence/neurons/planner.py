import asyncio

from cosmonapse import Axon
from pydantic import BaseModel

from cosmo_deerflow import BridgeError, Client


class Company(BaseModel):
    price_eur: int
    lawsuits: int
    employees: int


def policy(question):
    return "No." if question.clarification_type == "risk_confirmation" else "Assume Europe, and the last full year."


async def study(deerflow, deal, name):
    prompt = f"Consult the pricing and legal tools, and research. The company: {name}"
    terms = {"key": f"{deal}/{name}", "token_budget": 200_000, "wrap_up": True, "evidence": "require"}
    for tries_left in reversed(range(3)):
        try:  # its key joins the job, collects it, or takes it on after a failure
            job = await deerflow.start(prompt, output=Company, **terms)
            return name, (await job.result(on_question=policy)).data.model_dump()
        except BridgeError as error:
            if not (error.recoverable and tries_left):
                return name, {"error": error.code}


async def plan(input, context):
    async with Client.on(AXON.dendrite) as deerflow:
        studies = await asyncio.gather(*(study(deerflow, input["deal"], name) for name in input["companies"]))
    return (await AXON.dendrite.dispatch_and_wait(neuron="reviewer", input=dict(studies))).payload["output"]


AXON = Axon(neuron_id="planner", neuron_fn=plan)
