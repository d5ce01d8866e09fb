"""The job that a handle, a key, an id or an answer stands for. What the store lacks is looked for in DeerFlow."""

import hashlib
import json
from dataclasses import asdict, dataclass

from cosmo_deerflow.bus.objects import Bucket
from cosmo_deerflow.errors import BadInput, KeyConflict, NotFound, Unreachable
from cosmo_deerflow.jobs.importer import Importer
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.ids import Handle
from cosmo_deerflow.model.jobs import Job
from cosmo_deerflow.model.requests import Caller, JobRef, QuestionLink, Reply, RequestContext, RunRequest
from cosmo_deerflow.model.stored import Ask, Output
from cosmo_deerflow.settings.runs import RunSettings
from cosmo_deerflow.store.jobs import JobStore
from cosmo_deerflow.store.texts import TextStore
from cosmo_deerflow.threads.catalog import run_options


@dataclass(frozen=True, slots=True)
class Asked:
    """The question that a reply is for. Whether it is still open shows when its turn is planned."""

    job: Job
    run_id: str | None
    ask: Ask | None


@dataclass
class Lookup:
    """Finds only what is the caller's."""

    store: JobStore
    texts: TextStore
    importer: Importer

    async def stored(self, caller: Caller, key: str) -> Job | None:
        """The key's job, if the store has it."""
        job, is_erased = await self.store.by_key(caller, key)
        if is_erased:
            raise NotFound("That key's job was erased by delete_threads_after_days: to run it again, use a new key")
        return job

    async def job(self, caller: Caller, ref: JobRef) -> Job:
        if ref.key is not None:
            is_usable = ids.is_uuid(ref.key) or not caller.anonymous
            if is_usable and (job := await self.stored(caller, ref.key) or await self.importer.key(caller, ref.key)):
                return job
            raise NotFound("No such job: no run has that handle or key here, or its thread was deleted")
        handle = Handle.read(ref.handle)
        conversation = await self.importer.conversation(caller, handle.locator)
        if not (conversation and (job := await self.importer.job(conversation, handle.target))):
            raise ids.unknown_handle()
        return job

    async def by_id(self, caller: Caller, job_id: str, *, is_operator: bool) -> Job:
        """An id is no secret, so it takes a name to use one."""
        job = None if caller.anonymous else await self.store.get(job_id)
        if not (job and (is_operator or job.caller.label == caller.label)):
            raise ids.unknown_handle()
        return job

    async def caught_up(self, job: Job) -> Job:
        """A question may have been answered in DeerFlow's UI, and a job may have gone on since a store was copied."""
        if not job.successor and (job.state == "input_required" or (job.key and job.may_retry(1 << 62))):
            try:
                await self.importer.sync(job.conversation)
            except Unreachable:
                return job
            return await self.store.get(job.id) or job
        return job

    async def question(self, context: RequestContext, reply: Reply) -> Asked:
        ask_id = self._ask_id(context, link, link.answers, reply.question) if (link := context.link) else None
        asks = await self.texts.asks(ask_id) if ask_id else []
        if reply.handle is not None:
            job = await self.job(context.caller, JobRef(reply.handle))
            ask = next((ask for ask in asks if ask.job == job.id), None)
            if not (ask or any(output.question for _, output in await self.texts.outputs(job))):
                raise NotFound("That run asked no question")
            target = Handle.read(reply.handle).target  # a job's own handle stands for its latest question
            return Asked(job, ask.run_id if ask else reply.run_id or (job.run_id if target == job.id else target), ask)
        if ask_id and not asks:
            await self.importer.ask(context.caller, ask_id)
            asks = await self.texts.asks(ask_id)
        found = [Asked(asker, ask.run_id, ask) for ask in asks if (asker := await self.store.get(ask.job))]
        if len(found := [asked for asked in found if asked.job.state == "input_required"] or found[:1]) > 1:
            raise BadInput("Several runs on this trace asked that: answer with extra=signal.payload['context']")
        if not found:
            raise NotFound("No such question: it was answered, it was not asked here, or its thread was deleted")
        return found[0]

    async def note_ask(self, job: Job, output: Output, context: RequestContext, stream: bool, *, again: bool) -> None:
        """Stores the way to the question from an answer that passes nothing of it back."""
        if (link := context.link) and output.question:
            ask_id = self._ask_id(context, link, link.asks, output.question.question)
            await self.texts.add_ask(ask_id, Ask(job.id, str(job.run_id), link.finalize, stream), again=again)

    def _ask_id(self, context: RequestContext, link: QuestionLink, signal_id: str | None, text: str) -> str:
        reference = (signal_id or "") if link.asks else text
        return ids.digest("ask", self.store.scope, context.caller.sender, context.trace_id, reference, chars=24)


def check_same(job: Job, fingerprints: tuple[str, ...]) -> None:
    if job.key and set(job.key.fingerprints).isdisjoint(fingerprints):
        raise KeyConflict(
            "That key was used for another request: its prompt, files, conversation, mode, model, assistant "
            "or output_schema differ. Send the same request, or use a new key"
        )


async def fingerprints(request: RunRequest, settings: RunSettings, bucket: Bucket | None) -> tuple[str, ...]:
    """Two requests are the same if they share one of these.

    An object counts by its content, which may have been uploaded again, and by its name, since it is deleted
    once it is used. A default counts as chosen, and as left out, since it may have changed.
    """
    attached = [(file.filename, hashlib.sha256(file.data).hexdigest()) for file in request.attachments]
    variants = [[*attached, *((stored.filename, stored.object) for stored in request.objects)]]
    if request.objects and bucket:
        variants.append(
            [*attached, *[(it.filename, await bucket.digest(it.object) or it.object) for it in request.objects]]
        )
    asked = [request.prompt, list(map(asdict, request.history)), request.conversation, request.output_schema]
    same, options = ids.digest(json.dumps(asked, sort_keys=True)), run_options(request, settings)
    choices = [[request.mode, request.model, request.assistant], [options.mode, options.model, options.assistant]]
    return tuple(
        sorted({ids.digest(same, json.dumps([sorted(files), chosen])) for files in variants for chosen in choices})
    )
