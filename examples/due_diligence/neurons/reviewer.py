from cosmonapse import Axon


def verdict(study):
    if "error" in study:
        return f"failed: {study['error']}"
    return "walk away" if study["lawsuits"] else f"offer {study['price_eur']} for {study['employees']} employees"


async def review(input, context):
    return {name: verdict(study) for name, study in input.items()}


AXON = Axon(neuron_id="reviewer", neuron_fn=review)
