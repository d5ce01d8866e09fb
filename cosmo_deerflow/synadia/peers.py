"""The other hosts of our subject: replicas to hand over to, or the one that serves a named session."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from nats import errors as nats_errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from pydantic import BaseModel, ValidationError

from cosmo_deerflow.bus.connection import SETTLE_S

log = logging.getLogger(__name__)

CHECK_EVERY_S = 1
ANSWER_S = 2
# A subscriber to all subjects hides "no responders", so silence must count too, though not at once.
SILENCES = 3


class _Ping(BaseModel):
    id: str
    metadata: dict[str, str]


class _Beat(BaseModel):
    instance_id: str
    serving_since: float = 0  # a host of another make counts as the older one


async def has_replica(nc: Client, address: str, own_id: str) -> bool:
    with suppress(nats_errors.Error, TimeoutError):
        subscription = await nc.subscribe(nc.new_inbox())
        try:
            await nc.publish("$SRV.PING.agents", reply=subscription.subject)
            async with asyncio.timeout(0.3):
                async for message in subscription.messages:
                    with suppress(ValidationError):
                        ping = _Ping.model_validate_json(message.data)
                        tokens = (ping.metadata.get(key, "") for key in ("agent", "owner", "session"))
                        if ping.id != own_id and ".".join(tokens) == address:
                            return True
        finally:
            await subscription.unsubscribe()
    return False


class Standby:
    """Lets one host at a time serve a subject, with no store to hold a lock.

    A host serves once nobody answers on the status subject. Two that begin together, or on either side
    of a partition, hear each other's heartbeats, and the later one stands down.
    """

    def __init__(self, nc: Client, address: str) -> None:
        self._nc = nc
        self._address = address
        self._own: _Beat | None = None
        self._outranked = asyncio.Event()

    async def is_vacant(self) -> bool:
        reconnects = self._nc.stats["reconnects"]
        for _ in range(SILENCES):
            try:
                await self._nc.request(f"agents.status.{self._address}", timeout=ANSWER_S)
                return False
            except nats_errors.NoRespondersError:
                break
            except nats_errors.Error:
                continue
        return self._nc.is_connected and self._nc.stats["reconnects"] == reconnects

    async def listen(self) -> None:
        self._beats = await self._nc.subscribe(f"agents.hb.{self._address}", cb=self._on_beat)

    async def aclose(self) -> None:
        with suppress(nats_errors.Error):
            await self._beats.unsubscribe()

    def serving(self, instance_id: str, since: float) -> None:
        self._own = _Beat(instance_id=instance_id, serving_since=since)

    async def run(self, serve: Callable[[], Awaitable[None]], stand_down: Callable[[], Awaitable[None]]) -> None:
        while True:
            if self._own is None:
                log.info("another host serves %s: standing by", self._address)
                await self._await_vacancy()
                await serve()
            await self._outranked.wait()
            self._own = None
            self._outranked.clear()
            await stand_down()

    async def _await_vacancy(self) -> None:
        reconnects = self._nc.stats["reconnects"]
        while True:
            await asyncio.sleep(CHECK_EVERY_S)
            if self._nc.stats["reconnects"] != reconnects:  # the serving host may be a moment behind us
                reconnects = self._nc.stats["reconnects"]
                await asyncio.sleep(SETTLE_S)
            elif self._nc.is_connected and await self.is_vacant():
                return

    async def _on_beat(self, message: Msg) -> None:
        with suppress(ValidationError):
            other, own = _Beat.model_validate_json(message.data), self._own
            if own and (other.serving_since, other.instance_id) < (own.serving_since, own.instance_id):
                self._outranked.set()
