"""An httpx transport on aiohttp.

httpx's own pool scans every connection for every request, and parses HTTP in Python. With hundreds
of open streams that is most of the host's CPU.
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


def _translated(error: Exception) -> httpx.TransportError:
    """ConnectError means that the request was never sent. aiohttp's own text may quote the URL."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return httpx.ConnectError("its certificate is not trusted; set deerflow_ca_file")
    if isinstance(error, aiohttp.ClientSSLError):
        return httpx.ConnectError("the TLS handshake failed")
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return httpx.ConnectError("the host name is unknown")
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        return httpx.ConnectError("nothing accepts connections there")
    if isinstance(error, TimeoutError):
        return httpx.ReadTimeout("it stopped answering")
    if isinstance(error, aiohttp.ClientResponseError):
        return httpx.RemoteProtocolError("its answer is not HTTP")
    return httpx.ReadError("the connection was cut")


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while data := await self._response.content.readany():
                yield data
        except (aiohttp.ClientError, OSError) as error:
            raise _translated(error) from error

    async def aclose(self) -> None:
        self._response.release()


class AiohttpTransport(httpx.AsyncBaseTransport):
    """Serves one origin. The pool has no cap, so open streams never starve a cancel: the limits on
    runs and followers are what bounds it."""

    def __init__(self, origin: httpx.URL, ca_file: Path | None = None) -> None:
        try:
            self._tls = ssl.create_default_context(cafile=ca_file) if ca_file else None
        except OSError as error:
            raise BadSetting(f"deerflow_ca_file: {ca_file} is not a readable PEM file") from error
        is_local = origin.host in ("localhost", "127.0.0.1", "::1")
        self._proxy = None if is_local or proxy_bypass(origin.host) else getproxies().get(origin.scheme)
        self._session: aiohttp.ClientSession | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        # A script may call the Neuron under one `asyncio.run` after another.
        if self._session is None or self._loop is not asyncio.get_running_loop():
            self._loop = asyncio.get_running_loop()
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_S, ssl=self._tls or True),
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,
                read_bufsize=READ_BUFFER_BYTES,
            )
        timeout_s = request.extensions["timeout"]["read"]
        in_memory = isinstance(request.stream, httpx.ByteStream)
        try:
            response = await self._session.request(
                request.method,
                URL(str(request.url), encoded=True),
                headers=request.headers.multi_items(),
                data=(request.read() or None) if in_memory else request.stream,
                timeout=aiohttp.ClientTimeout(sock_connect=min(timeout_s, 10), sock_read=timeout_s),
                allow_redirects=False,
                proxy=self._proxy,
            )
        except (aiohttp.ClientError, OSError) as error:
            raise _translated(error) from error
        return httpx.Response(response.status, headers=response.raw_headers, stream=_Body(response))

    async def aclose(self) -> None:
        if self._session is not None:
            await self._session.close()
            self._session = None
