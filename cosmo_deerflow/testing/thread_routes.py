"""Routes for threads, their state and their history."""

import re

from aiohttp import web
from pydantic import BaseModel, Field, field_validator

from .records import Checkpoint, JsonDict, Thread, has_nul, new_id, now
from .wire import STORE, THREAD, USER, Refusal, check_thread_id, json_body, parse, reply, thread_of

RESERVED_KEYS = ("owner_id", "user_id")

routes = web.RouteTableDef()


class Patch(BaseModel):
    """The body of a request to merge keys into a thread's metadata. A null is stored, and removes nothing."""

    metadata: JsonDict = Field(default_factory=dict)

    @field_validator("metadata")
    @classmethod
    def _without_reserved_keys(cls, metadata: JsonDict) -> JsonDict:
        return {key: value for key, value in metadata.items() if key not in RESERVED_KEYS}


class Create(Patch):
    """The body of a request to create a thread."""

    thread_id: str | None = None


class Search(BaseModel):
    """The body of a thread search."""

    metadata: JsonDict = Field(default_factory=dict)
    status: str | None = None
    limit: int = Field(100, ge=1, le=1000)
    offset: int = Field(0, ge=0)

    @field_validator("metadata")
    @classmethod
    def _only_plain_filters(cls, metadata: JsonDict) -> JsonDict:
        for key, value in metadata.items():
            if not re.fullmatch(r"[A-Za-z0-9_-]+", key) or isinstance(value, dict | list):
                raise ValueError(f"Invalid metadata filter entries: {key!r}")
        return metadata


class History(BaseModel):
    """The body of a request for a thread's checkpoints."""

    limit: int = Field(10, ge=1, le=100)
    before: str | None = None


def _view(thread: Thread, values: JsonDict) -> JsonDict:
    return {
        "thread_id": thread.thread_id,
        "status": thread.status,
        "created_at": thread.created_at.isoformat(),
        "updated_at": thread.updated_at.isoformat(),
        "metadata": thread.metadata,
        "values": values,
        "interrupts": {},
    }


def _checkpoint_view(checkpoint: Checkpoint, values: JsonDict) -> JsonDict:
    return {
        "checkpoint_id": checkpoint.checkpoint_id,
        "parent_checkpoint_id": checkpoint.parent_id,
        "metadata": {"source": "loop" if checkpoint.parent_id else "input"},
        "values": values,
        "created_at": checkpoint.created_at.isoformat(),
        "next": [],
    }


def _pick(values: JsonDict, *keys: str) -> JsonDict:
    return {key: values[key] for key in keys if values.get(key)}


@routes.post("/api/threads")
async def create(request: web.Request) -> web.Response:
    store = request.app[STORE]
    body = parse(Create, await json_body(request))
    if store.version == "2.1" and body.thread_id is not None:
        check_thread_id(body.thread_id, "body")
    thread_id = body.thread_id or new_id()
    user = USER.get()
    thread = store.threads.get(thread_id) or store.create_thread(thread_id, user.acts_for, body.metadata)
    if thread.user_id != user.acts_for:
        if not user.owner:
            raise Refusal(500, "Failed to create thread")
        store.hand_over(thread, user.owner)
    return reply(_view(thread, {}))


def _matches(metadata: JsonDict, wanted: JsonDict) -> bool:
    return wanted.items() <= metadata.items() and all(
        isinstance(value, bool) == isinstance(metadata[key], bool) for key, value in wanted.items()
    )


@routes.post("/api/threads/search")
async def search(request: web.Request) -> web.Response:
    store, user_id = request.app[STORE], USER.get().user_id
    query = parse(Search, await json_body(request))
    own = [thread for thread in store.threads.values() if thread.user_id == user_id]
    if store.options.database == "postgres" and has_nul([query.metadata, *(thread.metadata for thread in own)]):
        raise web.HTTPInternalServerError(text="Internal Server Error")
    if store.options.database == "memory" and query.metadata:
        return reply([])
    found = [t for t in own if _matches(t.metadata, query.metadata) and (not query.status or t.status == query.status)]
    pins = store.version == "2.1"
    found.sort(key=lambda t: (pins and t.metadata.get("deerflow_pinned") is True, t.updated_at), reverse=True)
    page = found[query.offset : query.offset + query.limit]
    return reply([_view(thread, {"title": thread.title} if thread.title else {}) for thread in page])


def _next_nodes(request: web.Request, thread: Thread) -> list[str]:
    return [thread.next_node] if thread.next_node and request.app[STORE].version == "2.1" else []


@routes.get(THREAD)
async def get(request: web.Request) -> web.Response:
    thread = thread_of(request)
    # DeerFlow derives this status from the checkpoint, so only a search shows a run in progress.
    was_cancelled = thread.failed_checkpoint_id == thread.checkpoints[-1].checkpoint_id
    status = "error" if was_cancelled else "interrupted" if _next_nodes(request, thread) else "idle"
    view = _view(thread, thread.values) | {"status": status}
    # For an owner, 2.0 finds only the latest checkpoint's metadata, which is the thread's until it has run.
    return reply(view | {"metadata": {}} if thread.runs and thread.user_id != USER.get().user_id else view)


@routes.patch(THREAD)
async def patch(request: web.Request) -> web.Response:
    body = parse(Patch, await json_body(request))
    thread = thread_of(request)
    if thread.user_id != USER.get().user_id:
        raise Refusal(404, f"Thread {thread.thread_id} not found")
    thread.metadata.update(body.metadata)
    thread.updated_at = now()
    return reply(_view(thread, {}))


@routes.delete(THREAD)
async def delete(request: web.Request) -> web.Response:
    store, thread, user_id = request.app[STORE], thread_of(request), USER.get().user_id
    if store.version == "2.1" and thread.status == "running":
        raise Refusal(409, "Thread has work in flight. Delete it after the work finishes.")
    store.files.pop((user_id, thread.thread_id), None)
    if thread.user_id == user_id:
        del store.threads[thread.thread_id]
    else:  # For an owner, 2.0 deletes the history and leaves the thread and its files.
        thread.checkpoints.clear()
        thread.save({})
    return reply({"success": True, "message": f"Deleted local thread data for {thread.thread_id}"})


@routes.get(f"{THREAD}/state")
async def state(request: web.Request) -> web.Response:
    thread = thread_of(request)
    latest, nodes = thread.checkpoints[-1], _next_nodes(request, thread)
    checkpoint = {"id": latest.checkpoint_id, "ts": latest.created_at.isoformat()}
    tasks = [{"id": latest.checkpoint_id, "name": node} for node in nodes]
    values = latest.values | ({"messages": thread.messages + thread.pending} if thread.pending else {})
    return reply(_checkpoint_view(latest, values) | {"checkpoint": checkpoint, "next": nodes, "tasks": tasks})


@routes.post(f"{THREAD}/history")
async def history(request: web.Request) -> web.Response:
    query = parse(History, await json_body(request))
    thread = request.app[STORE].threads.get(request.match_info["thread_id"])
    checkpoints = thread.checkpoints if thread else []
    if query.before:  # Despite its name, `before` selects that very checkpoint and no other.
        checkpoints = [c for c in checkpoints if c.checkpoint_id == query.before]
    entries: list[JsonDict] = []
    for checkpoint in reversed(checkpoints[-query.limit :]):
        keys = ("title", "thread_data") if entries else ("title", "thread_data", "messages")
        entries.append(_checkpoint_view(checkpoint, _pick(checkpoint.values, *keys)))
    return reply(entries)
