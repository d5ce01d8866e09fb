from cosmonapse import Axon


def verdict(study):
    if "error" in study:
        return f"failed: {study['error']}"
    checked = study["sources"] and all(source["seen"] for source in study["sources"])
    return "check its sources" if not checked else "walk away" if study["lawsuits"] else f"offer {study['price_eur']}"


async def review(input, context):
    return {name: verdict(study) for name, study in input.items()}


AXON = Axon(neuron_id="reviewer", neuron_fn=review)
