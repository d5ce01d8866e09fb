"""A wrapper that gives a host Dendrite's Synapse what long runs need.

- On NATS, handlers run one at a time. Here each TASK is its own asyncio task.
- Replicas would each run a TASK addressed to their id. Here they share a queue group.
- STOP would miss a TASK that it overtakes, and STOPPED would come before anything had stopped.
"""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable

from cosmonapse import Axon, Dendrite, Signal, SignalType, Synapse
from cosmonapse.synapse.base import Subscription

from cosmo_deerflow.concurrency import FAREWELL_S, BackgroundTasks
from cosmo_deerflow.errors import StopFailed
from cosmo_deerflow.synapse import privates
from cosmo_deerflow.synapse.local import Handler, Unsubscribe

log = logging.getLogger(__name__)

REMEMBERED_STOPS = 4096


class _QueueGroup:
    """A subscription that can be left and taken up again."""

    def __init__(self, subscribe: Callable[[], Awaitable[Subscription]], neuron_id: str | None) -> None:
        self.neuron_id = neuron_id  # None if all the Dendrite's Axons share the group
        self._subscribe = subscribe
        self._subscription: Subscription | None = None

    async def set_joined(self, joined: bool) -> None:
        if joined:
            self._subscription = self._subscription or await self._subscribe()
        elif subscription := self._subscription:
            self._subscription = None
            await subscription.unsubscribe()


class ConcurrentSynapse(Synapse):
    """A Dendrite's Synapse, wrapped so that TASKs run at once and replicas share them.

    `can_work` has the id of each StreamingAxon, and is False for one that would fail its TASKs. The REGISTER of
    such an Axon says whether it can work and that it sends keepalives, and has its entries of `announced`. Each of
    `on_connect` is awaited before the Dendrite subscribes to anything.
    """

    def __init__(self, dendrite: Dendrite) -> None:
        self.inner = dendrite.synapse
        self.stops: OrderedDict[str, Signal] = OrderedDict()
        self.on_stop: list[Callable[[str], None]] = []
        self._dendrite = dendrite
        self.can_work: dict[str, bool] = {}
        self._groups: list[_QueueGroup] = []
        self.announced: dict[str, dict[str, object]] = {}
        self.on_connect: list[Callable[[], Awaitable[None]]] = []
        self._aside: set[str] = set()
        self._tasks = BackgroundTasks()
        self._running: dict[str, set[asyncio.Task[None]]] = {}
        self._stopping: dict[str, set[asyncio.Task[None]]] = {}

    @classmethod
    def install(cls, dendrite: Dendrite, axon: Axon) -> "ConcurrentSynapse":
        """Puts the wrapper under a stock Dendrite."""
        synapse = dendrite.synapse if isinstance(dendrite.synapse, cls) else cls(dendrite)
        privates.replace_synapse(dendrite, synapse)
        synapse.can_work.setdefault(axon.neuron_id, True)
        return synapse

    def __getattr__(self, name: str) -> object:
        return getattr(self.inner, name)

    async def connect(self) -> None:
        await self.inner.connect()
        self._aside.clear()  # a Dendrite that starts again begins as a member
        for hook in self.on_connect:
            await hook()

    async def close(self) -> None:
        await self.inner.close()

    async def request(self, subject: str, signal: Signal, *, timeout_s: float = 5.0) -> Signal:
        return await self.inner.request(subject, signal, timeout_s=timeout_s)

    async def publish(self, subject: str, signal: Signal) -> None:
        if signal.type is SignalType.ERROR and signal.payload.get("code") == StopFailed.code:
            self._stopping.pop(signal.trace_id, None)
        elif signal.type is SignalType.STOPPED and (tasks := self._stopping.get(signal.trace_id)):
            await asyncio.wait(tasks)
            if signal.trace_id not in self._stopping:
                return  # the run goes on, and an ERROR has said so
        elif signal.type is SignalType.REGISTER and (neuron_id := self._target(signal)) in self.can_work:
            signal.meta |= {"keepalives": True, **self.announced.get(neuron_id, {})}
            if not self.can_work[neuron_id]:
                signal.meta["can_work"] = False
        await self.inner.publish(subject, signal)

    async def subscribe(self, subject: str, handler: Handler, *, queue_group: str | None = None) -> Subscription:
        queue_group = queue_group or privates.no_group(self.inner)
        if subject.endswith(".STOP"):
            return await self.inner.subscribe(subject, self._stopper(handler), queue_group=queue_group)
        if not privates.is_task_handler(self._dendrite, handler) and not subject.endswith(".TASK_AWARDED"):
            return await self.inner.subscribe(subject, handler, queue_group=queue_group)
        if queue_group:  # routed by capability
            return await self._share(subject, self._starter(handler), queue_group)
        ours = list(self.can_work)
        shared = [
            await self._share(subject, self._starter(handler, neuron_id.__eq__), f"neuron:{neuron_id}", neuron_id)
            for neuron_id in ours
        ]
        others = self._starter(handler, lambda target: target not in ours)
        rest = await self.inner.subscribe(subject, others, queue_group=queue_group)
        return Unsubscribe(*(subscription.unsubscribe for subscription in (*shared, rest)))

    async def set_joined(self, neuron_id: str, joined: bool) -> None:
        """Joins that Axon's queue groups, or leaves them so that new TASKs go to other replicas."""
        (self._aside.discard if joined else self._aside.add)(neuron_id)
        for group in list(self._groups):
            await group.set_joined(self._is_joined(group))

    def _is_joined(self, group: _QueueGroup) -> bool:
        return group.neuron_id not in self._aside if group.neuron_id else not self._aside

    async def _share(
        self, subject: str, handler: Handler, queue_group: str, neuron_id: str | None = None
    ) -> Subscription:
        group = _QueueGroup(lambda: self.inner.subscribe(subject, handler, queue_group=queue_group), neuron_id)
        await group.set_joined(self._is_joined(group))
        self._groups.append(group)

        async def remove() -> None:
            self._groups.remove(group)
            await group.set_joined(False)

        return Unsubscribe(remove)

    async def finish(self, neuron_id: str) -> None:
        """Gives an Axon's ended work the time to send its replies."""
        if len(self._dendrite.axons) == 1 and neuron_id in self._dendrite.axons:
            await self._tasks.close(FAREWELL_S)
        else:  # other Axons' TASKs are among ours, and are not ours to cancel
            await asyncio.sleep(0.1)

    def _target(self, task: Signal) -> str:
        if task.directed and task.directed.id:
            return task.directed.id
        return next((axon.neuron_id for axon in self._dendrite.axons.values() if axon.catch_all), "")

    def _starter(self, handler: Handler, takes: Callable[[str], bool] | None = None) -> Handler:
        async def start(task: Signal) -> None:
            stop = self.stops.get(task.trace_id)
            if (takes and not takes(self._target(task))) or (stop and task.ts.timestamp() <= stop.ts.timestamp()):
                return
            running = self._running.setdefault(task.trace_id, set())
            running.add(started := self._tasks.spawn(_logged(handler, task)))

            def forget(_: object) -> None:
                running.discard(started)
                if not running and self._running.get(task.trace_id) is running:
                    del self._running[task.trace_id]

            started.add_done_callback(forget)

        return start

    def _stopper(self, handler: Handler) -> Handler:
        async def stop(signal: Signal) -> None:
            # The Dendrite cancels its TASKs too, but forgets them once any FINAL or ERROR passes on the trace.
            if tasks := set(self._running.pop(signal.trace_id, ())):
                self._stopping[signal.trace_id] = tasks
            for task in tasks:
                task.cancel()
            try:
                await _logged(handler, signal)
            finally:
                if tasks:
                    self._stopping.pop(signal.trace_id, None)

        async def note(signal: Signal) -> None:
            self.stops[signal.trace_id] = signal
            if len(self.stops) > REMEMBERED_STOPS:
                self.stops.popitem(last=False)
            for listener in self.on_stop:
                listener(signal.trace_id)
            self._tasks.spawn(stop(signal))

        return note


async def _logged(handler: Handler, signal: Signal) -> None:
    try:
        await handler(signal)
    except Exception:
        log.exception("a %s could not be handled", signal.type.value)
