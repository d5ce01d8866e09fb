"""The conversations that the store knows, the URLs that their tools saw, and erasing them."""

from collections.abc import Collection, Sequence

from cosmo_deerflow.model.jobs import Conversation, Job, Key
from cosmo_deerflow.store.database import Work
from cosmo_deerflow.store.rows import SERVED, Rows, decode, encode

REMEMBERED_URLS = 4000
ERASING_S = 60  # after this, another host may finish an erasure
_ONE = f"{SERVED} AND thread_id = $4"


class ConversationStore(Rows):
    """The conversations of one scope."""

    async def find(self, thread_ids: Sequence[str]) -> Conversation | None:
        for thread_id in thread_ids:
            for (body,) in await self.look_up(f"SELECT body FROM cosmo_conversations WHERE {_ONE}", thread_id):
                return decode(Conversation, body)
        return None

    async def add(self, conversation: Conversation, used: float) -> None:
        """DeerFlow has shown us its thread, so rows of it that name another login are this one's after all."""

        def add() -> Work[None]:
            where = self.scope, conversation.thread_id, self.realm(conversation.user)
            upsert = """INSERT INTO cosmo_conversations (scope, thread_id, realm, used, body)
                VALUES ($1, $2, $3, $4, $5) ON CONFLICT (scope, thread_id) DO UPDATE SET realm = $3, body = $5"""
            yield upsert, *where, used, encode(conversation)
            yield "UPDATE cosmo_jobs SET realm = $3 WHERE scope = $1 AND thread_id = $2 AND realm <> $3", *where

        await self.database.write(add())

    async def of_caller(self, caller: str) -> list[Conversation]:
        theirs = f"SELECT thread_id FROM cosmo_jobs WHERE {SERVED} AND caller = $4"
        rows = await self.select(
            f"SELECT body FROM cosmo_conversations WHERE {SERVED} AND thread_id IN ({theirs})", caller
        )
        return [decode(Conversation, body) for (body,) in rows]

    async def seen(self, conversation: Conversation, fresh: Collection[str]) -> set[str]:
        """Notes the `fresh` hashes of URLs, and gives all that the conversation has."""
        rows = await self.look_up(f"SELECT seen FROM cosmo_conversations WHERE {_ONE}", conversation.thread_id)
        known = rows[0][0].split() if rows else []
        if new := sorted(set(fresh).difference(known)):
            marks = " ".join([*known, *new][-REMEMBERED_URLS:])
            await self.change(f"UPDATE cosmo_conversations SET seen = $5 WHERE {_ONE}", conversation.thread_id, marks)
        return {*known, *fresh}

    async def idle(self, before: float, limit: int) -> list[tuple[Conversation, float]]:
        """Those in which no job has begun since `before`, each with when one last did."""
        unused = f"SELECT body, used FROM cosmo_conversations WHERE {SERVED} AND used < $4"
        rows = await self.select(f"{unused} AND coalesce(erasing, 0) < {{now}} LIMIT $5", before, limit)
        return [(decode(Conversation, body), used) for body, used in rows]

    async def keep(self, conversation: Conversation, used: float) -> None:
        keep = f"UPDATE cosmo_conversations SET used = $5, erasing = NULL WHERE {_ONE} AND used < $5"
        await self.change(keep, conversation.thread_id, used)

    async def mark(self, conversation: Conversation, used: float | None = None) -> list[Key] | None:
        """Closes it to new jobs and gives its keys. None if it is gone or, with `used`, if a job has begun since then
        or another host is at it."""
        mark = f"UPDATE cosmo_conversations SET erasing = {{now}} + $5 WHERE {_ONE}"
        unused, more = ("", []) if used is None else ("AND used = $6 AND coalesce(erasing, 0) < {now}", [used])
        if not await self.change(f"{mark} {unused} RETURNING 1", conversation.thread_id, ERASING_S, *more):
            return None
        keyed = f"SELECT body FROM cosmo_jobs WHERE {_ONE} AND key_id IS NOT NULL"
        return [key for (body,) in await self.select(keyed, conversation.thread_id) if (key := decode(Job, body).key)]

    async def erase(self, conversation: Conversation, *, frees_keys: bool) -> None:
        """Erases a marked one. Its callers' tokens stay counted."""

        def erase() -> Work[None]:
            where, its_jobs = (*self.served, conversation.thread_id), f"SELECT id FROM cosmo_jobs WHERE {_ONE}"
            if (yield f"DELETE FROM cosmo_conversations WHERE {_ONE} AND erasing IS NOT NULL RETURNING 1", *where):
                if not frees_keys:
                    keys = f"SELECT key_id, realm FROM cosmo_jobs WHERE {_ONE} AND key_id IS NOT NULL"
                    yield f"INSERT INTO cosmo_erased_keys {keys} ON CONFLICT DO NOTHING", *where
                for table in "cosmo_runs", "cosmo_calls", "cosmo_results", "cosmo_chunks", "cosmo_asks":
                    yield f"DELETE FROM {table} WHERE job IN ({its_jobs})", *where
                yield f"DELETE FROM cosmo_chores WHERE scope = $1 AND id IN ({its_jobs})", *where
                yield f"DELETE FROM cosmo_jobs WHERE {_ONE}", *where

        await self.database.write(erase(), "durable")
