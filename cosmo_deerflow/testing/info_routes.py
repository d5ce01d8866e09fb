"""Routes that describe the Gateway."""

from aiohttp import web

from .records import MODELS, now
from .wire import STORE, Refusal, json_body, reply

routes = web.RouteTableDef()


@routes.get("/health")
async def health(request: web.Request) -> web.Response:
    return reply({"status": "healthy", "service": "deer-flow-gateway"})


@routes.get("/calls")
async def calls(request: web.Request) -> web.Response:
    """Not DeerFlow's: `StandInGateway.model_calls` for a stand-in in another process."""
    return reply(request.app[STORE].count_model_calls(request.query.get("with", "")))


@routes.post("/outage")
async def outage(request: web.Request) -> web.Response:
    """Not DeerFlow's: `StandInGateway.outage` for a stand-in in another process."""
    request.app[STORE].outages[request.query.get("with", "")] = int(request.query.get("status", 503))
    return reply({})


@routes.get("/api/features")
async def features(request: web.Request) -> web.Response:
    options = request.app[STORE].options
    if options.version == "2.0":
        raise web.HTTPNotFound
    enabled = {"agents_api": bool(options.agents), "browser_control": options.browser, "mcp_tasks": False}
    return reply({name: {"enabled": is_on} for name, is_on in enabled.items()})


@routes.get("/api/models")
async def models(request: web.Request) -> web.Response:
    traits = {"description": None, "supports_thinking": True, "supports_reasoning_effort": False}
    listed = [{"name": name, "model": "scripted", "display_name": name, **traits} for name in MODELS]
    return reply({"models": listed, "token_usage": {"enabled": True}})


@routes.get("/api/skills")
async def skills(request: web.Request) -> web.Response:
    options = request.app[STORE].options
    traits = {"license": None, "category": "public", "enabled": True}
    if options.version == "2.1":
        traits["editable"] = False
    return reply({"skills": [{"name": name, "description": text, **traits} for name, text in options.skills.items()]})


@routes.get("/api/agents")
async def agents(request: web.Request) -> web.Response:
    if not (names := request.app[STORE].options.agents):
        raise Refusal(403, "Custom-agent management API is disabled.")
    return reply({"agents": [{"name": name, "description": ""} for name in names]})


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
    custom = {**lead, "metadata": {"created_by": "user"}, "description": ""}
    listed = [lead, *({**custom, "assistant_id": name, "name": name} for name in request.app[STORE].options.agents)]
    query = await json_body(request) if request.body_exists else {}
    return reply(listed[query.get("offset", 0) :][: query.get("limit", 10)])
