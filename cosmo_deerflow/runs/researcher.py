"""DeerFlow as a Neuron: each action, from the TASK's input to the reply."""

import asyncio
import logging
from typing import Any, assert_never

from cosmo_deerflow.errors import BadInput, BridgeError
from cosmo_deerflow.model.events import Queued
from cosmo_deerflow.runs import asks
from cosmo_deerflow.runs.attempt import Attempt
from cosmo_deerflow.runs.catalog import catalog
from cosmo_deerflow.runs.conversations import Conversations, Place
from cosmo_deerflow.runs.engine import Engine
from cosmo_deerflow.runs.handles import Handles
from cosmo_deerflow.runs.replies import Output
from cosmo_deerflow.runs.request import Request
from cosmo_deerflow.runs.results import identity
from cosmo_deerflow.runs.session import Session, Turns
from cosmo_deerflow.synapse.context import TaskContext, current_context
from cosmo_deerflow.synapse.outputs import write_error
from cosmo_deerflow.synapse.sizes import DEV, SizeLimit

log = logging.getLogger(__name__)


class Researcher:
    """Serves one `scope`: callers of another never reach its conversations. With `session`, all its
    callers share one. `size` is the Synapse's limit, for when a stock Axon hides it."""

    def __init__(self, engine: Engine, scope: str, session: str | None = None, size: SizeLimit = DEV) -> None:
        self.engine = engine
        gateway = engine.gateway
        self.conversations = Session(gateway, scope, session) if session else Conversations(gateway, scope)
        self._turns = Turns(engine.options) if session else None
        self._handles = Handles(engine, self.conversations)
        self._size = size

    async def __call__(self, input: dict[str, Any], context: list[Any] | None = None) -> Output:
        self.start()
        job = current_context(self._size)
        try:
            return await self._act(job, Request.read(input, job.context_ref))
        except BridgeError as error:
            return write_error(error)

    def start(self) -> None:
        self.engine.serve(self.conversations.scope)

    def stopped(self, trace_id: str) -> None:
        if self._turns:
            self._turns.drop(trace_id)

    async def drain(self) -> None:
        if self._turns:
            self._turns.slots.close()
        await self.engine.drain()

    async def aclose(self) -> None:
        await self.drain()
        await self.engine.aclose()

    async def _act(self, job: TaskContext, request: Request) -> Output:
        if request.stream is None and job.caller:
            request.stream = job.caller.stream
        match request.action:
            case "run" | "detach":
                return await self._run(job, request)
            case "result":
                return await self._handles.result(job, request)
            case "file":
                return await self._handles.file(job, request)
            case "stop":
                output = await self._handles.stop(job, request)
                if self._turns:
                    self._turns.drop(output["meta"]["run_id"])
                return output
            case "models":
                async with self.engine.errand():
                    return catalog(self.engine.options, await self.engine.gateway.models())
            case "new":
                return await self._new(job)
            case _:
                assert_never(request.action)

    async def _run(self, job: TaskContext, request: Request) -> Output:
        asked = None
        if request.clarification:
            async with self.engine.errand():
                asked = await asks.find(self.conversations, job, request.clarification)
        if asked and asked.ask:
            job.finalize |= asked.ask.finalize
            request.stream = asked.ask.stream if request.stream is None else request.stream
        attempt = Attempt(self.engine, self.conversations, self._turns, job, request, asked)
        if job.caller and job.caller.private:
            await self.engine.require_no_memory()
        return await (self._detach(attempt) if request.action == "detach" else attempt.run())

    async def _detach(self, attempt: Attempt) -> Output:
        """The run keeps its slot and its deadline, in a task that no STOP reaches once it has started."""
        started: asyncio.Future[Output] = asyncio.get_running_loop().create_future()

        async def run() -> None:
            try:
                await attempt.run()
            except Exception as error:
                if not started.done():
                    started.set_exception(error)
                elif not isinstance(error, BridgeError):
                    log.exception("a detached run could not be followed")

        def on_start(place: Place, run_id: str) -> None:
            if not started.done():
                meta = identity(place, run_id)
                started.set_result({"response": meta["handle"], "meta": meta})

        attempt.on_start = on_start
        task = self.engine.tasks.spawn(run())
        try:
            return await started
        except asyncio.CancelledError:
            task.cancel()
            await asyncio.wait([task])
            raise

    async def _new(self, job: TaskContext) -> Output:
        if not (self._turns and isinstance(self.conversations, Session)):
            raise BadInput("/new is for a named session: here every prompt starts a new conversation anyway")
        turn = self._turns.take(None, lambda _: job.emit([Queued()]))
        async with self.engine.work.limited(self.engine.options.run_timeout_s), turn:
            place = await self.conversations.renew(job)
        meta = {"conversation": place.record.conversation, "thread_id": place.thread_id}
        return {"response": "The session is on a fresh thread.", "meta": meta}
