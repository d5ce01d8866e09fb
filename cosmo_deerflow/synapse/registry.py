"""Who is on a Synapse right now."""

import asyncio
from collections import Counter

from cosmonapse import Signal, SignalType, Synapse
from cosmonapse.envelope import discover_signal


def subject(namespace: str, signal_type: SignalType) -> str:
    return f"cosmonapse.{namespace}.{signal_type.value}"


async def census(synapse: Synapse, namespace: str, wait_s: float, *, working: bool = False) -> Counter[str]:
    """How many hosts answer for each Neuron id, which takes them up to 0.1 s. With `working`, those that
    say that they cannot work are left out."""
    found: Counter[str] = Counter()

    async def count(signal: Signal) -> None:
        if working and signal.meta.get("can_work") is False:
            return
        if signal.directed and signal.directed.id and signal.payload.get("role", "neuron") == "neuron":
            found[signal.directed.id] += 1

    subscription = await synapse.subscribe(subject(namespace, SignalType.REGISTER), count)
    try:
        await synapse.publish(subject(namespace, SignalType.DISCOVER), discover_signal())
        await asyncio.sleep(wait_s)
    finally:
        await subscription.unsubscribe()
    return found
