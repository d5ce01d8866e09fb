"""A client for MCP's streamable HTTP transport, which behaves as the one in DeerFlow does."""

import asyncio
import contextlib
import itertools
import json
from collections.abc import AsyncIterator, Mapping

import aiohttp

from .records import JsonDict

PROTOCOL_VERSION = "2025-11-25"
SILENCE_S = 300
MAX_RECONNECTS = 2
RECONNECT_S = 1.0


class McpError(Exception):
    """An error with which the server answered a request."""


class Session:
    """One MCP session. DeerFlow opens a new one for every call."""

    def __init__(self, http: aiohttp.ClientSession, url: str) -> None:
        self._http = http
        self._url = url
        self._ids = itertools.count()

    async def initialize(self) -> None:
        client = {"name": "mcp", "version": "0.1.0"}
        agreed = await self.request("initialize", protocolVersion=PROTOCOL_VERSION, capabilities={}, clientInfo=client)
        self._http.headers["MCP-Protocol-Version"] = agreed["protocolVersion"]
        async with self._http.post(self._url, json={"jsonrpc": "2.0", "method": "notifications/initialized"}):
            pass

    async def request(self, method: str, **params: object) -> JsonDict:
        asked = {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}
        async with self._http.post(self._url, json=asked) as response:
            if session_id := response.headers.get("Mcp-Session-Id"):
                self._http.headers["Mcp-Session-Id"] = session_id
            is_stream = response.content_type == "text/event-stream"
            answer: JsonDict = await (self._follow(response) if is_stream else response.json())
        if "error" in answer:
            raise McpError(answer["error"]["message"])
        return dict(answer["result"])

    async def _follow(self, response: aiohttp.ClientResponse) -> JsonDict:
        """A stream that breaks is resumed if it has sent an event id. If that fails, the call never returns."""
        cursor: dict[str, str] = {}
        answer = await _read_answer(response, cursor)
        failures = 0
        while answer is None and "id" in cursor and failures < MAX_RECONNECTS:
            await asyncio.sleep(int(cursor["retry"]) / 1000 if "retry" in cursor else RECONNECT_S)
            try:
                async with self._http.get(self._url, headers={"Last-Event-ID": cursor["id"]}) as resumed:
                    answer, failures = await _read_answer(resumed, cursor), 0
            except aiohttp.ClientError:
                failures += 1
        return answer or await asyncio.Future[JsonDict]()


async def _read_answer(response: aiohttp.ClientResponse, cursor: dict[str, str]) -> JsonDict | None:
    """Keeps the stream's latest `id` and `retry` in `cursor`."""
    pending, data = b"", list[str]()
    with contextlib.suppress(aiohttp.ClientError):
        async for chunk in response.content.iter_any():
            *lines, pending = (pending + chunk).split(b"\n")
            for line in (line.removesuffix(b"\r").decode() for line in lines):
                name, _, value = line.partition(":")
                if name == "data":
                    data.append(value)
                elif name in ("id", "retry"):
                    cursor[name] = value.strip()
                elif not line:
                    event: JsonDict = json.loads("\n".join(data).strip() or "{}")
                    if "result" in event or "error" in event:
                        return event
                    data.clear()
    return None


@contextlib.asynccontextmanager
async def connect(url: str, headers: Mapping[str, str]) -> AsyncIterator[Session]:
    """A cancelled call only closes its connection, and sends no `notifications/cancelled`."""
    timeout = aiohttp.ClientTimeout(total=None, sock_read=SILENCE_S)
    headers = {"Accept": "application/json, text/event-stream", **headers}
    async with aiohttp.ClientSession(headers=headers, timeout=timeout, raise_for_status=True) as http:
        session = Session(http, url)
        await session.initialize()
        yield session
        if "Mcp-Session-Id" in http.headers:
            with contextlib.suppress(aiohttp.ClientError):
                (await http.delete(url)).release()
