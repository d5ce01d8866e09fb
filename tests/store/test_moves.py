"""Several hosts decide on what they have read, and their writes land late and in any order."""

import asyncio
import itertools
import secrets
from collections import Counter
from contextlib import suppress
from functools import partial
from random import Random

import pytest
from msgspec.structs import replace

from cosmo_deerflow.model import jobs
from cosmo_deerflow.model.jobs import Failure, Progress, Refused
from cosmo_deerflow.model.requests import Caller
from cosmo_deerflow.model.steering import Steering
from cosmo_deerflow.model.stored import Prompt
from cosmo_deerflow.store.backlog import Backlog
from cosmo_deerflow.store.database import query
from cosmo_deerflow.store.jobs import Conflict, JobStore, NoRoom, Texts
from cosmo_deerflow.usage import Usage
from tests.store.conftest import LOGIN, new_job, store_at

# Written out apart from the code's own table. None is no job.
TABLE = {
    None: {"queued", "running"},
    "queued": {"running", "cancelled", "expired"},
    "running": {"input_required", "completed", "failed", "cancelled", "expired"},
    "input_required": {"queued", "running", "completed", "cancelled", "expired"},
    "failed": {"queued", "running"},
}
MAX_RUNS = 3
ERRORS = [None, None, Failure("MODEL_FAILED", "503", True), Failure("TIMED_OUT", "late")]


def changes_for(job, tokens, error):
    """All that some host might want of a job as it last saw it, the likely first."""
    progress = Progress(Usage(), Usage(total_tokens=tokens))
    reopen = [jobs.Reopen(job.run, job.next_run("answer"), state) for state in ("running", "queued")]
    start, adopt = jobs.Start(f"{job.id} {job.run.number}", job.run), jobs.Adopt(0)
    go_on = [jobs.End(progress, error), jobs.End(progress, asks=True), jobs.Continue(progress, "resume", ERRORS[2])]
    likely = {
        "queued": [jobs.Enqueue(), jobs.Begin(0), jobs.Undo()],
        "running": [*go_on, progress] if job.run_id else [start, start, jobs.Send(job.run), jobs.Undo()],
    }.get(job.state, reopen)
    others = [jobs.Stop(), jobs.Stop(jobs.MOVED_ON, "input_required"), jobs.Release(), adopt, adopt, jobs.Follow()]
    others += [jobs.Steer(Steering(f"words {tokens}"))]
    if job.untold and not job.run_id:
        likely += [jobs.Start(start.run_id, replace(job.run, told=len(job.steers)))] * 2
    return [*likely * 4, *others, jobs.Stray(f"late {tokens}", Usage(total_tokens=7)), *go_on, *reopen, start]


class Hosts:
    """Three hosts on one scope. `seen` counts the moves that jobs make."""

    def __init__(self, run, databases, random, seen):
        scope = secrets.token_hex(8)
        self.run, self.random, self.seen, self.numbers = run, random, seen, itertools.count()
        self.stores = [JobStore(database, scope, LOGIN, keeps_events=True) for database in databases]
        self.rows, self.pending, self.states, self.tokens = {}, [], {}, {}

    def step(self):
        steps = {self.submit: 3, self.change: 12, self.a_late_write_lands: 4, self.leases_pass: 1}
        self.random.choices(list(steps), list(steps.values()))[0]()

    def submit(self):
        pick, number = self.random.choice, next(self.numbers)
        store, thread, key = pick(self.stores), pick("abcde"), pick([None, f"k{self.random.randrange(6)}"])
        previous, state = self.run(store.latest(thread)), pick(["running", "running", "queued"])
        job = new_job(f"{store.scope} {number:04}", thread, previous, key, f"lease {number}", state)
        self.decide(partial(store.add, job, previous, Texts(Prompt("hi")), MAX_RUNS), None, None)

    def change(self):
        random, known = self.random, sorted(self.rows.values(), key=lambda job: job.id)
        if movable := [job for job in known if (job.state in TABLE and not job.successor) or random.random() < 0.05]:
            job, store = random.choice(movable), random.choice(self.stores)
            change = random.choice(changes_for(job, random.randrange(500), random.choice(ERRORS)))
            by = None if isinstance(change, jobs.Stop | jobs.Follow | jobs.Stray | jobs.Steer) else job.owner
            if isinstance(change, jobs.Reopen | jobs.Adopt) or (isinstance(change, jobs.Begin) and not by):
                by = f"lease {next(self.numbers)}"
            self.decide(partial(store.update, job, change, by, max_runs=MAX_RUNS), change, by)

    def leases_pass(self):
        lapse = "UPDATE cosmo_jobs SET lease = 1 WHERE scope = $1 AND lease IS NOT NULL"
        self.run(self.stores[0].database.write(query(lapse, self.stores[0].scope)))

    def a_late_write_lands(self):
        if self.pending:
            self.land(*self.pending.pop(self.random.randrange(len(self.pending))))

    def decide(self, *write):
        self.pending.append(write) if self.random.random() < 0.35 else self.land(*write)

    def land(self, write, change, by):
        store, lapsed = self.stores[0], {job.id for job, _ in self.run(self.stores[0].due())[0]}
        with suppress(Refused, Conflict, NoRoom):
            self.run(write())
        before, self.rows = self.rows, {job.id: job for job, _ in self.run(store.page(None, 0, 1000))}
        for job_id in before.keys() | self.rows.keys():
            old, new = before.get(job_id), self.rows.get(job_id)
            if old != new:
                self.check_move(old, new, change, by, job_id in lapsed)
        jobs_now = self.rows.values()
        self.tokens |= {job.id: job.total_usage.total_tokens for job in jobs_now}
        assert max(Counter(job.key.text for job in jobs_now if job.key).values(), default=0) <= 1
        assert max(Counter(job.conversation for job in jobs_now if job.is_under_way).values(), default=0) <= 1
        asking = [job.conversation for job in jobs_now if job.state == "input_required" and not job.successor]
        assert len(asking) == len(set(asking)) and sum(job.state == "running" for job in jobs_now) <= MAX_RUNS

    def check_move(self, old, new, change, by, had_lapsed):
        move = old and old.state, new and new.state
        self.seen[move] += 1
        if isinstance(change, jobs.Undo) and old.owner == by:
            assert old.tentative and not old.run_id and move[1] == (old.before and old.before.state)
        else:
            assert move[0] == move[1] or move[1] in TABLE.get(move[0], ()), (old, change)
        if old and new:
            assert new.total_usage.total_tokens >= old.total_usage.total_tokens and new.version == old.version + 1
            assert new.steers[: len(old.steers)] == old.steers
        if new and new.state == "completed" and old.state == "running" and not old.stop:
            assert not new.untold
        if old and old.state == "running" and old.owner != by:  # all that anyone but its owner can do
            kept = {"owner": old.owner, "sent": old.sent} if had_lapsed and isinstance(change, jobs.Adopt) else {}
            assert (replace(new, **kept).owner, new.state, new.run_id) == (old.owner, "running", old.run_id)
        if new and not new.tentative and (states := self.states.setdefault(new.id, []))[-1:] != [new.state]:
            states.append(new.state)

    def check_events_and_tokens(self):
        store, published = self.stores[0], {}
        for _, job_id, state, _ in self.run(Backlog(store.database, store.scope, LOGIN).events()):
            published.setdefault(job_id, []).append(state)
        assert published == self.states
        spent = "SELECT coalesce(sum(tokens), 0) FROM cosmo_spending WHERE scope = $1"
        [(tokens,)] = self.run(store.database.read(query(spent, store.scope)))
        assert tokens == sum(self.tokens.values())


def test_no_job_moves_but_by_the_table_no_key_has_two_jobs_and_no_count_falls(job_store):
    databases, seen = [store_at(job_store).database for _ in range(3)], Counter()
    with asyncio.Runner() as runner:
        for seed in range(6):
            hosts = Hosts(runner.run, databases, Random(seed), seen)
            for _ in range(350):
                hosts.step()
            hosts.check_events_and_tokens()
        for database in databases:
            runner.run(database.aclose())
    made = {(old, new) for old, new in seen if old != new}
    assert made >= {("running", state) for state in TABLE["running"]} | {("failed", "running"), ("running", None)}
    assert made >= {("input_required", "completed"), ("running", "queued"), ("queued", "cancelled")}


async def test_of_racing_writes_one_wins_a_key_one_a_conversation_and_max_runs_is_exact(job_store):
    stores = [store_at(job_store) for _ in range(4)]

    async def winners(make, max_runs=None):
        adds = (stores[n % 4].add(make(n), None, max_runs=max_runs) for n in range(20))
        outcomes = Counter(type(outcome) for outcome in await asyncio.gather(*adds, return_exceptions=True))
        assert outcomes.keys() <= {jobs.Job, Conflict, NoRoom}
        return outcomes[jobs.Job]

    assert await winners(lambda n: new_job(f"a{n}", f"a{n}", key="k" * 1024)) == 1
    assert await winners(lambda n: new_job(f"b{n}", "b")) == 1
    assert await winners(lambda n: new_job(f"c{n}", f"c{n}", sender="U"), max_runs=3) == 3
    assert await stores[0].standing(Caller("U")) == (3, 0)
    for store in stores:
        await store.database.aclose()


@pytest.mark.parametrize("change", [jobs.Enqueue(), jobs.Release(), jobs.Undo(), jobs.End(Progress(Usage(), Usage()))])
def test_an_owners_change_by_anyone_else_is_a_lost_lease(change):
    for by in (None, "another"):
        with pytest.raises(jobs.LeaseLost):
            jobs.apply(new_job("j"), change, by, 2)
