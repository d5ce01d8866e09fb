"""A small MCP server over streamable HTTP, with a tool for each way in which a call can go."""

import asyncio
import json
from contextlib import asynccontextmanager

from aiohttp import web

TOKEN = "Bearer tool-token"
TOOLS = ("echo", "fail", "refuse", "streamed", "resumed", "cut", "long", "wait")


def text(value):
    return {"content": [{"type": "text", "text": value}]}


class McpServer:
    """Records the methods that it is sent. The tool `wait` never answers."""

    def __init__(self):
        self.methods = []
        self.waiting = asyncio.Event()
        self.hung_up = asyncio.Event()
        self.entry = None

    @asynccontextmanager
    async def serving(self):
        app = web.Application()
        app.add_routes([web.post("/mcp", self._post), web.get("/mcp", self._resume)])
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}/mcp"
        self.entry = {"type": "http", "url": url, "headers": {"Authorization": TOKEN}}
        try:
            yield self
        finally:
            await runner.cleanup()

    async def _post(self, request):
        if request.headers.get("Authorization") != TOKEN:
            return web.Response(status=401)
        asked = await request.json()
        self.methods.append(asked["method"])
        if "id" not in asked:
            return web.Response(status=202)
        answer = {"jsonrpc": "2.0", "id": asked["id"]}
        match asked["method"], asked.get("params", {}).get("name"):
            case "initialize", _:
                about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "test", "version": "1"}}
                answer["result"] = {"protocolVersion": asked["params"]["protocolVersion"], **about}
            case "tools/list", _:
                schema = {"type": "object", "properties": {"word": {"type": "string"}}}
                answer["result"] = {"tools": [{"name": n, "description": n, "inputSchema": schema} for n in TOOLS]}
            case _, "echo":
                arguments = asked["params"]["arguments"]
                answer["result"] = text(json.dumps(arguments)) | {"structuredContent": arguments}
            case _, "fail":
                answer["result"] = text("No such price.") | {"isError": True}
            case _, "refuse":
                answer["error"] = {"code": -32602, "message": "Bad arguments."}
            case _, "long":
                answer["result"] = text("0123456789\n" * 6000)
            case _, "streamed":
                return _events(f": ping\r\n\r\ndata: {json.dumps(answer | {'result': text('streamed')})}\r\n\r\n")
            case _, "resumed":
                return _events(f"id: {asked['id']}\nretry: 1\ndata:\n\n")
            case _, "cut":
                request.transport.abort()
            case _, "wait":
                self.waiting.set()
                try:
                    await asyncio.Future()
                finally:
                    self.hung_up.set()
        return web.json_response(answer)

    async def _resume(self, request):
        if "Last-Event-ID" not in request.headers:
            return web.Response(status=405)
        answer = {"jsonrpc": "2.0", "id": int(request.headers["Last-Event-ID"]), "result": text("resumed")}
        return _events(f"data: {json.dumps(answer)}\n\n")


def _events(body):
    return web.Response(text=body, content_type="text/event-stream")
