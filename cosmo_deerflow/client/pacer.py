"""Waiting for many jobs at once, without holding a request open for each."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from nats import errors as nats_errors
from nats.aio.msg import Msg
from nats.js import JetStreamContext
from nats.js.errors import NotFoundError
from pydantic import TypeAdapter, ValidationError

from cosmo_deerflow.client.transport import Transport
from cosmo_deerflow.errors import Overloaded
from cosmo_deerflow.model.ids import is_job_id
from cosmo_deerflow.model.results import JobEvent, Result

MAX_FOLLOWED = 64
SLICE_S = 3.0  # how long one job is followed while others wait for a slot
RECHECK_S = 60.0  # an event may be lost while we reconnect
LOOKUP_S = 1.0
FIRST_EVENT_PAUSES_S = (0, 0.1, 0.3, 0.6)
_EVENT = TypeAdapter(JobEvent)


def _is_under_way(event: bytes | None) -> bool:
    try:
        return _EVENT.validate_json(event or b"").state in ("queued", "running")
    except ValidationError:
        return False


class JobEvents:
    """A listener to the host's job events. An event only says when to look at a job, since anyone may publish one."""

    def __init__(self, jetstream: JetStreamContext, stream: str, subject: str) -> None:
        self._jetstream = jetstream
        self._stream = stream
        self._subject = subject
        self._waiting: defaultdict[str, set[asyncio.Event]] = defaultdict(set)

    async def on_message(self, message: Msg) -> None:
        if not _is_under_way(message.data):
            for ended in self._waiting.get(message.subject, ()):
                ended.set()

    async def until_idle(self, job_id: str) -> None:
        """Returns when the job has ended or asks, or if the stream knows nothing of it."""
        subject, ended = f"{self._subject}.{job_id}", asyncio.Event()
        self._waiting[subject].add(ended)
        try:
            with suppress(nats_errors.Error, TimeoutError):
                if _is_under_way(await self._latest(subject)):
                    await asyncio.wait_for(ended.wait(), RECHECK_S)
        finally:
            self._waiting[subject].discard(ended)

    async def _latest(self, subject: str) -> bytes | None:
        """The job's latest event. It waits a little, since the first is published just after the handle is given."""
        for pause_s in FIRST_EVENT_PAUSES_S:
            await asyncio.sleep(pause_s)
            with suppress(NotFoundError):
                return (await self._jetstream.get_last_msg(self._stream, subject)).data
        return None


class Pacer:
    """A limit of MAX_FOLLOWED on the jobs that are followed at once, which share the slots in time slices.

    With job events, a job is followed only once it seems to have ended.
    """

    def __init__(self, events: JobEvents | None) -> None:
        self._events = events
        self._slots = asyncio.Semaphore(MAX_FOLLOWED)
        self._waiting = 0

    async def follow(self, job_id: str | None, fetch: Callable[[], Awaitable[Result]]) -> Result:
        slice_s = SLICE_S
        while True:
            if self._events and job_id and is_job_id(job_id):
                await self._events.until_idle(job_id)
            self._waiting += 1
            async with self._slots:
                self._waiting -= 1
                fetching = asyncio.ensure_future(fetch())
                try:
                    while not (await asyncio.wait([fetching], timeout=slice_s))[0] and not self._waiting:
                        pass
                    if fetching.done():
                        return fetching.result()
                except Overloaded:
                    await asyncio.sleep(SLICE_S)
                finally:
                    fetching.cancel()
                    await asyncio.gather(fetching, return_exceptions=True)
            slice_s *= 1.5  # a result that takes longer than one slice to send must still arrive


@asynccontextmanager
async def pacing(transport: Transport) -> AsyncIterator[Pacer]:
    events = subscription = None
    if where := await transport.job_events():
        link, subject = where
        with suppress(nats_errors.Error, TimeoutError):  # the host has no event stream that we may read
            jetstream = link.jetstream()
            stream = await asyncio.wait_for(jetstream.find_stream_name_by_subject(f"{subject}.*"), LOOKUP_S)
            found = JobEvents(jetstream, stream, subject)
            subscription, events = await link.nc.subscribe(f"{subject}.*", cb=found.on_message), found
    try:
        yield Pacer(events)
    finally:
        if subscription:
            with suppress(nats_errors.Error):
                await subscription.unsubscribe()
