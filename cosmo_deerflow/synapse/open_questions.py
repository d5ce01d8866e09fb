"""The bounded table in which a process keeps the questions that wait for an answer."""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

MAX_OPEN_QUESTIONS = 1024
MAX_SIZE = 64 << 20


@dataclass(slots=True)
class _Entry(Generic[V]):
    """One open question."""

    value: V
    owner: str
    size: int
    expiry: asyncio.TimerHandle | None


class OpenQuestions(Generic[K, V]):
    """The questions that wait for an answer, each with the value that is needed to go on after it.

    Past MAX_OPEN_QUESTIONS or `max_size`, the owner with the most loses its oldest. `on_abandon` gets the value of
    each question that leaves the table unanswered, and ends whatever waits for it.
    """

    def __init__(self, on_abandon: Callable[[V], object] = lambda _: None, *, max_size: int = MAX_SIZE) -> None:
        self._on_abandon = on_abandon
        self._max_size = max_size
        self._entries: dict[K, _Entry[V]] = {}
        self._counts: Counter[str] = Counter()
        self._sizes: Counter[str] = Counter()

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def get(self, key: K) -> V | None:
        return entry.value if (entry := self._entries.get(key)) else None

    def values(self) -> list[V]:
        """The values, oldest first, in a list that later changes of the table leave alone."""
        return [entry.value for entry in self._entries.values()]

    def add(self, key: K, value: V, *, owner: str = "", size: int = 0, timeout_s: float | None = None) -> None:
        """`size` is how much the question holds in memory. It is abandoned after `timeout_s`, or at once if it is
        the one that must give way."""
        self.remove(key)
        expiry = None if timeout_s is None else asyncio.get_running_loop().call_later(timeout_s, self.abandon, key)
        self._entries[key] = _Entry(value, owner, size, expiry)
        self._counts[owner] += 1
        self._sizes[owner] += size
        for loads, limit in (self._counts, MAX_OPEN_QUESTIONS), (self._sizes, self._max_size):
            while loads.total() > limit:
                [(heaviest, _)] = loads.most_common(1)
                self.abandon(next(key for key, entry in self._entries.items() if entry.owner == heaviest))

    def resize(self, key: K, size: int) -> None:
        """Notes that an open question now holds less."""
        entry = self._entries[key]
        self._sizes[entry.owner] += size - entry.size
        entry.size = size

    def remove(self, key: K) -> V | None:
        """Takes out a question that has its answer. Gives None if it is no longer open."""
        if (entry := self._entries.pop(key, None)) is None:
            return None
        if entry.expiry:
            entry.expiry.cancel()
        self._counts[entry.owner] -= 1
        self._sizes[entry.owner] -= entry.size
        if not self._counts[entry.owner]:
            del self._counts[entry.owner], self._sizes[entry.owner]
        return entry.value

    def abandon(self, key: K) -> None:
        if (value := self.remove(key)) is not None:
            self._on_abandon(value)

    def abandon_all(self) -> None:
        for key in list(self._entries):
            self.abandon(key)
