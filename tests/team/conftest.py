import os
from contextlib import AsyncExitStack

import pytest

from cosmo_deerflow.host.nats_accounts import accounts_text
from cosmo_deerflow.settings.loading import Settings
from cosmo_deerflow.testing import StandInGateway
from tests.harness.gateways import LOGIN, REAL_LOGIN, REAL_TOKEN, TOKEN, GatewayAt
from tests.harness.processes import ROOT, NatsServer
from tests.harness.signing import NatsUser, new_nkey

CALLERS = ("alice", "bob", "carol")
MEMORY_URL = os.environ.get("TEST_DEERFLOW_MEMORY_URL", "")


@pytest.fixture
def team_nats(request, nats_210, tmp_path):
    """A server on the accounts that `callers` writes, or with the parameter "by hand" on deploy/nats-team.conf.

    `users` has its four users.
    """
    keys = {name: new_nkey() for name in ("host", *CALLERS)}
    env = {f"{name.upper()}_KEY": key for name, (_, key) in keys.items()}
    if getattr(request, "param", None) == "by hand":
        config = (ROOT / "deploy/nats-team.conf").read_text()
    else:
        (seed_file := tmp_path / "host.nk").write_text(keys["host"][0])
        callers = {name: {"key": keys[name][1]} for name in CALLERS}
        settings = Settings(nats_url="nats://127.0.0.1", nats_nkey=seed_file, object_store="uploads", callers=callers)
        config = f'jetstream: {{store_dir: "/var/lib/nats"}}\naccounts: {{\n{accounts_text(settings)}}}\n'
    with NatsServer(config=config, program=nats_210, env=env) as server:
        server.users = {name: NatsUser.saved(name, *pair, server.url) for name, pair in keys.items()}
        yield server


@pytest.fixture(params=["stand-in", *(["real"] if MEMORY_URL else [])])
async def deerflow(request):
    """DeerFlow 2.1 as it comes: with a login, and with memory on."""
    if request.param == "real":
        yield GatewayAt(MEMORY_URL, REAL_LOGIN, is_real=True, token=REAL_TOKEN)
        return
    async with StandInGateway(login=LOGIN, internal_token=TOKEN, memory=True, progress_s=0) as standin:
        yield GatewayAt(standin.url, LOGIN, token=TOKEN)


class Team:
    """Hosts and stock callers on the recipe's NATS."""

    def __init__(self, nats, deerflow, embed_host, stack):
        self.nats, self.deerflow = nats, deerflow
        self._embed_host, self._stack = embed_host, stack

    def listed(self, **limits):
        """`callers` for all three, with any fields for some of them."""
        return {name: {"key": self.nats.users[name].key, **limits.get(name, {})} for name in CALLERS}

    async def host(self, **settings):
        """By default it has the token, and no login."""
        defaults = {"deerflow_token": self.deerflow.token, "deerflow_username": None, "deerflow_password": None}
        return await self._embed_host(
            self.deerflow, nats_context=self.nats.users["host"].context, **defaults | settings
        )

    async def caller(self, name, signed=True):
        return await self._stack.enter_async_context(self.nats.users[name].calling(signed=signed))


@pytest.fixture
async def team(team_nats, deerflow, embed_host, monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.jobs.scheduler.TICK_S", 0.1)
    monkeypatch.setattr("cosmo_deerflow.jobs.quotas.POLL_S", 0.1)
    monkeypatch.setattr("cosmo_deerflow.jobs.chores.ERASE_AGAIN_S", (0.5, 2, 5))
    async with AsyncExitStack() as stack:
        yield Team(team_nats, deerflow, embed_host, stack)
