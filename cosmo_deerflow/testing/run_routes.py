"""Routes that start, stream, inspect and cancel runs."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from aiohttp import web

from .agent import Agent
from .context import RunContext
from .emitter import Emitter
from .eventlog import END, HEARTBEAT, EventLog
from .messages import text_of
from .run_request import parse_run_request
from .store import Json, Run, Store, Thread, new_id, now
from .wire import STORE, THREAD, Refusal, flag, json_body, reply, thread_of

RUN = THREAD + "/runs/{run_id}"
MAX_LISTED = 100
SSE_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
TOTALS = (
    "total_input_tokens",
    "total_output_tokens",
    "total_tokens",
    "llm_call_count",
    "lead_agent_tokens",
    "subagent_tokens",
    "middleware_tokens",
    "message_count",
)

routes = web.RouteTableDef()


def _view(run: Run, store: Store) -> Json:
    view = {
        "run_id": run.run_id,
        "thread_id": run.thread_id,
        "assistant_id": run.body.get("assistant_id"),
        "status": run.status,
        "metadata": run.metadata,
        "kwargs": {"input": run.body.get("input"), "config": run.body.get("config")},
        "multitask_strategy": run.body.get("multitask_strategy", "reject"),
        "created_at": run.created_at.isoformat(),
        "updated_at": run.updated_at.isoformat(),
        **{name: run.totals[name] for name in TOTALS},
    }
    return (
        view | {"stop_reason": None if run.status == "running" else run.stop_reason} if store.version == "2.1" else view
    )


def _run_of(request: web.Request) -> Run:
    run_id = request.match_info["run_id"]
    run = request.app[STORE].runs.get(run_id)
    if run is None or run.thread_id != request.match_info["thread_id"]:
        raise Refusal(404, f"Run {run_id} not found")
    return run


async def _make_room(thread: Thread, strategy: str) -> None:
    while thread.runs and (task := thread.runs[-1].task):
        if strategy == "reject" and thread.status == "running":
            raise Refusal(409, f"Thread {thread.thread_id} already has an active run")
        replaced = thread.runs[-1]
        replaced.cancel()
        await asyncio.wait([task])
        if strategy == "rollback":
            replaced.status = "error"
            thread.save(next(c for c in thread.checkpoints[::-1] if c.created_at <= replaced.created_at).values)


@routes.post(f"{THREAD}/runs/stream")
async def start(request: web.Request) -> web.StreamResponse:
    store = request.app[STORE]
    body = await json_body(request)
    asked = parse_run_request(body, store.version)
    thread = thread_of(request)
    messages = asked.messages()
    await _make_room(thread, asked.multitask_strategy)

    run_id = new_id()
    prompt = next((text_of(m) for m in reversed(messages) if m["type"] == "human"), "")
    run = store.runs[run_id] = Run(run_id, thread.thread_id, prompt, asked.metadata or {}, body)
    log = store.logs[run_id] = EventLog(run_id, store.buffer_events)
    thread.runs.append(run)
    thread.updated_at = now()

    def finish(task: asyncio.Task[None]) -> None:
        # A callback and not a `finally`, which a task cancelled before its first step never reaches.
        run.task = None
        run.updated_at = thread.updated_at = now()
        if run.status == "running":
            run.status = "error"
        log.end()
        task.get_loop().call_later(store.retain_s, store.logs.pop, run_id)

    context = RunContext(store, thread, run, asked, Emitter(store.version, run, asked, log))
    run.task = asyncio.create_task(Agent(context, log).play(messages))
    run.task.add_done_callback(finish)
    location = f"/api/threads/{thread.thread_id}/runs/{run_id}"
    return await _stream(request, run, {"Content-Location": location})


@routes.get(f"{RUN}/join")
@routes.get(f"{RUN}/stream")
async def join(request: web.Request) -> web.StreamResponse:
    run = _run_of(request)
    if request.app[STORE].foreign_worker:
        raise Refusal(409, f"Run {run.run_id} is not active on this worker and cannot be streamed")
    return await _stream(request, run, {})


async def _after_retention(store: Store) -> AsyncGenerator[bytes, None]:
    while store.version == "2.0":  # It has forgotten that the run ended, and waits for it forever.
        await asyncio.sleep(store.heartbeat_s)
        yield HEARTBEAT
    yield END


async def _stream(request: web.Request, run: Run, headers: dict[str, str]) -> web.StreamResponse:
    store = request.app[STORE]
    log = store.logs.get(run.run_id)
    if log is None:
        batches = _after_retention(store)
    else:
        last_id = request.headers.get("Last-Event-ID")
        batches = log.read(last_id, gaps=store.version == "2.1", heartbeat_s=store.heartbeat_s)
    response = web.StreamResponse(headers=SSE_HEADERS | headers)
    disconnected = True
    try:
        await response.prepare(request)
        async with aclosing(batches):
            async for batch in batches:
                await response.write(batch)
        disconnected = False
    except ConnectionError:
        pass  # The reader left, which is no fault of the run's.
    finally:
        if disconnected and run.body.get("on_disconnect", "cancel") == "cancel":
            run.cancel()
    return response


@routes.get(f"{THREAD}/runs")
async def list_runs(request: web.Request) -> web.Response:
    store = request.app[STORE]
    thread = store.threads.get(request.match_info["thread_id"])
    return reply([_view(run, store) for run in reversed(thread.runs[-MAX_LISTED:])] if thread else [])


@routes.get(RUN)
async def get(request: web.Request) -> web.Response:
    return reply(_view(_run_of(request), request.app[STORE]))


@routes.post(f"{RUN}/cancel")
async def cancel(request: web.Request) -> web.Response:
    run = _run_of(request)
    if run.status in ("success", "error"):
        raise Refusal(409, f"Run {run.run_id} is not cancellable (status: {run.status})")
    if request.app[STORE].foreign_worker:
        raise Refusal(409, f"Run {run.run_id} is not active on this worker and cannot be cancelled")
    run.cancel()
    if not flag(request, "wait"):
        return web.Response(status=202)
    if run.task:
        await asyncio.wait([run.task])
    return web.Response(status=204)


@routes.get(f"{RUN}/events")
async def events(request: web.Request) -> web.Response:
    run = request.app[STORE].runs.get(request.match_info["run_id"])
    recorded = run.events if run and run.thread_id == request.match_info["thread_id"] else []
    wanted = request.query.get("event_types")
    return reply([event for event in recorded if not wanted or event["event_type"] in wanted.split(",")])
