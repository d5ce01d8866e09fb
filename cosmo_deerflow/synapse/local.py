"""A Synapse inside one process, for a Neuron that only its own adapter may reach."""

from collections.abc import Awaitable, Callable

from cosmonapse import Signal, Synapse
from cosmonapse.synapse.base import Subscription

Handler = Callable[[Signal], Awaitable[None]]


class Unsubscribe(Subscription):
    """A Subscription whose `unsubscribe` runs each of `steps` once, however often it is called."""

    def __init__(self, *steps: Callable[[], Awaitable[None]]) -> None:
        self._steps = list(steps)

    async def unsubscribe(self) -> None:
        while self._steps:
            await self._steps.pop()()


class LocalSynapse(Synapse):
    """Hands each signal straight to its handlers, in order, so they must not block.

    MemorySynapse makes three tasks for a signal, which is too slow for tokens. Subjects match exactly
    or by a last `*`. Each queue group is taken to have one member.
    """

    def __init__(self) -> None:
        self._handlers: dict[str, tuple[Handler, ...]] = {}

    async def connect(self) -> None:
        pass

    async def close(self) -> None:
        self._handlers.clear()

    async def publish(self, subject: str, signal: Signal) -> None:
        for pattern in (subject, subject.rpartition(".")[0] + ".*"):
            for handler in self._handlers.get(pattern, ()):
                await handler(signal)

    async def subscribe(self, subject: str, handler: Handler, *, queue_group: str | None = None) -> Subscription:
        async def remove() -> None:
            self._handlers[subject] = tuple(h for h in self._handlers.get(subject, ()) if h is not handler)

        self._handlers[subject] = (*self._handlers.get(subject, ()), handler)
        return Unsubscribe(remove)

    async def request(self, subject: str, signal: Signal, *, timeout_s: float = 5.0) -> Signal:
        raise TimeoutError("nothing answers requests on a LocalSynapse")
