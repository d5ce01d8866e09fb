"""One TASK's events, sent as signals that fit the Synapse."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cosmonapse import Dendrite, Directed, Signal
from cosmonapse.dendrite import TraceLimitExceeded

from cosmo_deerflow.concurrency import BackgroundTasks
from cosmo_deerflow.model.events import (
    Event,
    FileSoFar,
    Keepalive,
    Queued,
    Reasoning,
    RunStarted,
    Text,
    ToolCall,
    ToolResult,
    UsageUpdate,
)
from cosmo_deerflow.synapse import liveness
from cosmo_deerflow.synapse.signals import to_payload
from cosmo_deerflow.synapse.sizes import SizeLimit

log = logging.getLogger(__name__)


class SignalWriter:
    """The sender of one TASK's progress.

    With `guarded`, sends nothing that a model or a tool wrote: a Glia card checks only the reply.
    """

    def __init__(self, dendrite: Dendrite, neuron_id: str, task: Signal, size: SizeLimit, guarded: bool) -> None:
        self._dendrite = dendrite
        self._directed = Directed(id=neuron_id)
        self._task = task
        self._size = size
        self._guarded = guarded
        self._seq = 0
        self._open = True
        self._tasks = BackgroundTasks()
        self._timer = asyncio.get_running_loop().call_later(liveness.KEEPALIVE_S, self._keep_alive)

    async def emit(self, events: Sequence[Event]) -> None:
        for event in events:
            if self._guarded and not isinstance(event, Queued | RunStarted | UsageUpdate | Keepalive):
                continue
            for part in self._fitted(event):
                if not self._open:
                    return
                await self._send(part)

    async def aclose(self) -> None:
        self._open = False
        self._timer.cancel()
        await self._tasks.close()

    def _fitted(self, event: Event) -> Iterator[Event]:
        if self._size.limit is None:
            yield event
        elif isinstance(event, Text | Reasoning):
            step = self._size.text_chars
            yield from (type(event)(event.delta[at : at + step]) for at in range(0, len(event.delta), step))
        elif self._size.room(to_payload(event)[1]) >= 0:
            yield event
        elif isinstance(event, ToolCall):
            yield ToolCall(event.id[:200], event.name[:200], {})
        elif isinstance(event, ToolResult):
            yield replace(event, id=event.id[:200], name=event.name[:200], output=None)
        elif isinstance(event, FileSoFar):
            yield FileSoFar(replace(event.file, data=None))
        else:
            log.warning("left out a %s that is too large for the Synapse", type(event).__name__)

    async def _send(self, event: Event) -> None:
        signal_type, payload = to_payload(event)
        self._seq += 1
        try:
            await self._dendrite.emit(self._task.reply(signal_type, payload, self._directed, {"seq": self._seq - 1}))
        except TraceLimitExceeded:
            self._open = False  # the limit is on signals; the run and its reply are still wanted

    def _keep_alive(self) -> None:
        self._tasks.spawn(self.emit([Keepalive()]))
        self._timer = asyncio.get_running_loop().call_later(liveness.KEEPALIVE_S, self._keep_alive)
