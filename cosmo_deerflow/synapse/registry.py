"""Who is on a Synapse right now."""

import asyncio
from collections import Counter

from cosmonapse import Signal, SignalType, Synapse
from cosmonapse.envelope import discover_signal

from cosmo_deerflow.standby import Claim
from cosmo_deerflow.synapse.privates import no_group


def subject(namespace: str, signal_type: SignalType) -> str:
    return f"cosmonapse.{namespace}.{signal_type.value}"


async def census(synapse: Synapse, namespace: str, wait_s: float, *, working: bool = False) -> Counter[str]:
    """How many hosts answer for each Neuron id. With `working`, those that say that they cannot work, or stand by,
    are left out."""
    found = await registers(synapse, namespace, wait_s)
    able = (one for one in found if not (working and (one.meta.get("can_work") is False or one.meta.get("standby"))))
    return Counter(str(one.directed.id) for one in able if one.directed)


async def registers(synapse: Synapse, namespace: str, wait_s: float, neuron_id: str | None = None) -> list[Signal]:
    """The REGISTERs of the Neurons that answer a DISCOVER, which takes them up to 0.1 s."""
    found: list[Signal] = []

    async def note(signal: Signal) -> None:
        if signal.directed and signal.directed.id and signal.payload.get("role", "neuron") == "neuron":
            found.append(signal)

    subscription = await synapse.subscribe(subject(namespace, SignalType.REGISTER), note, queue_group=no_group(synapse))
    try:
        await synapse.publish(subject(namespace, SignalType.DISCOVER), discover_signal(neuron=neuron_id))
        await asyncio.sleep(wait_s)
    finally:
        await subscription.unsubscribe()
    return found


def claim_in(register: Signal, neuron_id: str) -> Claim | None:
    """What a host that serves that Neuron says of itself."""
    meta = register.meta
    if not (register.directed and register.directed.id == neuron_id) or meta.get("standby"):
        return None
    store, created = meta.get("store"), meta.get("store_created")
    since = created if isinstance(created, int | float) else 0
    return Claim(None if store is None else str(store), since, meta.get("can_work") is not False, "draining" in meta)
