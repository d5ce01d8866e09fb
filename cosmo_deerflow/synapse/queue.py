"""The signals of one prompt's trace. A Pathway would keep every one of them until the prompt ends."""

import asyncio
import time
from collections import deque

from cosmonapse import Signal
from cosmonapse.envelope import new_trace_id


class SignalQueue:
    def __init__(self) -> None:
        self.id = new_trace_id()
        self.heard_at = time.monotonic()
        self.is_open = False  # the Neuron is working on it, or waits for an answer
        self.is_asking = False
        self._signals: deque[Signal] = deque()
        self._waiter: asyncio.Future[None] | None = None

    def put(self, signal: Signal) -> None:
        self._signals.append(signal)
        self._wake()

    async def next(self, timeout_s: float) -> Signal | None:
        if not self._signals:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            timer = loop.call_later(timeout_s, self._wake)
            try:
                await self._waiter
            finally:
                timer.cancel()
        if not self._signals:
            return None
        self.heard_at = time.monotonic()
        return self._signals.popleft()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
