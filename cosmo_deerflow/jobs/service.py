"""Every request of one scope, typed in and out. It knows neither protocol."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import assert_never

from cosmo_deerflow import schemas
from cosmo_deerflow.concurrency import FAREWELL_S, BackgroundTasks, NamedLocks, Shutdown, shut_down
from cosmo_deerflow.errors import BadInput, BridgeError, Forbidden, NotRunning, Overloaded, Unreachable
from cosmo_deerflow.gateway.launch import busy
from cosmo_deerflow.jobs import lookup, scheduler
from cosmo_deerflow.jobs.changes import Changes
from cosmo_deerflow.jobs.chores import Chores
from cosmo_deerflow.jobs.erasing import WHAT_STAYS, Eraser
from cosmo_deerflow.jobs.events import Publisher
from cosmo_deerflow.jobs.follower import Follower, replayed, started
from cosmo_deerflow.jobs.importer import Importer
from cosmo_deerflow.jobs.leases import Lease, Leases
from cosmo_deerflow.jobs.lookup import Lookup
from cosmo_deerflow.jobs.planner import KeyTaken, Planner
from cosmo_deerflow.jobs.quotas import Quotas
from cosmo_deerflow.jobs.reader import TurnReader
from cosmo_deerflow.jobs.recorder import Recorder
from cosmo_deerflow.jobs.replies import Replies
from cosmo_deerflow.jobs.results import ToolResults
from cosmo_deerflow.jobs.runner import Runner
from cosmo_deerflow.jobs.runtime import Runtime
from cosmo_deerflow.jobs.scheduler import Scheduler, every
from cosmo_deerflow.jobs.session import SessionLock
from cosmo_deerflow.jobs.submission import MAX_TRIES, Submission
from cosmo_deerflow.jobs.views import Views
from cosmo_deerflow.model import ids, questions, steering
from cosmo_deerflow.model.events import Queued
from cosmo_deerflow.model.jobs import MOVED_ON, Job, Refused, Steer, Stop, Stray
from cosmo_deerflow.model.requests import (
    Caller,
    DeleteRequest,
    FileRequest,
    JobRef,
    ListRequest,
    PlainRequest,
    Request,
    RequestContext,
    ResultRequest,
    RunRequest,
    StatusRequest,
    SteerRequest,
    StopRequest,
    TranscriptRequest,
)
from cosmo_deerflow.model.results import Answer, Detached, Notice, Result, Stopped, Transcript
from cosmo_deerflow.model.steering import Steering
from cosmo_deerflow.store.backlog import Backlog
from cosmo_deerflow.store.conversations import ConversationStore
from cosmo_deerflow.store.jobs import DAY_S, JobStore
from cosmo_deerflow.store.texts import TextStore
from cosmo_deerflow.threads import approvals, catalog, files, memory
from cosmo_deerflow.threads.conversations import Session, Threads

RETENTION_EVERY_S = 600


class JobService:
    """DeerFlow for the callers of one `scope`. With `session`, they all share one conversation.

    `private` holds every caller to the check of DeerFlow's memory. Job events go under `events_name`. With
    `listed`, only those senders' jobs may wait. One that `stands_by` takes no work until `set_serving`.
    """

    def __init__(
        self,
        runtime: Runtime,
        scope: str,
        *,
        session: str | None = None,
        events_name: str = "df.default",
        private: bool = False,
        listed: Collection[str] = (),
        stands_by: bool = False,
    ) -> None:
        self.runtime = runtime
        self._private, self._is_serving = private, not stands_by
        self._settings = settings = runtime.settings
        self._accounts = accounts = runtime.accounts
        rows = runtime.database, scope, accounts
        self.store = store = JobStore(*rows, keeps_events=bool(settings.job_queue))
        self._texts, conversations, backlog = TextStore(*rows), ConversationStore(*rows), Backlog(*rows)
        self._threads = threads = Session(accounts, scope, session) if session else Threads(accounts, scope)
        self._session = SessionLock(settings) if session else None
        self._changes = Changes(store)
        self._leases = Leases(store, self._changes, settings.run_timeout_s)
        self._quotas = quotas = Quotas(store, runtime.limiter, accounts.named, settings.max_queue)
        self._chores = Chores(accounts, store, backlog)
        recorder = Recorder(accounts, self._texts, conversations, ToolResults(accounts, store, self._texts))
        self.importer = Importer(settings, threads, store, self._texts, conversations, recorder, self._chores, listed)
        self._lookup, self._replies = Lookup(store, self._texts, self.importer), Replies(accounts, self._texts)
        self._follower = Follower(accounts, store, self._changes, self.importer, settings.max_resumes > 0)
        self._planner = Planner(settings, store, self._texts, threads, self.importer, self._lookup)
        self._views = Views(accounts, store, self._texts, is_shared=bool(session))
        self.eraser = Eraser(threads, store, conversations, self._follower, self._chores)
        work = quotas, self._chores, runtime.reports, runtime.in_flight
        self._new_runner = partial(Runner, settings, accounts, self._texts, recorder, *work)
        way = accounts, self._planner, quotas, runtime.in_flight, runtime.tasks, runtime.bucket, self._session
        self._new_submission = partial(Submission, bool(settings.job_queue and not session), *way)
        room = quotas, runtime.limiter, runtime.in_flight, runtime.tasks
        self._scheduler = Scheduler(store, accounts, self._leases, *room, self._drive, settings.run_timeout_s, listed)
        self._publisher = Publisher(backlog, runtime.nats, name, events_name) if (name := settings.job_queue) else None
        store.listeners += [self._publisher.wake] if self._publisher else []
        self._key_locks = NamedLocks()
        self._upkeep, self._housekeeping = BackgroundTasks(), BackgroundTasks()

    async def start(self) -> None:
        """Opens the store and the events' stream, and starts what goes on in the background. It may be called again."""
        await self.runtime.database.open()
        if self._publisher and not self._upkeep:
            await self._publisher.stream.open()
        if not self._upkeep:
            self._upkeep.spawn(self._changes.run())
            self._upkeep.spawn(self._leases.run())
            if self._publisher:
                self._upkeep.spawn(self._publisher.run())
        if self._is_serving and not (self._housekeeping or self.runtime.in_flight.draining):
            self._housekeeping.spawn(self.importer.take_open())
            self._housekeeping.spawn(every(scheduler.TICK_S, self._scheduler.tick, "look for jobs that have no host"))
            self._housekeeping.spawn(every(scheduler.TICK_S, self._chores.do_due, "do chores"))
            if max_age_s := (self._settings.delete_threads_after_days or 0) * DAY_S:
                pause_s, delete = min(RETENTION_EVERY_S, max(max_age_s / 2, scheduler.TICK_S)), self.eraser.delete_idle
                self._housekeeping.spawn(every(pause_s, partial(delete, max_age_s), "delete idle threads"))

    async def identify_store(self) -> tuple[str, float]:
        await self.runtime.database.open()
        return self.runtime.database.id, self.runtime.database.created

    async def set_serving(self, is_serving: bool) -> None:
        """One that stands by neither imports nor schedules, and gives up its leases."""
        self._is_serving = is_serving
        if not is_serving:
            await self._housekeeping.close()
            self._leases.give_up()
        await self.start()

    def stopped(self, trace_id: str) -> None:
        """A question on this trace will get no answer."""
        if self._session:
            self._session.drop(trace_id)

    async def drain(self) -> None:
        if self._session:
            self._session.limiter.close()
        await asyncio.gather(self.runtime.drain(), self._housekeeping.close())

    async def aclose(self) -> None:
        await self.drain()
        was_running = bool(self._upkeep)
        await self._upkeep.close()
        if self._publisher and was_running:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._publisher.flush(), FAREWELL_S)

    async def handle(self, request: Request, context: RequestContext) -> Result:
        """Raises BridgeError. Cancelling it cancels the run that it started, but none that it only follows."""
        caller = context.caller
        if not self._is_serving:
            raise Overloaded("This host stands by for another, and started nothing: send the request again")
        if isinstance(request, RunRequest):
            return await self._run(request, context)
        if isinstance(request, PlainRequest) and request.action == "new":
            return await self._new(context)
        async with self._errand(caller):
            match request:
                case ResultRequest():
                    job = await self._lookup.caught_up(await self._standing(caller, request.job))
                case StatusRequest():
                    return await self._views.status(await self._standing(caller, request.job))
                case SteerRequest():
                    return await self._steer(request, caller)
                case TranscriptRequest():
                    return await self._transcript(request, caller)
                case DeleteRequest():
                    return await self._delete(request, caller)
                case StopRequest():
                    return await self._stop(request, caller)
                case FileRequest():
                    return await self._file(request, context)
                case ListRequest():
                    return await self._views.page(request, caller)
                case PlainRequest():
                    return await self._plain(request, caller)
                case _:
                    assert_never(request)
        try:
            with self.runtime.watchers.hold(caller.label):
                return await self._reply(job, self._reader(context, request.stream), context)
        except Refused:
            raise ids.unknown_handle() from None

    @asynccontextmanager
    async def _errand(self, caller: Caller) -> AsyncIterator[None]:
        """Bounds work that is a few short requests."""
        async with self.runtime.in_flight.limited(None), self.runtime.errands.hold(owner=caller.label):
            await self._accounts.identify()
            yield

    def _reader(self, context: RequestContext, stream: bool | None) -> TurnReader:
        return TurnReader(self._accounts, self._settings, context.emit, stream=bool(stream))

    async def _drive(self, lease: Lease) -> None:
        """For a job that has no caller here."""
        runner = self._new_runner(lease, reader := TurnReader(self._accounts, self._settings))
        runner.leave()
        try:
            await runner.drive()
        finally:
            reader.close()

    async def _run(self, request: RunRequest, context: RequestContext) -> Answer | Detached:
        deadline, asked, may_retry = self.store.now() + self._settings.run_timeout_s, None, True
        try:
            async with self.runtime.in_flight.limited(None, Shutdown.NEVER):
                await self._check(request, context)
                if request.reply:
                    async with self._errand(context.caller):
                        asked = await self._lookup.question(context, request.reply)
                    if asked.ask and context.link:
                        context.link.finalize |= asked.ask.finalize
                        request = replace(request, stream=asked.ask.stream) if request.stream is None else request
                for _ in range(MAX_TRIES):
                    reader = self._reader(context, request.stream)
                    runner = self._new_runner(self._leases.new(), reader, context.trace_id)
                    submission = self._new_submission(runner, request, context, asked, deadline)
                    try:
                        return await self._submit(submission, request, context, may_retry)
                    except (KeyTaken, Refused):  # the key's job has appeared, or has been undone
                        may_retry &= submission.failed is None
                    except asyncio.CancelledError:
                        # A task of its own, so that a second STOP cannot interrupt it.
                        await asyncio.shield(self.runtime.tasks.spawn(submission.abandon(self._follower)))
                        raise
                raise busy()
        except BridgeError as error:
            if error.usage is None or not error.handle:  # a job's own error is in its run's log line
                self.runtime.reports.failure(context.trace_id, context.caller, error)
            raise

    async def _check(self, request: RunRequest, context: RequestContext) -> None:
        """All that can be refused before the prompt waits."""
        catalog.run_options(request, self._settings)
        if (ceiling := self._settings.token_budget) and (request.token_budget or 0) > ceiling:
            raise BadInput(f"The token_budget {request.token_budget} is above this host's ceiling of {ceiling}")
        files.check_objects(request, self.runtime.bucket)
        if request.key is not None and context.caller.anonymous and not ids.is_uuid(request.key):
            raise BadInput("The key of an unsigned request must be a random UUID, since whoever knows it has the job")
        answer = questions.as_text(request.reply.answer) if request.reply else ""
        _check_text(request.prompt, answer, *(message.text for message in request.history))
        _check_user(request.user, context.caller)
        if request.output_schema is not None:
            await schemas.check_schema(request.output_schema)
        elif request.evidence:
            raise BadInput("evidence is for the fields of typed data, so it needs an output_schema (/schema)")
        await self._accounts.identify()
        if self._private or context.caller.private or request.user is not None:
            await self._accounts.require_private(even_if_shared=request.user is not None)
        await self._accounts.prove()

    async def _submit(
        self, submission: Submission, request: RunRequest, context: RequestContext, may_retry: bool
    ) -> Answer | Detached:
        caller, reader, known = context.caller, submission.runner.reader, None
        if request.key is None:
            await submission.begin()
        else:
            with self.runtime.watchers.hold(caller.label, request.size):
                async with self._key_locks[f"{caller.sender} {request.key}"]:  # others with this key take no slot
                    prints = await lookup.fingerprints(request, self._settings, self.runtime.bucket)
                    if known := await self._lookup.stored(caller, request.key):
                        lookup.check_same(known, prints)
                    if not known or (may_retry and known.may_retry(request.token_budget)):
                        await submission.begin(prints, known)
                        known = None
        if known:
            await files.discard_objects(request, self.runtime.bucket)
            with self.runtime.watchers.hold(caller.label):
                if not request.detach:
                    return await self._reply(await self._lookup.caught_up(known), reader, context)
                await context.emit([started(known := await self._follower.accepted(known))])
                return Detached(known.ids)
        job, error = await submission.outcome()
        if request.detach and submission.accepted_as:
            return Detached(submission.accepted_as)
        is_down = isinstance(error, Unreachable) and not self.runtime.gateway.http.reachable
        if error and not (is_down and self._settings.max_resumes and submission.accepted_as):
            await self._replies.explain(job, None, error, context)
            raise error
        return await self._reply(job, reader, context, submission)

    async def _reply(
        self, job: Job, reader: TurnReader, context: RequestContext, own: Submission | None = None
    ) -> Answer:
        """Waits until the job asks or ends. `own` is the submission that this caller made of it."""
        output = own.runner.output if own else None
        try:
            if not output:
                if own and self.runtime.in_flight.draining:
                    raise shut_down()
                async with self.runtime.in_flight.limited(None):
                    job = await self._follower.follow(job, reader, is_told=bool(own and own.accepted_as))
                output = await self._texts.output(job)
                if job.run_id and not (reader.job and reader.job.run_id == job.run_id):
                    await reader.show(job, replayed(job, output))
            if job.error:
                raise job.error.error()
            await self._lookup.note_ask(job, output, context, reader.stream, again=own is None)
            return await self._replies.answer(job, output, context)
        except BridgeError as error:
            await self._replies.explain(job, output, error, context, was_streamed=reader.stream and not job.run.typed)
            raise
        finally:
            reader.close()

    async def _stop(self, request: StopRequest, caller: Caller) -> Stopped:
        is_own, named = True, self._accounts.named(caller.sender)
        if request.job.handle and ids.is_job_id(request.job.handle):
            job = await self._lookup.by_id(caller, request.job.handle, is_operator=bool(named and named.operator))
            is_own = job.caller.label == caller.label
        else:
            job = await self._lookup.job(caller, request.job)
        job = await self._lookup.caught_up(job) if job.state == "input_required" else job
        job, is_stopped = await self._follower.stop(await self._follower.standing(job) if is_own else job)
        if job.error and job.run_id and not (job.successor or job.is_under_way):
            job, is_stopped = await self._reject_calls(job, is_stopped)
        self.stopped(job.id)
        return Stopped(job.ids if is_own else None, is_stopped, job.total_usage)

    async def _reject_calls(self, job: Job, is_stopped: bool) -> tuple[Job, bool]:
        """A job that has ended may have left a run that waits for approval, and blocks its conversation."""
        with suppress(Unreachable, Refused):  # the job has ended all the same
            if rejection := await approvals.reject(self._accounts.client(job.conversation.user), job):
                return await self.store.update(job, Stray(rejection.run_id, rejection.usage)) or job, True
        return job, is_stopped

    async def _file(self, request: FileRequest, context: RequestContext) -> Result:
        job, run_id = await self._lookup.job(context.caller, request.job), None
        if request.job.handle and request.filename:
            run_id = ids.Handle.read(request.job.handle).target
        if job.answered and not any(request.filename in files for _, files in (await self._texts.files(job))[:1]):
            job = await self._follower.standing(job)
        return await self._replies.piece(job, run_id, request, context)

    async def _standing(self, caller: Caller, ref: JobRef) -> Job:
        return await self._follower.standing(await self._lookup.job(caller, ref))

    async def _steer(self, request: SteerRequest, caller: Caller) -> Notice:
        """It returns once the row has the words. The job's owner does the rest."""
        job, text = await self._standing(caller, request.job), request.prompt
        _check_text(text or "")
        try:
            job = await self.store.update(job, Steer(Steering(text) if text else Steering(finish="asked"))) or job
        except Refused as refused:
            raise _not_steered(refused.job) from None
        said = "The job goes on with your words" if text else "The job is writing up what it has"
        return Notice(f"{said}. Get its answer with /result {job.ids.handle}", asdict(job.ids))

    async def _transcript(self, request: TranscriptRequest, caller: Caller) -> Transcript:
        if request.conversation is None:
            job = await self._lookup.job(caller, request.job)
        else:
            where = await self._lookup.conversation(caller, request.conversation)
            if self._session or not (latest := await self.store.latest(where.thread_id)):
                raise ids.unknown_conversation()
            job = latest
        return await self._views.transcript(job, request)

    async def _delete(self, request: DeleteRequest, caller: Caller) -> Notice:
        if self._session:
            raise Forbidden("A named session's conversation is all its callers', so none may delete it: use /new")
        where = (await self._lookup.job(caller, request.job)).conversation
        await self.eraser.delete(where)
        memory = "A long-term memory that it shares with other conversations is not touched: /forget erases yours."
        memory = "Its own long-term memory is erased too." if self.eraser.has_own_memory(where) else memory
        text = f"The conversation is erased: its jobs, its thread and its files. {memory} {WHAT_STAYS}"
        return Notice(text, {"deleted": True, "conversation": where.name})

    async def _plain(self, request: PlainRequest, caller: Caller) -> Notice:
        accounts = self._accounts
        own = accounts.own_users(self.store.scope, caller)
        if request.action == "models":
            return await catalog.list_models(accounts.service, self._settings)
        if request.action == "skills":
            return await catalog.list_skills(accounts.client(own[0]) if own else accounts.service)
        if not accounts.uses_token or self._session:
            raise Forbidden(
                "You have no DeerFlow user of your own here, so its memory is not yours to read or erase: "
                "that takes a host with deerflow_token and no named session"
            )
        _check_user(request.user, caller)
        if request.conversation is None and request.user is not None:
            own = [accounts.named_user(self.store.scope, ids.tag_of_user(request.user))]
        if request.conversation is not None:
            where = await self._lookup.conversation(caller, request.conversation, request.user)
            own = [where.user] if where.user else []
        if not own:
            raise Forbidden(
                "Only a DeerFlow user of your own has a memory to read or erase: sign your requests, "
                "or name a conversation, as in /continue KEY /memory"
            )
        if request.action == "memory":
            return await memory.show_memory(accounts.client(own[0]))
        await self._chores.erase_memory(own[0])
        return Notice("DeerFlow has forgotten what it remembered of you.", {"forgotten": True})

    async def _new(self, context: RequestContext) -> Notice:
        if not (self._session and isinstance(session := self._threads, Session)):
            raise BadInput("/new is for a named session: here every prompt starts a new conversation anyway")
        lock = self._session.limiter.hold(lambda _: context.emit([Queued()]), owner=context.caller.label)
        async with self.runtime.in_flight.limited(self._settings.run_timeout_s), lock:
            await self._accounts.identify()
            await session.retire(retired := await session.current())
            job = await self.store.latest((await self.importer.thread(retired)).thread_id)
            if job and job.state == "input_required":
                with suppress(Refused):
                    await self.store.update(job, Stop(MOVED_ON, only="input_required"))
            fresh = (await session.current()).conversation
        return Notice("The session is on a fresh thread.", {"conversation": session.name, "thread_id": fresh.thread_id})


def _check_user(user: str | None, caller: Caller) -> None:
    if user is not None and not caller.is_workflow:
        raise BadInput("Only a TASK may name a `user`: a Synadia caller signs to have a memory of its own")


def _check_text(*texts: str) -> None:
    if any("\0" in text for text in texts):
        raise BadInput("The prompt holds a NUL character, which DeerFlow cannot store: send binary data as a file")


def _not_steered(job: Job | None) -> BridgeError:
    if job is None:
        return ids.unknown_handle()
    if job.is_under_way and not job.stop:
        return BadInput(f"A job takes {steering.MAX_STEERS} steers, of {steering.MAX_STEER_CHARS:,} characters in all")
    handle = job.ids.handle
    if job.state == "input_required":
        return NotRunning("The job is asking a question", handle=handle).then(f"Answer it: /result {handle} asks again")
    error = NotRunning("The job is being stopped" if job.stop else f"The job has ended ({job.state})", handle=handle)
    return error.then(f"To say more, go on with its conversation: /continue {handle} PROMPT")
