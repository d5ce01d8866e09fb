"""The job that a handle, a key or an id stands for."""

import hashlib
import json
from dataclasses import asdict, dataclass

from cosmo_deerflow.errors import BadInput, NotFound
from cosmo_deerflow.jobs.scope import Scope
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.ids import Handle
from cosmo_deerflow.model.requests import Caller, JobRef, RunRequest
from cosmo_deerflow.runs import records
from cosmo_deerflow.runs import run as runs
from cosmo_deerflow.runs.catalog import run_options
from cosmo_deerflow.runs.conversations import Conversations
from cosmo_deerflow.runs.records import JobRecord, KeyRecord
from cosmo_deerflow.runs.run import Run
from cosmo_deerflow.runs.store import Conversation


@dataclass(frozen=True, slots=True)
class FoundJob:
    """A job, with the `run` that its handle names, if it names one."""

    conversation: Conversation
    job: JobRecord | None
    run: Run | None = None


@dataclass(frozen=True, slots=True)
class KeyThread:
    """The thread that a key leads to. It is the job's conversation too, unless the request names another."""

    conversation: Conversation
    record: KeyRecord | None = None
    found: FoundJob | None = None


async def find_job(scope: Scope, caller: Caller, ref: JobRef) -> FoundJob:
    if ref.key is not None:
        usable = ids.is_uuid(ref.key) or not caller.anonymous
        if not (usable and (found := (await read_key(scope, caller, ref.key)).found)):
            raise NotFound("No such job: no run has that handle or key here, or its thread was deleted")
        return found
    handle = Handle.read(ref.handle)
    if conversation := await scope.conversations.find(caller, handle.locator):
        if ids.is_job_id(handle.target):
            if job := records.job(conversation.metadata, handle.target):
                return FoundJob(conversation, job)
        elif (run := await runs.get_run(conversation, handle.target)) and run.record.tag:
            return FoundJob(conversation, records.job(conversation.metadata, run.record.job), run)
    raise ids.unknown_handle()


async def find_by_id(scope: Scope, job_id: str) -> FoundJob | None:
    """Any caller's job, if it is its conversation's latest: only that one can be stopped."""
    for entry in await scope.store.index({records.LATEST: job_id}, 1):
        if conversation := await scope.store.read(entry.user, entry.thread_id):
            return FoundJob(conversation, records.job(conversation.metadata, job_id))
    return None


async def current_run(conversation: Conversation, job: JobRecord) -> Run | None:
    """The job's latest run. None while the job waits for its next one."""
    if job.state not in ("queued", "running"):
        return await runs.get_run(conversation, job.counted) if job.counted else None
    run = next((run for run in await runs.list_runs(conversation) if run.record.job == job.id), None)
    return run if run and run.id != job.counted else None


def check_key(caller: Caller, key: str) -> None:
    if caller.anonymous and not ids.is_uuid(key):
        raise BadInput("The key of an unsigned request must be a random UUID, since whoever knows it has the job")


def key_conversation(scope: Scope, key: str) -> str:
    return "c1_" + ids.digest("key", scope.name, key.lower() if ids.is_uuid(key) else key)


async def read_key(scope: Scope, caller: Caller, key: str) -> KeyThread:
    private, name = Conversations(scope.store), key_conversation(scope, key)
    if not (thread := await private.find(caller, ids.locator_of(name))):
        return KeyThread(private.draft(caller, name))
    if not (record := records.read(KeyRecord, thread.metadata, records.KEY)):
        return KeyThread(thread)
    is_here = record.locator == thread.record.locator
    conversation = thread if is_here else await scope.conversations.find(caller, record.locator)
    job = conversation and records.job(conversation.metadata, record.job)
    # A host may have died between storing the job and starting it.
    if conversation and job and (job.state != "running" or job.counted or await current_run(conversation, job)):
        return KeyThread(thread, record, FoundJob(conversation, job))
    return KeyThread(thread, record)


async def fingerprints(scope: Scope, request: RunRequest) -> list[str]:
    """Two requests are the same if they share one of these.

    An object counts by its content, which may have been uploaded again, and by its name, since it is deleted
    once it is used. A default counts as chosen, and as left out, since it may have changed.
    """
    attached = [(file.filename, hashlib.sha256(file.data).hexdigest()) for file in request.attachments]
    variants = [[*attached, *((stored.filename, stored.object) for stored in request.objects)]]
    if request.objects and (bucket := scope.runtime.bucket):
        variants.append(
            [*attached, *[(it.filename, await bucket.digest(it.object) or it.object) for it in request.objects]]
        )
    asked = [request.prompt, list(map(asdict, request.history)), request.conversation, request.output_schema]
    same = ids.digest(json.dumps(asked, sort_keys=True))
    choices = [
        [request.mode, request.model, request.assistant],
        list(asdict(run_options(request, scope.settings)).values()),
    ]
    return sorted({ids.digest(same, json.dumps([sorted(files), chosen])) for files in variants for chosen in choices})
