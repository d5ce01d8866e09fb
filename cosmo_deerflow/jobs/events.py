"""Each change of a job's state, published on JetStream. An event holds no prompt, answer, handle or key."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime

import msgspec
from nats.aio.msg import Msg
from nats.js.api import StreamConfig

from cosmo_deerflow.bus.streams import Connect, Stream
from cosmo_deerflow.model.results import JobEvent

KEPT_S = 86400


def iso_time(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).isoformat(timespec="milliseconds")


class EventStream:
    """The events of one agent, which `name` gives as `agent.owner`."""

    def __init__(self, nats: Connect, job_queue: str, name: str) -> None:
        self._nats = nats
        self._prefix = f"deerflow.jobs.{name}"
        config = StreamConfig(f"{job_queue}_EVENTS", subjects=[f"{self._prefix}.*"], max_age=KEPT_S)
        self.stream = Stream(nats, config)

    async def publish(self, events: Iterable[JobEvent]) -> None:
        for event in events:
            message_id = f"{event.job_id} {event.state} {event.time}"
            await self.stream.publish(f"{self._prefix}.{event.job_id}", msgspec.json.encode(event), message_id)

    async def listen(self, on_change: Callable[[str], None]) -> None:
        async def note(message: Msg) -> None:
            on_change(message.subject.rpartition(".")[2])

        await (await self._nats()).subscribe(f"{self._prefix}.*", cb=note)
