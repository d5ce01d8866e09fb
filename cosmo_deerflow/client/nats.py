"""The client's transport to DeerFlow's Synadia agent."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress

from pydantic import SecretStr
from synadia_ai.agents import NatsContextError, read_context_file

from cosmo_deerflow.bus.connection import NatsConnection
from cosmo_deerflow.bus.objects import Bucket
from cosmo_deerflow.client import keys
from cosmo_deerflow.client.transport import OnEvent, follow, other_loop
from cosmo_deerflow.client.uploads import Upload, attached, inline_bytes, stored
from cosmo_deerflow.errors import BadSetting, BridgeError
from cosmo_deerflow.model.requests import Request, RunRequest
from cosmo_deerflow.model.results import Result
from cosmo_deerflow.settings.agent import slug
from cosmo_deerflow.settings.common import NatsSettings
from cosmo_deerflow.settings.loading import Settings
from cosmo_deerflow.synadia.commands import write_envelope
from cosmo_deerflow.synadia.finder import AgentFinder
from cosmo_deerflow.synadia.remote import CutOff, RemoteAgent

LOCAL_URL = "nats://127.0.0.1:4222"  # where `start --local` listens


def nats_options(settings: NatsSettings) -> NatsSettings:
    """`settings`, or those of the local NATS if they say nothing of NATS and no context is selected."""
    if not any(getattr(settings, name) for name in NatsSettings.model_fields):
        try:
            read_context_file("current")
        except NatsContextError as error:
            if "no NATS context is selected" in str(error):  # NatsConnection reports a broken context
                return NatsSettings(nats_url=SecretStr(LOCAL_URL))
    return settings


class NatsTransport:
    """A Transport on a NATS connection of its own. It stays with the first agent that matches the settings."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._is_closed = False
        self._reset(None)

    def _reset(self, loop: asyncio.AbstractEventLoop | None) -> None:
        settings = self._settings
        self._loop, self._link = loop, NatsConnection(nats_options(settings))
        # Only the owner is left open: a named session is shared, so nobody should land in one unasked.
        address = f"{settings.agent}.{slug(settings.owner or '') or '*'}.{slug(settings.session or 'default')}"
        self._finder = AgentFinder(
            self._link.connect, address, grace_s=settings.caller_grace_s, signer=lambda: self._link.signer, pinned=True
        )
        self._is_cut_off = False

    def _enter_loop(self) -> None:
        """Makes a new connection if the event loop of the old one has ended, as it has after `asyncio.run`."""
        if (loop := asyncio.get_running_loop()) is not self._loop:
            if self._loop and not (self._loop.is_closed() or self._is_closed):
                raise other_loop()
            self._reset(loop)

    async def open(self) -> None:
        self._enter_loop()
        self._is_closed = False
        await self._link.connect()

    async def aclose(self) -> None:
        self._enter_loop()
        self._is_closed = True
        await self._finder.aclose()
        await self._link.aclose()

    async def agent(self) -> RemoteAgent:
        if self._is_closed:
            raise BridgeError("The Client is closed: use it, its jobs and their files within its `async with`")
        self._enter_loop()
        return await self._finder.agent()

    async def host(self) -> RemoteAgent:
        agent = await self.agent()
        if agent.is_deerflow and not agent.takes_input:
            raise BadSetting(f"{agent.address} runs an older release of cosmo-deerflow: upgrade that host")
        if not agent.takes_input:
            raise BadSetting(f"{agent.address} is not served by `cosmo-deerflow start`")
        return agent

    async def call(self, request: Request, on_event: OnEvent, files: Sequence[Upload], withdraws: bool) -> Result:
        agent = await self.host()
        async with AsyncExitStack() as stack:
            if files and isinstance(request, RunRequest):
                if inline_bytes(files) <= agent.room(write_envelope(request)):
                    request = attached(request, files)
                elif name := agent.info.metadata.get("object_store"):
                    request = await stack.enter_async_context(stored(request, files, Bucket(name, self._link.connect)))
                else:
                    how = "For larger files its operator must set object_store (start --object-store BUCKET)"
                    raise agent.too_large("The files are").then(how)
            try:
                stream = await stack.enter_async_context(agent.prompt(write_envelope(request)))
                return await follow(request, stream.next, stream.withdraw if withdraws else None, on_event)
            except CutOff:
                self._is_cut_off = True
                raise

    async def wire_key(self, key: str) -> tuple[str, str | None]:
        is_signed = (await self.host()).sender is not None
        if keys.is_random(key):
            return key, None
        secret = keys.secret_of(self._settings)
        if is_signed:
            return key, keys.unsigned_key(key, secret) if secret else None
        return keys.unsigned_key(key, secret), None

    async def recover(self) -> bool:
        agent = self._finder.known
        if agent is None or (self._is_cut_off and not self._link.nc.is_connected):
            return False
        self._is_cut_off = False
        with suppress(CutOff):
            await agent.until_connected()
            await self._link.settled()
            return True
        return False

    async def job_events(self) -> tuple[NatsConnection, str] | None:
        info = (await self.host()).info
        return self._link, f"deerflow.jobs.{info.agent}.{info.owner}"
