"""A page of a caller's jobs, or of everyone's for an operator."""

from collections.abc import Awaitable, Callable
from functools import partial

from cosmo_deerflow.errors import Forbidden
from cosmo_deerflow.jobs.events import iso_time
from cosmo_deerflow.jobs.scope import Scope
from cosmo_deerflow.model.requests import Caller, ListRequest
from cosmo_deerflow.model.results import JobInfo, JobPage
from cosmo_deerflow.runs import records
from cosmo_deerflow.runs.records import JobRecord, Metadata
from cosmo_deerflow.runs.store import IndexEntry, owner_flag

# A thread can be touched with no job in it moving, so a few more are read than the page needs.
SPARE_THREADS = 20


async def list_jobs(scope: Scope, caller: Caller, request: ListRequest) -> JobPage:
    """Threads come by their latest activity, so the first N jobs lie in the first N threads."""
    if caller.anonymous:
        raise Forbidden(
            "Unsigned callers cannot be told apart, so there is no list of yours: sign your requests, "
            "or keep the handles or keys of your jobs"
        )
    accounts, store = scope.runtime.accounts, scope.store
    end, named = request.offset + request.limit, accounts.named(caller.sender)
    users = {*accounts.own_users(scope.name, caller), *([None] if accounts.uses_login else [])}
    wanted: Metadata = {owner_flag(caller.sender, False): True}
    found: dict[str, tuple[JobRecord, IndexEntry | None]] = {}
    if named and named.operator:
        everyones = await _newest(partial(store.index, {}), end)
        found = {job.id: (job, None) for entry in everyones for job in records.jobs(entry.metadata)}
    for user in users | ({scope.session.user} if scope.session else set()):
        for entry in await _newest(partial(store.of_user, user, wanted), end):
            own = (job for job in records.jobs(entry.metadata) if (job.sender, job.anonymous) == (caller.sender, False))
            found |= {job.id: (job, entry) for job in own}
    # What this host follows is fresher here than in the Gateway.
    live = ((scope.owned[job.id].job if job.id in scope.owned else job, entry) for job, entry in found.values())
    page = sorted(live, key=lambda pair: (-pair[0].updated, pair[0].id))[request.offset : end]
    return JobPage(tuple(_info(scope, job, entry) for job, entry in page))


async def _newest(search: Callable[[int], Awaitable[list[IndexEntry]]], count: int) -> list[IndexEntry]:
    """At least `count` threads that hold a job, or all. A key's thread may hold none, as does a refused prompt's."""
    limit = count + SPARE_THREADS
    while len(entries := await search(limit)) >= limit:
        if sum(any(records.jobs(entry.metadata)) for entry in entries[:limit]) >= count:
            break
        limit *= 4
    return entries


def _info(scope: Scope, job: JobRecord, own: IndexEntry | None) -> JobInfo:
    accounts = scope.runtime.accounts
    who = job.sender if job.sender and not accounts.named(job.sender) else accounts.name(job.sender, job.anonymous)
    facts = job.id, job.state, iso_time(job.created), iso_time(job.updated), job.total_usage.total_tokens, who
    if not (own and (conversation := scope.store.known(own.user, own.thread_id, own.metadata))):
        return JobInfo(*facts)
    return JobInfo(*facts, job.key, conversation.handle(job, job.run_id), conversation.record.conversation, own.title)
