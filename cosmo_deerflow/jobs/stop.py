"""Stops a job wherever it stands, from any replica."""

import time

from cosmo_deerflow.errors import RunCancelled
from cosmo_deerflow.gateway.launch import cancel_run
from cosmo_deerflow.jobs import lookup
from cosmo_deerflow.jobs.lookup import FoundJob, current_run
from cosmo_deerflow.jobs.queue import JobQueue
from cosmo_deerflow.jobs.scope import Scope
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.requests import Caller, JobRef
from cosmo_deerflow.model.results import Stopped
from cosmo_deerflow.runs import claims, records
from cosmo_deerflow.runs.records import JobRecord
from cosmo_deerflow.runs.run import Run
from cosmo_deerflow.runs.store import Conversation


async def stop_job(scope: Scope, queue: JobQueue | None, caller: Caller, ref: JobRef) -> Stopped:
    found, is_own = await _find(scope, caller, ref)
    conversation, job, run = found.conversation, found.job, found.run
    if job is None:
        assert run
        run = await _cancel(conversation, run)
        return Stopped(conversation.ids(None, run.id), run.info.status == "interrupted", run.spent)
    stopped = False
    if is_own:
        job = records.last_successor(conversation.metadata, job)
    if job.state in ("queued", "running", "input_required"):
        # The claim keeps the job from starting its next run meanwhile.
        async with scope.claim(conversation.record.locator):
            await scope.store.refresh(conversation)
            job, run = await _standing(scope, conversation, job)
            if run:
                await scope.store.write(conversation, {records.STOPPED: run.id})
                run = await _cancel(conversation, run)
                stopped = run.info.status == "interrupted"
            elif job.state in ("queued", "running", "input_required"):
                await _end(scope, queue, conversation, job)
        if run:
            job = await scope.states.settled(conversation, job)
            if job.state == "input_required":  # it asked just then
                await _end(scope, queue, conversation, job)
    if scope.session and job.counted:
        scope.session.lock.drop(job.counted)
    usage = max([job.total_usage, *([run.spent] if run else [])], key=lambda usage: usage.total_tokens)
    run_id = run.id if run and job.state == "running" else job.run_id
    return Stopped(conversation.ids(job, run_id) if is_own else None, stopped or job.state == "cancelled", usage)


async def _find(scope: Scope, caller: Caller, ref: JobRef) -> tuple[FoundJob, bool]:
    """The job, and whether the caller may have its handle. An id is no secret, so it takes a name to use one."""
    if not (ref.handle and ids.is_job_id(ref.handle)):
        return await lookup.find_job(scope, caller, ref), True
    found, named = (
        None if caller.anonymous else await lookup.find_by_id(scope, ref.handle),
        scope.runtime.accounts.named(caller.sender),
    )
    if found and found.job:
        is_own = (found.job.sender, found.job.anonymous) == (caller.sender, False)
        if is_own or (named and named.operator):
            return found, is_own
    raise ids.unknown_handle()


async def _standing(scope: Scope, conversation: Conversation, job: JobRecord) -> tuple[JobRecord, Run | None]:
    """The job, and its run if it is going. A new conversation's first run starts with no claim, so it is awaited."""
    async for job in scope.states.watch(conversation, job.id):  # noqa: B020
        run = await current_run(conversation, job) if job.state in ("queued", "running") else None
        if run or job.state != "running" or time.time() > job.updated + claims.TTL_S:
            break
    return job, run


async def _cancel(conversation: Conversation, run: Run) -> Run:
    info = await cancel_run(conversation.gateway, conversation.thread_id, run.id) if run.info.active else None
    return Run(info, run.record) if info else run


async def _end(scope: Scope, queue: JobQueue | None, conversation: Conversation, job: JobRecord) -> None:
    was_queued = job.state == "queued"
    await scope.states.change(conversation, job, RunCancelled("The job was stopped before it finished"))
    if queue and was_queued:
        await queue.remove(job.id)
