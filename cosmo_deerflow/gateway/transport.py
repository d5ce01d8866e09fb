"""An httpx transport on aiohttp. A request's path is its extension `target`.

httpx's own pool scans every connection for every request, and parses HTTP in Python. httpx-aiohttp
gives no way to the socket, which batching tokens needs, and reports a request that was sent and then cut as
ConnectError, which would make it look safe to start a run again. docs/performance.md has the figures.
"""

import asyncio
import ssl
from collections.abc import AsyncIterator
from pathlib import Path
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx
from yarl import URL

from cosmo_deerflow.errors import BadSetting

# Below uvicorn's 5 s, so that a run is never started on a connection that the Gateway is closing.
KEEPALIVE_S = 3
READ_BUFFER_BYTES = 128 * 1024
NEW_CONNECTION = {"Connection": "close"}
"""With these headers a request gets a connection of its own, and so may reach another worker."""
PAUSE = "pause_reading_until"
"""The response extension that leaves the socket unread until a time of the event loop."""


def environment_proxy(origin: httpx.URL) -> httpx.URL | None:
    """The proxy that HTTP_PROXY or HTTPS_PROXY, and NO_PROXY, give for `origin`."""
    is_direct = origin.host in ("localhost", "127.0.0.1", "::1") or proxy_bypass(origin.netloc.decode())
    if is_direct or not (named := getproxies().get(origin.scheme)):
        return None
    try:
        proxy = httpx.URL(named if "://" in named else f"http://{named}")
    except httpx.InvalidURL:
        proxy = httpx.URL()
    if proxy.scheme not in ("http", "https") or not proxy.host:
        raise BadSetting(
            f"{origin.scheme.upper()}_PROXY must be an http:// or https:// URL: correct it, "
            f"or add {origin.host} to NO_PROXY"
        )
    return proxy


def _translated(error: Exception, *, proxied: bool = False) -> httpx.TransportError:
    """ConnectError means that the request was never sent. aiohttp's own text may quote the URL."""
    match error:
        case aiohttp.ClientConnectorCertificateError():
            return httpx.ConnectError("its certificate is not trusted; set deerflow_ca_file")
        case aiohttp.ClientSSLError():
            return httpx.ConnectError("the TLS handshake failed")
        case aiohttp.ClientHttpProxyError():
            return httpx.ConnectError(f"the proxy refused the connection with HTTP {error.status}")
        case aiohttp.ClientConnectorDNSError():
            return httpx.ConnectError(f"the {'proxy' if proxied else 'host'} name is unknown")
        case aiohttp.ClientConnectorError() | aiohttp.ConnectionTimeoutError():
            return httpx.ConnectError(
                "the proxy gave no connection" if proxied else "nothing accepts connections there"
            )
        case TimeoutError():
            return httpx.ReadTimeout("it stopped answering")
        case aiohttp.ClientResponseError():
            return httpx.RemoteProtocolError("its answer is not HTTP")
    return httpx.ReadError("the connection was cut")


class _PausedSockets:
    """Sockets that are left unread. Those that resume at the same time share a timer."""

    def __init__(self) -> None:
        self._by_time: dict[float, list[asyncio.Transport]] = {}

    def add(self, socket: asyncio.Transport, until: float) -> None:
        socket.pause_reading()
        if until not in self._by_time:
            self._by_time[until] = []
            asyncio.get_running_loop().call_at(until, self._resume, until)
        self._by_time[until].append(socket)

    def _resume(self, when: float) -> None:
        for socket in self._by_time.pop(when):
            if not socket.is_closing():
                socket.resume_reading()


class _Body(httpx.AsyncByteStream):
    """A response's body, in pieces as large as the socket gave them."""

    def __init__(self, response: aiohttp.ClientResponse, paused: _PausedSockets) -> None:
        self._paused = paused
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while data := await self._response.content.readany():
                yield data
        except (aiohttp.ClientError, OSError) as error:
            raise _translated(error) from error

    def pause_until(self, when: float) -> None:
        connection = self._response.connection  # None once the whole body has come
        if connection and (socket := connection.transport) and socket.is_reading():
            self._paused.add(socket, when)

    async def aclose(self) -> None:
        self._response.release()


class AiohttpTransport(httpx.AsyncBaseTransport):
    """Connections to one origin. The pool has no cap, so open streams never starve a cancel: the
    limits on runs and followers are what bounds it."""

    def __init__(self, ca_file: Path | None, proxy: httpx.URL | None) -> None:
        try:
            self._tls = ssl.create_default_context(cafile=ca_file) if ca_file else None
        except OSError as error:
            raise BadSetting(f"deerflow_ca_file: {ca_file} is not a readable PEM file") from error
        self._proxy = str(proxy) if proxy else None
        self._sessions: dict[bool, aiohttp.ClientSession] = {}  # by whether they keep connections
        self._paused = _PausedSockets()
        self._loop: asyncio.AbstractEventLoop | None = None

    def _session(self, *, pooled: bool) -> aiohttp.ClientSession:
        if self._loop is not asyncio.get_running_loop():  # a script may call under one `asyncio.run` after another
            self._loop, self._sessions, self._paused = asyncio.get_running_loop(), {}, _PausedSockets()
        if pooled not in self._sessions:
            keepalive_s = KEEPALIVE_S if pooled else None
            self._sessions[pooled] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(
                    limit=0, keepalive_timeout=keepalive_s, force_close=not pooled, ssl=self._tls or True
                ),
                cookie_jar=aiohttp.DummyCookieJar(),
                read_bufsize=READ_BUFFER_BYTES,
                proxy=self._proxy,
            )
        return self._sessions[pooled]

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url, headers = request.url, request.headers.multi_items()
        timeout_s = request.extensions["timeout"]["read"]
        try:
            response = await self._session(pooled=("connection", "close") not in headers).request(
                request.method,
                URL(f"{url.scheme}://{url.netloc.decode()}{request.extensions['target']}", encoded=True),
                headers=headers,
                data=(b"".join(request.stream) or None)
                if isinstance(request.stream, httpx.ByteStream)
                else request.stream,
                timeout=aiohttp.ClientTimeout(sock_connect=min(timeout_s, 10), sock_read=timeout_s),
                allow_redirects=False,
            )
        except (aiohttp.ClientError, OSError) as error:
            raise _translated(error, proxied=self._proxy is not None) from error
        body = _Body(response, self._paused)
        extensions = {PAUSE: body.pause_until}
        decoded = [header for header in response.raw_headers if header[0].lower() != b"content-encoding"]
        return httpx.Response(response.status, headers=decoded, stream=body, extensions=extensions)

    async def aclose(self) -> None:
        while self._sessions:
            await self._sessions.popitem()[1].close()
