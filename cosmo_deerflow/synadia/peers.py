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
from cosmo_deerflow.errors import Unreachable
from cosmo_deerflow.synadia.remote import inbox, request

log = logging.getLogger(__name__)

CHECK_EVERY_S = 1
# A subscriber to all subjects hides "no responders", so silence must count too, though not at once.
SILENCES = 3
SAMPLES = 64
REPLICA_S = 1


class _Beat(BaseModel):
    """A heartbeat or a status reply."""

    instance_id: str
    serving_since: float = 0  # a host of another make counts as the older one
    can_work: bool = True
    draining: bool = False

    @property
    def rank(self) -> tuple[bool, float, str]:
        return not self.can_work, self.serving_since, self.instance_id


async def has_working_replica(nc: Client, address: str, own_id: str) -> bool:
    """Asks for the status many times at once, since each request reaches one member of the queue group."""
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


def _is_stuck(beat: _Beat) -> bool:
    """One that drains still has the session's turn, and is soon gone."""
    return not (beat.can_work or beat.draining)


class Standby:
    """An election of the one host that serves a subject, with no store to hold a lock.

    A host serves once nobody answers on the status subject, or only one that cannot work. Two that serve at
    once hear each other's heartbeats, and the one that cannot work, or else the later one, stands down.
    """

    def __init__(self, nc: Client, address: str, can_work: Callable[[], bool]) -> None:
        self._nc = nc
        self._can_work = can_work
        self._address = address
        self._own: _Beat | None = None
        self._outranked = asyncio.Event()

    async def is_vacant(self) -> bool:
        reconnects = self._nc.stats["reconnects"]
        for _ in range(SILENCES):
            try:
                reply = await request(self._nc, f"agents.status.{self._address}")
                if reply is None or (self._can_work() and _is_stuck(_Beat.model_validate_json(reply.data))):
                    break
                return False
            except ValidationError:
                return False
            except (TimeoutError, Unreachable):
                continue
        return self._nc.is_connected and self._nc.stats["reconnects"] == reconnects

    async def listen(self) -> None:
        self._own = None
        self._outranked.clear()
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
            if own and other.instance_id != own.instance_id and other.rank < (not self._can_work(), *own.rank[1:]):
                self._outranked.set()
