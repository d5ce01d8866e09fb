"""Tells those who wait on a job that its row has changed, whichever host wrote it."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from cosmo_deerflow.errors import StoreFailed
from cosmo_deerflow.model.jobs import Job, Refused
from cosmo_deerflow.store.jobs import JobStore

POLL_S = 0.25
FIRST_READS_S = (0.02, 0.06)  # a job often changes just after someone begins to wait
OWN_READ_S = 30  # by which a waiter learns that the store is away
Listener = Callable[[Job | None], None]


class Changes:
    """This host's writes are told at once. One query finds all that other hosts have written."""

    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._listeners: dict[str, dict[Listener, int]] = {}  # with the version that each has heard of
        store.listeners.append(self._tell)

    @contextmanager
    def listening(self, job: Job, listener: Listener) -> Iterator[None]:
        (listeners := self._listeners.setdefault(job.id, {}))[listener] = job.version
        try:
            yield
        finally:
            del listeners[listener]
            if not listeners:
                del self._listeners[job.id]

    async def next(self, job: Job) -> Job:
        """The job once it has changed. Raises Refused if it is gone."""
        changed: asyncio.Future[Job | None] = asyncio.get_running_loop().create_future()
        waits_s = iter(FIRST_READS_S)
        with self.listening(job, lambda later: None if changed.done() else changed.set_result(later)):
            while not (await asyncio.wait([changed], timeout=next(waits_s, OWN_READ_S)))[0]:
                self._tell(job.id, await self._store.get(job.id))
        if not (later := changed.result()):
            raise Refused(None)
        return later

    async def until(self, job: Job, is_reached: Callable[[Job], bool], timeout_s: float | None = None) -> Job:
        """The job once `is_reached`, or as it stands after `timeout_s`. Raises Refused if it is gone."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not is_reached(job):
                    job = await self.next(job)
        return job

    async def run(self) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            if heard := {job_id: min(versions.values()) for job_id, versions in self._listeners.items()}:
                with suppress(StoreFailed):
                    versions = await self._store.versions(heard)
                    for job_id in (job_id for job_id, version in heard.items() if versions.get(job_id) != version):
                        self._tell(job_id, await self._store.get(job_id))

    def _tell(self, job_id: str, job: Job | None) -> None:
        listeners = self._listeners.get(job_id, {})
        for listener, version in list(listeners.items()):
            if job is None or job.version > version:
                listeners[listener] = job.version if job else version
                listener(job)
