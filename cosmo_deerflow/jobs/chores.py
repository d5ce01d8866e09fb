"""Work that any host does later: cancelling a run that came too late, and erasing a memory again."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace

from cosmo_deerflow.errors import BridgeError
from cosmo_deerflow.gateway.launch import cancel_run
from cosmo_deerflow.gateway.wire import unix_time
from cosmo_deerflow.model.jobs import Conversation, Job, Refused, Stray
from cosmo_deerflow.model.stored import Chore
from cosmo_deerflow.store.backlog import Backlog
from cosmo_deerflow.store.jobs import JobStore
from cosmo_deerflow.threads import records
from cosmo_deerflow.threads.accounts import Accounts
from cosmo_deerflow.threads.runs import list_runs

log = logging.getLogger(__name__)

STRAY_WATCH_S = 3600
# After DeerFlow's debounce. An erasure does not cancel the extraction of facts, a model call that may take long.
ERASE_AGAIN_S = (3, 15, 60, 300)


@dataclass
class Chores:
    """The chores of one scope."""

    accounts: Accounts
    store: JobStore
    backlog: Backlog

    async def look_for_strays(self, job: Job) -> None:
        """For a job with a start request that got no answer, and may yet arrive."""
        where, now = job.conversation, self.store.now()
        await self.backlog.plan(Chore(job.id, now, where.user, (), where), now)

    async def erase_memory(self, user: str) -> None:
        now, gateway = self.store.now(), self.accounts.client(user)
        settled = now + (await gateway.memory_config()).debounce_s
        await self.erase_again(user, now, tuple(settled + delay_s for delay_s in ERASE_AGAIN_S))
        await gateway.erase_memory()

    async def erase_again(self, user: str, asked: float, times: tuple[float, ...]) -> None:
        await self.backlog.plan(Chore(f"erase {user}", asked, user, times), times[0])

    async def do_due(self) -> None:
        for chore in await self.backlog.take_due():
            try:
                await (self._cancel_strays(chore, chore.conversation) if chore.conversation else self._erase(chore))
            except BridgeError as error:  # it is due again soon
                log.warning("a chore failed: %s", error.cause)

    async def _cancel_strays(self, chore: Chore, where: Conversation) -> None:
        gateway, store = self.accounts.client(where.user), self.store
        for listed in await list_runs(gateway, where):
            if listed.run.job != chore.id or not (job := await store.get(chore.id)) or listed.id in job.strays:
                continue
            is_own = (job.is_under_way and job.awaits(listed.run)) or await store.by_run(listed.id)
            info = listed.info
            if info.active and (not is_own or (job.error and not job.is_under_way)):
                info = await cancel_run(gateway, where.thread_id, listed.id) or info
            if not is_own:
                log.warning("cancelled and counted a late run=%s of job=%s", listed.id, job.id)
                with suppress(Refused):
                    await store.update(job, Stray(listed.id, info.usage))
        if (age_s := store.now() - chore.since) < STRAY_WATCH_S:
            await self.backlog.plan(chore, store.now() + age_s / 60)
        else:
            await self.backlog.drop(chore)

    async def _erase(self, chore: Chore) -> None:
        """The later erasures are left out for a user who has talked since, whose new facts they would take too."""
        gateway = self.accounts.client(chore.user)
        latest = await gateway.search({}, limit=len(await gateway.search({records.PINNED: True})) + 1)  # pinned first
        has_talked = any(unix_time(thread.updated_at) > chore.since for thread in latest)
        if not has_talked or len(chore.erase_at) == len(ERASE_AGAIN_S):
            await gateway.erase_memory()
        if later := () if has_talked else tuple(due for due in chore.erase_at[1:] if due > self.store.now()):
            await self.backlog.plan(replace(chore, erase_at=later), later[0])
        else:
            await self.backlog.drop(chore)
