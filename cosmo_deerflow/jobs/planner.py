"""What a request means in its conversation: a new job, the answer that takes one on, or its key's job again."""

import asyncio
import json
import secrets
from dataclasses import dataclass

from msgspec.structs import replace

from cosmo_deerflow import schemas
from cosmo_deerflow.errors import BridgeError, BudgetExceeded, Busy
from cosmo_deerflow.gateway.launch import AWAITS_APPROVAL, HOW_TO_APPROVE, LOOK_EVERY_S, busy, thread_gone
from cosmo_deerflow.jobs.importer import Importer
from cosmo_deerflow.jobs.lookup import Asked, Fingerprints, Lookup
from cosmo_deerflow.model import ids, questions
from cosmo_deerflow.model.jobs import MOVED_ON, Conversation, Job, Key, Run, new_job, tag_of
from cosmo_deerflow.model.requests import Caller, RunRequest
from cosmo_deerflow.model.stored import Prompt
from cosmo_deerflow.settings.runs import RunSettings
from cosmo_deerflow.store.jobs import JobStore
from cosmo_deerflow.store.texts import TextStore
from cosmo_deerflow.threads import records
from cosmo_deerflow.threads.catalog import run_options
from cosmo_deerflow.threads.conversations import Session, Thread, Threads, checked_name, locate
from cosmo_deerflow.threads.records import KeyRecord
from cosmo_deerflow.threads.runs import ListedRun, furthest


@dataclass(frozen=True, slots=True)
class NextRun:
    """A conversation's next run. Its `job` is a new one, or `previous`, the conversation's latest, which goes on."""

    job: Job
    previous: Job | None
    prompt: Prompt | None  # a retry has none
    listed: list[ListedRun] | None  # the thread's runs, unless it may have had more since
    key_record: KeyRecord | None = None  # to write over that of a request which left the key free


class KeyTaken(Exception):
    """The request's key turns out to have a job."""


@dataclass
class Planner:
    """Plans the run that a request asks for. It makes the threads which that needs, and writes no job."""

    settings: RunSettings
    store: JobStore
    texts: TextStore
    threads: Threads
    importer: Importer
    lookup: Lookup

    async def plan(self, request: RunRequest, caller: Caller, asked: Asked | None, prints: Fingerprints) -> NextRun:
        """`prints` are a keyed request's fingerprints. Raises Busy while the conversation has a job under way."""
        where, is_new = (asked.job.conversation, False) if asked else await self._open(request, caller)
        job_id, key, stale_record = ids.job_id_of(secrets.token_hex(16)), None, None
        if request.key is not None:
            thread, record = await self._claim(caller, request.key, job_id, where, prints.wholes)
            where, is_new = (where, is_new) if where else (thread.conversation, thread.is_new)
            job_id, key = record.job, Key(request.key, prints.wholes, thread.conversation, prints.parts)
            stale_record = None if records.read(KeyRecord, thread.metadata, records.KEY) == record else record
        assert where
        listed = [] if is_new else await self.importer.sync(where)
        previous = None if is_new else await self.store.latest(where.thread_id)
        if previous and key and (await self.store.by_key(caller, key.text))[0]:
            raise KeyTaken
        asker = await self._asker(where, previous, listed, asked)
        if not asked and request.conversation is None:  # only in one that the caller named does a prompt answer
            asker = None
        evidence = request.evidence or (asker.run.evidence if asker else None)
        prompt = await self._prompt(request, asker, with_evidence=bool(evidence))
        choice = run_options(request, self.settings, asker.run.choice if asker else None)
        if asker and not key:
            job, run, budget = asker, asker.next_run("answer"), request.token_budget or asker.run.budget
        else:
            run = Run(tag_of(job_id, 1), 0, choice, job_id, 1, "answer" if asker else "prompt")
            run = replace(
                run, sender=caller.sender, anonymous=caller.anonymous, key=key.thread.locator if key else None
            )
            job, budget = new_job(run, where, previous, key, self.store.now()), self._budget(request, asker)
            if key and isinstance(self.threads, Session):
                job = replace(job, locator=key.thread.locator)
        if budget is not None and job.total_usage.total_tokens >= budget:
            cause = f"The job has used its token_budget of {budget}: answer with a larger one"
            raise BudgetExceeded(cause, usage=job.total_usage)
        run = replace(run, choice=choice, budget=budget, typed=prompt.schema is not None, detached=request.detach)
        run = replace(run, evidence=evidence, wrap_up=request.wrap_up or bool(asker and asker.run.wrap_up))
        return NextRun(replace(job, run=run), previous, prompt, listed, stale_record)

    async def _prompt(self, request: RunRequest, asker: Job | None, *, with_evidence: bool) -> Prompt:
        text, schema = request.prompt, (await self.texts.prompt(asker)).schema if asker and asker.run.typed else None
        if asker and (question := (await self.texts.output(asker)).question):
            said = request.reply.answer if request.reply else text
            text = questions.as_text(questions.read_answer(question, said, numbered=request.reply is None))
        if request.output_schema is not None:
            schema = json.dumps(request.output_schema)
            text += f"\n\n{schemas.instruction(request.output_schema, with_evidence=with_evidence)}"
        return Prompt(text, schema, request.history)

    def _budget(self, request: RunRequest, asker: Job | None) -> int | None:
        """A new job that answers another's question is held to what is left of that one's."""
        if asker and asker.run.budget is not None and request.token_budget is None:
            return max(asker.run.budget - asker.total_usage.total_tokens, 0)
        return request.token_budget or self.settings.token_budget

    async def retry(self, job: Job, request: RunRequest) -> NextRun:
        """The job goes on from its thread. A run that had ended whole when the job failed is only read again."""
        listed = await self.importer.sync(job.conversation)
        run, last = job.run, furthest(listed, job.id)
        if (job.run_id or run.step != "prompt") and not (listed and listed[0].run.job in (job.id, job.predecessor)):
            raise KeyTaken  # someone has used the thread since, so the job's error stands
        is_cut = job.error and job.error.code in ("MODEL_FAILED", "RUN_FAILED", "RUN_CANCELLED")
        if job.run_id and last and (is_cut or last.info.status == "interrupted"):
            run = replace(job.next_run("resume"), resumes=0)
        budget = run.budget and max(run.budget, request.token_budget or 0)
        run = replace(run, budget=budget, retries=run.retries + 1, detached=request.detach)
        run = replace(run, wrap_up=request.wrap_up or run.wrap_up)
        return NextRun(replace(job, run=run), job, None, listed)

    async def _open(self, request: RunRequest, caller: Caller) -> tuple[Conversation | None, bool]:
        """The request's conversation, and whether it is new. None if that is to be its key's thread."""
        name, threads = request.conversation, self.threads
        if name and ids.is_handle(name):
            where = await self.lookup.conversation(caller, name, request.user)
            if not isinstance(threads, Session):
                return where, False
            name = None
        if isinstance(threads, Session):
            if name not in (None, threads.name):
                raise ids.unknown_conversation()
            return await self.importer.thread(await threads.current()), False
        if name is None and request.key is None:
            fresh = ids.new_key() + ids.tag_of_user(request.user)
            return (await threads.open(caller, fresh, is_unused=True)).conversation, True
        if name is None:
            if not (name := threads.apart_from_key(caller, str(request.key), request.user)):
                return None, False
        else:
            name = checked_name(caller, name)
            locator, is_issued = locate(name, request.user), ids.looks_issued(name)
            if known := await self.importer.conversation(caller, locator, search=is_issued):
                return known, False
            if is_issued:
                raise ids.unknown_conversation()
        thread = await threads.open(caller, name, is_unused=request.conversation is None, task_user=request.user)
        return (thread.conversation, True) if thread.is_new else (await self.importer.thread(thread), False)

    async def _claim(
        self, caller: Caller, key: str, job_id: str, where: Conversation | None, prints: tuple[str, ...]
    ) -> tuple[Thread, KeyRecord]:
        """Makes the key's thread, which shows whether the key is taken. Gives it, and the record that it is to hold."""
        name, store_id = self.threads.private.key_name(key), self.store.database.id
        ours = KeyRecord(job_id, where.locator if where else ids.locator_of(name), prints, key, store_id)
        thread = await self.threads.private.open(caller, name, {records.KEY: records.dump(ours)})
        if thread.is_new or not (theirs := records.read(KeyRecord, thread.metadata, records.KEY)):
            return thread, ours
        # A host with another store may have a start request on its way, which no row here tells of.
        doubt_ends = min(thread.updated, self.store.now()) + self.settings.deerflow_timeout_s
        while not await self.importer.key_thread(caller, thread):
            if theirs.store == store_id or self.store.now() > doubt_ends:
                is_same = theirs.locator == ours.locator and not set(theirs.fingerprints).isdisjoint(prints)
                return thread, replace(theirs, key=key) if is_same else ours
            await asyncio.sleep(2 * LOOK_EVERY_S)
        raise KeyTaken

    async def _asker(
        self, where: Conversation, job: Job | None, listed: list[ListedRun], asked: Asked | None
    ) -> Job | None:
        """The conversation's latest `job`, if its question is open. Raises unless the conversation is free."""
        is_open = job and job.state == "input_required" and listed and listed[0].run.job == job.id
        error: BridgeError | None = None
        if asked and not (job and is_open and job.run_id == asked.run_id):
            error = MOVED_ON.error()
        elif (job and job.is_under_way) or (listed and listed[0].info.active):
            error = busy()
        elif listed and listed[0].info.awaits_approval:
            error = Busy(AWAITS_APPROVAL).then(HOW_TO_APPROVE)
            if job and job.run_id == listed[0].id and not isinstance(self.threads, Session):
                error.handle = job.ids.handle
                error.then(f"Its handle is {error.handle}")
        if error and not listed and not await self.threads.read(where.user, where.thread_id):
            raise thread_gone()
        is_theirs = not isinstance(self.threads, Session) or (job and asked and job.id == asked.job.id)
        if error and job and is_theirs and (job.is_under_way or (asked and job.run_id != asked.run_id)):
            error.handle = job.ids.handle
            error.then(f"Its latest run is {error.handle}" if asked else f"Its handle is {error.handle}")
        if error:
            raise error
        return job if is_open else None
