"""Whether the Neuron behind the adapter is there. A TASK for an absent one gets only silence."""

import asyncio
import time
from collections import OrderedDict

from cosmonapse import Signal, SignalType, Synapse
from cosmonapse.envelope import discover_signal

from cosmo_deerflow.errors import Unreachable, quoted
from cosmo_deerflow.synapse.registry import subject

PROBE_EVERY_S = 1
ABSENT_S = 3  # for a Neuron that was never seen, or that said goodbye
DEAD_S = 15  # for one that fell silent, perhaps only because it blocks its event loop
LISTED = 20


class Watch:
    """Asks with DISCOVER while prompts wait, which any stock Dendrite answers."""

    def __init__(self, synapse: Synapse, namespace: str, neuron_id: str) -> None:
        self._synapse = synapse
        self._namespace = namespace
        self._neuron_id = neuron_id
        self._others: OrderedDict[str, None] = OrderedDict()
        self._present = False
        self._probed_at = 0.0
        self._unanswered = 0.0  # seconds of probing since it was last heard

    def note(self, signal: Signal) -> None:
        sender = signal.directed.id if signal.directed else None
        if sender == self._neuron_id and signal.type not in (SignalType.TASK, SignalType.TASK_AWARDED):
            self._present = signal.type is not SignalType.DEREGISTER
            self._unanswered = 0
        elif sender and signal.type is SignalType.REGISTER:
            self._others[sender] = None
            if len(self._others) > LISTED:
                self._others.popitem(last=False)

    async def check(self, waited_s: float) -> None:
        """Call about once a second for a prompt that has heard nothing for `waited_s`."""
        patience_s = DEAD_S if self._present else ABSENT_S
        if min(self._unanswered, waited_s) >= patience_s:
            others = ", ".join(self._others) or "none"
            raise Unreachable(
                f"The Neuron {quoted(self._neuron_id)} is absent or has died: it does not answer in the namespace "
                f"{self._namespace} (others seen there: {others})"
            )
        now = time.monotonic()
        if now - self._probed_at >= PROBE_EVERY_S * 0.9:
            self._probed_at = now
            probe = discover_signal(neuron=self._neuron_id if self._present else None)
            self._unanswered += PROBE_EVERY_S
            try:
                async with asyncio.timeout(PROBE_EVERY_S):
                    await self._synapse.publish(subject(self._namespace, SignalType.DISCOVER), probe)
            except TimeoutError:
                self._unanswered = 0  # our own Synapse is away, which says nothing of the Neuron
