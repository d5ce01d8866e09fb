"""What the scopes of one process share: the Gateway's clients, the store's database, the limits and the log."""

from cosmo_deerflow.bus.objects import Bucket
from cosmo_deerflow.bus.streams import Connect
from cosmo_deerflow.concurrency import FAREWELL_S, BackgroundTasks, InFlight, Limiter, Shares
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.jobs.reports import Reports
from cosmo_deerflow.settings.loading import Settings
from cosmo_deerflow.store.opening import database_for
from cosmo_deerflow.threads.accounts import Accounts

ERRANDS_AT_ONCE = 32
LEAST_WATCHERS = 64


class Runtime:
    """Makes and closes those parts. `nats` is used only for `object_store` and `job_queue`."""

    def __init__(self, settings: Settings, nats: Connect) -> None:
        self.settings = settings
        self.nats = nats
        self.bucket = Bucket(settings.object_store, nats) if settings.object_store else None
        self.database = database_for(settings)
        self.gateway = Gateway(settings)
        self.accounts = Accounts(self.gateway, settings)
        self.reports = Reports(self.accounts.name)
        self.tasks = BackgroundTasks()
        self.in_flight = InFlight()
        self.limiter = Limiter(settings.max_runs, settings.max_queue)
        # Apart from the runs, so that a full host still stops runs and hands over results.
        room = max(settings.max_runs + settings.max_queue, LEAST_WATCHERS)
        self.watchers = Shares(room, "results being followed")
        self.errands = Limiter(ERRANDS_AT_ONCE, room, "requests")

    async def drain(self) -> None:
        """Runs that do not finish in time go on in DeerFlow, for another host to adopt."""
        self.limiter.close()
        await self.in_flight.drain(self.settings.drain_s)

    async def aclose(self) -> None:
        await self.tasks.close(FAREWELL_S)
        await self.gateway.aclose()
        await self.database.aclose()

    def reopen(self) -> None:
        self.limiter.reopen()
        self.in_flight.reopen()
