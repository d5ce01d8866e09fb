"""Takes one prompt from admission to its reply: its key, its turn, its slot, its files and its run."""

import asyncio
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

from cosmo_deerflow.concurrency import Shutdown, Ticket, draining
from cosmo_deerflow.errors import BridgeError, Busy, KeyConflict, ShuttingDown, StopFailed
from cosmo_deerflow.gateway.names import needs_conversion
from cosmo_deerflow.jobs import lookup, replies
from cosmo_deerflow.jobs.execution import JobExecution
from cosmo_deerflow.jobs.follower import WAY_BROKE
from cosmo_deerflow.jobs.lookup import FoundJob, KeyThread
from cosmo_deerflow.jobs.queue import JobQueue
from cosmo_deerflow.jobs.scope import Scope
from cosmo_deerflow.jobs.turns import Turn, next_turn
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.events import Queued, RunStarted, Status
from cosmo_deerflow.model.requests import RequestContext, RunRequest
from cosmo_deerflow.model.results import Answer, Detached
from cosmo_deerflow.runs import records, uploads
from cosmo_deerflow.runs.claims import Claim
from cosmo_deerflow.runs.questions import Asked
from cosmo_deerflow.runs.records import KeyRecord
from cosmo_deerflow.runs.runtime import turn_of
from cosmo_deerflow.runs.store import Conversation

BUSY_CHECK_S = 1


class Submission:
    """One prompt or answer. Its work is a task of its own, so that the job can outlive its caller."""

    def __init__(
        self, scope: Scope, queue: JobQueue | None, request: RunRequest, context: RequestContext, asked: Asked | None
    ) -> None:
        self.execution: JobExecution | None = None
        self._scope = scope
        self._runtime = scope.runtime
        self._queue = queue if request.detach and not scope.session else None
        self._request = request
        self._context = context
        self._asked = asked
        self._began = time.time()
        self._reply: asyncio.Future[Answer | Detached | FoundJob] = asyncio.get_running_loop().create_future()
        self._running, self._starting = AsyncExitStack(), AsyncExitStack()
        self._claim: Claim | None = None
        self._fingerprints: list[str] = []
        self._has_waited = False

    async def submit(self) -> Answer | Detached | FoundJob:
        """A FoundJob is the one that the request's key has already."""
        work = self._runtime.tasks.spawn(self._work())
        try:
            return await asyncio.shield(self._reply)
        except asyncio.CancelledError:
            if await self._outlives_caller():
                assert self.execution
                self.execution.leave()
                self._reply.cancel()
                raise
            work.cancel()
            await asyncio.wait([work])
            if not self._reply.cancel() and isinstance(failure := self._reply.exception(), StopFailed):
                raise failure from None
            raise

    async def _outlives_caller(self) -> bool:
        """A job goes on without a caller who has vanished if it has a key, or if someone else follows it."""
        execution = self.execution
        if execution is None or not self._context.caller_vanished():
            return False
        if execution.job.key is None and execution.run:
            with suppress(BridgeError):
                fresh = await self._scope.store.read(execution.conversation.user, execution.conversation.thread_id)
                return fresh is not None and fresh.metadata.get(records.FOLLOWED) == execution.run.id
        return execution.job.key is not None

    async def _work(self) -> None:
        try:
            async with self._runtime.in_flight.limited(None, Shutdown.NEVER) as ticket, self._running, self._starting:
                await self._serve(ticket)
        except Exception as error:
            if not self._reply.done():
                self._reply.set_exception(error)
            elif not isinstance(error, BridgeError):  # those are in the run's log line
                raise

    def _give(self, reply: Answer | Detached | FoundJob) -> None:
        if not self._reply.done():
            self._reply.set_result(reply)

    async def _serve(self, ticket: Ticket) -> None:
        request, context, scope = self._request, self._context, self._scope
        try:
            async with self._runtime.in_flight.limited(scope.settings.run_timeout_s):
                prepared = await self._prepare()
        except ShuttingDown:
            raise draining() from None
        if prepared is None:
            return
        conversation, turn = prepared
        stream = bool(request.stream)
        emit = replies.visible(context, stream=stream, tool_outputs=scope.settings.tool_outputs)
        self.execution = execution = JobExecution(
            scope, conversation, turn.job, context.trace_id, emit, is_detached=request.detach
        )
        try:
            finished = await execution.start(turn, self._began, self._claim, self._started)
            if not self._reply.done():
                ticket.lasts_until(Shutdown.FAREWELL_OVER)
                # Still in turn, so that a session's next run cannot overwrite the files first.
                answer = await replies.answer(execution, finished, context, stream, again=False)
                if scope.session and answer.question:
                    scope.session.lock.keep(str(answer.ids.run_id), context.trace_id)
                self._give(answer)
        except BridgeError as error:
            if not self._reply.done() and (execution.run or (execution.may_have_run and isinstance(error, WAY_BROKE))):
                await replies.explain(execution, error, context, stream)
            raise
        finally:
            execution.release()

    async def _started(self) -> None:
        assert self.execution
        execution, job_ids = self.execution, self.execution.ids
        await self._starting.aclose()
        await execution.emit([RunStarted(job_ids.handle, job_ids.conversation, job_ids.job_id)])
        await uploads.discard_objects(self._request, self._runtime.bucket)
        if self._request.detach:
            with suppress(BridgeError):  # so that a listing has this handle
                await execution.save_progress()
            execution.leave()
            self._give(Detached(job_ids))

    async def _prepare(self) -> tuple[Conversation, Turn] | None:
        """All that comes before the run. None if the reply is given already."""
        request, caller, scope = self._request, self._context.caller, self._scope
        if request.key is not None:
            with self._runtime.watchers.hold(turn_of(caller), request.size):
                # Others with this key wait here, and take no slot.
                alone = scope.key_locks[f"{caller.sender} {request.key}"]
                await self._starting.enter_async_context(alone)
            self._fingerprints = await lookup.fingerprints(scope, request)
            if await self._joined(await lookup.read_key(scope, caller, request.key)):
                return None
        # The turn comes first: prompts that wait for it must not use up the slots that an answer needs.
        if scope.session:
            answering = self._asked.run_id if self._asked else None
            turn_taken = scope.session.lock.take(answering, self._say_queued, turn_of(caller), request.size)
            await self._running.enter_async_context(turn_taken)
        on_wait = None if self._queue else self._say_queued
        has_slot = await scope.quotas.admit(caller, self._running, self._starting, on_wait, request.size)
        while True:
            if self._has_waited:
                await self._context.confirm_caller()
                await scope.quotas.check_tokens(caller)
            try:
                async with AsyncExitStack() as claims:
                    prepared = await self._take_turn(claims)
                    self._starting.push_async_exit(claims.pop_all())
                break
            except Busy:
                if not scope.session:
                    raise
            await self._say_queued()  # behind a run that an earlier host left going
            await asyncio.sleep(BUSY_CHECK_S)
        if prepared and self._queue and not has_slot:
            conversation, turn = prepared
            await self._queue.add(conversation, turn, self._claim)
            await uploads.discard_objects(request, self._runtime.bucket)
            job_ids = conversation.ids(turn.job, None)
            await self._context.emit([RunStarted(job_ids.handle, job_ids.conversation, job_ids.job_id), Queued()])
            self._give(Detached(job_ids))
            return None
        return prepared

    async def _take_turn(self, claims: AsyncExitStack) -> tuple[Conversation, Turn] | None:
        request, caller, scope, key_thread = self._request, self._context.caller, self._scope, None
        held: set[str] = set()

        async def claim(locator: str) -> None:
            if locator not in held:
                held.add(locator)
                self._claim = await claims.enter_async_context(scope.claim(locator))

        if request.key is not None:
            await claim(ids.locator_of(lookup.key_conversation(scope, request.key)))
            if await self._joined(key_thread := await lookup.read_key(scope, caller, request.key)):
                return None
        if self._asked:
            await claim((conversation := self._asked.conversation).record.locator)
            await scope.store.refresh(conversation, to_use=True)
        elif scope.session:
            await claim((conversation := await scope.session.open(caller, request.conversation)).record.locator)
        elif request.conversation is not None:
            await claim(ids.locator_of(request.conversation))
            conversation = await scope.conversations.open(caller, request.conversation)
        else:  # nobody else can name a new conversation
            conversation = key_thread.conversation if key_thread else await scope.conversations.open(caller, None)
        job_id = key_thread.record.job if key_thread and key_thread.record else None
        turn = await next_turn(
            scope, conversation, request, caller, self._asked.run_id if self._asked else None, job_id
        )
        if key_thread:
            record = KeyRecord(job=turn.job.id, locator=conversation.record.locator, fingerprints=self._fingerprints)
            if key_thread.conversation is conversation:
                turn.notes[records.KEY] = record.dump()
            else:
                await scope.store.write(key_thread.conversation, {records.KEY: record.dump()})
        return conversation, await self._with_files(conversation, turn)

    async def _with_files(self, conversation: Conversation, turn: Turn) -> Turn:
        if not (self._request.attachments or self._request.objects):
            return turn
        await self._scope.store.write(conversation, {})  # makes its thread
        stored = await uploads.upload(conversation, self._request, self._runtime.bucket)
        if raw := [file.filename for file in stored if needs_conversion(file.filename) and not file.converted]:
            hint = "its file tools cannot read that unless uploads.auto_convert_documents is on in DeerFlow's config"
            await self._context.emit([Status(f"DeerFlow did not convert {', '.join(raw)} to text: {hint}")])
        return replace(turn, prompt=replace(turn.prompt, uploads=tuple(stored)))

    async def _joined(self, key: KeyThread) -> bool:
        if not (key.found and key.record):
            return False
        if set(key.record.fingerprints).isdisjoint(self._fingerprints):
            raise KeyConflict(
                "That key was used for another request: its prompt, files, conversation, mode, model, assistant "
                "or output_schema differ. Send the same request, or use a new key"
            )
        await uploads.discard_objects(self._request, self._runtime.bucket)
        self._give(key.found)
        return True

    async def _say_queued(self, _: object = None) -> None:
        if not self._has_waited:
            self._has_waited = True
            await self._context.emit([Queued()])
