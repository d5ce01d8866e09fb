"""The tools of a `DeerFlowAxon`, served on the Synapse of its own Dendrite."""

import asyncio
import logging
from contextlib import AsyncExitStack

from cosmonapse import Synapse

from cosmo_deerflow.bus.connection import NatsConnection
from cosmo_deerflow.errors import BadSetting, BridgeError
from cosmo_deerflow.settings.loading import Settings
from cosmo_deerflow.store.opening import Database
from cosmo_deerflow.tools.checks import check_server
from cosmo_deerflow.tools.server import PortTaken, checked_token, serve_tools

log = logging.getLogger(__name__)


class EmbeddedTools:
    """The tools server inside a program. It has its own task, since the MCP SDK must be opened and closed in one."""

    def __init__(self, settings: Settings, nats: NatsConnection, synapse: Synapse, namespace: str) -> None:
        self.settings = settings
        self.namespace = namespace
        self.stack = AsyncExitStack()
        self._nats = nats
        self._synapse = synapse
        self._closing = asyncio.Event()
        self._serving: asyncio.Task[None] | None = None

    async def link(self) -> NatsConnection:
        await self._nats.connect()
        return self._nats

    async def synapse(self) -> Synapse:
        return self._synapse

    async def start(self, database: Database) -> None:
        """Starts the server, unless a replica or `cosmo-deerflow tools` serves the same tools on its port already."""
        try:
            token = await checked_token(self.settings)
        except BadSetting as error:
            raise error.then("To serve none from this program, pass tools={}") from None
        started = asyncio.get_running_loop().create_future()
        self._serving = asyncio.create_task(self._serve(database, started))
        try:
            done, _ = await asyncio.wait([started, self._serving], return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        except PortTaken as taken:
            try:
                await check_server(self.settings, token)
            except BridgeError:
                raise taken from None
            log.info("another process serves the tools at %s", self.settings.tools_url)

    async def aclose(self) -> None:
        self._closing.set()
        if self._serving:
            await asyncio.wait([self._serving])

    async def _serve(self, database: Database, started: asyncio.Future[None]) -> None:
        async with self.stack:
            await serve_tools(self, database)
            started.set_result(None)
            await self._closing.wait()
