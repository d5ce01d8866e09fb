"""Publishes each change of a job's state on JetStream. An event holds no prompt, answer, handle or key."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime

import msgspec
from nats.js.api import StreamConfig

from cosmo_deerflow.bus.streams import Connect, Stream
from cosmo_deerflow.errors import BridgeError
from cosmo_deerflow.model.results import JobEvent
from cosmo_deerflow.store.backlog import Backlog

KEPT_S = 86400
POLL_S = 2  # for what a host that died, or NATS being away, has left
GATHER_S = 0.02


def iso_time(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).isoformat(timespec="milliseconds")


class Publisher:
    """The events of one agent, which `name` gives as `agent.owner`. Each leaves the store once NATS has it."""

    def __init__(self, backlog: Backlog, nats: Connect, job_queue: str, name: str) -> None:
        self._backlog = backlog
        self._prefix = f"deerflow.jobs.{name}"
        self.stream = Stream(nats, StreamConfig(f"{job_queue}_EVENTS", subjects=[f"{self._prefix}.*"], max_age=KEPT_S))
        self._written = asyncio.Event()

    def wake(self, *_: object) -> None:
        self._written.set()

    async def run(self) -> None:
        while True:
            self._written = asyncio.Event()
            await self.flush()
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_S):
                    await self._written.wait()
            await asyncio.sleep(GATHER_S)

    async def flush(self) -> None:
        with suppress(BridgeError):
            while events := await self._backlog.events():
                old = [event for event in events if event[0] < self._backlog.now() - KEPT_S]
                for time, job_id, state, tokens in [] if old else events:
                    event = JobEvent(job_id, state, iso_time(time), tokens)
                    message_id = f"{job_id} {state} {event.time}"
                    await self.stream.publish(f"{self._prefix}.{job_id}", msgspec.json.encode(event), message_id)
                await self._backlog.drop_events(old or events)
