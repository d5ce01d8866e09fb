"""The other hosts of our subject: replicas to hand over to, or rivals to stand by for."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from nats import errors as nats_errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from pydantic import BaseModel, ValidationError

from cosmo_deerflow.bus.connection import SETTLE_S
from cosmo_deerflow.errors import Unreachable
from cosmo_deerflow.standby import Claim
from cosmo_deerflow.synadia.remote import inbox, request

# A subscriber to all subjects hides "no responders", so this many silences in a row count as that too.
SILENCES = 3
SAMPLES = 64
REPLICA_S = 1


class _Beat(BaseModel):
    """A heartbeat or a status reply."""

    instance_id: str
    serving_since: float = 0
    store: str | None = None
    store_created: float = 0
    can_work: bool = True
    draining: bool = False


async def has_working_replica(nc: Client, address: str, own_id: str) -> bool:
    """Whether another host of `address` can work. It asks many times, since each request reaches only one host."""
    with suppress(Unreachable, nats_errors.Error, TimeoutError):
        async with inbox(nc) as (subject, messages), asyncio.timeout(REPLICA_S):
            for _ in range(SAMPLES):
                await nc.publish(f"agents.status.{address}", reply=subject)
            for _ in range(SAMPLES):
                with suppress(ValidationError):
                    beat = _Beat.model_validate_json((await messages.get()).data)
                    if beat.instance_id != own_id and beat.can_work and not beat.draining:
                        return True
    return False


class Rivals:
    """Finds and hears the other hosts of a subject. In a named session each is a rival, whatever its store."""

    def __init__(self, nc: Client, address: str, *, is_session: bool) -> None:
        self._nc = nc
        self._address = address
        self._is_session = is_session
        self._reconnects = nc.stats["reconnects"]

    async def listen(self, hear: Callable[[Claim], None]) -> Callable[[], Awaitable[None]]:
        """Passes each heartbeat's claim to `hear`. Returns a function that stops listening."""

        async def on_beat(message: Msg) -> None:
            with suppress(ValidationError):
                hear(self._claim(message.data))

        async def stop() -> None:
            with suppress(nats_errors.Error):
                await beats.unsubscribe()

        beats = await self._nc.subscribe(f"agents.hb.{self._address}", cb=on_beat)
        return stop

    async def find(self) -> list[Claim] | None:
        """The claim of a host that answers on the status subject, if one does. None means that NATS is away."""
        nc = self._nc
        if nc.stats["reconnects"] != self._reconnects:  # the serving host may be a moment behind us
            self._reconnects = nc.stats["reconnects"]
            await asyncio.sleep(SETTLE_S)
        for _ in range(SILENCES if nc.is_connected else 0):
            try:
                if (reply := await request(nc, f"agents.status.{self._address}")) is None:
                    break
                return [self._claim(reply.data)]
            except ValidationError:
                return [Claim(None)]
            except (TimeoutError, Unreachable):
                continue
        return [] if nc.is_connected and nc.stats["reconnects"] == self._reconnects else None

    def _claim(self, data: bytes) -> Claim:
        beat = _Beat.model_validate_json(data)
        if self._is_session:  # a host that drains still holds the session, and is soon gone
            return Claim(beat.instance_id, beat.serving_since, beat.can_work or beat.draining)
        return Claim(beat.store, beat.store_created, beat.can_work, beat.draining)
