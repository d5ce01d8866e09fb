"""Erases conversations, here and in DeerFlow: on request, for a whole caller, and once they have been idle too long."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass

from cosmo_deerflow.errors import BridgeError, Busy
from cosmo_deerflow.gateway.launch import cancel_run
from cosmo_deerflow.gateway.wire import unix_time
from cosmo_deerflow.jobs.chores import Chores
from cosmo_deerflow.jobs.follower import SETTLE_S, Follower
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.jobs import Conversation, Key, Refused
from cosmo_deerflow.model.requests import Caller
from cosmo_deerflow.store.conversations import ERASING_S, ConversationStore
from cosmo_deerflow.store.jobs import JobStore
from cosmo_deerflow.threads import records
from cosmo_deerflow.threads.conversations import Threads
from cosmo_deerflow.threads.runs import list_runs

log = logging.getLogger(__name__)

AT_ONCE = 100
WHAT_STAYS = (
    "DeerFlow 2.0 and 2.1 keep each run's prompt and answer in their own `runs` table, which only their operator can "
    "clear; later releases delete those too."
)


@dataclass
class Eraser:
    """The rows are marked first and erased last, so that whatever a crash cuts can be done again."""

    threads: Threads
    store: JobStore
    conversations: ConversationStore
    follower: Follower
    chores: Chores

    def __post_init__(self) -> None:
        self._accounts = self.threads.accounts

    def has_own_memory(self, where: Conversation) -> bool:
        """Whether its DeerFlow user has no other conversation."""
        is_alone = where.user == self._accounts.conversation_user(self.store.scope, where.locator)
        return is_alone and not ids.tag_in(where.locator)

    async def delete(self, where: Conversation) -> None:
        """Stops what runs in it, and frees its keys."""
        await self._delete(where)
        await self.conversations.database.purge()

    async def erase_caller(self, caller: Caller, user: str | None) -> int:
        """All conversations of a caller, or of one `user` of a workflow, and their memory. Gives how many they were."""
        accounts, scope, tag = self._accounts, self.store.scope, ids.tag_of_user(user)
        own = [accounts.named_user(scope, tag)] if tag and accounts.uses_token else accounts.own_users(scope, caller)
        found = [where for where in await self.conversations.of_caller(caller.label) if where.locator.endswith(tag)]
        for where in found:
            await self._delete(where)
            own += [where.user] if where.user and ids.tag_in(where.locator) else []
        for owner in dict.fromkeys(own):
            for thread in await accounts.client(owner).search({records.SCOPE: scope}):  # those that the store lacks
                await accounts.client(owner).delete_thread(thread.thread_id)
            await self.chores.erase_memory(owner)
        await self.conversations.database.purge()
        return len(found)

    async def delete_idle(self, max_age_s: float) -> None:
        before = self.store.now() - max_age_s
        while idle := await self.conversations.idle(before, AT_ONCE):
            for where, used in idle:
                try:
                    if (active := await self._last_active(where)) >= before:
                        await self.conversations.keep(where, active)
                    elif (keys := await self.conversations.mark(where, used)) is not None:
                        await self._erase(where, keys, frees_keys=False)
                        log.info("deleted idle thread=%s", where.thread_id)
                except BridgeError as error:  # one thread's trouble must not shield the others
                    await self._accounts.check()
                    log.warning("thread %s: %s", where.thread_id, error.cause)
                    await self.conversations.keep(where, self.store.now())
            await self.conversations.database.purge()

    async def _last_active(self, where: Conversation) -> float:
        """Through us or in DeerFlow's UI. Now, for one that is kept however long it is idle."""
        job, gateway = await self.store.latest(where.thread_id), self._accounts.client(where.user)
        if not where.made or (job and job.is_under_way):
            return self.store.now()
        listed, thread = await list_runs(gateway, where), await gateway.thread(where.thread_id)
        asks = job and job.state == "input_required" and listed and listed[0].run.job == job.id
        # 2.0 deletes a thread even under a run.
        if thread and (thread.metadata.get(records.PINNED) or asks or (listed and listed[0].info.active)):
            return self.store.now()
        stamps = [*([thread.updated_at] if thread else []), *(one.info.updated_at for one in listed[:1])]
        return max([job.updated if job else 0, *map(unix_time, stamps)])

    async def _delete(self, where: Conversation) -> None:
        if (keys := await self.conversations.mark(where)) is None:
            return
        try:
            if (job := await self.store.latest(where.thread_id)) and job.is_under_way:
                job, _ = await self.follower.stop(job)
                with suppress(Refused):  # its owner counts its last tokens
                    await self.follower.changes.until(job, lambda later: not later.is_under_way, SETTLE_S)
            gateway = self._accounts.client(where.user)
            if (run := await gateway.latest_run(where.thread_id)) and run.active:  # as from DeerFlow's UI
                await cancel_run(gateway, where.thread_id, run.run_id)
            await self._erase(where, keys, frees_keys=True)
        except BridgeError:
            await self.conversations.keep(where, self.store.now())
            raise

    async def _erase(self, where: Conversation, keys: list[Key], *, frees_keys: bool) -> None:
        began = time.time()
        if where.user and self.has_own_memory(where):
            await self.chores.erase_memory(where.user)
        for thread_id, owner in {one.thread_id: one.user for one in (where, *(key.thread for key in keys))}.items():
            if time.time() - began > ERASING_S / 2:  # after a pause, the name may be in use again
                raise Busy("The conversation could not be erased in time: ask again")
            await self._accounts.client(owner).delete_thread(thread_id)
        await self.conversations.erase(where, frees_keys=frees_keys)
