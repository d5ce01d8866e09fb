"""A Synadia agent as a caller sees it, on plain NATS.

The SDK's caller always listens under `_INBOX.agents.`, where a whole account may read along, and keeps
listening after it has left a prompt. So its codecs and its signing are used here, and its transport is not.
"""

import asyncio
import re
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from nats import errors as nats_errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.micro.request import ERROR_CODE_HEADER, ERROR_HEADER
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from synadia_ai import agents as sdk
from synadia_ai.agents import AgentId, AgentInfo, Envelope, QueryChunk, SenderSigner, StatusChunk
from synadia_ai.agents.messages import decode_chunk

from cosmo_deerflow.errors import BadInput, BadSetting, BridgeError, Forbidden, PartLost, Unreachable, quoted
from cosmo_deerflow.model import questions
from cosmo_deerflow.model.events import Emit, Event, ignore
from cosmo_deerflow.settings.agent import is_address, size_as_text
from cosmo_deerflow.synadia.chunks import RAW
from cosmo_deerflow.synadia.commands import INPUT
from cosmo_deerflow.synadia.reader import ChunkReader
from cosmo_deerflow.synadia.stream import WITHDRAW, is_bounce, new_inbox
from cosmo_deerflow.synapse.signals import Asked, Ending, asked_in

ADAPTER = {"adapter": "cosmo-deerflow"}
"""The discovery metadata of an agent that our ChunkWriter speaks for."""
LOCAL = {"local": "true"}
"""The same of an agent that runs its NATS for one person, so that a caller there can mean no other."""
HEADER_BYTES = 1024  # a signature counts toward max_payload
DISCOVERY_S = 2.0  # how long a search waits for the first matching agent
STALL_S = 0.3  # how long it then waits for others
TICK_S = 0.5
QUIET_S = 7.0  # after this much silence we ask whether the agent is still there; our hosts speak every 5 s
HOST_SILENCE_S = 20.0
SILENCE_S = 90.0  # three of an SDK host's keepalives


class NoAgent(Unreachable):
    """Nothing listens at the agent's address, so nothing was started."""


class CutOff(Unreachable):
    """Our own connection to NATS is gone, and did not come back in time."""


class _User(BaseModel):
    """The user and account of a connection."""

    user: str
    account: str


class _UserInfo(BaseModel):
    """The server's reply to USER.INFO."""

    data: _User


def address_of(info: AgentInfo) -> str:
    return f"{info.agent}.{info.owner}.{info.session_name}"


def full_address(address: str) -> str:
    """`address` with a `*` for each part that it leaves out. Raises BadSetting if it is no address."""
    if not is_address(address):
        raise BadSetting(f"{quoted(address)} is not an agent's address: write AGENT.OWNER.NAME")
    return address + ".*" * (2 - address.count("."))


@asynccontextmanager
async def inbox(nc: Client) -> AsyncIterator[tuple[str, asyncio.Queue[Msg]]]:
    subject, messages = new_inbox(nc), asyncio.Queue[Msg]()
    try:
        subscription = await nc.subscribe(subject, cb=messages.put)
        try:
            yield subject, messages
        finally:
            with suppress(nats_errors.Error):
                await subscription.unsubscribe()
    except nats_errors.Error as error:
        raise (CutOff if nc.is_closed else Unreachable)(f"NATS failed: {error}") from None


async def request(nc: Client, subject: str) -> Msg | None:
    """The reply, or None if nobody listens or we may not ask. Raises TimeoutError."""
    async with inbox(nc) as (reply, messages), asyncio.timeout(DISCOVERY_S):
        before = nc.last_error
        await nc.publish(subject, reply=reply)
        while nc.last_error is before or subject.lower() not in str(nc.last_error).lower():
            with suppress(TimeoutError):
                async with asyncio.timeout(0.05):  # `wait_for` can lose a cancellation on Python 3.11
                    message = await messages.get()
                return None if is_bounce(message) else message
    return None


async def _discover(nc: Client, address: str) -> list[AgentInfo]:
    """The instances of the one agent at `address`."""
    found: list[AgentInfo] = []
    matches: list[AgentInfo] = []
    async with inbox(nc) as (reply, messages):
        await nc.publish(f"$SRV.INFO.{sdk.SERVICE_NAME}", reply=reply)
        with suppress(TimeoutError):
            async with asyncio.timeout(DISCOVERY_S) as limit:
                while not is_bounce(message := await messages.get()):
                    with suppress(ValueError):
                        found += filter(None, [sdk.build_agent_info(from_json(message.data))])
                    if not matches and found and _is_at(found[-1], address):
                        # A full address needs no other answer; replicas that are as quick still count.
                        limit.reschedule(asyncio.get_running_loop().time() + (STALL_S if "*" in address else 0.01))
                    matches = [info for info in found if _is_at(info, address)]
                    if matches and LOCAL.items() <= matches[-1].metadata.items():
                        return matches[-1:]
    names = sorted(set(map(address_of, matches)))
    if len(names) > 1:
        raise BadInput(f"{address} is ambiguous. It matches: {', '.join(names)}")
    if not names:
        others = ", ".join(sorted(set(map(address_of, found)))) or "none"
        raise NoAgent(f"No Synadia agent answers at {address}. Found: {others}")
    return matches


def _is_at(info: AgentInfo, address: str) -> bool:
    tokens = info.agent, info.owner, info.session_name
    return all(wanted in ("*", token) for wanted, token in zip(address.split("."), tokens, strict=True))


async def _sender(nc: Client, signer: SenderSigner | None, info: AgentInfo) -> AgentId | None:
    """The identity that we sign as, or None if we do not sign.

    Only the user is proven. The account is a claim, which we take from the server if it can tell us.
    """
    must_sign = info.prompt_endpoint.min_sender_trust == "signed"
    if signer is None:
        if must_sign:
            raise Forbidden(f"{address_of(info)} takes only signed requests").then(
                "Set --nats-creds, or a --nats-context that has creds or an nkey"
            )
        return None
    # We sign even if the server answers too slowly, since unsigned our keys would name other jobs.
    with suppress(TimeoutError, ValidationError, sdk.NatsAgentError):
        if reply := await request(nc, sdk.USER_INFO_SUBJECT):
            return AgentId.new(_UserInfo.model_validate_json(reply.data).data.account, signer.public_key)
        if not must_sign and nc.connected_server_version.minor < 10:
            return None
    return AgentId.new("$G", signer.public_key)


class RemoteAgent:
    """One agent on NATS, and the identity with which we call it."""

    def __init__(
        self,
        nc: Client,
        instances: list[AgentInfo],
        signer: SenderSigner | None,
        sender: AgentId | None,
        grace_s: float,
    ) -> None:
        self.nc = nc
        self._signer = signer
        self.info = instances[0]
        self.address = address_of(self.info)
        self.sender = sender
        self.grace_s = grace_s
        self._instances = instances

    @classmethod
    async def find(cls, nc: Client, address: str, grace_s: float, signer: SenderSigner | None = None) -> "RemoteAgent":
        """Searches for the one agent at `address`. `grace_s` is how long a prompt waits for NATS to come back."""
        address = full_address(address)
        instances = await _discover(nc, address)
        return cls(nc, instances, signer, await _sender(nc, signer, instances[0]), grace_s)

    @property
    def is_deerflow(self) -> bool:
        return self.info.metadata.get("commands") == "cosmo-deerflow"

    @property
    def is_ours(self) -> bool:
        """Whether our adapter serves it: DeerFlow, or an exposed Neuron."""
        return self.is_deerflow or ADAPTER.items() <= self.info.metadata.items()

    @property
    def takes_input(self) -> bool:
        """Whether it reads what `write_envelope` makes."""
        return self.info.metadata.get("input") == INPUT

    @property
    def max_payload(self) -> int:
        ours = self.nc.max_payload
        return min(self.info.prompt_endpoint.max_payload_bytes or ours, ours)

    def room(self, envelope: Envelope) -> int:
        """The bytes left in a request that holds `envelope`; negative if it does not fit."""
        return self.max_payload - len(sdk.encode(envelope)) - (HEADER_BYTES if self.sender else 0)

    def too_large(self, what: str) -> BadInput:
        limit = self.max_payload
        return BadInput(
            f"{what} too large: {self.address} takes requests up to max_payload {size_as_text(limit)}, "
            f"which is about {limit * 3 // 4 >> 10} KiB of files"
        )

    @asynccontextmanager
    async def prompt(self, envelope: Envelope) -> AsyncIterator["ChunkStream"]:
        """Sends `envelope`. Leaving the block tells the agent that nobody listens."""
        if self.room(envelope) < 0:
            raise self.too_large("The request is")
        if envelope.attachments and self.info.prompt_endpoint.attachments_ok is False:
            raise BadInput(f"{self.address} takes no files")
        subject, payload, headers = self.info.prompt_endpoint.subject, sdk.encode(envelope), None
        if self.sender and self._signer:
            header = await sdk.sign_sender_header(signer=self._signer, id=self.sender, sub=subject, payload=payload)
            headers = {sdk.AGENT_SENDER_HEADER: sdk.serialize_sender_header(header)}
        async with inbox(self.nc) as (reply, messages):
            await self.nc.publish(subject, payload, reply=reply, headers=headers)
            yield ChunkStream(self, messages)

    async def until_connected(self) -> None:
        """Waits for our own connection to NATS. Raises CutOff after `grace_s`."""
        until = time.monotonic() + self.grace_s
        while not self.nc.is_connected:
            if self.nc.is_closed or time.monotonic() > until:
                raise CutOff("NATS closed the connection, and did not come back")
            await asyncio.sleep(0.1)

    async def has_vanished(self, silent_s: float) -> bool:
        if self.is_ours and silent_s > HOST_SILENCE_S:
            return True
        pings = (request(self.nc, f"$SRV.PING.{sdk.SERVICE_NAME}.{one.instance_id}") for one in self._instances)
        replies = await asyncio.gather(*pings, return_exceptions=True)
        # If only some replicas are gone or blocked, just a long silence shows that one of those had our prompt.
        return not any(replies) or (silent_s > SILENCE_S and not all(isinstance(reply, Msg) for reply in replies))


class ChunkStream:
    """The reply to one prompt. `query` is the question that waits for a `reply`, and `status` the latest
    status as the agent sent it."""

    def __init__(self, agent: RemoteAgent, messages: asyncio.Queue[Msg]) -> None:
        self.reader = ChunkReader(is_ours=agent.is_ours)
        self.query: QueryChunk | None = None
        self.status = ""
        self.refusal: BridgeError | None = None  # the agent's own error, once it has sent one
        self._agent = agent
        self._messages = messages
        self._events: deque[Event] = deque()
        self._host_inbox = ""
        self._reconnects = agent.nc.stats["reconnects"]

    async def converse(self, ask: Callable[[Asked], Awaitable[str | None]], emit: Emit = ignore) -> Ending:
        """Follows the reply to its output, or to a question for which `ask` has no answer."""

        async def send(_: Asked, answer: str) -> Ending:
            await self.reply(Envelope(prompt=answer))
            return await self.follow(emit)

        return await questions.converse(await self.follow(emit), question_in=asked_in, ask=ask, send=send)

    async def follow(self, emit: Emit = ignore) -> Ending:
        while not isinstance(item := await self.next(), Ending):
            await emit([item])
        return item

    async def next(self) -> Event | Ending:
        """The next event or ending. Only a clean end gives an Output. Raises if the agent fails or is gone."""
        while not self._events:
            if ending := self._read(await self._message()):
                return ending
        return self._events.popleft()

    async def reply(self, answer: Envelope) -> None:
        assert self.query, "no question waits"
        if self._agent.room(answer) < 0:
            raise self._agent.too_large("The answer is")
        query, self.query = self.query, None
        try:
            await self._agent.nc.publish(query.reply_subject, sdk.encode(answer))
        except nats_errors.Error as error:
            raise Unreachable(f"The answer could not be sent: {error}") from None

    async def withdraw(self) -> None:
        """Has our adapter stop the prompt, which then ends with RUN_CANCELLED. The protocol has no such thing,
        so other agents go on."""
        if self._agent.is_ours:
            if not self._host_inbox:  # its first chunk names it
                with suppress(TimeoutError):
                    self._read_later(await asyncio.wait_for(self._messages.get(), DISCOVERY_S))
            if self._host_inbox:
                with suppress(nats_errors.Error):
                    await self._agent.nc.publish(self._host_inbox, WITHDRAW)

    def _read_later(self, message: Msg) -> None:
        self._host_inbox = message.reply
        for waiting in [message, *(self._messages.get_nowait() for _ in range(self._messages.qsize()))]:
            self._messages.put_nowait(waiting)

    def _read(self, message: Msg) -> Ending | None:
        agent = self._agent
        self._host_inbox = message.reply or self._host_inbox
        if headers := message.headers:
            if is_bounce(message):
                raise NoAgent(f"No Synadia agent answers at {agent.address} any more")
            if (code := headers.get(ERROR_CODE_HEADER)) is not None:
                status = int(code) if re.fullmatch(r"[0-9]{3}", code) else 500
                self.refusal = self.reader.error(status, headers.get(ERROR_HEADER, ""), message.data)
                raise self.refusal
        elif not message.data:
            if agent.nc.stats["reconnects"] != self._reconnects and not agent.is_ours:
                raise PartLost("The NATS connection was interrupted, so part of the answer may have been lost")
            return self.reader.finish()
        elif agent.takes_input and message.data.startswith(RAW):
            self.reader.feed_raw(message.data)
            return None
        try:
            chunk = decode_chunk(message.data) if message.data else None
        except (sdk.ProtocolError, ValueError, RecursionError) as error:
            raise BridgeError(f"{agent.address} sent a malformed chunk: {error}") from None
        if isinstance(chunk, QueryChunk):
            if not re.fullmatch(r"[!-~]{1,1024}", chunk.reply_subject):  # it is written into a NATS command
                raise BridgeError(f"{agent.address} sent a malformed chunk: its reply_subject is no subject")
            self.query = chunk
            return self.reader.query(chunk)
        if chunk:
            self.status = chunk.status if isinstance(chunk, StatusChunk) else ""
            self._events += self.reader.feed(chunk)
        return None

    async def _message(self) -> Msg:
        if not self._messages.empty():
            return self._messages.get_nowait()
        agent, heard_at = self._agent, time.monotonic()
        checked_at = heard_at
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(TICK_S):
                    return await self._messages.get()
            if not agent.nc.is_connected:
                await agent.until_connected()
                heard_at = checked_at = time.monotonic()
            elif time.monotonic() - checked_at > QUIET_S:
                checked_at = time.monotonic()
                if await agent.has_vanished(checked_at - heard_at) and self._messages.empty():
                    raise Unreachable(f"The Synadia agent {agent.address} has vanished: it no longer answers")
