"""What the jobs of one scope share."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from cosmo_deerflow.concurrency import NamedLocks
from cosmo_deerflow.jobs.events import EventStream
from cosmo_deerflow.jobs.quotas import Quotas
from cosmo_deerflow.jobs.states import JobStates
from cosmo_deerflow.runs.claims import Claim
from cosmo_deerflow.runs.conversations import Conversations
from cosmo_deerflow.runs.records import JobRecord
from cosmo_deerflow.runs.runtime import Runtime
from cosmo_deerflow.runs.session import Session
from cosmo_deerflow.runs.store import Conversation, Store


class Owned(Protocol):
    """A job that this host follows."""

    job: JobRecord
    conversation: Conversation

    async def reconcile(self, stored: JobRecord | None) -> None: ...


class Scope:
    """One subject, or one Neuron of a namespace. Callers of another never reach its conversations."""

    def __init__(self, runtime: Runtime, name: str, session: str | None, events_name: str) -> None:
        self.name = name
        self.runtime = runtime
        self.settings = settings = runtime.settings
        self.store = Store(runtime.accounts, name)
        self.session = Session(self.store, session, settings) if session else None
        self.conversations = self.session or Conversations(self.store)
        self.events = (
            EventStream(runtime.nats, settings.job_queue, events_name) if runtime.nats and settings.job_queue else None
        )
        self.states = JobStates(self.store, self.events, runtime.tasks)
        self.quotas = Quotas(runtime, self.store)
        self.key_locks = NamedLocks()
        self.owned: dict[str, Owned] = {}

    def claim(self, locator: str) -> AbstractAsyncContextManager[Claim]:
        """Whoever starts a run in a conversation that others can name holds this."""
        return self.runtime.claims.hold(f"{self.name} {locator}")
