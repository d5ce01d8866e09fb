"""A run's Server-Sent Events: a ring buffer that the run never waits for, and its readers."""

import asyncio
import json
import time
from collections import deque
from collections.abc import AsyncGenerator
from itertools import chain, islice

END = b"event: end\ndata: null\n\n"
HEARTBEAT = b": heartbeat\n\n"

_ENCODER = json.JSONEncoder(ensure_ascii=False)  # DeerFlow sends U+2028 and its kin unescaped.


def encode(value: object) -> bytes:
    # A lone surrogate from a request has no UTF-8; this writes it back as its JSON escape.
    return _ENCODER.encode(value).encode(errors="backslashreplace")


def _id_line(event_id: str) -> bytes:
    return f"\nid: {event_id}\n\n".encode(errors="replace")


class EventLog:
    """The latest events of one run.

    Frames are kept in parts, so that the kilobyte round each token is stored once per message.
    """

    def __init__(self, run_id: str, capacity: int) -> None:
        self.capacity = capacity
        self.count = 0
        self._run_id = run_id
        self._frames: deque[tuple[bytes, bytes, bytes, bytes]] = deque(maxlen=capacity)
        self._waiters: dict[asyncio.Future[bool], float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._ended = False

    def publish(self, event: str, data: object) -> None:
        self.append(f"event: {event}\ndata: ".encode(), encode(data))

    def append(self, head: bytes, body: bytes, tail: bytes = b"") -> None:
        id_line = b"\nid: %d-%d\n\n" % (time.time_ns() // 1_000_000, self.count)
        self._frames.append((head, body, tail, id_line))
        self.count += 1
        if self._waiters:
            self._wake()

    def end(self) -> None:
        self._ended = True
        if self._timer:
            self._timer.cancel()
        self._wake()

    def read(self, last_id: str | None, *, gaps: bool, heartbeat_s: float) -> AsyncGenerator[bytes, None]:
        """Everything after `last_id`, as much as is ready at a time, then `end`.

        A reader that the buffer has left behind gets `gap` and no `end` if `gaps`; otherwise it skips ahead.
        """
        position = self._oldest
        seq = (last_id or "").partition("-")[2]
        if last_id and seq.isdecimal():
            index = int(seq) - self._oldest
            if index < 0 and gaps:
                position = -1
            elif 0 <= index < len(self._frames) and self._frames[index][3] == _id_line(last_id):
                position = int(seq) + 1
        return self._follow(position, last_id, gaps, heartbeat_s)

    @property
    def _oldest(self) -> int:
        return self.count - len(self._frames)

    async def _follow(
        self, position: int, last_id: str | None, gaps: bool, heartbeat_s: float
    ) -> AsyncGenerator[bytes, None]:
        while True:
            if gaps and position < self._oldest:
                yield self._gap(last_id)
                return
            ready = list(islice(reversed(self._frames), self.count - position))
            position = self.count
            parts = chain.from_iterable(reversed(ready))
            if self._ended:
                yield b"".join(chain(parts, [END]))
                return
            if ready:
                last_id = ready[0][3][5:-2].decode()
                yield b"".join(parts)
            elif not await self._news(heartbeat_s):
                yield HEARTBEAT

    def _gap(self, last_id: str | None) -> bytes:
        gap = {
            "code": "stream_replay_gap",
            "run_id": self._run_id,
            "requested_event_id": last_id,
            "earliest_available_event_id": self._frames[0][3][5:-2].decode(),
            "latest_available_event_id": self._frames[-1][3][5:-2].decode(),
            "recovery": "reload_durable_state",
        }
        return b"event: gap\ndata: %b\n\n" % encode(gap)

    async def _news(self, timeout_s: float) -> bool:
        # A bare future wakes the reader in one turn of the loop, which is all that the run yields.
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[bool] = loop.create_future()
        self._waiters[waiter] = loop.time() + timeout_s
        self._timer = self._timer or loop.call_later(timeout_s, self._time_out)
        return await waiter

    def _time_out(self) -> None:
        """One timer outlasts many waits: setting and cancelling one for each token is slow."""
        loop = asyncio.get_running_loop()
        for waiter, deadline in list(self._waiters.items()):
            if deadline <= loop.time():
                del self._waiters[waiter]
                _settle(waiter, False)
        self._timer = loop.call_at(min(self._waiters.values()), self._time_out) if self._waiters else None

    def _wake(self) -> None:
        while self._waiters:
            _settle(self._waiters.popitem()[0], True)


def _settle(waiter: asyncio.Future[bool], news: bool) -> None:
    if not waiter.done():  # Its reader may have left.
        waiter.set_result(news)
