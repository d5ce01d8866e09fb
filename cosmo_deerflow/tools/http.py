"""The HTTP side of the MCP server: the token, and long calls that neither time out nor hang.

DeerFlow's client gives up after 300 s of silence, and waits for ever on a response that has begun and is cut.
So the SDK answers each request as plain JSON, and a slow answer is kept alive here in one of two ways:

- With `Prefer: processing`, by interim responses. The real one has not begun, so a cut is an error at once.
- Otherwise as an event stream that opens with an event id. After a cut the client comes back with that id,
  twice, and is told that the call is lost. That needs the server to be up again by then.
"""

import asyncio
import hmac
import json
import logging
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from aiohttp import HttpVersion11, web
from pydantic_core import from_json

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 4 << 20
QUICK_S = 0.2  # an answer that comes sooner needs no keeping alive
KEEPALIVE_S = 10.0
RETRY_MS = 10_000
IN_USE = "Cosmo-Tools-In-Use"  # tells `doctor` that an MCP client has been here with the token
LAST_CALL = "Cosmo-Tools-Last-Call"  # tells it when a tool was last called, and if that call named its thread
LOST = "The call was lost: the tools server was restarted, or the connection to it was cut. It may have had its effect."
_SSE = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache, no-transform", "X-Accel-Buffering": "no"}

Message = MutableMapping[str, Any]
Asgi = Callable[[Message, Callable[[], Awaitable[Message]], Callable[[Message], Awaitable[None]]], Awaitable[None]]


class Endpoint:
    """Serves `/mcp` from the SDK's stateless ASGI app. A request whose connection closes is cancelled."""

    def __init__(self, app: Asgi, token: str, last_call: Callable[[], object]) -> None:
        self._app = app
        self._last_call = last_call
        self._token = token.encode()
        self._in_use: dict[str, str] = {}

    async def handle(self, request: web.Request) -> web.StreamResponse:
        if not self._is_authorized(request):
            log.warning("refused a request from %s to the tools: it did not have tools_token", request.remote)
            return web.json_response(
                {"error": "Send the bearer token."}, status=401, headers={"WWW-Authenticate": "Bearer"}
            )
        if request.method == "GET" and "Last-Event-ID" in request.headers:
            return _lost(request.headers["Last-Event-ID"])
        if "MCP-Protocol-Version" in request.headers:
            self._in_use = {IN_USE: "true"}
        body = await request.read()
        answer = asyncio.create_task(self._answer(request, body))
        try:
            if (await asyncio.wait([answer], timeout=QUICK_S))[0] or (event_id := _event_id(body)) is None:
                return await answer
            if "processing" in request.headers.get("Prefer", "") and request.version >= HttpVersion11:
                return await _with_interim_responses(request, answer)
            return await _as_event_stream(request, answer, event_id)
        except ConnectionError:
            return web.Response(status=499)  # nobody is left to read it
        finally:
            answer.cancel()

    def _is_authorized(self, request: web.Request) -> bool:
        """Checks the token. `Bearer` is optional, since DeerFlow can take only a whole header from a variable."""
        *scheme, given = request.headers.get("Authorization", "").split() or [""]
        is_bearer = [word.lower() for word in scheme] in ([], ["bearer"])
        return hmac.compare_digest(given.encode(errors="replace"), self._token) and is_bearer

    async def _answer(self, request: web.Request, body: bytes) -> web.Response:
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        headers = [(name.lower(), value) for name, value in request.raw_headers]
        scope = {
            "type": "http",
            "method": request.method,
            "path": request.path,
            "query_string": b"",
            "headers": headers,
        }
        await self._app(scope, incoming.get, send)
        start, *parts = sent
        for_doctor = self._in_use | {LAST_CALL: json.dumps(self._last_call())}
        return web.Response(
            status=start["status"],
            headers=[(name.decode(), value.decode()) for name, value in start["headers"]] + [*for_doctor.items()],
            body=b"".join(part.get("body", b"") for part in parts),
        )


async def _with_interim_responses(request: web.Request, answer: asyncio.Task[web.Response]) -> web.Response:
    while not (await asyncio.wait([answer], timeout=KEEPALIVE_S))[0]:
        if request.transport:
            request.transport.write(b"HTTP/1.1 102 Processing\r\n\r\n")
    return answer.result()


async def _as_event_stream(
    request: web.Request, answer: asyncio.Task[web.Response], event_id: str
) -> web.StreamResponse:
    stream = web.StreamResponse(headers=_SSE)
    await stream.prepare(request)
    await stream.write(f"id: {event_id}\nretry: {RETRY_MS}\ndata: \n\n".encode())
    while not (await asyncio.wait([answer], timeout=KEEPALIVE_S))[0]:
        await stream.write(b": ping\n\n")
    await stream.write_eof(_event(from_json(answer.result().text or "")))
    return stream


def _event_id(body: bytes) -> str | None:
    """For a tool call, its JSON-RPC id in a form that a restarted server can read back."""
    try:
        match from_json(body):
            case {"method": "tools/call", "id": int() | str() as request_id}:
                return json.dumps(request_id).encode().hex()
    except ValueError:
        pass
    return None


def _lost(event_id: str) -> web.Response:
    try:
        request_id = from_json(bytes.fromhex(event_id))
    except ValueError:
        return web.json_response({"error": "That event id is not ours."}, status=400)
    result = {"content": [{"type": "text", "text": LOST}], "isError": True}
    return web.Response(headers=_SSE, body=_event({"jsonrpc": "2.0", "id": request_id, "result": result}))


def _event(message: object) -> bytes:
    """`message` as a server-sent event. It is ASCII, since some readers end a line at U+2028."""
    return f"event: message\ndata: {json.dumps(message)}\n\n".encode()
