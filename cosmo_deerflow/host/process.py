"""What every serving command needs: logs, signals, and its connections."""

import asyncio
import gc
import logging
import resource
import signal
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress

import uvloop
from cosmonapse import DevSynapse, Synapse, synapse_from_url
from nats.aio.client import Client

from cosmo_deerflow.bus.connection import NatsConnection
from cosmo_deerflow.errors import BadSetting, Unreachable
from cosmo_deerflow.settings.common import NatsSettings, shown
from cosmo_deerflow.settings.loading import Settings
from cosmo_deerflow.synapse import privates
from cosmo_deerflow.synapse.nats import NatsBus

log = logging.getLogger(__name__)

DEFAULT_NAMESPACE = "dev"
OPEN_FILES = 65536
SYNAPSE_TIMEOUT_S = 10


class Process:
    """A serving command's settings and connections. What is entered on `stack` is closed at its end, last first."""

    def __init__(self, settings: Settings, stack: AsyncExitStack) -> None:
        self.settings = settings
        self.stack = stack
        self.namespace = settings.namespace or DEFAULT_NAMESPACE
        self.stopping = asyncio.Event()
        self.links: list[NatsConnection] = []
        self._link: NatsConnection | None = None
        self._synapse_link: NatsConnection | None = None
        self._lifelines: list[Callable[[], Coroutine[object, object, object]]] = []

    @property
    def synapse_shares_link(self) -> bool:
        settings = self.settings
        return settings.synapse is None or (settings.synapse == settings.nats_url and not settings.nats_context)

    async def link(self) -> NatsConnection:
        self._link = self._link or await self._connect(self.settings)
        return self._link

    async def nats(self) -> Client:
        return (await self.link()).nc

    async def synapse_link(self) -> NatsConnection | None:
        """The connection that carries the Synapse, if that is on NATS."""
        url = self.settings.synapse
        if url and not url.get_secret_value().lower().startswith(("nats", "tls")):
            return None
        if self.synapse_shares_link:
            return await self.link()
        # The credentials file is for the NATS of `nats_url`, and goes to no other server.
        other = NatsSettings(nats_url=url, nats_ca_file=self.settings.nats_ca_file)
        self._synapse_link = self._synapse_link or await self._connect(other)
        return self._synapse_link

    async def synapse(self) -> Synapse:
        if link := await self.synapse_link():
            return NatsBus(link)
        url = self.settings.synapse.get_secret_value() if self.settings.synapse else ""
        kafka_log = logging.getLogger("aiokafka")
        try:
            synapse = synapse_from_url(url)
        except ValueError:
            raise BadSetting("synapse: must be a URL such as cosmo://127.0.0.1:7070") from None
        try:
            kafka_log.disabled = True  # it would say what our error says
            await asyncio.wait_for(synapse.connect(), SYNAPSE_TIMEOUT_S)
        except (OSError, RuntimeError):  # aiokafka's errors are the latter
            await privates.stop_producer(synapse)
            raise Unreachable(f"The Synapse at {shown(url)} is unreachable: start it, or correct `synapse`") from None
        except ImportError:
            raise BadSetting("synapse: Kafka needs `pip install cosmonapse[kafka]`") from None
        finally:
            kafka_log.disabled = False
        self.stack.push_async_callback(synapse.close)
        if isinstance(synapse, DevSynapse):
            self._lifelines.append(lambda: _until_dropped(synapse))
        return synapse

    async def wait(self) -> None:
        """Returns at SIGTERM or SIGINT; Ctrl-C after that ends the process at once. Raises if a connection is
        lost for good, so that a supervisor starts us again."""
        waits = [asyncio.create_task(wait()) for wait in (self.stopping.wait, *self._lifelines)]
        try:
            done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in waits:
                task.cancel()
        asyncio.get_running_loop().remove_signal_handler(signal.SIGINT)
        for link in self.links:
            link.wait_at_most(self.settings.drain_s)
        for task in done:
            task.result()
        log.info("draining for up to %g s", self.settings.drain_s)

    async def _connect(self, options: NatsSettings) -> NatsConnection:
        link = NatsConnection(options)
        await link.connect()
        self.links.append(link)
        self.stack.push_async_callback(link.aclose)

        async def until_closed() -> None:
            await link.closed.wait()
            raise Unreachable(f"NATS at {link.servers} closed the connection for good: {link.nc.last_error}")

        self._lifelines.append(until_closed)
        return link


async def _until_dropped(synapse: DevSynapse) -> None:
    """The dev Synapse never reconnects, and tells nobody."""
    while privates.is_connected(synapse):
        await asyncio.sleep(1)
    raise Unreachable(f"The Synapse at {synapse.url} closed the connection")


def serve(settings: Settings, host: Callable[[Process], Coroutine[object, object, None]]) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("cosmo_deerflow").setLevel(logging.INFO)
    # Each run holds a socket, and the usual soft limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))

    async def main() -> None:
        async with AsyncExitStack() as stack:
            process = Process(settings, stack)
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, process.stopping.set)
            await host(process)

    gc.set_threshold(10_000)
    uvloop.run(main())
