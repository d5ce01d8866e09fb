"""The stream of chunks to one caller, and what a host can know of its arrival.

NATS drops what nobody receives. Each chunk therefore names an inbox of ours as its reply subject, and our
server answers there with 503 if it knows of no subscriber. After a 503 or a reconnection of ours, nothing
more is sent until the caller is back, and if the answer had begun by then the prompt fails. What is lost
beyond our server with no 503, as on a route that fails briefly, shows only in the summary's hash.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from nats import errors as nats_errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from cosmo_deerflow.bus import connection
from cosmo_deerflow.errors import BridgeError, PartLost, RunCancelled, TimedOut, Unreachable
from cosmo_deerflow.synadia import sdk
from cosmo_deerflow.synadia.chunks import ACK, Frame

ACK_EVERY_S = 5
# A broken route is back a second later. Only a chunk that is sent in between can bounce.
ROUTE_CHECK_S = 0.25
WITHDRAW = b"stop"
"""What a caller publishes to a chunk's reply subject to take its prompt back."""


def new_inbox(nc: Client) -> str:
    """A new inbox under `PREFIX.agents.`, since the SDK's docs have operators allow only `_INBOX.agents.`."""
    return f"{nc.new_inbox().rpartition('.')[0]}.agents.{secrets.token_hex(12)}"


def is_bounce(message: Msg) -> bool:
    return (message.headers or {}).get("Status") == "503"


class CallerGone(Unreachable):
    """The caller has been away for all of its grace."""


class ReplyStreams:
    """The open streams of one connection, with one subscription for what comes back on any of them."""

    def __init__(self, nc: Client, grace_s: float) -> None:
        self.nc = nc
        self.grace_s = grace_s
        self._open: dict[str, ReplyStream] = {}
        self._subscription: Subscription | None = None
        self._next_flush: asyncio.Task[bool] | None = None

    async def start(self) -> None:
        self._inbox = new_inbox(self.nc)
        self._subscription = await self.nc.subscribe(f"{self._inbox}.*", cb=self._on_message)

    async def stop(self) -> None:
        if self._subscription:
            with suppress(nats_errors.Error):
                await self._subscription.unsubscribe()

    @contextmanager
    def open(self, subject: str) -> Iterator["ReplyStream"]:
        inbox = f"{self._inbox}.{secrets.token_hex(8)}"  # no caller can guess another's
        self._open[inbox] = stream = ReplyStream(self, subject, inbox)
        try:
            yield stream
        finally:
            del self._open[inbox]

    async def flush(self) -> bool:
        """Whether the server has taken all that was sent. Those who ask at one time share a round trip."""
        self._next_flush = self._next_flush or asyncio.create_task(self._flush())
        return await asyncio.shield(self._next_flush)

    async def _flush(self) -> bool:
        self._next_flush = None
        try:
            await connection.confirm(self.nc)
        except (nats_errors.Error, OSError):
            return False
        return True

    async def _on_message(self, message: Msg) -> None:
        if stream := self._open.get(message.subject):
            if is_bounce(message):
                stream.bounces += 1
            elif message.data == WITHDRAW:
                stream.interrupt(RunCancelled("The caller withdrew the prompt"))


class ReplyStream:
    """One caller's reply subject. Sending may raise CallerGone or PartLost."""

    def __init__(self, streams: ReplyStreams, subject: str, inbox: str) -> None:
        self.bounces = 0
        self.tick_s = min(ACK_EVERY_S, streams.grace_s / 4)
        self._streams = streams
        self._nc = streams.nc
        self._grace_s = streams.grace_s
        self._subject = subject
        self._inbox = inbox
        self._whole_at = self._breaks()  # when the caller was last known to be there
        self._has_begun = False
        self._sent_at = time.monotonic()
        self._interruption: BridgeError | None = None
        self._timer: asyncio.Timeout | None = None

    @property
    def intact(self) -> bool:
        return self._nc.is_connected and self._breaks() == self._whole_at

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """Lets `interrupt` cancel the body, and then raises the error that `interrupt` was given."""
        try:
            async with asyncio.timeout(None) as self._timer:
                yield
        except TimeoutError:
            if self._interruption:
                raise self._interruption from None
            raise
        finally:
            self._timer = None

    def interrupt(self, error: BridgeError) -> None:
        if self._timer and not self._interruption:
            self._interruption = error
            self._timer.reschedule(0)

    async def send(self, frames: Iterable[Frame]) -> None:
        for data, needed in frames:
            if not self.intact:
                await self._recover()
            if needed and not self._has_begun:
                self._has_begun = True
                self.tick_s = min(self.tick_s, ROUTE_CHECK_S) if sdk.is_clustered(self._nc) else self.tick_s
            self._sent_at = time.monotonic()
            await self._publish(data)

    async def keep_alive(self) -> None:
        """Sends an ack if one is due. Call it every `tick_s`: it keeps a caller waiting, and shows if one is gone."""
        if time.monotonic() - self._sent_at >= self.tick_s * 0.9 or not self.intact:
            await self.send([Frame(ACK)])

    async def ask(self, query: Callable[[str], Frame], timeout_s: float) -> bytes:
        """The reply to the query that `query` makes for a reply subject."""
        inbox = new_inbox(self._nc)
        subscription = await self._nc.subscribe(inbox, max_msgs=1)
        try:
            await self.send([query(inbox)])
            until = time.monotonic() + timeout_s
            while (left_s := until - time.monotonic()) > 0:
                with suppress(nats_errors.TimeoutError):
                    return (await subscription.next_msg(min(left_s, self.tick_s))).data
                await self.keep_alive()
        finally:
            with suppress(nats_errors.Error):
                await subscription.unsubscribe()
        raise TimedOut(f"The question timed out: no reply came within query_timeout_s ({timeout_s:g} s)")

    async def is_heard(self) -> bool:
        """Whether the caller listens now. One who was cut off together with us gets a moment to come back."""
        with suppress(CallerGone):
            await self._await_caller(grace_s=0)
            return True
        return False

    async def confirm(self) -> None:
        """Returns once our server has taken all that was sent, and knew of a subscriber for it."""
        await self._flush()
        if not self.intact:
            await self._recover()

    async def await_return(self) -> None:
        """Waits until the caller can receive again, or is gone for good."""
        if not self.intact:
            with suppress(CallerGone):
                await self._await_caller(self._grace_s)

    async def fail(self, status: Frame, headers: dict[str, str], body: bytes) -> None:
        with suppress(nats_errors.Error):
            await self._nc.publish(self._subject, status.data)
            await self._nc.publish(self._subject, body, headers=headers)

    async def end(self) -> None:
        with suppress(nats_errors.Error):
            await self._nc.publish(self._subject)

    async def _publish(self, data: bytes) -> None:
        reply = self._inbox
        # To a caller in another account nothing bounces, and the server keeps each reply subject for hours.
        # So only the first chunk has one, by which that caller can withdraw.
        if self._subject.startswith("_R_."):
            self._inbox = ""
        await self._nc.publish(self._subject, data, reply=reply)

    def _breaks(self) -> tuple[int, int]:
        return self.bounces, self._nc.stats["reconnects"]

    async def _flush(self) -> None:
        if not await self._streams.flush():
            self.bounces += 1

    async def _recover(self) -> None:
        await self._await_caller(self._grace_s)
        if self._has_begun:
            raise PartLost("The NATS connection was interrupted, so part of the answer may have been lost")
        self._whole_at = self._breaks()

    async def _await_caller(self, grace_s: float) -> None:
        """Waits until the caller listens, or raises CallerGone. The grace counts only while we are connected."""
        shared_break = self._nc.stats["reconnects"] != self._whole_at[1]
        gone_at = time.monotonic() + max(grace_s, connection.SETTLE_S if shared_break else 0)
        while not self._nc.is_closed:
            if self._nc.is_connected:
                before = self._breaks()
                await self._publish(ACK)
                await self._flush()
                if self._nc.is_connected and self._breaks() == before:
                    return
                if time.monotonic() >= gone_at:
                    break
            else:
                gone_at = time.monotonic() + max(grace_s, connection.SETTLE_S)
            await asyncio.sleep(min(1, self.tick_s))
        raise CallerGone("The caller's connection is gone")
