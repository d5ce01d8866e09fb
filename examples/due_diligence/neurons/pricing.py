from cosmonapse import Axon


async def price(input, context):
    return {"price_eur": 1_000_000 * len(input["prompt"])}


AXON = Axon(neuron_id="pricing", neuron_fn=price)
