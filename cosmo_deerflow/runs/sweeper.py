"""Housekeeping that outlives any one host: overdue runs, and old threads."""

import asyncio
import logging
import time
from collections.abc import Container
from datetime import datetime

from cosmo_deerflow.errors import BridgeError
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.gateway.launch import cancel_run
from cosmo_deerflow.runs import records
from cosmo_deerflow.runs.records import RunRecord, ThreadRecord
from cosmo_deerflow.settings.runs import RunSettings

log = logging.getLogger(__name__)

SWEEP_S = 15
DELETE_EVERY_S = 3600
# The run's own host gets the first chance, and reports the timeout as such.
OVERDUE_MARGIN_S = 2
DAY_S = 86400


class Sweeper:
    """Touches only threads of `scopes`, and leaves those `in_use` by this process alone."""

    def __init__(self, gateway: Gateway, options: RunSettings, in_use: Container[str]) -> None:
        self.scopes: set[str] = set()
        self._gateway = gateway
        self._options = options
        self._in_use = in_use
        self._deadlines: dict[tuple[str, datetime], float] = {}  # spares a request for each run on each sweep

    async def run(self) -> None:
        max_age_s = (self._options.delete_threads_after_days or 0) * DAY_S
        every_s = max(1, min(SWEEP_S, self._options.run_timeout_s / 2, max_age_s / 2 or SWEEP_S))
        delete_at, failing = 0.0, False
        while True:
            await asyncio.sleep(every_s)
            try:
                await self.cancel_overdue()
                if max_age_s and time.monotonic() >= delete_at:
                    await self.delete_older_than(max_age_s)
                    delete_at = time.monotonic() + min(DELETE_EVERY_S, max_age_s / 2)
                failing = False
            except BridgeError as error:
                if not failing:
                    log.warning("cannot check for overdue runs: %s", error)
                failing = True

    async def cancel_overdue(self) -> None:
        deadlines = {}
        for scope in list(self.scopes):
            for thread in await self._gateway.search({records.SCOPE: scope}, status="running"):
                if thread.thread_id not in self._in_use:
                    key = thread.thread_id, thread.updated_at
                    known = self._deadlines.get(key, 0)
                    deadlines[key] = known if known > time.time() else await self._enforce(thread.thread_id)
        self._deadlines = deadlines

    async def _enforce(self, thread_id: str) -> float:
        """Cancels the thread's run if it is overdue. Returns when to look again."""
        try:
            run = await self._gateway.latest_run(thread_id)
            if run and run.active and (record := records.read(RunRecord, run.metadata)):
                if record.deadline + OVERDUE_MARGIN_S > time.time():
                    return record.deadline + OVERDUE_MARGIN_S
                await cancel_run(self._gateway, thread_id, run.run_id)
                log.info("cancelled overdue run=%s thread=%s", run.run_id, thread_id)
        except BridgeError as error:  # one thread's trouble must not shield the others
            log.warning("thread %s: %s", thread_id, error)
            return 0
        return float("inf")

    async def delete_older_than(self, age_s: float) -> None:
        for scope in list(self.scopes):
            for thread in await self._gateway.search({records.SCOPE: scope}):
                if thread.updated_at.timestamp() > time.time() - age_s:
                    continue
                record = records.read(ThreadRecord, thread.metadata)
                if not (record and record.made):
                    continue
                # 2.0 deletes a thread even under a run.
                if (run := await self._gateway.latest_run(thread.thread_id)) and run.active:
                    continue
                if thread.thread_id not in self._in_use:
                    await self._gateway.delete_thread(thread.thread_id)
                    log.info("deleted idle thread=%s", thread.thread_id)
