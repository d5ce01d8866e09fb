"""Work that any host does later: cancelling a run that came too late, erasing a memory again, and retention."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass, replace

from cosmo_deerflow.errors import BridgeError
from cosmo_deerflow.gateway.launch import cancel_run
from cosmo_deerflow.gateway.wire import unix_time
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.jobs import Conversation, Job, Refused, Stray
from cosmo_deerflow.model.stored import Chore
from cosmo_deerflow.store.backlog import Backlog
from cosmo_deerflow.store.conversations import ERASING_S, ConversationStore
from cosmo_deerflow.store.jobs import JobStore
from cosmo_deerflow.threads import records
from cosmo_deerflow.threads.accounts import Accounts
from cosmo_deerflow.threads.runs import list_runs

log = logging.getLogger(__name__)

STRAY_WATCH_S = 3600
# After DeerFlow's debounce. An erasure does not cancel the extraction of facts, a model call that may take long.
ERASE_AGAIN_S = (3, 15, 60, 300)
IDLE_AT_ONCE = 100


@dataclass
class Chores:
    """The chores of one scope."""

    accounts: Accounts
    store: JobStore
    backlog: Backlog
    conversations: ConversationStore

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

    async def delete_idle(self, max_age_s: float) -> None:
        before = self.store.now() - max_age_s
        while idle := await self.conversations.idle(before, IDLE_AT_ONCE):
            for conversation, used in idle:
                try:
                    if (active := await self._last_active(conversation)) >= before:
                        await self.conversations.keep(conversation, active)
                    else:
                        await self._delete(conversation, used)
                except BridgeError as error:  # one thread's trouble must not shield the others
                    await self.accounts.check()
                    log.warning("thread %s: %s", conversation.thread_id, error.cause)
                    await self.conversations.keep(conversation, self.store.now())

    async def _last_active(self, conversation: Conversation) -> float:
        """Through us or in DeerFlow's UI. Now, for one that is kept however long it is idle."""
        job, gateway = await self.store.latest(conversation.thread_id), self.accounts.client(conversation.user)
        if not conversation.made or (job and job.is_under_way):
            return self.store.now()
        listed, thread = await list_runs(gateway, conversation), await gateway.thread(conversation.thread_id)
        asks = job and job.state == "input_required" and listed and listed[0].run.job == job.id
        # 2.0 deletes a thread even under a run.
        if thread and (thread.metadata.get(records.PINNED) or asks or (listed and listed[0].info.active)):
            return self.store.now()
        stamps = [*([thread.updated_at] if thread else []), *(one.info.updated_at for one in listed[:1])]
        return max([job.updated if job else 0, *map(unix_time, stamps)])

    async def _delete(self, conversation: Conversation, used: float) -> None:
        """The rows go last, so that another host can finish what a crash has cut."""
        began, accounts, user = time.time(), self.accounts, conversation.user
        if (keys := await self.conversations.mark(conversation, used)) is None:
            return
        is_alone = user == accounts.conversation_user(self.store.scope, conversation.locator)
        if user and is_alone and not ids.tag_in(conversation.locator):  # a named user has other conversations
            await self.erase_memory(user)
        owners = {one.thread_id: one.user for one in (conversation, *(key.thread for key in keys))}
        for thread_id, owner in owners.items():
            if time.time() - began > ERASING_S / 2:  # after a pause, the name may be in use again
                return
            await accounts.client(owner).delete_thread(thread_id)
        await self.conversations.erase(conversation)
        log.info("deleted idle thread=%s", conversation.thread_id)
