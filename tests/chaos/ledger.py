"""Reads a job store directly. Triggers can make it keep every version of every job."""

from collections import defaultdict
from contextlib import aclosing
from itertools import pairwise

from cosmo_deerflow.model.jobs import Job
from cosmo_deerflow.settings.runs import RunSettings
from cosmo_deerflow.store.database import query
from cosmo_deerflow.store.opening import database_for
from cosmo_deerflow.store.rows import decode

_NOTE = "INSERT INTO versions VALUES (new.id, new.version, new.body)"
_TRIGGERS = {
    "sqlite": [f"CREATE TRIGGER noted AFTER UPDATE OF version ON cosmo_jobs BEGIN {_NOTE}; END"],
    "postgresql": [
        f"CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {_NOTE}; RETURN NULL; END'",
        "CREATE TRIGGER noted AFTER UPDATE OF version ON cosmo_jobs FOR EACH ROW EXECUTE FUNCTION note()",
    ],
}


async def _run(store, statement, *arguments):
    async with aclosing(database_for(RunSettings(job_store=store))) as database:
        return await database.write(query(statement, *arguments))


async def jobs(store, scope):
    rows = await _run(store, "SELECT body FROM cosmo_jobs WHERE scope = $1 ORDER BY position", scope)
    return [decode(Job, body) for (body,) in rows]


async def keep_versions(store):
    await _run(store, "CREATE TABLE versions (id TEXT, version BIGINT, body BYTEA)")
    for statement in _TRIGGERS[store.partition(":")[0]]:
        await _run(store, statement)


async def backward_moves(store):
    """The number of writes, and each that left an end, lost tokens, or went back to an earlier run."""
    versions = defaultdict(list)
    for job_id, body in await _run(store, "SELECT id, body FROM versions ORDER BY id, version"):
        versions[job_id].append(decode(Job, body))
    found = [
        f"went backward: {old}\n{new}"
        for own in versions.values()
        for old, new in pairwise(own)
        if (old.state in ("completed", "cancelled", "expired") and new.state != old.state)
        or new.total_usage.total_tokens < old.total_usage.total_tokens
        or (old.run_id and new.run.number < old.run.number)
    ]
    return sum(map(len, versions.values())), found
