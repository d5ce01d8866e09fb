"""Calling a Neuron from any Dendrite: its signals in order, word of its death, and STOP."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from enum import Enum, auto
from typing import Self

from cosmonapse import Dendrite, Directed, Signal, SignalType
from cosmonapse.envelope import new_trace_id, task_signal
from cosmonapse.synapse.base import Subscription
from nats import errors as nats_errors
from pydantic import JsonValue

from cosmo_deerflow.concurrency import FAREWELL_S
from cosmo_deerflow.errors import BadInput, BridgeError, Forbidden, RunCancelled, Unreachable
from cosmo_deerflow.model.events import Emit, Event, Text, ignore
from cosmo_deerflow.model.requests import Request
from cosmo_deerflow.model.results import Result
from cosmo_deerflow.synapse import privates
from cosmo_deerflow.synapse.liveness import LivenessProbe
from cosmo_deerflow.synapse.local import LocalSynapse
from cosmo_deerflow.synapse.outputs import read_error, read_result
from cosmo_deerflow.synapse.privates import no_group
from cosmo_deerflow.synapse.registry import subject
from cosmo_deerflow.synapse.signals import Clarification, Ending, Output, Permission, to_event
from cosmo_deerflow.synapse.sizes import is_ordered, limit_of, unwrapped


def read_ending(request: Request, ending: Ending) -> Result:
    """What DeerFlow's `ending` means as the reply to `request`."""
    match ending:
        case Output(dict(reply)) | Clarification(reply):
            return read_result(request, reply)
        case Permission(payload):
            raise Forbidden(f"A policy wants a permission first, to {payload.get('action')}: {payload.get('reason')}")
    raise BridgeError("The Neuron's reply is not DeerFlow's: it is not an object")


JOIN_TRIES, JOIN_WAIT_S = 120, 0.25
_NEEDED = [  # the signals that a caller cannot do without
    *(SignalType.DISCOVER, SignalType.REGISTER, SignalType.CONTEXT_SYNC, SignalType.CLARIFICATION),
    *(SignalType.PERMISSION, SignalType.AGENT_OUTPUT, SignalType.FINAL, SignalType.ERROR),
]
_CLOSED = (RuntimeError, OSError, nats_errors.Error)  # the ways in which the Synapses say that they are closed


async def unsubscribe(subscription: Subscription) -> None:
    """Ends a subscription whose Synapse may be closed already."""
    with suppress(*_CLOSED):
        await subscription.unsubscribe()


class TraceState(Enum):
    """What the Neuron is doing on a trace, as far as we know."""

    IDLE = auto()
    WORKING = auto()
    ASKING = auto()
    FAILED = auto()  # it sent an ERROR


class NeuronClient:
    """A caller of the Neuron `neuron_id`, through a started orchestrator Dendrite, for any number of TASKs.

    It opens no Pathway: one would keep every signal, and on NATS let the reply overtake the progress.
    """

    def __init__(self, dendrite: Dendrite, neuron_id: str, probe_every_s: float | None = None) -> None:
        self.dendrite = dendrite
        self.neuron_id = neuron_id
        self.traces: dict[str, TaskDriver] = {}
        synapse = dendrite.synapse
        self.is_local = isinstance(synapse, LocalSynapse)
        self.probe = None if self.is_local else LivenessProbe(synapse, dendrite.namespace, neuron_id, probe_every_s)
        self._signals: Subscription | None = None
        self._has_heard = asyncio.Event()
        self._changing = asyncio.Lock()
        self._listeners = 0

    async def start(self) -> None:
        # One subscription for all types: NATS keeps order only within a subscription.
        synapse, every_type = self.dendrite.synapse, f"cosmonapse.{self.dendrite.namespace}.*"
        await privates.make_topics(unwrapped(synapse), (subject(self.dendrite.namespace, kind) for kind in _NEEDED))
        self._has_heard = asyncio.Event()
        self._signals = await synapse.subscribe(every_type, self._route, queue_group=no_group(synapse))
        if self.probe:
            await self.probe.begin()

    async def until_listening(self) -> None:
        """Waits until our subscription hears anything, such as our own probe.

        On Kafka it misses all that is sent until its consumer has joined, some seconds after it was made.
        """
        if self._has_heard.is_set() or not self.probe or is_ordered(self.dendrite.synapse):
            return
        for _ in range(JOIN_TRIES):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_heard.wait(), JOIN_WAIT_S)
                return self.probe.forget_probes()
            await self.probe.ask()
        raise Unreachable("The Synapse delivers nothing to this Dendrite, so no TASK was sent")

    async def until_back(self) -> None:
        """Waits for a Neuron that has said goodbye or fallen silent, since a TASK for it would be lost."""
        await self.until_listening()
        if self.probe and self.probe.is_away:
            await self.probe.until_present(self.probe.patience_s)

    async def aclose(self) -> None:
        signals, self._signals = self._signals, None
        if signals:
            await unsubscribe(signals)

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[Self]:
        """Starts it until the last such block is left. Meanwhile it is sent every signal of the namespace."""
        self._listeners += 1
        try:
            async with self._changing:
                if not self._signals:
                    await self.start()
            yield self
        finally:
            self._listeners -= 1
            async with self._changing:
                if not self._listeners:
                    await self.aclose()

    @contextmanager
    def open(self, trace_id: str | None = None) -> Iterator["TaskDriver"]:
        """Opens a new trace. Leaving the block sends nothing: the Neuron goes on unless `stop` was called."""
        driver = TaskDriver(self, trace_id or new_trace_id())
        self.traces[driver.trace_id] = driver
        try:
            yield driver
        finally:
            del self.traces[driver.trace_id]
            driver.close()

    async def _route(self, signal: Signal) -> None:
        self._has_heard.set()
        if self.probe:
            self.probe.note(signal)
        if driver := self.traces.get(signal.trace_id):
            driver.put(signal)


class TaskDriver:
    """One trace: a TASK, and the follow-ups that answer its questions.

    `lost_signals` says that the progress has a hole. No text is given after that, but the output is whole.
    """

    def __init__(self, neuron: NeuronClient, trace_id: str) -> None:
        self.trace_id = trace_id
        self.state = TraceState.IDLE
        self.lost_signals = False
        self._neuron = neuron
        self._task_id: str | None = None
        self._question_id: str | None = None
        self._calls: set[str] = set()  # the TASK's TOOL_CALLs, which are the parents of their results
        self._next_seq = 0
        self._heard_at = time.monotonic()
        self._signals: deque[Signal] = deque()
        self._waiter: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0.0

    async def send(self, input: Mapping[str, JsonValue], meta: Mapping[str, JsonValue] | None = None) -> None:
        dendrite = self._neuron.dendrite
        size = limit_of(dendrite.synapse)
        if size.room([input, meta]) < 0:
            raise BadInput(f"The request is larger than the Neuron's Synapse carries ({size.limit} bytes)")
        await self._neuron.until_listening()
        task = task_signal(
            trace_id=self.trace_id,
            parent_id=self._question_id,
            directed=Directed(id=self._neuron.neuron_id),
            input=dict(input),
            meta=dict(meta or {}),
        )
        self.state, self.lost_signals, self._task_id, self._next_seq = TraceState.WORKING, False, task.id, 0
        self._calls.clear()
        await dendrite.emit(task)
        self._heard_at = time.monotonic()

    async def follow(self, emit: Emit = ignore) -> Ending:
        while not isinstance(item := await self.next(), Ending):
            if item:
                await emit([item])
        return item

    async def next(self, timeout_s: float | None = None) -> Event | Ending | None:
        """The next event or ending, or None after `timeout_s` of silence. Raises if the Neuron fails or is gone."""
        probe = self._neuron.probe
        until = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
        while True:
            while self._signals:
                self._heard_at = time.monotonic()
                if item := self._read(self._signals.popleft()):
                    return item
            if (left_s := until - time.monotonic()) <= 0:
                return None
            await self._wait(min(left_s, probe.every_s if probe else 3600))
            if probe and not self._signals:
                await probe.check(self._heard_at, sends_keepalives=self._next_seq > 0)

    async def stop(self, reason: str | None = None) -> None:
        """Sends STOP, unless the Synapse is away."""
        self.state = TraceState.IDLE
        with suppress(TimeoutError, *_CLOSED):
            await asyncio.wait_for(self._neuron.dendrite.emit_stop(trace_id=self.trace_id, reason=reason), FAREWELL_S)

    def put(self, signal: Signal) -> None:
        # Other signals on the trace pass between the Neuron and its peers, or come from a second replica.
        is_ours = signal.parent_id == self._task_id and signal.type is not SignalType.TASK
        if is_ours and signal.type is SignalType.TOOL_CALL:
            self._calls.add(signal.id)
        if is_ours or signal.type is SignalType.STOP or signal.parent_id in self._calls:
            self._signals.append(signal)
            self._wake()

    def _read(self, signal: Signal) -> Event | Ending | None:
        payload = signal.payload
        if signal.type is SignalType.STOP:
            self.state = TraceState.IDLE
            raise RunCancelled("The run was stopped by a STOP on the Synapse")
        is_a_result = signal.type is SignalType.TOOL_RESULT and signal.parent_id in self._calls
        if signal.parent_id != self._task_id and not is_a_result:
            return None
        match signal.type:
            case SignalType.ERROR:
                self.state = TraceState.FAILED
                raise read_error(payload)
            case SignalType.CLARIFICATION | SignalType.PERMISSION:
                self.state, self._question_id = TraceState.ASKING, signal.id
                return Clarification(payload) if signal.type is SignalType.CLARIFICATION else Permission(payload)
            case SignalType.AGENT_OUTPUT | SignalType.FINAL:
                self.state = TraceState.IDLE
                output = payload.get("output", payload.get("result"))
                if isinstance(output, dict) and output.get("refused_by") == "policy":
                    raise Forbidden(f"Refused by policy: {output.get('error')}")
                return Output(output)
        if isinstance(seq := signal.meta.get("seq"), int):
            self.lost_signals |= seq > self._next_seq
            self._next_seq = seq + 1
        event = to_event(signal)
        return None if self.lost_signals and isinstance(event, Text) else event

    async def _wait(self, timeout_s: float) -> None:
        """Waits for a signal. It may return early, since a timer for each token costs more than a needless wake-up."""
        loop = asyncio.get_running_loop()
        if self._timer is None or self._timer_at > time.monotonic() + timeout_s:
            self.close()
            self._timer, self._timer_at = loop.call_later(timeout_s, self._on_timer), time.monotonic() + timeout_s
        self._waiter = loop.create_future()
        await self._waiter

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _on_timer(self) -> None:
        self._timer = None
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
