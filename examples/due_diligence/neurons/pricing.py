import asyncio

from cosmonapse import Axon


async def price(input, context):
    await asyncio.sleep(0.5)  # in place of a valuation
    return {"price_eur": 1_000_000 * len(input["prompt"])}


AXON = Axon(neuron_id="pricing", neuron_fn=price)
