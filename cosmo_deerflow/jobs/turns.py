"""What a request means in its conversation: a new job, the answer that takes one on, or its key's job again."""

import json
import secrets
from dataclasses import dataclass, replace

from cosmo_deerflow import schemas
from cosmo_deerflow.errors import BridgeError, BudgetExceeded
from cosmo_deerflow.gateway.launch import busy, thread_gone
from cosmo_deerflow.jobs.importer import Importer
from cosmo_deerflow.model import ids, questions
from cosmo_deerflow.model.jobs import MOVED_ON, Conversation, Job, Key, Run, tag_of
from cosmo_deerflow.model.requests import Caller, RunRequest
from cosmo_deerflow.model.stored import Prompt
from cosmo_deerflow.settings.runs import RunSettings
from cosmo_deerflow.store.jobs import JobStore
from cosmo_deerflow.store.texts import TextStore
from cosmo_deerflow.threads import records
from cosmo_deerflow.threads.catalog import run_options
from cosmo_deerflow.threads.conversations import Session, Thread, Threads, check_name
from cosmo_deerflow.threads.records import KeyRecord
from cosmo_deerflow.threads.runs import ListedRun, furthest


@dataclass(frozen=True, slots=True)
class Turn:
    """A conversation's next run. Its `job` is a new one, or `previous`, the conversation's latest, which goes on."""

    job: Job
    previous: Job | None
    prompt: Prompt | None  # a retry has none
    listed: list[ListedRun] | None  # the thread's runs, unless an earlier start request may be on its way
    key_record: KeyRecord | None = None  # to write over that of a request which left the key free


class KeyTaken(Exception):
    """The request's key turns out to have a job."""


class Planner:
    """Plans turns. It makes the threads that they need, and writes no job."""

    def __init__(
        self, settings: RunSettings, store: JobStore, texts: TextStore, threads: Threads, importer: Importer
    ) -> None:
        self._settings = settings
        self._store = store
        self._texts = texts
        self._threads = threads
        self._private = Threads(threads.accounts, threads.scope)  # a session's keys are private too
        self._importer = importer

    async def plan(
        self, request: RunRequest, caller: Caller, asked: tuple[Job, str | None] | None, prints: tuple[str, ...]
    ) -> Turn:
        """`asked` is the job and the run whose question a reply is for. Raises Busy while a job is under way."""
        where, is_new = (asked[0].conversation, False) if asked else await self._open(request, caller)
        job_id, claim, record, sent = ids.job_id_of(secrets.token_hex(16)), None, None, None
        if request.key is not None:
            claim, record, sent = await self._claim(caller, request.key, job_id, where, prints)
            job_id, where, is_new = record.job, where or claim.conversation, is_new if where else claim.is_new
        assert where
        listed = [] if is_new else await self._importer.sync(where)
        previous = None if is_new else await self._store.latest(where.thread_id)
        if previous and request.key is not None and (await self._store.by_key(caller, request.key))[0]:
            raise KeyTaken
        asker = await self._asker(where, previous, listed, asked)

        # In a conversation that the caller named, the prompt after a question answers it.
        asker, now, text = asker if asked or request.conversation is not None else None, self._now(), request.prompt
        schema = (await self._texts.prompt(asker)).schema if asker and asker.run.typed else None
        if asker and (question := (await self._texts.output(asker)).question):
            said = request.reply.answer if request.reply else text
            text = questions.as_text(questions.read_answer(question, said, numbered=request.reply is None))
        if request.output_schema is not None:
            schema, text = json.dumps(request.output_schema), f"{text}\n\n{schemas.instruction(request.output_schema)}"
        choice = run_options(request, self._settings, asker.run.choice if asker else None)
        if asker and not claim:
            run = replace(asker.next_run("answer"), resumes=asker.run.resumes, choice=choice)
            job = replace(asker, run=replace(run, budget=request.token_budget or run.budget))
        else:
            budget = request.token_budget or self._settings.token_budget
            if asker and asker.run.budget is not None and request.token_budget is None:  # what is left of its terms
                budget = max(asker.run.budget - asker.total_usage.total_tokens, 0)
            run = Run(tag_of(job_id, 1), 0, choice, job_id, 1, "answer" if asker else "prompt", budget=budget)
            run = replace(
                run, sender=caller.sender, anonymous=caller.anonymous, key=claim.conversation.locator if claim else None
            )
            key = (
                Key(str(request.key), prints, claim.conversation.user, claim.conversation.thread_id) if claim else None
            )
            job = Job(job_id, where, previous.position + 1 if previous else 0, "running", run, now, now, key=key)
            job = replace(
                job, one_handle=bool(key), predecessor=previous.id if previous else None, answers=bool(asker), sent=sent
            )
        if job.run.budget is not None and job.total_usage.total_tokens >= job.run.budget:
            cause = f"The job has used its token_budget of {job.run.budget}: answer with a larger one"
            raise BudgetExceeded(cause, usage=job.total_usage)
        job = replace(job, run=replace(job.run, typed=schema is not None, detached=request.detach))
        is_stale = claim and claim.metadata.get(records.KEY) != records.dump(record)
        prompt = Prompt(text, schema, () if listed else request.history)
        return Turn(job, previous, prompt, None if sent else listed, record if is_stale else None)

    async def retry(self, job: Job, request: RunRequest) -> Turn:
        """The job goes on from its thread. A run that had ended whole when the job failed is only read again."""
        listed = await self._importer.sync(job.conversation)
        if await self._store.get(job.id) != job or (
            listed and job.run.step != "prompt" and listed[0].run.job != job.id
        ):
            raise KeyTaken
        run, last = job.run, furthest(listed, job.id)
        if job.run_id and not (last and listed[0].run.job == job.id):
            raise KeyTaken  # someone has used the thread since, so the job's error stands
        is_cut = job.error and job.error.code in ("MODEL_FAILED", "RUN_FAILED", "RUN_CANCELLED")
        if job.run_id and last and (is_cut or last.info.status == "interrupted"):
            run = replace(job.next_run("resume"), resumes=0)
        budget = run.budget and max(run.budget, request.token_budget or 0)
        run = replace(run, budget=budget, retries=run.retries + 1, detached=request.detach)
        return Turn(replace(job, run=run), job, None, listed)

    def _now(self) -> float:
        return self._store.database.now()

    async def _open(self, request: RunRequest, caller: Caller) -> tuple[Conversation | None, bool]:
        """The request's conversation, and whether it is new. None if that is to be its key's thread."""
        name, threads = request.conversation, self._threads
        if isinstance(threads, Session):
            if name not in (None, threads.name):
                raise ids.unknown_conversation()
            return await self._importer.thread(await threads.current()), False
        if name is None:
            if request.key is not None:
                return None, False
            return (await threads.open(caller, ids.new_key(), is_unused=True)).conversation, True
        check_name(caller, name)
        if known := await self._importer.conversation(caller, ids.locator_of(name), search=ids.looks_issued(name)):
            return known, False
        if ids.looks_issued(name):
            raise ids.unknown_conversation()
        thread = await threads.open(caller, name)
        return (thread.conversation, True) if thread.is_new else (await self._importer.thread(thread), False)

    async def _claim(
        self, caller: Caller, key: str, job_id: str, where: Conversation | None, prints: tuple[str, ...]
    ) -> tuple[Thread, KeyRecord, float | None]:
        """Makes the key's thread, which shows whether the key is taken. Gives it, the record that it is to hold,
        and when a host with another store may have sent a start request for that record's job."""
        name, store_id = self._private.key_name(key), self._store.database.id
        ours = KeyRecord(job_id, where.locator if where else ids.locator_of(name), prints, key, store_id)
        thread = await self._private.open(caller, name, {records.KEY: records.dump(ours)})
        if thread.is_new:
            return thread, ours, None
        if await self._importer.key_thread(caller, thread):
            raise KeyTaken
        theirs = records.read(KeyRecord, thread.metadata, records.KEY)
        if not theirs or theirs.locator != ours.locator or set(theirs.fingerprints).isdisjoint(prints):
            return thread, ours, None
        is_in_doubt = theirs.store != store_id and thread.updated + self._settings.deerflow_timeout_s > self._now()
        return thread, replace(theirs, key=key), min(thread.updated, self._now()) if is_in_doubt else None

    async def _asker(
        self, where: Conversation, job: Job | None, listed: list[ListedRun], asked: tuple[Job, str | None] | None
    ) -> Job | None:
        """The conversation's latest `job`, if its question is open. Raises unless the conversation is free."""
        is_open = job and job.state == "input_required" and listed and listed[0].run.job == job.id
        error: BridgeError | None = None
        if asked and not (job and is_open and job.run_id == asked[1]):
            error = MOVED_ON.error()
        elif (job and job.is_under_way) or (listed and listed[0].info.active):
            error = busy()
        if error and not listed and not await self._threads.read(where.user, where.thread_id):
            raise thread_gone()
        if error and job and (job.is_under_way or (asked and job.run_id != asked[1])):
            error.handle = job.ids.handle
            error.then(f"Its latest run is {error.handle}" if asked else f"Its handle is {error.handle}")
        if error:
            raise error
        return job if is_open else None
