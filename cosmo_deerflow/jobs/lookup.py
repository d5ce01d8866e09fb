"""The job that a handle, a key, an id or an answer stands for. What the store lacks is looked for in DeerFlow."""

import hashlib
import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import msgspec

from cosmo_deerflow import schemas
from cosmo_deerflow.bus.objects import Bucket
from cosmo_deerflow.errors import BadInput, KeyConflict, NotFound, Unreachable
from cosmo_deerflow.jobs.importer import Importer
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.ids import Handle
from cosmo_deerflow.model.jobs import Conversation, Job
from cosmo_deerflow.model.requests import Caller, JobRef, QuestionLink, Reply, RequestContext, RunRequest
from cosmo_deerflow.model.stored import Ask, Output
from cosmo_deerflow.settings.runs import RunSettings
from cosmo_deerflow.store.jobs import JobStore
from cosmo_deerflow.store.texts import TextStore
from cosmo_deerflow.threads.catalog import run_options
from cosmo_deerflow.threads.conversations import Session, checked_name, locate, require_user

_ENCODER = msgspec.json.Encoder(order="sorted")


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
        if ids.is_job_id(ref.handle or ""):
            return await self.by_id(caller, str(ref.handle), is_operator=False)
        handle = Handle.read(ref.handle)
        is_public = isinstance(self.importer.threads, Session) and ids.is_job_id(handle.target)
        if is_public and (job := await self._by_keys_locator(caller, handle)):
            return job
        conversation = await self.importer.conversation(caller, handle.locator)
        if not (conversation and (job := await self.importer.job(conversation, handle.target))):
            raise ids.unknown_handle()
        # Anyone can make such a handle from a job's id. Only 0.2.0 handed them out.
        is_own = caller.sender and caller.sender == job.caller.sender
        if is_public and not (is_own or (job.one_handle and not job.locator)):
            raise ids.unknown_handle()
        return job

    async def conversation(self, caller: Caller, name: str, user: str | None = None) -> Conversation:
        """The one with that name, or the one of the job that has that handle."""
        if not ids.is_handle(name):
            if where := await self.importer.conversation(caller, locate(checked_name(caller, name), user)):
                return where
            raise ids.unknown_conversation()
        where = (await self.job(caller, JobRef(name))).conversation
        require_user(where.locator, user)
        return where

    async def _by_keys_locator(self, caller: Caller, handle: Handle) -> Job | None:
        keys, job = self.importer.threads.private, await self.store.get(handle.target)
        if not job and (thread := await keys.find(caller, handle.locator)):
            job = await self.importer.key_thread(caller, thread)
        if job and job.key and job.id == handle.target:
            return job if job.key.thread.thread_id in keys.places(caller, handle.locator) else None
        return None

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
            return Asked(
                job,
                ask.run_id if ask else reply.run_id or (job.run_id if target in (job.id, job.handle_run) else target),
                ask,
            )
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


@dataclass(frozen=True, slots=True)
class Fingerprints:
    """Two requests are the same if they share one of `wholes`. `parts` are `NAME:HASH`, and tell where two differ."""

    wholes: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()


def check_same(job: Job, prints: Fingerprints) -> None:
    if job.key and set(job.key.fingerprints).isdisjoint(prints.wholes):
        names = dict.fromkeys(part.partition(":")[0] for part in prints.parts)
        same = {part.partition(":")[0] for part in set(prints.parts).intersection(job.key.parts)}
        others = [name for name in names if name not in same] or list(names)
        which = (" and " if same and len(same) < len(names) else " or ").join(others)
        raise KeyConflict(
            f"That key was used for another request, which differs in its {which}. Send the same one, or use a new key"
        )


async def fingerprints(request: RunRequest, settings: RunSettings, bucket: Bucket | None) -> Fingerprints:
    """An object counts by its content, which may have been uploaded again, and by its name, since it is deleted
    once it is used. A default counts as chosen, and as left out, since it may have changed. A schema counts as it is
    written, which is all that 0.2.0 stored, and by what it means.
    """
    attached = [(file.filename, hashlib.sha256(file.data).hexdigest()) for file in request.attachments]
    variants = [sorted([*attached, *((stored.filename, stored.object) for stored in request.objects)])]
    if request.objects and bucket:
        digests = [(it.filename, await bucket.digest(it.object) or it.object) for it in request.objects]
        variants.append(sorted([*attached, *digests]))
    history, schema, options = list(map(asdict, request.history)), request.output_schema, run_options(request, settings)
    user = [] if request.user is None else [request.user]
    terms = [*user, *([{"evidence": request.evidence}] if request.evidence else [])]
    meaning = schema and schemas.canonical(schemas.unwrapped(schema))
    asked = {
        ids.digest(json.dumps([request.prompt, history, request.conversation, each, *terms], sort_keys=True))
        for each in ([schema] if meaning == schema else [schema, meaning])
    }
    choices = [[request.mode, request.model, request.assistant], [options.mode, options.model, options.assistant]]
    wholes = {ids.digest(one, json.dumps([files, chosen])) for one in asked for files in variants for chosen in choices}
    parts: dict[str, Sequence[object]] = {
        "prompt": [request.prompt],
        "history": [history],
        "files": variants,
        "conversation": [request.conversation],
        "user": [request.user],
        "output_schema": [meaning],
        "evidence": [request.evidence],
        **dict(zip(("mode", "model", "assistant"), zip(*choices, strict=True), strict=True)),
    }
    hashed = (f"{name}:{zlib.crc32(_ENCODER.encode(value)):x}" for name, values in parts.items() for value in values)
    return Fingerprints(tuple(sorted(wholes)), tuple(dict.fromkeys(hashed)))
