"""Makes rows from what DeerFlow holds: what earlier releases stored, and what a lost or stale store lacks.

A conversation is imported whole, from its runs. Where 0.2.0 left a record of a job, that adds the job's terms and
its error. An import may be cut, repeated, or made by two hosts at once.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Collection
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from cosmo_deerflow.concurrency import NamedLocks
from cosmo_deerflow.errors import BridgeError, GatewayError, NotFound, RunCancelled
from cosmo_deerflow.gateway import wire
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.gateway.launch import busy
from cosmo_deerflow.jobs import released
from cosmo_deerflow.jobs.chores import Chores
from cosmo_deerflow.jobs.reader import TurnReader
from cosmo_deerflow.jobs.recorder import Recorder
from cosmo_deerflow.jobs.released import JobRecord
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.jobs import (
    MOVED_ON,
    STOPPED,
    Conversation,
    End,
    Failure,
    Job,
    Key,
    Progress,
    Refused,
    Release,
    Reopen,
    Run,
    Start,
    Stop,
    state_after,
    tag_of,
)
from cosmo_deerflow.model.requests import Caller, RunOptions
from cosmo_deerflow.model.stored import Ask, Output, Prompt
from cosmo_deerflow.settings.runs import RunSettings
from cosmo_deerflow.store import jobs
from cosmo_deerflow.store.conversations import ConversationStore
from cosmo_deerflow.store.jobs import Conflict, JobStore, Texts
from cosmo_deerflow.store.texts import TextStore
from cosmo_deerflow.threads import records
from cosmo_deerflow.threads.conversations import Session, Thread, Threads
from cosmo_deerflow.threads.records import KeyRecord, Metadata
from cosmo_deerflow.threads.runs import MAX_LISTED, ListedRun, furthest, list_runs

log = logging.getLogger(__name__)

RETRY_S = 5
FOREIGN_RUN_S = 7 * 86400  # a run from DeerFlow's UI is not ours to cut short
LATELY_ANSWERED = 100  # threads
PROMPT_DELETED = Failure("RUN_CANCELLED", "The job's prompt was deleted in DeerFlow", is_stop=True)


@dataclass(frozen=True, slots=True)
class _Found:
    """A job as DeerFlow holds it: its runs, the oldest first, and 0.2.0's record."""

    id: str
    runs: list[ListedRun]
    record: JobRecord | None

    @property
    def last(self) -> ListedRun | None:
        return furthest(self.runs[::-1], self.id)

    @property
    def created(self) -> float:
        return wire.unix_time(self.runs[0].info.created_at) if self.runs or not self.record else self.record.created

    @property
    def is_waiting(self) -> bool:
        last = self.last
        return bool(self.record and self.record.state == "queued" and (not last or last.id == self.record.counted))

    @property
    def is_foreign(self) -> bool:
        return bool(self.runs) and not self.runs[0].run.tag


@dataclass
class Importer:
    """Gives what the store has, and else imports it. `senders` are the callers that the host knows of."""

    settings: RunSettings
    threads: Threads
    store: JobStore
    texts: TextStore
    conversations: ConversationStore
    recorder: Recorder
    chores: Chores
    senders: Collection[str]

    def __post_init__(self) -> None:
        self._accounts, self._scope = self.threads.accounts, self.threads.scope
        self._locks = NamedLocks()

    async def conversation(self, caller: Caller, locator: str, *, search: bool = True) -> Conversation | None:
        known = await self.conversations.find(list(self.threads.places(caller, locator)))
        if not known and search and (thread := await self.threads.find(caller, locator)):
            return await self.thread(thread, caller)
        return known

    async def thread(self, thread: Thread, caller: Caller = Caller()) -> Conversation:
        if await self.conversations.find([thread.conversation.thread_id]) != thread.conversation:
            await self._import(thread, caller=caller)
        return thread.conversation

    async def job(self, where: Conversation, target: str) -> Job | None:
        """The conversation's job that has that id, or a run of that id."""
        job = await (self.store.get(target) if ids.is_job_id(target) else self.store.by_run(target))
        if not job and (thread := await self.threads.read(where.user, where.thread_id)):
            info = (
                None if ids.is_job_id(target) else await self._accounts.client(where.user).run(where.thread_id, target)
            )
            named = (
                [ListedRun.of(info)] if info and wire.unix_time(info.created_at) >= thread.conversation.since else []
            )
            job_id = named[0].run.job if named else target
            await self._import(thread, [job_id], named)
            job = await self.store.get(job_id)
        return job if job and job.conversation.thread_id == where.thread_id else None

    async def key(self, caller: Caller, key: str) -> Job | None:
        thread = await self.threads.private.find(caller, ids.locator_of(self.threads.private.key_name(key)))
        return await self.key_thread(caller, thread) if thread else None

    async def key_thread(self, caller: Caller, thread: Thread) -> Job | None:
        """The job that a key's thread names. None if it never had a row or a run, so that the key is free."""
        if not (record := records.read(KeyRecord, thread.metadata, records.KEY)):
            return None
        is_own = record.locator == thread.conversation.locator
        if not (where := await (self.thread(thread, caller) if is_own else self.conversation(caller, record.locator))):
            return None
        if not (job := await self.job(where, record.job)):
            listed = await self._accounts.client(where.user).runs(where.thread_id)
            if record.store and len(listed) >= MAX_LISTED and wire.unix_time(listed[-1].created_at) > thread.updated:
                raise NotFound("The job store lacks that key's job, and DeerFlow no longer lists its runs").then(
                    "Use its handle, or a new key to run it again"
                )
        return job

    async def sync(self, where: Conversation) -> list[ListedRun]:
        """The thread's runs, once the store knows of all that they mean."""
        listed = await list_runs(self._accounts.client(where.user), where)
        if listed and (latest := await self.store.latest(where.thread_id)):
            top = listed[0].run
            if top.job == latest.id and not (latest.awaits(top) and (latest.run_id or latest.key)):
                return listed
            ours = {one.run.job for one in listed if one.run.tag}
            if latest.state not in ("input_required", "failed") and len(await self.store.versions(ours)) == len(ours):
                return listed
        if listed and (thread := await self.threads.read(where.user, where.thread_id)):
            await self._import(thread)
        return listed

    async def ask(self, caller: Caller, ask_id: str) -> None:
        """Imports the conversation in which an earlier release sent that CLARIFICATION."""
        searches: list[tuple[Metadata, int | None]] = [
            ({released.ask_flag(ask_id): True}, None),
            ({released.REASKED: True}, None),
            ({released.REASKED: False}, LATELY_ANSWERED),  # so that whoever lost the race to answer is told so
        ]
        for wanted, limit in searches:
            async for thread in self._search(self._users([caller]), wanted, limit=limit):
                if ask_id in dict(released.asks(thread.metadata)):
                    return await self._import(thread, caller=caller)

    async def take_open(self) -> None:
        """Imports the open jobs that a search can find. It tries until DeerFlow answers."""
        while True:
            try:
                await self._accounts.identify()
                async for thread in self._open_threads():
                    try:
                        await self._import(thread)
                    except GatewayError as error:  # one thread's trouble must not shield the others
                        log.warning("cannot import thread=%s: %s", thread.conversation.thread_id, error.cause)
                return await self._take_erasures()
            except BridgeError:
                await asyncio.sleep(RETRY_S)

    async def take_all(self) -> AsyncIterator[BridgeError | None]:
        """Imports every conversation that a search can find, and yields for each, with its error if it has one."""
        await self._accounts.identify()
        keys = []
        async for thread, index in self._all_threads():
            try:
                if thread and _is_only_a_key(thread):
                    keys.append(thread)
                elif thread:
                    await self._import(thread, list(released.jobs(thread.metadata)))
                    yield None
                if index:
                    await self._accounts.service.delete_thread(index)
            except GatewayError as error:
                yield error
        for thread in keys:  # each leads to a conversation, which may be a user's whom no search reaches
            try:
                record = records.read(KeyRecord, thread.metadata, records.KEY)
                is_missing = record and not await self.store.get(record.job)
                if is_missing and await self.key_thread(self._owner(thread, Caller()), thread):
                    yield None
            except (GatewayError, NotFound) as error:
                yield error
        await self._take_erasures()

    def _users(self, callers: Collection[Caller] = ()) -> list[str | None]:
        """A search sees one user. The token's users for unsigned callers can only be named."""
        callers = callers or [Caller(), *map(Caller, self.senders)]
        own = [user for caller in callers for user in self._accounts.own_users(self._scope, caller)]
        return [*own, *([None] if self._accounts.uses_login else [])]

    def _holders(self) -> list[Gateway]:
        """0.2.0's waiting prompts are under its service user, or under the login from before the token was set."""
        accounts = self._accounts
        return [accounts.service, *([accounts.client(None)] if accounts.uses_token and accounts.has_login else [])]

    async def _search(
        self, users: list[str | None], wanted: Metadata, status: str | None = None, limit: int | None = None
    ) -> AsyncIterator[Thread]:
        for user in users:
            for listed in await self._accounts.client(user).search(
                {records.SCOPE: self._scope} | wanted, status, limit=limit
            ):
                with suppress(GatewayError):
                    if thread := self.threads.known(user, listed):
                        yield thread

    async def _pointed_at(
        self, holder: Gateway, wanted: Metadata, key: str
    ) -> AsyncIterator[tuple[Thread | None, str]]:
        for listed in await holder.search(wanted):
            with suppress(GatewayError):
                if pointer := records.read(released.Pointer, listed.metadata, key):
                    yield await self.threads.read(pointer.user, pointer.thread_id), listed.thread_id

    async def _open_threads(self) -> AsyncIterator[Thread]:
        users, ways = self._users(), []
        for search in (
            self._search(users, {}, "running"),
            self._search([None] if None in users else [], {released.OPEN: True}),
        ):
            async for thread in search:
                yield thread
        if self._accounts.uses_token:
            wanted: Metadata = {records.SCOPE: self._scope, released.OPEN: True}
            ways.append(self._pointed_at(self._accounts.service, wanted, released.POINTER))
        if name := self.settings.job_queue:
            kind: Metadata = {released.KIND: released.queue_kind(self._scope, name)}
            ways += (self._pointed_at(holder, kind, records.MAIN) for holder in self._holders())
        for way in ways:
            async for pointed, _ in way:
                if pointed:
                    yield pointed

    async def _all_threads(self) -> AsyncIterator[tuple[Thread | None, str | None]]:
        """Each with the id of 0.2.0's index thread, if that is how it was found."""
        done = set()
        if self._accounts.uses_token:
            async for pointed, index in self._pointed_at(
                self._accounts.service, {records.SCOPE: self._scope}, released.POINTER
            ):
                done.add(pointed and pointed.conversation.thread_id)
                yield pointed, index
        async for thread in self._search(self._users(), {}):
            if thread.conversation.thread_id not in done:
                yield thread, None
        for holder in self._holders():
            for claim in await holder.search({released.KIND: "claim"}):
                if wire.unix_time(claim.updated_at) < time.time() - 3600:  # another scope's 0.2.0 may hold a later one
                    await holder.delete_thread(claim.thread_id)

    async def _take_erasures(self) -> None:
        service = self._accounts.service
        for thread in await service.search({released.KIND: "erase"}) if self._accounts.uses_token else []:
            with suppress(GatewayError):
                if (note := records.read(released.EraseNote, thread.metadata)) and note.due:
                    await self.chores.erase_again(note.user, note.asked, note.due)
                await service.delete_thread(thread.thread_id)

    async def _import(
        self, thread: Thread, wanted: Collection[str] = (), named: Collection[ListedRun] = (), caller: Caller = Caller()
    ) -> None:
        """Jobs whose runs DeerFlow no longer lists are imported only if they are `wanted`, perhaps by a `named` run."""
        where, store = thread.conversation, self.store
        async with self._locks[where.thread_id]:
            listed = await list_runs(self._accounts.client(where.user), where)
            await self.conversations.add(where, thread.updated)
            await self.conversations.seen(where, str(thread.metadata.get(released.SEEN) or "").split())
            recent = _grouped(
                [released.with_notes(one, thread.metadata) for one in listed], released.jobs(thread.metadata)
            )
            stored = await store.versions([found.id for found in recent])
            newest = max((at for at, found in enumerate(recent) if found.id in stored), default=-1)
            for at, found in enumerate(recent):
                if found.id in stored:
                    await self._catch_up(thread, found, is_last=found is recent[-1])
                elif at > newest:
                    await self._append(thread, found, recent[at - 1].id if at else None, caller, found is recent[-1])
                elif not found.is_foreign:
                    await self._insert(thread, found, caller)
                if found.record and found.record.state in ("queued", "running") and found.record.one_handle:
                    for holder in self._holders() if await store.get(found.id) else []:
                        await holder.delete_thread(released.waiting_thread(self._scope, found.id))
            for job_id in set(wanted).difference(found.id for found in recent):
                if not await store.get(job_id) and (old := await self._unlisted(thread, job_id, named)):
                    await self._insert(thread, old, caller)
            for ask_id, ask in released.asks(thread.metadata):
                if job := await store.by_run(ask.run_id):
                    await self.texts.add_ask(ask_id, Ask(job.id, ask.run_id, ask.finalize, ask.stream), again=False)
            if thread.metadata.get(records.RETIRED) and (latest := await store.latest(where.thread_id)):
                with suppress(Refused):
                    await store.update(latest, Stop(MOVED_ON, only="input_required"))

    async def _unlisted(self, thread: Thread, job_id: str, named: Collection[ListedRun]) -> _Found | None:
        where, record = thread.conversation, released.jobs(thread.metadata).get(job_id)
        runs = [one for one in named if one.run.tag]
        if record and (run_id := record.counted or record.run_id) and run_id not in (one.id for one in runs):
            runs += [
                ListedRun.of(info)
                for info in [await self._accounts.client(where.user).run(where.thread_id, run_id)]
                if info
            ]
        numbered = [
            ListedRun(one.info, replace(one.run, number=one.run.number or at)) for at, one in enumerate(runs, 1)
        ]
        return _Found(job_id, [released.with_notes(one, thread.metadata) for one in numbered], record) if runs else None

    async def _append(self, thread: Thread, found: _Found, after: str | None, caller: Caller, is_last: bool) -> None:
        """Stores it as the conversation's latest job. A stale row before it must first be adopted and ended."""
        give_up_at, built = time.monotonic() + 3 * jobs.LEASE_S, None
        while not await self.store.get(found.id):
            latest = await self.store.latest(thread.conversation.thread_id)
            if found.is_foreign and not (latest and latest.id == after and latest.state == "input_required"):
                return
            if not (latest and latest.is_under_way):
                owner = latest.caller if latest and found.is_foreign else self._owner(thread, caller)
                job, texts = built = built or await self._build(thread, found, owner, is_last)
                position = max(int(found.created * 1e6), latest.position + 1 if latest else 0)
                answers = (found.runs[0].run if found.runs else job.run).step == "answer"
                with suppress(Conflict):
                    job = replace(job, position=position, predecessor=latest.id if latest else None, answers=answers)
                    await self.store.add(job, latest, texts)
                    return
            if time.monotonic() > give_up_at:
                raise busy()
            await asyncio.sleep(0.1)

    async def _insert(self, thread: Thread, found: _Found, caller: Caller) -> None:
        """Stores a job that its conversation has moved on from."""
        job, texts = await self._build(thread, found, self._owner(thread, caller), is_last=False)
        successor = found.record and found.record.successor
        if job.state == "input_required":
            job = replace(job, state="completed", answered=True) if successor else _ended(job, MOVED_ON)
        with suppress(Conflict):
            await self.store.add(
                replace(job, position=-int(found.created * 1e6), successor=successor or job.id), None, texts
            )

    async def _catch_up(self, thread: Thread, found: _Found, *, is_last: bool) -> None:
        """Takes a row that asks or has failed on to a later run, which an old copy of the store does not know of."""
        job, last, owner = await self.store.get(found.id), found.last, secrets.token_hex(8)
        if not (job and last and job.state in ("input_required", "failed")):
            return
        if job.awaits(last.run) and (job.run_id or job.key):  # an unkeyed prompt that was given up stays so
            fresh, texts = await self._build(thread, found, job.caller, is_last)
            end = End(Progress(fresh.usage, fresh.total_usage), fresh.error, fresh.state == "input_required")
            with suppress(Refused):
                for change in Reopen(job.run, fresh.run, "running"), Start(last.id, fresh.run):
                    job = await self.store.update(job, change, owner) or job
                await self.store.update(job, Release() if fresh.is_under_way else end, owner, texts)

    def _owner(self, thread: Thread, caller: Caller) -> Caller:
        """Whose the runs are that do not say so, as 0.1.0's do not."""
        where = thread.conversation
        for sender in filter(None, [caller.sender, *self.senders]):
            if where.thread_id == ids.thread_of(self._scope, sender, where.locator, where.user):
                return Caller(sender)
        return Caller(anonymous=self._scope.startswith("agents."))

    async def _build(self, thread: Thread, found: _Found, owner: Caller, is_last: bool) -> tuple[Job, Texts]:
        """Only a conversation's last job can be left under way, for a host to adopt."""
        record, last, now = found.record, found.last, self.store.now()
        run = last.run if last else Run(tag_of(found.id, 1), 0, RunOptions("flash", None, "lead_agent"), found.id, 1)
        if record:
            run = replace(run, sender=record.sender, anonymous=record.anonymous)
        elif not (last and run.tag.startswith(found.id)):
            run = replace(run, sender=owner.sender, anonymous=owner.anonymous)
        if record and not (last and run.tag.startswith(found.id)):
            run = replace(run, budget=record.budget, typed=record.output_schema is not None)
        if found.is_foreign:
            run = replace(run, deadline=now + FOREIGN_RUN_S, detached=True)
        key, schema = await self._key(thread, found, run), await self._schema(thread, found) if run.typed else None
        run = replace(run, key=key.thread.locator if key else None)
        updated = (
            record.updated
            if record and (not last or last.id == record.counted)
            else wire.unix_time(last.info.updated_at if last else "")
        )
        job = Job(found.id, thread.conversation, 0, "running", run, found.created, updated, key=key)
        job = replace(job, run_id=last.id if last else None, one_handle=bool(key or (record and record.one_handle)))
        if key and not record and isinstance(self.threads, Session):
            job = replace(job, locator=key.thread.locator)
        if record:
            job = replace(job, usage=record.usage, total_usage=record.total_usage)
        await self._add_earlier_runs(job, found)
        if found.is_waiting:
            return await self._waiting(job, found, schema)
        noted = record.error if record and (not last or last.id == record.counted) else None
        noted = noted and _as_imported(noted)
        if not last:
            return _ended(job, noted or STOPPED), Texts()
        prompt = await self._prompt(thread.conversation, last, schema)
        is_stopped = thread.metadata.get(released.STOPPED) == last.id
        if last.info.active:
            return replace(job, stop="if_running" if is_stopped else None), Texts(prompt)
        reader = TurnReader(self._accounts, self.settings)
        verdict = await reader.judge(job, schema, None, is_over=True)
        if record and record.state == "completed" and last.id == record.counted:
            verdict = await released.as_completed(verdict, schema)
        if verdict.remedy and is_last and now < run.deadline and not (noted or is_stopped):
            return job, Texts(prompt)
        # What was kept for its evidence has gone with the store, so a repair could pay for what had held.
        verdict = (await self.recorder.results.judged(job, verdict, schema)).as_it_is(job)
        output = await self.recorder.record(job, reader, verdict, last.info)
        progress, error = reader.progress(job, last.info), Failure.of(verdict.error) if verdict.error else None
        error = noted or (error and _as_imported(error))
        job = replace(job, usage=progress.usage, total_usage=progress.total_usage)
        return _ended(job, error, output.question is not None), Texts(prompt, output)

    async def _add_earlier_runs(self, job: Job, found: _Found) -> None:
        """Their ids are handles, and a turn that ended in a question may have presented files."""
        earlier: list[tuple[int, str, Prompt | None, Output | None]] = []
        for one, after in zip(found.runs, [*found.runs[1:], None], strict=False):
            if one.run.number < job.run.number or found.is_waiting:
                output = None
                if not after or after.run.step == "answer":
                    then, reader = replace(job, run=one.run, run_id=one.id), TurnReader(self._accounts, self.settings)
                    output = await self.recorder.record(
                        then, reader, await reader.judge(then, None, None, is_over=True), one.info
                    )
                earlier.append((one.run.number, one.id, await self._prompt(job.conversation, one, None), output))
        if earlier:
            await self.texts.add_runs(job.id, earlier)

    async def _waiting(self, job: Job, found: _Found, schema: str | None) -> tuple[Job, Texts]:
        for holder in self._holders():
            if waiting := await released.waiting_prompt(holder, self._scope, job.id):
                run = replace(job.next_run(waiting.step) if found.runs else job.run, step=waiting.step)
                queued = replace(
                    job, state="queued", run=replace(run, choice=waiting.options, detached=True), run_id=None
                )
                return queued, Texts(Prompt(waiting.text, schema, waiting.history, waiting.uploads))
        return _ended(job, PROMPT_DELETED), Texts()

    async def _key(self, thread: Thread, found: _Found, run: Run) -> Key | None:
        """None unless the key's thread names this job."""
        text = found.record and found.record.key
        if not (locator := ids.locator_of(self.threads.private.key_name(text)) if text else run.key):
            return None
        is_own = locator == thread.conversation.locator
        own = thread if is_own else await self.threads.private.find(Caller(run.sender, run.anonymous), locator)
        if not (own and (record := records.read(KeyRecord, own.metadata, records.KEY)) and record.job == found.id):
            return None
        return Key(str(text or record.key), record.fingerprints, own.conversation)

    async def _prompt(self, where: Conversation, one: ListedRun, schema: str | None) -> Prompt:
        """What the run was sent, for a search and a transcript. That of a steered run has our words too."""
        if one.run.step in ("prompt", "answer", "steer"):
            match await self._accounts.client(where.user).run_input(where.thread_id, one.id):
                case {"messages": [*_, {"content": str(text)}]}:
                    return Prompt(text, schema)
        return Prompt(schema=schema)

    async def _schema(self, thread: Thread, found: _Found) -> str | None:
        """Each prompt of a job with a schema carries it. 0.2.0 kept it in the thread's metadata."""
        where = thread.conversation
        for one in reversed([one for one in found.runs if one.run.typed]):
            match await self._accounts.client(where.user).run_input(where.thread_id, next(iter(one.run.lost), one.id)):
                case {"messages": [*_, {"additional_kwargs": {records.MAIN: {"schema": str(schema)}}}]}:
                    return schema
        stored = found.record and thread.metadata.get(found.record.output_schema or "")
        return stored if isinstance(stored, str) else None


def _grouped(listed: list[ListedRun], noted: dict[str, JobRecord]) -> list[_Found]:
    """The jobs of those runs, and those of 0.2.0's that have had none, the oldest first."""
    runs: dict[str, list[ListedRun]] = {}
    for one in reversed(listed):
        if not one.info.is_background:
            runs.setdefault(one.run.job, []).append(one)
    for record in noted.values():
        if record.state != "running" and not (record.counted or record.run_id):
            runs.setdefault(record.id, [])
    found = (_Found(job_id, own, noted.get(job_id)) for job_id, own in runs.items())
    return sorted(found, key=lambda one: (one.is_waiting, one.created))


def _ended(job: Job, error: Failure | None, asks: bool = False) -> Job:
    return replace(job, state=state_after(error, asks), error=error)


def _is_only_a_key(thread: Thread) -> bool:
    record = records.read(KeyRecord, thread.metadata, records.KEY)
    return record is not None and record.locator != thread.conversation.locator


def _as_imported(error: Failure) -> Failure:
    """Who interrupted a run is not known, so it counts as stopped."""
    return Failure(error.code, error.cause, error.recoverable, is_stop=error.code == RunCancelled.code)
