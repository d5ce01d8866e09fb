"""The stream of chunks to one caller, which never ends cleanly with a hole in it.

NATS drops what nobody receives. Each chunk therefore names an inbox of ours as its reply subject, and
the server answers there with 503 if the caller is not subscribed. After a 503 or a reconnection of
ours, nothing more is sent until the caller is back. If text had been sent by then, some may be lost.
"""

import asyncio
import hashlib
import itertools
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from nats import errors as nats_errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from pydantic_core import to_json

from cosmo_deerflow.bus.connection import confirm
from cosmo_deerflow.errors import BridgeError, PartLost, TimedOut, TooLarge, Unreachable, one_line
from cosmo_deerflow.synadia.codes import status_of

ACK = to_json({"type": "status", "data": "ack"})
ACK_EVERY_S = 5
HEADROOM_BYTES = 1024  # for the chunk's own JSON; headers count toward the server's limit too
WORST_BYTES_PER_CHAR = 6


class CallerGone(Unreachable):
    pass


class Replies:
    """One subscription for the 503s of all open replies."""

    def __init__(self, nc: Client, grace_s: float) -> None:
        self.nc = nc
        self.grace_s = grace_s
        self._inbox = nc.new_inbox()
        self._numbers = itertools.count()
        self._open: dict[str, Reply] = {}
        self._subscription: Subscription | None = None

    async def start(self) -> None:
        self._subscription = await self.nc.subscribe(f"{self._inbox}.*", cb=self._on_bounce)

    async def stop(self) -> None:
        if self._subscription:
            with suppress(nats_errors.Error):
                await self._subscription.unsubscribe()

    @contextmanager
    def open(self, subject: str) -> Iterator["Reply"]:
        bounces = f"{self._inbox}.{next(self._numbers)}"
        self._open[bounces] = reply = Reply(self, subject, bounces)
        try:
            yield reply
        finally:
            del self._open[bounces]

    async def _on_bounce(self, message: Msg) -> None:
        if message.headers and message.headers.get("Status") == "503" and (reply := self._open.get(message.subject)):
            reply.bounced = True


class Reply:
    """Any method may raise CallerGone or PartLost. The SDK sends the first ack and the terminator."""

    def __init__(self, replies: Replies, subject: str, bounces: str) -> None:
        self.bounced = False
        self.tick_s = min(ACK_EVERY_S, replies.grace_s / 4)
        self._nc = replies.nc
        self._grace_s = replies.grace_s
        self._subject = subject
        self._bounces = bounces
        self._reconnects = self._nc.stats["reconnects"]
        self._hash = hashlib.sha256()
        self._sent_content = False
        self._last_sent = time.monotonic()

    @property
    def room(self) -> int:
        return self._nc.max_payload - HEADROOM_BYTES

    async def text(self, text: str) -> None:
        step = self.room // WORST_BYTES_PER_CHAR
        for at in range(0, len(text), step):
            part = text[at : at + step]
            self._hash.update(part.encode())
            await self._send(to_json({"type": "response", "data": part}), is_content=True)

    async def file(self, filename: str, content: str) -> bool:
        """False if it does not fit a message."""
        data = {"text": "", "attachments": [{"filename": filename, "content": content}]}
        chunk = to_json({"type": "response", "data": data})
        if len(chunk) > self.room:
            return False
        await self._send(chunk, is_content=True)
        return True

    async def status(self, kind: str, detail: dict[str, Any] | None = None) -> None:
        status = kind if detail is None else f"{kind}:{to_json(detail, fallback=str, inf_nan_mode='null').decode()}"
        chunk = to_json({"type": "status", "data": status})
        if len(chunk) > self.room:
            chunk = to_json({"type": "status", "data": kind[:100] + ':{"truncated":true}'})
        await self._send(chunk)

    async def keep_alive(self) -> None:
        """Call at least every `tick_s`: callers give up after a silence, and we learn that one is gone."""
        if time.monotonic() - self._last_sent >= self.tick_s * 0.9 or not self._intact:
            await self._send(ACK)

    async def ask(self, prompt: str, attachments: list[dict[str, str]], timeout_s: float) -> bytes:
        inbox = f"_INBOX.agents.{uuid.uuid4().hex}"  # where the SDK's hosts take replies, as permissions expect
        query = {"id": uuid.uuid4().hex, "reply_subject": inbox, "prompt": prompt}
        chunk = to_json({"type": "query", "data": query | ({"attachments": attachments} if attachments else {})})
        if len(chunk) > self.room:
            raise TooLarge("The agent's question is larger than a NATS message")
        subscription = await self._nc.subscribe(inbox, max_msgs=1)
        try:
            await self._send(chunk, is_content=True)
            until = time.monotonic() + timeout_s
            while (left_s := until - time.monotonic()) > 0:
                with suppress(nats_errors.TimeoutError):
                    return (await subscription.next_msg(min(left_s, self.tick_s))).data
                await self.keep_alive()
        finally:
            with suppress(nats_errors.Error):
                await subscription.unsubscribe()
        raise TimedOut(f"The question timed out: no reply came within query_timeout_s ({timeout_s:g} s)")

    async def finish(self, summary: dict[str, Any]) -> None:
        await self.status("summary", {"sha256": self._hash.hexdigest()} | summary)
        while not await self._arrived():
            await self._recover()

    async def await_return(self) -> None:
        """Waits until the caller can receive again, or is gone for good."""
        if not self._intact:
            with suppress(CallerGone):
                await self._await_caller()

    async def fail(self, error: BridgeError) -> None:
        message = one_line(error.message, self.room // 12)  # it goes twice, at up to 4 bytes a character
        headers = {"Nats-Service-Error-Code": str(status_of(error.wire_code)), "Nats-Service-Error": message}
        body = {"error": error.wire_code.lower(), "message": message, "recoverable": error.recoverable}
        with suppress(nats_errors.Error):
            await self._nc.publish(self._subject, to_json(body), headers=headers)

    @property
    def _intact(self) -> bool:
        return not self.bounced and self._nc.is_connected and self._nc.stats["reconnects"] == self._reconnects

    async def _send(self, chunk: bytes, *, is_content: bool = False) -> None:
        if not self._intact:
            await self._recover()
        self._sent_content |= is_content
        self._last_sent = time.monotonic()
        await self._nc.publish(self._subject, chunk, reply=self._bounces)

    async def _arrived(self) -> bool:
        """Whether the server took all that was sent, and had a subscriber for it."""
        try:
            await confirm(self._nc)
        except nats_errors.Error:
            self.bounced = True
        return self._intact

    async def _recover(self) -> None:
        await self._await_caller()
        if self._sent_content:
            raise PartLost("The NATS connection was interrupted, so part of the answer may have been lost")

    async def _await_caller(self) -> None:
        """The grace counts only while we are connected: until then the caller may be there, waiting."""
        gone_at = time.monotonic() + self._grace_s
        while not self._nc.is_closed:
            if self._nc.is_connected:
                self.bounced, self._reconnects = False, self._nc.stats["reconnects"]
                await self._nc.publish(self._subject, ACK, reply=self._bounces)
                if await self._arrived():
                    return
                if time.monotonic() >= gone_at:
                    break
            else:
                gone_at = time.monotonic() + self._grace_s
            await asyncio.sleep(min(1, self.tick_s))
        raise CallerGone("The caller's connection is gone")
