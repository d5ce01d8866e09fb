"""Work that any host may do later: events to publish, and chores."""

from cosmo_deerflow.model.results import JobState
from cosmo_deerflow.model.stored import Chore
from cosmo_deerflow.store.database import Work, query
from cosmo_deerflow.store.rows import SERVED, Rows, decode, encode

StoredEvent = tuple[float, str, JobState, int]
"""The time, the job, its state and its tokens."""
BATCH = 200
CHORE_S = 30  # after this, another host may take a chore that was not done


class Backlog(Rows):
    """The unpublished events and the chores of one scope."""

    async def events(self) -> list[StoredEvent]:
        oldest = f"SELECT time, job, state, tokens FROM cosmo_events WHERE {SERVED} ORDER BY time LIMIT $4"
        return [(time, job, state, tokens) for time, job, state, tokens in await self.select(oldest, BATCH)]

    async def drop_events(self, events: list[StoredEvent]) -> None:
        def drop() -> Work[None]:
            for time, job, *_ in events:
                yield "DELETE FROM cosmo_events WHERE scope = $1 AND time = $2 AND job = $3", self.scope, time, job

        await self.database.write(drop())

    async def plan(self, chore: Chore, due: float) -> None:
        upsert = """INSERT INTO cosmo_chores VALUES ($1, $2, $3, $4, $5)
            ON CONFLICT (scope, id) DO UPDATE SET due = $4, body = $5"""
        await self.database.write(query(upsert, self.scope, chore.id, self.realm(chore.user), due, encode(chore)))

    async def take_due(self) -> list[Chore]:
        """Each goes to one host, which then plans it again or drops it."""
        due = f"{SERVED} AND due < {{now}}"
        if not await self.select(f"SELECT 1 FROM cosmo_chores WHERE {due} LIMIT 1"):
            return []
        rows = await self.change(f"UPDATE cosmo_chores SET due = {{now}} + $4 WHERE {due} RETURNING body", CHORE_S)
        return [decode(Chore, body) for (body,) in rows]

    async def drop(self, chore: Chore) -> None:
        """One that has been planned anew meanwhile stays."""
        await self.change(f"DELETE FROM cosmo_chores WHERE {SERVED} AND id = $4 AND body = $5", chore.id, encode(chore))
