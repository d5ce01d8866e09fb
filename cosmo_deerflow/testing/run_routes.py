"""Routes that start, stream, inspect and cancel runs."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing

from aiohttp import web

from .eventlog import END, HEARTBEAT
from .launch import launch
from .records import MODELS, JsonDict, Run
from .run_request import parse_run_request
from .store import Store
from .wire import STORE, THREAD, USER, Refusal, flag, json_body, reply, thread_of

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


def _view(run: Run, store: Store) -> JsonDict:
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


@routes.post(f"{THREAD}/runs/stream")
async def start(request: web.Request) -> web.StreamResponse:
    store = request.app[STORE]
    body = await json_body(request)
    asked = parse_run_request(body, store.version)
    thread = thread_of(request)
    if (owner := USER.get().owner) and thread.user_id != owner:  # On 2.0 an owner can reach `default`'s threads.
        store.hand_over(thread, owner)
    run = await launch(store, thread, asked, body, store.options.script)
    return await _stream(request, run, {"Content-Location": f"/api/threads/{run.thread_id}/runs/{run.run_id}"})


@routes.get(f"{RUN}/join")
@routes.get(f"{RUN}/stream")
async def join(request: web.Request) -> web.StreamResponse:
    run = _run_of(request)
    if run.outlived_worker or request.app[STORE].options.foreign_worker:
        raise Refusal(409, f"Run {run.run_id} is not active on this worker and cannot be streamed")
    return await _stream(request, run, {})


async def _after_retention(store: Store) -> AsyncGenerator[bytes, None]:
    while store.version == "2.0":  # It has forgotten that the run ended, and waits for it forever.
        await asyncio.sleep(store.options.heartbeat_s)
        yield HEARTBEAT
    yield END


async def _stream(request: web.Request, run: Run, headers: dict[str, str]) -> web.StreamResponse:
    store = request.app[STORE]
    log = store.logs.get(run.run_id)
    if log is None:
        batches = _after_retention(store)
    else:
        last_id = request.headers.get("Last-Event-ID")
        batches = log.read(last_id, gaps=store.version == "2.1", heartbeat_s=store.options.heartbeat_s)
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
    runs = store.runs_by_thread.get(request.match_info["thread_id"], [])
    return reply([_view(run, store) for run in reversed(runs[-MAX_LISTED:])])


@routes.get(f"{THREAD}/token-usage")
async def token_usage(request: web.Request) -> web.Response:
    """Interrupted runs are left out, whatever they cost."""
    thread_id = request.match_info["thread_id"]
    counted = ("success", "error", "running") if flag(request, "include_active") else ("success", "error")
    runs = [run for run in request.app[STORE].runs_by_thread.get(thread_id, []) if run.status in counted]
    totals = sum((run.totals for run in runs), Counter[str]())
    usage = {
        "thread_id": thread_id,
        **{name: totals[name] for name in ("total_tokens", "total_input_tokens", "total_output_tokens")},
        "total_runs": len(runs),
        "by_model": {MODELS[0]: {"tokens": totals["total_tokens"], "runs": len(runs)}} if runs else {},
        "by_caller": {caller: totals[f"{caller}_tokens"] for caller in ("lead_agent", "subagent", "middleware")},
    }
    return reply(usage)


@routes.get(RUN)
async def get(request: web.Request) -> web.Response:
    return reply(_view(_run_of(request), request.app[STORE]))


@routes.post(f"{RUN}/cancel")
async def cancel(request: web.Request) -> web.Response:
    run = _run_of(request)
    if run.status in ("success", "error", "waiting_for_input") or run.outlived_worker:
        raise Refusal(409, f"Run {run.run_id} is not cancellable (status: {run.status})")
    if request.app[STORE].options.foreign_worker:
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
