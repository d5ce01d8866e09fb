"""The admin's routes for MCP servers."""

from aiohttp import web
from pydantic import BaseModel

from .mcp import Server
from .wire import STORE, USER, Refusal, json_body, parse, reply

MASK = "***"

routes = web.RouteTableDef()


class Config(BaseModel):
    """The body of a request to replace all servers."""

    mcp_servers: dict[str, Server]


def _require_admin() -> None:
    if USER.get().role != "admin":
        raise Refusal(403, "Admin privileges required to manage MCP configuration.")


def _view(request: web.Request) -> web.Response:
    servers = {
        name: server.model_dump()
        | {"headers": dict.fromkeys(server.headers, MASK), "env": dict.fromkeys(server.env, MASK)}
        for name, server in request.app[STORE].mcp.servers.items()
    }
    return reply({"mcp_servers": servers})


@routes.get("/api/mcp/config")
async def get(request: web.Request) -> web.Response:
    _require_admin()
    return _view(request)


@routes.put("/api/mcp/config")
async def put(request: web.Request) -> web.Response:
    _require_admin()
    store, servers = request.app[STORE], parse(Config, await json_body(request)).mcp_servers
    for name, server in servers.items():
        old = store.mcp.servers.get(name, Server())
        for given, kept in ((server.headers, old.headers), (server.env, old.env)):
            given.update({key: value for key, value in kept.items() if given.get(key) == MASK})
    store.options.mcp_servers = {name: server.model_dump() for name, server in servers.items()}
    store.mcp.reset()
    return _view(request)


@routes.post("/api/mcp/cache/reset")
async def reset(request: web.Request) -> web.Response:
    _require_admin()
    request.app[STORE].mcp.reset()
    return reply({"success": True, "message": "MCP tools cache reset. Tools will reload on next use."})
