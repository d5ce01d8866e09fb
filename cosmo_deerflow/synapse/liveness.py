"""Whether a Neuron is there. A TASK for an absent one gets only silence."""

import asyncio
import time
from collections import OrderedDict

from cosmonapse import Signal, SignalType, Synapse
from cosmonapse.envelope import discover_signal

from cosmo_deerflow.errors import Unreachable, quoted
from cosmo_deerflow.synapse.registry import subject

KEEPALIVE_S = 15  # between the signals of a StreamingAxon that has nothing to report
PROBE_EVERY_S = 1
ABSENT_S = 3  # for a Neuron that was never seen, or that said goodbye
DEAD_S = 15  # for one that fell silent, perhaps only because it blocks its event loop
STEADY_PROBES = 4  # enough for one that was blocked to answer its backlog
LISTED = 20


class LivenessProbe:
    """A watch on one Neuron. It asks with DISCOVER while TASKs wait, which any stock Dendrite answers.

    A host that was only blocked answers every probe in the end. One that leaves some unanswered for good
    was gone in between, and a restarted host knows nothing of the TASKs from before.
    """

    def __init__(self, synapse: Synapse, namespace: str, neuron_id: str) -> None:
        self._synapse = synapse
        self._namespace = namespace
        self._neuron_id = neuron_id
        self._others: OrderedDict[str, None] = OrderedDict()
        self._present = False
        self._hosts_send_keepalives: set[bool] = set()  # what its REGISTERs have said
        self._probed_at = 0.0
        self._silent_probes = 0  # in a row
        self._steady_probes = 0  # in a row
        self._owed = 0
        self._back_at = 0.0  # when it was last heard after a silence
        self._gone_until = 0.0

    def note(self, signal: Signal) -> None:
        sender = signal.directed.id if signal.directed and not signal.meta.get("standby") else None
        if sender == self._neuron_id and signal.type not in (SignalType.TASK, SignalType.TASK_AWARDED):
            if self._silent_probes > 1:
                self._back_at = time.monotonic()
            self._silent_probes = 0
            self._present = signal.type is not SignalType.DEREGISTER
            if not self._present:
                self._gone_until = time.monotonic()
            elif signal.type is SignalType.REGISTER:
                self._owed = max(self._owed - 1, 0)
                self._hosts_send_keepalives.add(signal.meta.get("keepalives") is True)
        elif sender and signal.type is SignalType.REGISTER:
            self._others[sender] = None
            if len(self._others) > LISTED:
                self._others.popitem(last=False)

    async def check(self, heard_at: float, *, sends_keepalives: bool) -> None:
        """Call about once a second for a prompt that has heard nothing since `heard_at`."""
        now = time.monotonic()
        if min(self._silent_probes * PROBE_EVERY_S, now - heard_at) >= (DEAD_S if self._present else ABSENT_S):
            raise Unreachable(
                f"The Neuron {quoted(self._neuron_id)} is absent or has died: it does not answer in the namespace "
                f"{self._namespace} (others seen there: {', '.join(self._others) or 'none'})"
            )
        if sends_keepalives:  # such an Axon shares its id with replicas, so only its own silence tells
            if now - heard_at > 3 * KEEPALIVE_S:
                raise Unreachable("The host that was running this prompt has died")
        elif heard_at < self._gone_until < now - ABSENT_S:
            raise Unreachable(f"The Neuron {quoted(self._neuron_id)} died or was cut off while it had this prompt")
        elif self._hosts_send_keepalives == {True} and now - heard_at > 3 * KEEPALIVE_S:
            raise Unreachable(f"The Neuron {quoted(self._neuron_id)} is silent: its TASK was lost, or its host died")
        if now - self._probed_at >= PROBE_EVERY_S * 0.9:
            await self.probe()

    async def probe(self) -> None:
        self._probed_at = time.monotonic()
        self._steady_probes = 0 if self._silent_probes else self._steady_probes + 1
        if self._steady_probes >= STEADY_PROBES and self._owed:
            self._owed, self._gone_until = 0, max(self._back_at, self._gone_until)
        self._silent_probes += 1
        self._owed += 1
        if not await self.ask():
            self.forget_probes()  # our own Synapse is away, which says nothing of the Neuron

    def forget_probes(self) -> None:
        """For probes whose answers could not have reached us."""
        self._silent_probes = self._owed = 0

    async def ask(self) -> bool:
        """Sends a DISCOVER that nothing is concluded from. False if our Synapse did not take it."""
        probe = discover_signal(neuron=self._neuron_id if self._present else None)
        try:
            async with asyncio.timeout(PROBE_EVERY_S):
                await self._synapse.publish(subject(self._namespace, SignalType.DISCOVER), probe)
        except TimeoutError:
            return False
        return True
