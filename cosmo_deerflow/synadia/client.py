"""Calling a Synadia agent through the stock client, with its failures as our errors."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from nats import errors as nats_errors
from nats.aio.client import Client
from synadia_ai import agents as sdk
from synadia_ai.agents import Agent, Agents, Envelope, StreamMessage

from cosmo_deerflow.errors import BadInput, BadSetting, BridgeError, NotFound, PartLost, Unreachable, quoted
from cosmo_deerflow.synadia.codes import relayed_error

CHECK_AFTER_S = 2  # of silence, before we ask whether the agent is still there
MISSES = 3
SILENCE_S = 90  # three of an SDK host's keepalives
REDISCOVER_S = 60
FOR_EVER_S = 10 * 365 * 86400


def address_of(agent: Agent) -> str:
    return f"{agent.agent}.{agent.owner}.{agent.session_name}"


def checked_address(address: str) -> str:
    """`AGENT.OWNER.NAME`. Later parts may be left out, and any may be `*`."""
    if not re.fullmatch(r"(\*|[\w-]+)(\.(\*|[\w-]+)){0,2}", address, re.ASCII):
        raise BadSetting(f"{quoted(address)} is not an agent's address: write AGENT.OWNER.NAME")
    return address


def _choose(found: list[Agent], address: str) -> list[Agent]:
    """The instances of the one agent at `address`."""
    wanted = address.split(".")
    matches = [a for a in found if all(w in ("*", t) for w, t in zip(wanted, address_of(a).split("."), strict=False))]
    names = sorted({address_of(agent) for agent in matches})
    if len(names) > 1:
        raise BadInput(f"{address} is ambiguous. It matches: {', '.join(names)}")
    if not names:
        others = ", ".join(sorted({address_of(agent) for agent in found})) or "none"
        raise NotFound(f"No Synadia agent answers at {address}. Found: {others}", recoverable=True)
    return matches


class AgentClient:
    """Calls the agent at `address`, for as long as it lives: the SDK alone gives up after 600 s."""

    def __init__(self, nc: Client, address: str, identity: sdk.Identity | None = None) -> None:
        self._nc = nc
        self._address = checked_address(address)
        self._agents = Agents(nc=nc, identity=identity)
        self._instances: list[Agent] = []
        self._found_at = 0.0
        self._finding = asyncio.Lock()

    async def aclose(self) -> None:
        await self._agents.close()

    async def find(self) -> list[Agent]:
        """The agent's instances. Discovery takes most of a second, so they are kept while they answer."""
        async with self._finding:
            fresh = self._instances and time.monotonic() - self._found_at < REDISCOVER_S
            if not (fresh and all(await self._alive(self._instances))):
                self._instances = _choose(await self._agents.discover(), self._address)
                self._found_at = time.monotonic()
            return self._instances

    async def prompt(self, envelope: Envelope) -> AsyncGenerator[StreamMessage]:
        """The agent's chunks. Ends only with the agent's own clean end; else raises a BridgeError."""
        instances, reconnects = await self.find(), self._nc.stats["reconnects"]
        try:
            messages = instances[0].prompt(envelope, timeout=FOR_EVER_S, max_wait_s=FOR_EVER_S)
            assert isinstance(messages, AsyncGenerator)
            async with aclosing(messages):
                while (message := await self._next(messages, instances, reconnects)) is not None:
                    yield message
        except (sdk.NatsAgentError, nats_errors.Error) as error:
            raise _translated(error, instances[0]) from error

    async def _next(
        self, messages: AsyncGenerator[StreamMessage], instances: list[Agent], reconnects: int
    ) -> StreamMessage | None:
        coming = asyncio.ensure_future(anext(messages, None))
        began, misses = time.monotonic(), 0
        try:
            while not (await asyncio.wait([coming], timeout=CHECK_AFTER_S))[0]:
                if self._nc.is_connected:
                    alive = await self._alive(instances)
                    # With one replica of several gone, only a long silence shows that it was ours.
                    gone = not any(alive) or (not all(alive) and time.monotonic() - began > SILENCE_S)
                    misses = misses + 1 if gone else 0
                if misses >= MISSES and not coming.done():
                    raise _vanished(instances[0])
            message = coming.result()
        finally:
            if coming.cancel():
                await asyncio.wait([coming])
        if message is None and self._nc.stats["reconnects"] != reconnects:
            raise PartLost("The NATS connection was interrupted, so part of the answer may have been lost")
        return message

    async def _alive(self, instances: list[Agent]) -> list[bool]:
        return await asyncio.gather(*(self._agents.ping(instance.instance_id) for instance in instances))


def _vanished(agent: Agent) -> Unreachable:
    return Unreachable(f"The Synadia agent {address_of(agent)} has vanished: it no longer answers")


def _translated(error: Exception, agent: Agent) -> BridgeError:
    address = address_of(agent)
    if refusal := re.fullmatch(r"service error (\d{3}): (.*)", str(error), re.DOTALL):
        return relayed_error(int(refusal[1]), refusal[2])
    if isinstance(error, sdk.SenderSignatureRequiredError):
        return relayed_error(401, f"{address} takes only signed requests")
    if isinstance(error, sdk.ValidationError):
        return relayed_error(400, f"{address} does not take this request: {error}")
    # The server's "no responders" reaches the SDK as an empty chunk.
    if isinstance(error, nats_errors.Error) or "line 1 column 1 (char 0)" in str(error):
        return _vanished(agent)
    return BridgeError(f"{address} could not be prompted: {error}")
