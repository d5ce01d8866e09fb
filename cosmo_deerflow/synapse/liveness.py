"""Whether a Neuron is there. A TASK for an absent one gets only silence."""

import asyncio
import math
import time
from collections import OrderedDict, deque
from contextlib import suppress

from cosmonapse import Signal, SignalType, Synapse
from cosmonapse.envelope import discover_signal

from cosmo_deerflow.errors import Unreachable, quoted
from cosmo_deerflow.synapse.registry import subject

KEEPALIVE_S = 15  # how often a StreamingAxon signals while it has nothing to report
PROBE_EVERY_S = 1
ABSENT_S = 3  # the silence after which we give up on a Neuron that was never seen, or that said goodbye
DEAD_S = 15  # the same for a Neuron that was seen, which may only be blocking its event loop
STEADY_PROBES = 4  # this many probes in a row, each answered once, show that no backlog is left
LISTED, MAX_OWED = 20, 10_000
FRESH_S = 0.25  # how long a signal counts as proof that its Neuron is there


class LivenessProbe:
    """A watch on one Neuron. It asks with DISCOVER while TASKs wait, which any stock Dendrite answers.

    A host that was only blocked answers every probe in the end. One that leaves some unanswered for good
    was gone in between, and a restarted host knows nothing of the TASKs from before. Its REGISTER at the start
    looks like an answer, so each probe asks twice. A restart that takes less than `every_s` may not show.
    """

    def __init__(self, synapse: Synapse, namespace: str, neuron_id: str, every_s: float | None = None) -> None:
        self.every_s = every_s or PROBE_EVERY_S
        self._synapse = synapse
        self._namespace = namespace
        self._neuron_id = neuron_id
        self._others: OrderedDict[str, None] = OrderedDict()
        self._present = False
        self._hosts_send_keepalives: set[bool] = set()  # what its REGISTERs have said
        self._probed_at = 0.0
        self._silent_probes = 0  # in a row
        self._steady_probes = 0  # in a row
        self._owed = deque[float](maxlen=MAX_OWED)  # the times of anyone's DISCOVERs that it has not answered
        self._owed_before = 0  # the length of `_owed` at the last probe
        self._gone_until = 0.0
        self._heard_at = self._asked_at = -math.inf
        self._has_spoken = asyncio.Event()

    async def begin(self) -> None:
        """Call it on subscribing. A probe shows that a Neuron exists, even one that then blocks at its first TASK.

        None is sent for a Neuron that is known: each Dendrite takes up to 0.1 s over each DISCOVER, one at a time.
        """
        self._heard_at = -math.inf  # its goodbye may have gone unheard
        if not self._present:
            await self.probe()

    def note(self, signal: Signal) -> None:
        sender = signal.directed.id if signal.directed and not signal.meta.get("standby") else None
        if signal.type is SignalType.DISCOVER:
            if signal.payload.get("neuron") in (None, self._neuron_id) and not signal.payload.get("capabilities"):
                self._owed.append(time.monotonic())
        elif sender == self._neuron_id and signal.type not in (SignalType.TASK, SignalType.TASK_AWARDED):
            self._silent_probes = 0
            self._present = signal.type is not SignalType.DEREGISTER
            self._heard_at = time.monotonic() if self._present else -math.inf
            self._has_spoken.set()
            if not self._present:
                self._gone_until = time.monotonic()
            elif signal.type is SignalType.REGISTER:
                with suppress(IndexError):
                    self._owed.pop()
                self._hosts_send_keepalives.add(signal.meta.get("keepalives") is True)
        elif sender and signal.type is SignalType.REGISTER:
            self._others[sender] = None
            if len(self._others) > LISTED:
                self._others.popitem(last=False)

    async def check(self, heard_at: float, *, sends_keepalives: bool) -> None:
        """Raises Unreachable if a TASK that has heard nothing since `heard_at` is lost. Call it every `every_s`."""
        now = time.monotonic()
        if min(self._silent_probes * self.every_s, now - heard_at) >= self.patience_s:
            raise self._absent()
        if sends_keepalives:  # such an Axon shares its id with replicas, so only its own silence tells
            if now - heard_at > 3 * KEEPALIVE_S:
                raise Unreachable("The host that was running this prompt has died")
        elif heard_at < self._gone_until < now - ABSENT_S:
            raise Unreachable(f"The Neuron {quoted(self._neuron_id)} died or was cut off while it had this prompt")
        elif self._hosts_send_keepalives == {True} and now - heard_at > 3 * KEEPALIVE_S:
            raise Unreachable(f"The Neuron {quoted(self._neuron_id)} is silent: its TASK was lost, or its host died")
        if now - self._probed_at >= self.every_s * 0.9:
            await self.probe()

    async def until_present(self, wait_s: float) -> None:
        """Waits for a sign of the Neuron before a TASK is sent. Raises Unreachable after `wait_s`."""
        began = time.monotonic()
        while self._heard_at < began - FRESH_S:
            if (now := time.monotonic()) > began + wait_s:
                raise self._absent()
            self._has_spoken.clear()
            if now - self._asked_at >= FRESH_S:  # all who wait share one question
                self._asked_at = now
                await self.ask(by_id=True)
            with suppress(TimeoutError):
                async with asyncio.timeout(min(FRESH_S, wait_s)):
                    await self._has_spoken.wait()

    @property
    def is_away(self) -> bool:
        """Whether the Neuron has said goodbye, or has left probes unanswered."""
        return self._silent_probes > 1 or bool(self._gone_until and not self._present)

    @property
    def patience_s(self) -> float:
        return DEAD_S if self._present else ABSENT_S

    def _absent(self) -> Unreachable:
        return Unreachable(
            f"The Neuron {quoted(self._neuron_id)} is absent or has died: it does not answer in the namespace "
            f"{self._namespace} (others seen there: {', '.join(self._others) or 'none'})"
        )

    async def probe(self) -> None:
        self._probed_at = time.monotonic()
        is_steady = not self._silent_probes and len(self._owed) == self._owed_before
        self._steady_probes = self._steady_probes + 1 if is_steady else 0
        if self._steady_probes >= STEADY_PROBES and self._owed:
            self._gone_until = max(self._owed[-1], self._gone_until)
            self._owed.clear()
        self._owed_before = len(self._owed)
        self._silent_probes += 1
        if not (await self.ask() and await self.ask()):
            self.forget_probes()  # our own Synapse is away, which says nothing of the Neuron

    def forget_probes(self) -> None:
        """Discounts the probes so far, since their answers could not have reached us."""
        self._silent_probes = 0
        self._owed.clear()

    async def ask(self, *, by_id: bool = False) -> bool:
        """Sends a DISCOVER that nothing is concluded from. False if our Synapse did not take it."""
        probe = discover_signal(neuron=self._neuron_id if self._present or by_id else None)
        try:
            async with asyncio.timeout(PROBE_EVERY_S):
                await self._synapse.publish(subject(self._namespace, SignalType.DISCOVER), probe)
        except TimeoutError:
            return False
        return True
