"""Routes that describe the Gateway."""

from aiohttp import web

from .store import MODELS, now
from .wire import STORE, reply

routes = web.RouteTableDef()


@routes.get("/health")
async def health(request: web.Request) -> web.Response:
    return reply({"status": "healthy", "service": "deer-flow-gateway"})


@routes.get("/calls")
async def calls(request: web.Request) -> web.Response:
    """Not DeerFlow's: `StandInGateway.model_calls` for a stand-in in another process."""
    return reply(request.app[STORE].count_model_calls(request.query.get("with", "")))


@routes.get("/api/features")
async def features(request: web.Request) -> web.Response:
    if request.app[STORE].version == "2.0":
        raise web.HTTPNotFound
    return reply({name: {"enabled": False} for name in ("agents_api", "browser_control", "mcp_tasks")})


@routes.get("/api/models")
async def models(request: web.Request) -> web.Response:
    traits = {"description": None, "supports_thinking": True, "supports_reasoning_effort": False}
    listed = [{"name": name, "model": "scripted", "display_name": name, **traits} for name in MODELS]
    return reply({"models": listed, "token_usage": {"enabled": True}})


@routes.get("/api/skills")
async def skills(request: web.Request) -> web.Response:
    return reply({"skills": []})


@routes.get("/api/memory/config")
async def memory_config(request: web.Request) -> web.Response:
    store = request.app[STORE]
    config = {"enabled": store.memory, "injection_enabled": True}
    if store.version == "2.0":
        return reply({**config, "storage_path": "memory.json", "debounce_seconds": 30, "max_facts": 100})
    return reply({**config, "mode": "middleware", "manager_class": "deermem", "backend_config": {}})


@routes.post("/api/assistants/search")
async def assistants(request: web.Request) -> web.Response:
    lead = {
        **dict.fromkeys(("assistant_id", "graph_id", "name"), "lead_agent"),
        **dict.fromkeys(("created_at", "updated_at"), now().isoformat()),
        "config": {},
        "metadata": {"created_by": "system"},
        "description": "DeerFlow lead agent",
        "version": 1,
    }
    return reply([lead])
