"""The tables. A `body` is a value of `model/` as JSON, and the columns beside it are for finding it.

To change them, add a migration: users' stores have run those that are here.
"""

import secrets
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cosmo_deerflow.store.database import Work

_VERSION_1 = (
    # `realm` is the DeerFlow login that a row belongs to, or the token. `seen` holds hashes of URLs.
    # While `erasing` is set, the conversation takes no job.
    """CREATE TABLE cosmo_conversations (
        scope TEXT NOT NULL, thread_id TEXT NOT NULL, realm TEXT NOT NULL, used DOUBLE PRECISION NOT NULL,
        erasing DOUBLE PRECISION, seen TEXT NOT NULL DEFAULT '', title BYTEA, body BYTEA NOT NULL,
        PRIMARY KEY (scope, thread_id))""",
    "CREATE INDEX cosmo_conversations_by_use ON cosmo_conversations (scope, realm, used)",
    # Once `lease` has passed, any host may adopt the job. A job in the queue has none, and nor has one at rest.
    """CREATE TABLE cosmo_jobs (
        id TEXT PRIMARY KEY, scope TEXT NOT NULL, realm TEXT NOT NULL, thread_id TEXT NOT NULL,
        position BIGINT NOT NULL, key_id TEXT, caller TEXT NOT NULL, state TEXT NOT NULL, owner TEXT,
        lease DOUBLE PRECISION, updated DOUBLE PRECISION NOT NULL, size BIGINT NOT NULL DEFAULT 0,
        version BIGINT NOT NULL, body BYTEA NOT NULL)""",
    "CREATE UNIQUE INDEX cosmo_jobs_by_key ON cosmo_jobs (key_id, realm) WHERE key_id IS NOT NULL",
    "CREATE UNIQUE INDEX cosmo_jobs_by_position ON cosmo_jobs (scope, thread_id, position)",
    "CREATE UNIQUE INDEX cosmo_jobs_under_way ON cosmo_jobs (thread_id, scope) WHERE state IN ('queued', 'running')",
    "CREATE INDEX cosmo_jobs_by_lease ON cosmo_jobs (scope, lease) WHERE lease IS NOT NULL",
    "CREATE INDEX cosmo_jobs_by_state ON cosmo_jobs (scope, state, caller, updated, id)",
    "CREATE INDEX cosmo_jobs_by_caller ON cosmo_jobs (scope, caller, updated, id)",
    "CREATE INDEX cosmo_jobs_by_time ON cosmo_jobs (scope, updated, id)",
    # A search looks in `words`, from the prompt and the key, and in `later_words`, from steers and the title.
    """CREATE TABLE cosmo_runs (
        job TEXT NOT NULL, number BIGINT NOT NULL, id TEXT, words TEXT, later_words TEXT, prompt BYTEA, output BYTEA,
        PRIMARY KEY (job, number))""",
    "CREATE INDEX cosmo_runs_by_id ON cosmo_runs (id) WHERE id IS NOT NULL",
    """CREATE TABLE cosmo_calls (
        job TEXT NOT NULL, id TEXT NOT NULL, time DOUBLE PRECISION NOT NULL, body BYTEA NOT NULL,
        PRIMARY KEY (job, id))""",
    # The tools server's own rows have a `call` and a `state`. `chars` is of the result, and `size` of the body.
    """CREATE TABLE cosmo_results (
        job TEXT NOT NULL, id TEXT NOT NULL, time DOUBLE PRECISION NOT NULL, call TEXT, state TEXT, tool TEXT NOT NULL,
        chars BIGINT NOT NULL, size BIGINT NOT NULL, body BYTEA NOT NULL, PRIMARY KEY (job, id))""",
    """CREATE TABLE cosmo_chunks (
        copy TEXT NOT NULL, start BIGINT NOT NULL, job TEXT NOT NULL, data BYTEA NOT NULL,
        PRIMARY KEY (copy, start))""",
    "CREATE INDEX cosmo_chunks_by_job ON cosmo_chunks (job)",
    # `again` is the time at which `result` sent the question again. The first asking has none.
    """CREATE TABLE cosmo_asks (
        id TEXT NOT NULL, job TEXT NOT NULL, again DOUBLE PRECISION, body BYTEA NOT NULL, PRIMARY KEY (id, job))""",
    "CREATE INDEX cosmo_asks_by_job ON cosmo_asks (job, again)",
    "CREATE TABLE cosmo_erased_keys (key_id TEXT NOT NULL, realm TEXT NOT NULL, PRIMARY KEY (key_id, realm))",
    # `day` counts from 1970 in UTC. The row of day 0 is the lock on the caller's limits.
    """CREATE TABLE cosmo_spending (
        scope TEXT NOT NULL, caller TEXT NOT NULL, day BIGINT NOT NULL, realm TEXT NOT NULL, tokens BIGINT NOT NULL,
        PRIMARY KEY (scope, caller, day, realm))""",
    """CREATE TABLE cosmo_events (
        scope TEXT NOT NULL, time DOUBLE PRECISION NOT NULL, job TEXT NOT NULL, realm TEXT NOT NULL,
        state TEXT NOT NULL, tokens BIGINT NOT NULL, PRIMARY KEY (scope, time, job))""",
    """CREATE TABLE cosmo_chores (
        scope TEXT NOT NULL, id TEXT NOT NULL, realm TEXT NOT NULL, due DOUBLE PRECISION NOT NULL,
        body BYTEA NOT NULL, PRIMARY KEY (scope, id))""",
)
MIGRATIONS: list[tuple[str, ...]] = [_VERSION_1]


def migrate(lock: "Work[None]") -> "Work[tuple[int, str, float, float]]":
    """Gives the version that it found, the store's id, when it was made, and the time."""
    yield from lock
    yield (
        """CREATE TABLE IF NOT EXISTS cosmo_store (
            id TEXT NOT NULL, version BIGINT NOT NULL,
            created DOUBLE PRECISION NOT NULL, checked DOUBLE PRECISION NOT NULL)""",
    )
    rows = yield ("UPDATE cosmo_store SET checked = {now} RETURNING version, id, created, checked",)
    insert = "INSERT INTO cosmo_store VALUES ($1, 0, {now}, {now}) RETURNING version, id, created, checked"
    [(version, store_id, created, now)] = rows or (yield insert, secrets.token_hex(8))
    for number, statements in enumerate(MIGRATIONS[version:], version + 1):
        for statement in statements:
            yield (statement,)
        yield "UPDATE cosmo_store SET version = $1", number
    return version, store_id, float(created), float(now)
