"""A run's life as a task: its start, and the records that its end leaves."""

import asyncio
from functools import partial

from . import approvals
from .agent import Agent
from .context import RunContext
from .emitter import Emitter
from .eventlog import EventLog
from .messages import text_of
from .middleware import fallback_title
from .progress import Progress
from .records import JsonDict, Run, Thread, new_id, now
from .run_request import RunRequest
from .script import Script
from .store import Store
from .wire import Refusal


async def launch(store: Store, thread: Thread, request: RunRequest, body: JsonDict, script: Script | None) -> Run:
    incoming = request.messages()
    await _make_room(thread, request.multitask_strategy)
    rejected = approvals.decide(thread, body)
    prompt = next((text_of(m) for m in reversed(incoming) if m["type"] == "human"), "")
    run = Run(new_id(), thread.thread_id, prompt, request.metadata or {}, body, user_id=thread.user_id)
    store.runs[run.run_id] = run
    thread.runs.append(run)
    thread.status, thread.updated_at = "running", now()
    log = store.logs[run.run_id] = EventLog(run.run_id, store.options.buffer_events)
    log.publish("metadata", {"run_id": run.run_id, "thread_id": run.thread_id})
    out, progress = Emitter(store.version, run, request, log), Progress(run, store.version, store.options.progress_s)
    context = RunContext(store, thread, run, request, out, progress, script, store.stall)
    store.stall = None
    run.task = asyncio.create_task(_play(context, log, incoming, rejected))
    # A callback and not a `finally`, which a task cancelled before its first step never reaches.
    run.task.add_done_callback(partial(_finish, context, log))
    return run


async def _make_room(thread: Thread, strategy: str) -> None:
    while thread.runs and (task := thread.runs[-1].task):
        replaced = thread.runs[-1]
        if strategy == "reject" and replaced.status == "running":
            raise Refusal(409, f"Thread {thread.thread_id} already has an active run")
        replaced.cancel()
        await asyncio.wait([task])
        if strategy == "rollback":
            replaced.status = "error"
            thread.save(next(c for c in thread.checkpoints[::-1] if c.created_at <= replaced.created_at).values)


async def _play(context: RunContext, log: EventLog, incoming: list[JsonDict], rejected: set[str] | None) -> None:
    if context.stall == "start":
        await asyncio.Future()
    await context.store.mcp.refresh()
    await Agent(context, log).play(incoming, rejected)


def _finish(context: RunContext, log: EventLog, task: asyncio.Task[None]) -> None:
    store, thread, run = context.store, context.thread, context.run
    context.progress.save()
    log.end()
    if run.task is None:  # The Gateway crashed, and writes nothing more.
        return
    run.task = None
    if run.status == "running":
        run.status = "error"
    status = "interrupted" if run.status == "waiting_for_input" else run.status
    thread.status, thread.updated_at = "idle" if status == "success" else status, now()
    if run.status == "interrupted":
        if store.version == "2.1" and thread.messages and not thread.values.get("title"):
            thread.apply({"title": fallback_title(run.prompt)})
        elif thread.next_node:
            thread.failed_checkpoint_id = thread.checkpoints[-1].checkpoint_id
    thread.title = thread.values.get("title")
    task.get_loop().call_later(store.options.retain_s, store.logs.pop, run.run_id, None)
