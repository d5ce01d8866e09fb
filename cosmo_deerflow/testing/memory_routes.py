"""Routes for the caller's long-term memory."""

from aiohttp import web
from pydantic import BaseModel, Field

from .memory import Memory
from .records import now
from .wire import STORE, USER, Refusal, json_body, parse, reply

routes = web.RouteTableDef()


class NewFact(BaseModel):
    """The body of a request to add a fact."""

    content: str = Field(min_length=1)
    category: str = "context"
    confidence: float = Field(0.5, ge=0, le=1)


def _memory_of(request: web.Request) -> Memory:
    return request.app[STORE].memories.by_user[USER.get().acts_for]


def _view(request: web.Request) -> web.Response:
    memory, time = _memory_of(request), now().isoformat()
    blank = {"summary": "", "updatedAt": ""}
    work = {"summary": memory.summary, "updatedAt": time} if memory.summary else blank
    document = {
        "version": "1.0",
        "lastUpdated": time,
        "user": {"workContext": work, "personalContext": blank, "topOfMind": blank},
        "history": dict.fromkeys(("recentMonths", "earlierContext", "longTermBackground"), blank),
        "facts": memory.facts,
    }
    return reply(document | {"version": "2.0", "revision": 0} if request.app[STORE].version == "2.1" else document)


@routes.get("/api/memory")
async def get(request: web.Request) -> web.Response:
    return _view(request)


@routes.delete("/api/memory")
async def clear(request: web.Request) -> web.Response:
    request.app[STORE].memories.by_user[USER.get().acts_for] = Memory()
    return _view(request)


@routes.post("/api/memory/facts")
async def add_fact(request: web.Request) -> web.Response:
    fact = parse(NewFact, await json_body(request))
    _memory_of(request).add(fact.content, fact.category, fact.confidence, "manual")
    return _view(request)


@routes.delete("/api/memory/facts/{fact_id}")
async def delete_fact(request: web.Request) -> web.Response:
    memory, fact_id = _memory_of(request), request.match_info["fact_id"]
    if all(fact["id"] != fact_id for fact in memory.facts):
        raise Refusal(404, f"Memory fact {fact_id!r} not found.")
    memory.facts = [fact for fact in memory.facts if fact["id"] != fact_id]
    return _view(request)


@routes.get("/api/memory/config")
async def config(request: web.Request) -> web.Response:
    options = request.app[STORE].options
    switches = {"enabled": options.memory, "injection_enabled": options.memory_injection}
    backend = {
        "debounce_seconds": options.memory_debounce_s,
        "max_facts": 100,
        "fact_confidence_threshold": 0.7,
        "max_injection_tokens": 2000,
        "token_counting": "char",
    }
    if options.version == "2.0":
        return reply({**switches, **backend, "storage_path": "memory.json"})
    manager = {"manager_class": "deermem", "backend_config": backend, "shutdown_flush_timeout_seconds": 30.0}
    return reply({**switches, **manager, "mode": options.memory_mode})
