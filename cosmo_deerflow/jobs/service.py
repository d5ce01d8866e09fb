"""Every request of one scope, typed in and out. It knows neither protocol."""

import time
from dataclasses import replace
from typing import assert_never

from cosmo_deerflow import schemas
from cosmo_deerflow.errors import BadInput, BridgeError
from cosmo_deerflow.jobs import lookup, replies
from cosmo_deerflow.jobs.files import JobFiles
from cosmo_deerflow.jobs.listing import list_jobs
from cosmo_deerflow.jobs.lookup import FoundJob
from cosmo_deerflow.jobs.queue import JobQueue
from cosmo_deerflow.jobs.scope import Scope
from cosmo_deerflow.jobs.stop import stop_job
from cosmo_deerflow.jobs.submission import Submission
from cosmo_deerflow.jobs.sweeper import Sweeper
from cosmo_deerflow.jobs.turns import check_budget
from cosmo_deerflow.jobs.watch import JobWatch
from cosmo_deerflow.jobs.worker import QueueWorker
from cosmo_deerflow.model.events import Queued, RunStarted
from cosmo_deerflow.model.requests import (
    FileRequest,
    ListRequest,
    PlainRequest,
    Request,
    RequestContext,
    ResultRequest,
    RunRequest,
    StopRequest,
)
from cosmo_deerflow.model.results import Answer, Detached, Notice, Result
from cosmo_deerflow.runs import catalog, memory, records, uploads
from cosmo_deerflow.runs.questions import already_answered, find_question
from cosmo_deerflow.runs.runtime import Runtime, turn_of

# By then some replica has cancelled an overdue run, unless it cannot be cancelled.
OVERDUE_WAIT_S = 120


class JobService:
    """DeerFlow for the callers of one `scope`. With `session`, they all share one conversation.

    `private` holds every caller to the check of DeerFlow's memory. Job events go under `events_name`.
    """

    def __init__(
        self,
        runtime: Runtime,
        scope: str,
        *,
        session: str | None = None,
        events_name: str = "df.default",
        private: bool = False,
    ) -> None:
        self.runtime = runtime
        self.scope = Scope(runtime, scope, session, events_name)
        self._private = private
        name = runtime.settings.job_queue
        self._queue = JobQueue(self.scope, runtime.nats, name) if runtime.nats and name else None
        self._files = JobFiles(self.scope)
        self._loops = [
            Sweeper(self.scope, self._queue).run,
            *([QueueWorker(self.scope, self._queue).run] if self._queue else []),
        ]
        self._listening_on: object = None

    async def start(self) -> None:
        """Opens the streams, and starts the housekeeping. It may be called again."""
        nats, events = self.runtime.nats, self.scope.events
        if self._queue and events and nats and self._listening_on is not (nc := await nats()):
            await self._queue.stream.open()
            await events.stream.open()
            self._listening_on = nc
            await events.listen(self.scope.states.wake)
        self.runtime.keep_running(*self._loops)

    def stopped(self, trace_id: str) -> None:
        """A question on this trace will get no answer."""
        if self.scope.session:
            self.scope.session.lock.drop(trace_id)

    async def drain(self) -> None:
        if self.scope.session:
            self.scope.session.lock.limiter.close()
        await self.runtime.drain()

    async def handle(self, request: Request, context: RequestContext) -> Result:
        """Raises BridgeError. Cancelling it cancels the run that it started, but none that it only follows."""
        scope, caller = self.scope, context.caller
        if isinstance(request, RunRequest):
            return await self._run(request, context)
        if isinstance(request, PlainRequest) and request.action == "new":
            return await self._new(context)
        async with self.runtime.errand(caller):
            match request:
                case ResultRequest():
                    found = await lookup.find_job(scope, caller, request.job)
                case StopRequest():
                    return await stop_job(scope, self._queue, caller, request.job)
                case FileRequest():
                    return await self._files.piece(request, context)
                case ListRequest():
                    return await list_jobs(scope, caller, request)
                case PlainRequest():
                    return await self._plain(request, context)
                case _:
                    assert_never(request)
        return await self._result(found, context, bool(request.stream))

    async def _run(self, request: RunRequest, context: RequestContext) -> Answer | Detached:
        submission = None
        try:
            await self._check(request, context)
            asked = None
            if request.reply:
                async with self.runtime.errand(context.caller):
                    asked = await find_question(self.scope.conversations, context, request.reply)
                if asked.ask and context.link:
                    context.link.finalize |= asked.ask.finalize
                    request = replace(request, stream=asked.ask.stream) if request.stream is None else request
            submission = Submission(self.scope, self._queue, request, context, asked)
            reply = await submission.submit()
        except BridgeError as error:
            if not (submission and submission.execution and submission.execution.run):
                self.runtime.report_failure(context.trace_id, context.caller, error)
            raise
        if not isinstance(reply, FoundJob):
            return reply
        if not request.detach:
            return await self._result(reply, context, bool(request.stream))
        ids = reply.conversation.ids(reply.job, reply.job.run_id if reply.job else None)
        await context.emit([RunStarted(ids.handle, ids.conversation, ids.job_id)])
        return Detached(ids)

    async def _check(self, request: RunRequest, context: RequestContext) -> None:
        """All that can be refused before the prompt waits."""
        catalog.run_options(request, self.runtime.settings)
        check_budget(request, self.runtime.settings.token_budget)
        uploads.check_objects(request, self.runtime.bucket)
        if request.key is not None:
            lookup.check_key(context.caller, request.key)
        if request.output_schema is not None:
            await schemas.check_schema(request.output_schema)
        if self._private or context.caller.private:
            await self.runtime.accounts.require_private()
        await self.runtime.accounts.prove()

    async def _result(self, found: FoundJob, context: RequestContext, stream: bool) -> Answer:
        emit = replies.visible(context, stream=stream, tool_outputs=self.runtime.settings.tool_outputs)
        watch = JobWatch(self.scope, found, emit)
        with self.runtime.watchers.hold(turn_of(context.caller)):
            try:
                async with self.runtime.in_flight.limited(None):
                    run = await watch.locate()
                    finished = await watch.result(max(run.record.deadline - time.time(), 0) + OVERDUE_WAIT_S)
                    return await replies.answer(watch, finished, context, stream, again=True)
            except BridgeError as error:
                await replies.explain(watch, error, context, stream)
                raise
            finally:
                watch.release()

    async def _plain(self, request: PlainRequest, context: RequestContext) -> Notice:
        accounts = self.runtime.accounts
        if request.action == "models":
            return await catalog.list_models(accounts.service, self.runtime.settings)
        if request.action == "skills":
            own = accounts.own_users(self.scope.name, context.caller)
            return await catalog.list_skills(accounts.client(own[0]) if own else accounts.service)
        user = await memory.own_user(self.scope.conversations, context.caller, request.conversation)
        if request.action == "memory":
            return await memory.show_memory(accounts, user)
        await memory.erase(accounts, user)
        return Notice("DeerFlow has forgotten what it remembered of you.", {"forgotten": True})

    async def _new(self, context: RequestContext) -> Notice:
        if not (session := self.scope.session):
            raise BadInput("/new is for a named session: here every prompt starts a new conversation anyway")
        turn = session.lock.take(None, lambda _: context.emit([Queued()]), turn_of(context.caller))
        async with self.runtime.in_flight.limited(self.runtime.settings.run_timeout_s), turn:
            await self.runtime.accounts.prove()
            retired, fresh = await session.renew(context.caller)
            if (job := records.latest_job(retired.metadata)) and job.state == "input_required":
                await self.scope.states.change(retired, job, already_answered())
        return Notice("The session is on a fresh thread.", {"conversation": session.name, "thread_id": fresh.thread_id})
