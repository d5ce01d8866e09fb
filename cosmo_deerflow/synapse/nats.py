"""A Synapse on a NATS connection that the rest of the host shares."""

import logging
from contextlib import suppress

from cosmonapse import Signal, Synapse
from cosmonapse.synapse.base import Subscription
from nats import errors as nats_errors
from nats.aio.msg import Msg

from cosmo_deerflow.bus.connection import NatsConnection
from cosmo_deerflow.synapse.local import Handler, Unsubscribe

log = logging.getLogger(__name__)


class NatsBus(Synapse):
    """Speaks as the stock NatsSynapse does, but holds signals back while NATS is away. The NatsConnection's
    owner connects and closes it."""

    def __init__(self, link: NatsConnection) -> None:
        self.link = link

    async def connect(self) -> None:
        pass

    async def close(self) -> None:
        pass

    async def publish(self, subject: str, signal: Signal) -> None:
        await self.link.settled()
        await self.link.nc.publish(subject, signal.encode())

    async def subscribe(self, subject: str, handler: Handler, *, queue_group: str | None = None) -> Subscription:
        async def deliver(message: Msg) -> None:
            try:
                signal = Signal.decode(message.data)
            except ValueError:
                log.warning("ignored a message on %s that is not a signal", subject)
            else:
                await handler(signal)

        async def remove() -> None:
            with suppress(nats_errors.ConnectionClosedError):
                await subscription.unsubscribe()

        subscription = await self.link.nc.subscribe(subject, queue=queue_group or "", cb=deliver)
        return Unsubscribe(remove)

    async def request(self, subject: str, signal: Signal, *, timeout_s: float = 5.0) -> Signal:
        return Signal.decode((await self.link.nc.request(subject, signal.encode(), timeout_s)).data)
