"""A NATS connection that fails fast at first and never gives up afterwards."""

import asyncio
import logging
import re
import ssl
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from nats import errors as nats_errors
from nats.aio.client import Client
from synadia_ai.agents import NatsAgentError, read_context_file, resolve_nats_connection_bundle

from cosmo_deerflow.errors import BadSetting, LoginFailed, Unreachable, one_line
from cosmo_deerflow.settings.common import NatsSettings, shown

log = logging.getLogger(__name__)

# After a server restart, the other clients need this long to be back: nats-py retries every 2 s.
SETTLE_S = 3
_TLS_FIELDS = ("ca", "cert", "key")


def _tls(ca: str | Path | None, cert: str | None = None, key: str | None = None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=ca and Path(ca).expanduser())
        if cert:
            context.load_cert_chain(Path(cert).expanduser(), key and Path(key).expanduser())
    except OSError as error:
        raise BadSetting("A TLS file for NATS (ca, cert or key) is not a readable PEM file") from error
    return context


def _from_context(name: str, options: NatsSettings) -> dict[str, Any]:
    fields = read_context_file(name).fields
    if not options.nats_creds and not any(fields.get(field) for field in _TLS_FIELDS):
        found = resolve_nats_connection_bundle(context=name).connection_options
    else:  # the SDK refuses these contexts, so it is given their parts
        creds = options.nats_creds or fields.get("creds") or None
        nkey = None if creds else fields.get("nkey") or None
        found = resolve_nats_connection_bundle(url=str(fields.get("url")), creds=creds, nkey=nkey).connection_options
        passed = ["inbox_prefix", *([] if creds or nkey else ["token", "user", "password"])]
        found |= {key: fields[key] for key in passed if fields.get(key)}
        if any(fields.get(field) for field in _TLS_FIELDS):
            found["tls"] = _tls(*(fields.get(field) or None for field in _TLS_FIELDS))
    return found | {"tls_handshake_first": bool(fields.get("tls_first"))}


def connect_options(options: NatsSettings) -> dict[str, Any]:
    """What nats-py needs, with credentials apart from the URLs."""
    url = None if options.nats_context else options.nats_url
    try:
        if url:
            found = resolve_nats_connection_bundle(
                url=url.get_secret_value(), creds=options.nats_creds
            ).connection_options
        else:
            found = _from_context(options.nats_context or "current", options)
    except (NatsAgentError, ValueError) as error:
        if url and not (options.nats_creds and "creds" in str(error)):  # the SDK's text may quote the URL
            raise BadSetting("nats_url: must be a URL such as nats://localhost:4222") from None
        cause = re.sub(r"\S*@\S*", "[URL]", str(error))
        raise BadSetting(f"No usable NATS settings: {cause}").then(
            "Set --nats-url or --nats-context, or use --local"
        ) from None
    return found | ({"tls": _tls(options.nats_ca_file)} if options.nats_ca_file else {})


class NatsConnection:
    """`closed` is set if the server ends the connection for good, as when credentials are revoked."""

    def __init__(self, options: NatsSettings) -> None:
        self.nc = Client()
        self.closed = asyncio.Event()
        self.servers = ""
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
                self.nc, self._failures = Client(), []
                await self._connect(connect_options(self._settings))
                self._connected = True
        return self.nc

    async def _connect(self, options: dict[str, Any]) -> None:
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
            raise self._explained([*self._failures, error]) from None
        # Given to `connect`, these would make a first attempt with a wrong address block for ever.
        self.nc.options.update(max_reconnect_attempts=-1, reconnect_time_wait=1)

    def _explained(self, errors: list[Exception]) -> LoginFailed | Unreachable:
        if any("authorization" in str(error).lower() for error in errors):
            return LoginFailed(f"NATS at {self.servers} rejected the credentials: check nats_url or nats_creds")
        if any(isinstance(error, ssl.SSLError | nats_errors.SecureConnWantedError) for error in errors):
            return Unreachable(f"TLS with NATS at {self.servers} failed: check the scheme and nats_ca_file")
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
        with suppress(OSError, nats_errors.Error):
            if self.nc.is_connected:
                await confirm(self.nc)
        with suppress(OSError, nats_errors.Error):
            await self.nc.close()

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
    if nc.pending_data_size:
        await nc.flush(timeout_s)
    await nc.flush(timeout_s)
