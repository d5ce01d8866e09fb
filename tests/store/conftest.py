from types import SimpleNamespace

from cosmo_deerflow.model.jobs import Conversation, Job, Key, Run, tag_of
from cosmo_deerflow.model.requests import RunOptions
from cosmo_deerflow.settings.runs import RunSettings
from cosmo_deerflow.store.jobs import JobStore
from cosmo_deerflow.store.opening import database_for

LOGIN = SimpleNamespace(login="", uses_token=False)


def store_at(url, scope="scope", **options):
    return JobStore(database_for(RunSettings(job_store=url)), scope, LOGIN, **options)


def new_job(job_id, thread_id="t", previous=None, key=None, owner="owner", state="running", sender=""):
    run = Run(tag_of(job_id, 1), 0, RunOptions("flash", None, "lead_agent"), job_id, 1, sender=sender)
    return Job(
        job_id,
        Conversation("name", "0" * 24, None, thread_id),
        previous.position + 1 if previous else 0,
        state,
        run,
        created=1,
        updated=1,
        key=key and Key(key, ("print",), Conversation("key", "1" * 24, None, "key")),
        owner=owner,
        tentative=True,
        predecessor=previous and previous.id,
        answers=True,
    )
