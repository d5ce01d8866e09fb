"""What a handle is good for, on any replica: a run's result, its files, and stopping it."""

import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from cosmo_deerflow.errors import BridgeError, Busy, TimedOut
from cosmo_deerflow.gateway.follow import Follower
from cosmo_deerflow.gateway.launch import cancel_run
from cosmo_deerflow.gateway.wire import RunInfo
from cosmo_deerflow.model import ids as keys
from cosmo_deerflow.model.events import Emit, Event, RunStarted, ignore
from cosmo_deerflow.model.ids import Handle
from cosmo_deerflow.runs import records
from cosmo_deerflow.runs.conversations import Conversations, Place
from cosmo_deerflow.runs.engine import Engine
from cosmo_deerflow.runs.recall import recall
from cosmo_deerflow.runs.records import RunRecord
from cosmo_deerflow.runs.replies import Output, add_way_back, reply, shown
from cosmo_deerflow.runs.request import Request
from cosmo_deerflow.runs.results import Finished, identity
from cosmo_deerflow.synapse.context import TaskContext

REMEMBERED_DOWNLOADS = 32
# By then some replica has cancelled an overdue run, unless it cannot be cancelled.
OVERDUE_WAIT_S = 120


@dataclass(frozen=True, slots=True)
class _Located:
    place: Place
    run_id: str
    run: RunInfo
    record: RunRecord


class Handles:
    def __init__(self, engine: Engine, conversations: Conversations) -> None:
        self._engine = engine
        self._gateway = engine.gateway
        self._conversations = conversations
        self._downloads: OrderedDict[tuple[str, Handle], Finished] = OrderedDict()

    async def result(self, job: TaskContext, request: Request) -> Output:
        """Only watches: a STOP, or a follower who leaves, does not cancel the run."""

        async def emit(events: Sequence[Event]) -> None:
            await job.emit(shown(events, request, self._engine.options))

        async with self._engine.errand():
            found = await self._locate(job, request)
        place, handle = found.place, found.place.handle(found.run_id)
        wait_s = max(found.record.deadline - time.time(), 0) + OVERDUE_WAIT_S
        try:
            async with self._engine.work.limited(wait_s), self._engine.followers.hold():
                if found.run.active and not found.record.detached:
                    await self._gateway.annotate(place.thread_id, {records.FOLLOWED: found.run_id})
                await emit([RunStarted(handle, place.record.conversation)])
                finished = await self._collect(found, emit)
                latest = await self._gateway.latest_run(place.thread_id) if finished.outcome.question else None
                is_open = latest is not None and latest.run_id == found.run_id
                return await reply(self._conversations, job, request, finished, found.record.choice, is_open)
        except TimedOut:
            raise TimedOut("The run is past its deadline, yet DeerFlow has not ended it") from None
        except BridgeError as error:
            add_way_back(error, handle)
            raise

    async def stop(self, job: TaskContext, request: Request) -> Output:
        async with self._engine.errand():
            found = await self._locate(job, request)
            run: RunInfo | None = found.run
            if found.run.active:
                run = await cancel_run(self._gateway, found.place.thread_id, found.run_id)
        stopped = run is None or run.status == "interrupted"
        response = "The run is stopped." if stopped else "The run had already finished."
        return {"response": response, "meta": identity(found.place, found.run_id) | {"stopped": stopped}}

    async def file(self, job: TaskContext, request: Request) -> Output:
        key = job.sender, Handle.read(request.handle)
        async with self._engine.errand():
            # A download asks for hundreds of pieces, and only its first reads the run.
            finished = self._downloads.get(key) if request.offset else None
            if finished is None:
                found = await self._locate(job, request)
                if found.run.active:
                    raise Busy("The run is still going: its files come with its result")
                finished = await self._collect(found, ignore)
            self._downloads[key] = finished
            self._downloads.move_to_end(key)
            if len(self._downloads) > REMEMBERED_DOWNLOADS:
                self._downloads.popitem(last=False)
            return await finished.piece(self._gateway, job, request.filename, request.offset)

    async def _locate(self, job: TaskContext, request: Request) -> _Located:
        handle = Handle.read(request.handle)
        place = await self._conversations.find(job, handle)
        run = await self._gateway.run(place.thread_id, handle.target)
        if not (run and (record := records.read(RunRecord, run.metadata))):
            raise keys.unknown_handle()
        return _Located(place, handle.target, run, record)

    async def _collect(self, found: _Located, emit: Emit) -> Finished:
        ids = found.place.thread_id, found.run_id
        follower = Follower(self._gateway, *ids, partial(recall, self._gateway, *ids, found.record), emit)
        return Finished(found.place, found.run_id, await follower.collect())
