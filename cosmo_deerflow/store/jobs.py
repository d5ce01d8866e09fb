"""The one writer of jobs. Each change is a guarded write, with all that follows from it in the same transaction."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from cosmo_deerflow.errors import Overloaded
from cosmo_deerflow.model import ids, jobs
from cosmo_deerflow.model.jobs import Adopt, Change, Conversation, Job, Refused, Release, Succeed, Supersede
from cosmo_deerflow.model.requests import Caller
from cosmo_deerflow.model.stored import Output, Prompt, ToolUse
from cosmo_deerflow.store.database import Conflict, Database, Effort, Work, query
from cosmo_deerflow.store.rows import SERVED, TOKEN_REALM, Credentials, Rows, decode, encode, folded, words_of

__all__ = ["Conflict", "JobStore", "NoRoom", "Texts", "running_on"]

LEASE_S = 10.0
DAY_S = 86400
MAX_QUEUED_JOBS = 10_000
MAX_QUEUED_BYTES = 4 << 30  # of prompts and files

_INSERT = """INSERT INTO cosmo_jobs
    (id, scope, realm, thread_id, position, key_id, caller, state, owner, lease, updated, version, body)
    VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, {now} + $10, $11, 0, $12)"""
# A write by the owner renews the lease, and anyone else's leaves it. An adoption needs it to have passed.
_UPDATE = """UPDATE cosmo_jobs SET state = $3, owner = $4, updated = $5, body = $6, version = version + 1,
        lease = CASE WHEN $7 THEN coalesce({now} + $8, lease) END
    WHERE id = $1 AND version = $2 AND (NOT $9 OR lease < {now}) RETURNING 1"""
_USE_CONVERSATION = """INSERT INTO cosmo_conversations (scope, thread_id, realm, used, body) VALUES ($1, $2, $3, $4, $5)
    ON CONFLICT (scope, thread_id) DO UPDATE SET used = excluded.used WHERE cosmo_conversations.erasing IS NULL
    RETURNING 1"""
_NOTE_RUN = """INSERT INTO cosmo_runs VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT (job, number) DO UPDATE
    SET id = coalesce($3, cosmo_runs.id), words = coalesce($4, cosmo_runs.words),
        later_words = coalesce(cosmo_runs.later_words || $5, $5, cosmo_runs.later_words),
        prompt = coalesce($6, cosmo_runs.prompt), output = coalesce($7, cosmo_runs.output)"""
_NOTE_CALL = "INSERT INTO cosmo_calls VALUES ($1, $2, $3, $4) ON CONFLICT (job, id) DO UPDATE SET body = $4"
_HAS_WORDS = """EXISTS (SELECT 1 FROM cosmo_runs
    WHERE job = cosmo_jobs.id AND ({find}(words, $N) > 0 OR {find}(later_words, $N) > 0))"""
_SPEND = """INSERT INTO cosmo_spending VALUES ($1, $2, $3, $4, $5)
    ON CONFLICT (scope, caller, day, realm) DO UPDATE SET tokens = cosmo_spending.tokens + $5"""
_STANDING = f"""SELECT (SELECT count(*) FROM cosmo_jobs WHERE {SERVED} AND state = 'running' AND caller = $4),
    (SELECT coalesce(sum(tokens), 0) FROM cosmo_spending WHERE {SERVED} AND caller = $4 AND day = $5)"""
Writing = Work[list[tuple[str, Job | None]]]  # gives each job that it wrote, or None for one that is gone


class NoRoom(Exception):
    """The caller has as many jobs running as it may."""


@dataclass(frozen=True, slots=True)
class Texts:
    """What is stored with a write, for the job's latest run."""

    prompt: Prompt | None = None
    output: Output | None = None
    calls: Sequence[ToolUse] = ()  # those that are new, or have ended, since the last write


@dataclass(frozen=True, slots=True)
class _Realm:
    """The credentials that a row belongs to."""

    login: str
    uses_token: bool


async def running_on(database: Database, thread_id: str) -> "tuple[JobStore, Job] | None":
    """The job that runs on a thread, whatever its scope, and a way to change it."""
    find = "SELECT scope, realm, body FROM cosmo_jobs WHERE thread_id = $1 AND state IN ('queued', 'running')"
    for scope, realm, body in await database.read(query(find, thread_id), "quick"):
        if (job := decode(Job, body)).state == "running":
            return JobStore(database, scope, _Realm(realm.removeprefix("login:"), realm == TOKEN_REALM)), job
    return None


class JobStore(Rows):
    """The jobs of one scope. With `keeps_events`, each change of state leaves an event to be published.

    `listeners` hear of each write through this object, with None for a job that is gone.
    """

    def __init__(self, database: Database, scope: str, credentials: Credentials, *, keeps_events: bool = False) -> None:
        super().__init__(database, scope, credentials)
        self.listeners: list[Callable[[str, Job | None], None]] = []
        self._keeps_events = keeps_events

    async def add(self, job: Job, previous: Job | None, texts: Texts = Texts(), max_runs: int | None = None) -> Job:
        """`previous` is the conversation's latest job, as it was read. Raises Conflict if that has changed, if
        the key is taken, or if the conversation is being erased."""
        effort: Effort = "durable" if job.state == "queued" else "quick"
        try:
            await self._write(self._add(job, previous, texts, max_runs), effort)
        except Refused:
            raise Conflict from None
        return job

    async def update(
        self, job: Job, change: Change, by: str | None = None, texts: Texts = Texts(), max_runs: int | None = None
    ) -> Job | None:
        """The job after `change`. If it has moved since it was read, the change is tried on it as it now is.

        Raises Refused, or LeaseLost if the change is an owner's and `by` is not the owner.
        """
        effort: Effort = "durable" if isinstance(change, jobs.Enqueue | jobs.Stop | jobs.Steer) else "quick"
        while True:
            moved = jobs.apply(job, change, by, self.now())
            try:
                await self._write(self._save(job, moved, change, by, texts, max_runs), effort)
                return moved
            except Conflict:
                fresh = await self.get(job.id)
            if fresh is None or (fresh.version == job.version and isinstance(change, Adopt | jobs.Reopen)):
                raise Refused(fresh)
            job = fresh

    async def renew(self, owners: Collection[str]) -> None:
        renew = "UPDATE cosmo_jobs SET lease = {now} + $3 WHERE scope = $2 AND lease IS NOT NULL AND owner IN {ids}"
        await self.database.write(query(renew, json.dumps(list(owners)), self.scope, LEASE_S))

    async def get(self, job_id: str) -> Job | None:
        return await self._one("id = $4", job_id)

    async def by_run(self, run_id: str) -> Job | None:
        return await self._one("id = (SELECT job FROM cosmo_runs WHERE id = $4 LIMIT 1)", run_id)

    async def latest(self, thread_id: str) -> Job | None:
        return await self._one("thread_id = $4 ORDER BY position DESC LIMIT 1", thread_id)

    async def oldest_queued(self, caller: str) -> Job | None:
        return await self._one("state = 'queued' AND caller = $4 AND lease IS NULL ORDER BY updated LIMIT 1", caller)

    async def by_key(self, caller: Caller, key: str) -> tuple[Job | None, bool]:
        """The key's job, and whether it had one that was erased. A key that was used unsigned is its holder's too."""
        find = f"""SELECT body FROM cosmo_jobs WHERE key_id = $4 AND {SERVED}
            UNION ALL SELECT NULL FROM cosmo_erased_keys WHERE key_id = $4 AND realm IN ($2, $3)"""
        for sender in dict.fromkeys([caller.sender, ""]):
            for (body,) in await self.look_up(find, self.key_id(sender, key)):
                return (decode(Job, body), False) if body else (None, True)
        return None, False

    async def of_conversation(self, where: Conversation, limit: int | None) -> list[Job]:
        """Its jobs, or the latest `limit`, in their order. One that was imported late may have a place below 0."""
        latest = f"SELECT body FROM cosmo_jobs WHERE {SERVED} AND thread_id = $4 ORDER BY position DESC LIMIT $5"
        found = [decode(Job, body) for (body,) in await self.select(latest, where.thread_id, limit or 1 << 30)]
        return sorted(found, key=lambda job: abs(job.position))

    async def page(
        self,
        caller: str | None,
        offset: int,
        limit: int,
        state: str | None = None,
        since: float | None = None,
        search: str | None = None,
    ) -> list[tuple[Job, str | None]]:
        """A caller's jobs or everyone's, with their titles, the most recently active first."""
        wanted = {"caller = $N": caller, "state = $N": state, "updated >= $N": since, _HAS_WORDS: folded(search)}
        given = {condition: value for condition, value in wanted.items() if value is not None}
        which = "".join(f" AND {condition.replace('$N', f'${at}')}" for at, condition in enumerate(given, 6))
        title = "SELECT title FROM cosmo_conversations WHERE scope = $1 AND thread_id = cosmo_jobs.thread_id"
        newest = f"SELECT body, ({title}) FROM cosmo_jobs WHERE {SERVED}{which} ORDER BY updated DESC, id DESC"
        work = query(f"{newest} LIMIT $4 OFFSET $5", *self.served, limit, offset, *given.values())
        rows = await (self.database.scan if search or (state and not caller) else self.database.read)(work)
        return [(decode(Job, body), title and decode(str, title)) for body, title in rows]

    async def versions(self, job_ids: Collection[str]) -> dict[str, int]:
        rows = query("SELECT id, version FROM cosmo_jobs WHERE id IN {ids}", json.dumps(list(job_ids)))
        return {row[0]: row[1] for row in await self.database.read(rows)}

    async def standing(self, caller: Caller) -> tuple[int, int]:
        """How many jobs the caller has running, and its tokens of today."""
        return await self.database.read(self._standing(caller), "quick")

    async def due(self) -> tuple[list[tuple[Job, float]], dict[str, float]]:
        """The jobs whose leases have passed, with when; and for each caller in the queue, since when it has waited."""
        return await self.database.read(self._due())

    def _due(self) -> Work[tuple[list[tuple[Job, float]], dict[str, float]]]:
        [(now,)] = yield ("SELECT {now}",)
        lapsed = yield f"SELECT body, lease FROM cosmo_jobs WHERE {SERVED} AND lease < $4", *self.served, now
        queued = f"SELECT caller, min(updated) FROM cosmo_jobs WHERE {SERVED} AND state = 'queued' AND lease IS NULL"
        waiting = yield f"{queued} GROUP BY caller", *self.served
        self.database.set_clock(now)
        return [(decode(Job, body), lease) for body, lease in lapsed], {row[0]: row[1] for row in waiting}

    async def _one(self, condition: str, *arguments: object) -> Job | None:
        rows = await self.look_up(f"SELECT body FROM cosmo_jobs WHERE {SERVED} AND {condition}", *arguments)
        return decode(Job, rows[0][0]) if rows else None

    async def _write(self, work: Writing, effort: Effort) -> None:
        for job_id, job in await self.database.write(work, effort):
            for listener in self.listeners:
                listener(job_id, job)

    def _add(self, job: Job, previous: Job | None, texts: Texts, max_runs: int | None) -> Writing:
        where = job.conversation
        yield from self._admit(job, max_runs)
        written = (yield from self._change(previous, Succeed(previous.run, job.id))) if previous else []
        names = job.id, self.scope, self.realm(where.user), where.thread_id, job.position, self.key_id_of(job)
        lease_s = LEASE_S if job.owner else 0 if job.state == "running" else None
        state = job.caller.label, job.state, job.owner, lease_s, job.updated
        yield _INSERT, *names, *state, encode(job)
        return [*written, *(yield from self._follow_up(None, job, texts))]

    def _save(
        self,
        job: Job,
        moved: Job | None,
        change: Change,
        by: str | None = None,
        texts: Texts = Texts(),
        max_runs: int | None = None,
    ) -> Writing:
        if moved is None:
            landed = yield "DELETE FROM cosmo_jobs WHERE id = $1 AND version = $2 RETURNING 1", job.id, job.version
        else:
            if isinstance(change, jobs.Reopen | jobs.Begin):
                yield from self._admit(moved, max_runs)
            lease_s = change.delay_s if isinstance(change, Release) else LEASE_S if by and by == moved.owner else None
            has_lease = bool(moved.owner) or moved.state == "running"
            state = moved.state, moved.owner, moved.updated, encode(moved), has_lease, lease_s
            landed = yield _UPDATE, job.id, job.version, *state, type(change) is Adopt
        if not landed:
            raise Conflict
        if isinstance(change, jobs.Undo):
            yield "DELETE FROM cosmo_runs WHERE job = $1 AND number > $2", job.id, moved.run.number if moved else -1
        written = yield from self._follow_up(job, moved, texts)
        if moved and isinstance(change, jobs.Enqueue):
            yield from self._fit_queue(moved)
        return written

    def _change(self, job: Job, change: Change) -> Writing:
        return self._save(job, jobs.apply(job, change, None, self.now()), change)

    def _admit(self, job: Job, max_runs: int | None) -> Work[None]:
        """What a job needs to begin: room for its caller, under a lock, and a conversation that is not being erased."""
        if max_runs and job.state == "running":
            yield _SPEND, self.scope, job.caller.label, 0, "", 0
            if (yield from self._standing(job.caller))[0] >= max_runs:
                raise NoRoom
        where = job.conversation
        used = yield _USE_CONVERSATION, self.scope, where.thread_id, self.realm(where.user), job.updated, encode(where)
        if not used:
            raise Conflict

    def _standing(self, caller: Caller) -> Work[tuple[int, int]]:
        [(running, tokens)] = yield _STANDING, *self.served, caller.label, int(self.now() // DAY_S)
        return running, int(tokens)

    def _fit_queue(self, job: Job) -> Work[None]:
        """One caller may fill half."""
        own = "SELECT prompt FROM cosmo_runs WHERE job = $1 AND number = $2 AND prompt IS NOT NULL"
        bodies = [body for (body,) in (yield own, job.id, job.run.number)]
        size = sum(len(body) + sum(upload.size for upload in decode(Prompt, body).uploads) for body in bodies)
        yield "UPDATE cosmo_jobs SET size = $2 WHERE id = $1", job.id, size
        queued = f"SELECT caller, count(*), sum(size) FROM cosmo_jobs WHERE {SERVED} AND state = 'queued'"
        rows = yield f"{queued} AND lease IS NULL GROUP BY caller", *self.served
        for column, most in (1, MAX_QUEUED_JOBS), (2, MAX_QUEUED_BYTES):
            callers = sum(row[column] for row in rows if row[0] == job.caller.label)
            if callers > most // 2 or sum(row[column] for row in rows) > most:
                limits = f"{MAX_QUEUED_JOBS} jobs or {MAX_QUEUED_BYTES >> 30} GiB"
                raise Overloaded(f"The queue is full: it holds {limits}, and one caller half of that. Try later")

    def _follow_up(self, old: Job | None, new: Job | None, texts: Texts) -> Writing:
        """What a write means for the job's texts, its caller's tokens, its events and its predecessor."""
        job = new or old
        assert job
        realm, written = self.realm(job.conversation.user), [(job.id, new)]
        steers = job.steers[len(old.steers) if old else 0 :]
        is_news = texts.prompt or texts.output or steers or (job.key and not old)
        if new and (is_news or new.run_id not in (None, old and old.run_id)):
            prompt, output = texts.prompt and encode(texts.prompt), texts.output and encode(texts.output)
            later = folded(*(one.text for one in steers), texts.output.title if texts.output else None)
            words = words_of(texts.prompt, job.key.text if job.key else None) if texts.prompt or old is None else None
            yield _NOTE_RUN, job.id, job.run.number, job.run_id, words, later and f"\n{later}", prompt, output
        for at, use in enumerate(texts.calls):
            yield _NOTE_CALL, job.id, ids.digest(use.id, chars=16), job.updated + at / 1e6, encode(use)
        if job.state == "completed" and texts.output and texts.output.tools and not job.run.evidence:
            yield "DELETE FROM cosmo_results WHERE job = $1", job.id
        if texts.output and texts.output.title:
            retitle = "UPDATE cosmo_conversations SET title = $3 WHERE scope = $1 AND thread_id = $2"
            yield retitle, self.scope, job.conversation.thread_id, encode(texts.output.title)
        if tokens := job.total_usage.total_tokens - (old.total_usage.total_tokens if old else 0):
            yield _SPEND, self.scope, job.caller.label, int(job.updated // DAY_S), realm, tokens
        if self._keeps_events and old and job.announced_state != old.announced_state:
            event = self.scope, job.updated, job.id, realm, job.state, job.total_usage.total_tokens
            yield "INSERT INTO cosmo_events VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT DO NOTHING", *event
        was_new = old is None or old.announced_state is None
        if job.predecessor and was_new and not (new and new.tentative):
            for (body,) in (yield "SELECT body FROM cosmo_jobs WHERE id = $1", job.predecessor):
                previous = decode(Job, body)
                if new is None:
                    written += yield from self._change(previous, Succeed(previous.run, None))
                elif previous.state == "input_required":
                    written += yield from self._change(previous, Supersede(job.answers))
        return written
