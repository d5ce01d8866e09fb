"""Routes for threads, their state and their history."""

import re

from aiohttp import web
from pydantic import BaseModel, Field, field_validator

from .store import Checkpoint, Json, Thread, new_id, now
from .wire import STORE, THREAD, Refusal, check_thread_id, json_body, parse, reply, thread_of

routes = web.RouteTableDef()


class Patch(BaseModel):
    metadata: Json = Field(default_factory=dict)


class Create(Patch):
    thread_id: str | None = None


class Search(BaseModel):
    metadata: Json = Field(default_factory=dict)
    status: str | None = None
    limit: int = Field(100, ge=1, le=1000)
    offset: int = Field(0, ge=0)

    @field_validator("metadata")
    @classmethod
    def _only_plain_filters(cls, metadata: Json) -> Json:
        for key, value in metadata.items():
            if not re.fullmatch(r"[A-Za-z0-9_-]+", key) or isinstance(value, dict | list):
                raise ValueError(f"Invalid metadata filter entries: {key!r}")
        return metadata


class History(BaseModel):
    limit: int = Field(10, ge=1, le=100)
    before: str | None = None


def _view(thread: Thread, values: Json) -> Json:
    return {
        "thread_id": thread.thread_id,
        "status": thread.status,
        "created_at": thread.created_at.isoformat(),
        "updated_at": thread.updated_at.isoformat(),
        "metadata": thread.metadata,
        "values": values,
        "interrupts": {},
    }


def _checkpoint_view(checkpoint: Checkpoint, values: Json) -> Json:
    return {
        "checkpoint_id": checkpoint.checkpoint_id,
        "parent_checkpoint_id": checkpoint.parent_id,
        "metadata": {"source": "loop" if checkpoint.parent_id else "input"},
        "values": values,
        "created_at": checkpoint.created_at.isoformat(),
        "next": [],
    }


def _pick(values: Json, *keys: str) -> Json:
    return {key: values[key] for key in keys if values.get(key)}


@routes.post("/api/threads")
async def create(request: web.Request) -> web.Response:
    store = request.app[STORE]
    body = parse(Create, await json_body(request))
    if store.version == "2.1" and body.thread_id is not None:
        check_thread_id(body.thread_id, "body")
    thread_id = body.thread_id or new_id()
    return reply(_view(store.threads.get(thread_id) or store.create_thread(thread_id, body.metadata), {}))


@routes.post("/api/threads/search")
async def search(request: web.Request) -> web.Response:
    query = parse(Search, await json_body(request))
    wanted = query.metadata.items()
    found = [
        thread
        for thread in request.app[STORE].threads.values()
        if wanted <= thread.metadata.items() and (not query.status or thread.status == query.status)
    ]
    found.sort(key=lambda thread: thread.updated_at, reverse=True)
    page = found[query.offset : query.offset + query.limit]
    return reply([_view(thread, _pick(thread.values, "title")) for thread in page])


@routes.get(THREAD)
async def get(request: web.Request) -> web.Response:
    thread = thread_of(request)
    # DeerFlow derives this status from the checkpoint, so only a search shows a run in progress.
    return reply(_view(thread, thread.values) | {"status": "idle"})


@routes.patch(THREAD)
async def patch(request: web.Request) -> web.Response:
    body = parse(Patch, await json_body(request))
    thread = thread_of(request)
    thread.metadata.update(body.metadata)
    thread.updated_at = now()
    return reply(_view(thread, {}))


@routes.delete(THREAD)
async def delete(request: web.Request) -> web.Response:
    store, thread = request.app[STORE], thread_of(request)
    if store.version == "2.1" and thread.status == "running":
        raise Refusal(409, "Thread has work in flight. Delete it after the work finishes.")
    del store.threads[thread.thread_id]
    return reply({"success": True, "message": f"Deleted local thread data for {thread.thread_id}"})


@routes.get(f"{THREAD}/state")
async def state(request: web.Request) -> web.Response:
    latest = thread_of(request).checkpoints[-1]
    checkpoint = {"id": latest.checkpoint_id, "ts": latest.created_at.isoformat()}
    return reply(_checkpoint_view(latest, latest.values) | {"checkpoint": checkpoint, "tasks": []})


@routes.post(f"{THREAD}/history")
async def history(request: web.Request) -> web.Response:
    query = parse(History, await json_body(request))
    thread = request.app[STORE].threads.get(request.match_info["thread_id"])
    checkpoints = thread.checkpoints if thread else []
    if query.before:  # Despite its name, `before` selects that very checkpoint and no other.
        checkpoints = [c for c in checkpoints if c.checkpoint_id == query.before]
    entries: list[Json] = []
    for checkpoint in reversed(checkpoints[-query.limit :]):
        keys = ("title", "thread_data") if entries else ("title", "thread_data", "messages")
        entries.append(_checkpoint_view(checkpoint, _pick(checkpoint.values, *keys)))
    return reply(entries)
