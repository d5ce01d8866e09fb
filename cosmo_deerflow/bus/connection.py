"""A NATS connection that fails fast at first and never gives up afterwards."""

import asyncio
import logging
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress

import aiohttp
from nats import errors as nats_errors
from nats.aio.client import Client
from nats.js import JetStreamContext
from synadia_ai.agents import SenderSigner

from cosmo_deerflow.bus.credentials import Credentials, credentials_for
from cosmo_deerflow.errors import LoginFailed, Unreachable, one_line
from cosmo_deerflow.settings.common import NatsSettings, shown

log = logging.getLogger(__name__)

# After a server restart, the other clients need this long to be back: nats-py retries every 2 s.
SETTLE_S = 3


class _Client(Client):
    """A nats-py client whose JetStream is the one that its context names, whoever asks for it."""

    def __init__(self, jetstream: Mapping[str, str]) -> None:
        super().__init__()
        self._jetstream_options = jetstream

    def jetstream(self, **options: object) -> JetStreamContext:
        return super().jetstream(**{**self._jetstream_options, **options})


class NatsConnection:
    """A connection to NATS, made from the settings.

    `closed` is set if the server ends it for good, as when credentials are revoked. Once connected, `signer`
    is there if the login has a seed, and `inbox_prefix` if the context has one.
    """

    def __init__(self, options: NatsSettings) -> None:
        self.nc = Client()
        self.closed = asyncio.Event()
        self.servers = ""
        self.signer: SenderSigner | None = None
        self.inbox_prefix: str | None = None
        self.login: object = None
        self._settings = options
        self._connecting = asyncio.Lock()
        self._connected = False
        self._settled_at = 0.0
        self._patient_until = float("inf")
        self._failures: list[Exception] = []  # of the first connection's attempts

    async def connect(self) -> Client:
        """The client, connected on the first call."""
        async with self._connecting:
            if not self._connected:
                await self._connect(credentials_for(self._settings))
                self._connected = True
        return self.nc

    def jetstream(self) -> JetStreamContext:
        """Honours a context's JetStream domain or API prefix, as `nc.jetstream()` does."""
        return self.nc.jetstream()

    async def _connect(self, credentials: Credentials) -> None:
        options = credentials.connect
        self.nc, self._failures = _Client(credentials.jetstream), []
        self.signer, self.login, self.inbox_prefix = credentials.signer, credentials.login, options.get("inbox_prefix")
        self.servers = ", ".join(map(shown, options["servers"]))
        try:
            async with asyncio.timeout(5 + 2 * len(options["servers"])):
                await self.nc.connect(
                    name="cosmo-deerflow",
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    ping_interval=10,
                    pending_size=8 << 20,
                    error_cb=self._on_error,
                    disconnected_cb=self._on_disconnected,
                    reconnected_cb=self._on_reconnected,
                    closed_cb=self._on_closed,
                    **options,
                )
        except (OSError, nats_errors.Error) as error:
            with suppress(OSError, nats_errors.Error):
                await self.nc.close()  # a WebSocket's HTTP session is open even so
            raise self._explained([*self._failures, error]) from None
        # Given to `connect`, these would make a first attempt with a wrong address block for ever.
        self.nc.options.update(max_reconnect_attempts=-1, reconnect_time_wait=1)

    def _explained(self, errors: list[Exception]) -> LoginFailed | Unreachable:
        if any("authorization" in str(error).lower() for error in errors):
            if self.signer:
                refused = f"NATS at {self.servers} rejected the credentials, with the key {self.signer.public_key}"
                return LoginFailed(refused).then("Ask its operator to list that key, and to reload NATS")
            return LoginFailed(f"NATS at {self.servers} rejected the credentials: check nats_url or nats_creds").then(
                "`start --local` lets in only the OS user who runs it" if "//127.0.0.1:" in self.servers else ""
            )
        if any(isinstance(error, ssl.SSLError | nats_errors.SecureConnWantedError) for error in errors):
            return Unreachable(f"TLS with NATS at {self.servers} failed: check the scheme and nats_ca_file")
        if any(isinstance(error, aiohttp.WSServerHandshakeError) for error in errors):
            return Unreachable(f"{self.servers} is not NATS's WebSocket port: correct nats_url")
        # A server that rejects the credentials hangs up, and that can overtake its reason.
        if any(isinstance(error, ConnectionResetError | BrokenPipeError) for error in errors):
            return Unreachable(f"NATS at {self.servers} hung up, as if it rejected the credentials: check them")
        return Unreachable(f"NATS at {self.servers} is unreachable: start nats-server, or correct nats_url")

    async def settled(self) -> None:
        """Waits until a message published now can reach subscribers who were cut off as we were."""
        while time.monotonic() < min(self._settled_at, self._patient_until) and not self.nc.is_closed:
            await asyncio.sleep(0.1)

    def wait_at_most(self, seconds: float) -> None:
        """For a shutdown, which must end even if NATS stays away."""
        self._patient_until = time.monotonic() + seconds

    async def aclose(self) -> None:
        if not self._connected:
            return
        self._connected = False
        self.nc.options.update(max_reconnect_attempts=1)  # nats-py's reconnection can miss that it is cancelled
        with suppress(OSError, nats_errors.Error):
            if self.nc.is_connected:
                await confirm(self.nc)
        # If the server has just died, `close` raises the cancellation of nats-py's own task. `gather` returns that.
        await asyncio.gather(self.nc.close(), return_exceptions=True)

    async def _on_error(self, error: Exception) -> None:
        if not self._connected:
            self._failures.append(error)
        elif self.nc.is_connected:
            log.warning("NATS: %s", one_line(str(error)))

    async def _on_disconnected(self) -> None:
        self._settled_at = float("inf") if self.nc.is_reconnecting else 0
        if self.nc.is_reconnecting:
            log.warning("lost NATS at %s; reconnecting", self.servers)

    async def _on_reconnected(self) -> None:
        self._settled_at = time.monotonic() + SETTLE_S
        log.info("NATS is back")

    async def _on_closed(self) -> None:
        if self._connected:
            self.closed.set()


async def confirm(nc: Client, timeout_s: int = 5) -> None:
    """Returns once the server has taken all that was published. Raises a nats error if it does not.

    `flush` alone is not enough: its PING overtakes messages that nats-py still buffers.
    """
    if nc.pending_data_size:
        await asyncio.sleep(0)
    try:
        if nc.pending_data_size:
            await nc.flush(timeout_s)
        await nc.flush(timeout_s)
    except RuntimeError:  # uvloop's word for a socket that has closed, before nats-py has noticed
        raise nats_errors.ConnectionReconnectingError from None
