import asyncio
import os
import secrets
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass

import pytest
from cosmonapse.synapse.dev import DevSynapseServer
from hypothesis import settings

from cosmo_deerflow.settings.loading import ENV_PREFIX, OTHER_ENV_NAMES
from cosmo_deerflow.settings.secret_files import KEY_SECRET, ensure_secret
from cosmo_deerflow.testing import StandInGateway
from tests.harness.callers import calling, orchestrating
from tests.harness.gateways import LOGIN, NO_REAL_GATEWAY, REAL_LOGIN, REAL_TOKEN, REAL_URLS, TOKEN, GatewayAt
from tests.harness.hosts import EmbeddedHost
from tests.harness.postgres import PostgresServer
from tests.harness.processes import Command, ForkedCommand, NatsServer, StandInProcess
from tests.harness.signing import SigningNats, recent_nats_server

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` tries the store itself on both databases, and what is built on it on SQLite alone."""
    for item in items:
        is_on_postgres = hasattr(item, "callspec") and item.callspec.params.get("new_store") == "postgres"
        if is_on_postgres and item.path.parent.name != "store":
            item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory):
    """Keeps the developer's settings and NATS contexts out of the tests."""
    theirs = {name for names in OTHER_ENV_NAMES.values() for name in names} | {"XDG_CONFIG_HOME", "NATS_CONFIG_HOME"}
    theirs |= {"XDG_STATE_HOME", "XDG_DATA_HOME"}
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name in theirs or name.startswith(ENV_PREFIX):
                patch.delenv(name)
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        ensure_secret(KEY_SECRET)
        yield


@pytest.fixture(autouse=True)
def _own_store(tmp_path_factory, monkeypatch):
    """Hosts of one test share a job store, however each reaches its Gateway."""
    monkeypatch.setenv(
        "COSMO_DEERFLOW_JOB_STORE", f"sqlite:///{tmp_path_factory.getbasetemp()}/{secrets.token_hex(6)}.db"
    )


@pytest.fixture(scope="session")
def shared_nats():
    with NatsServer("-js") as server:
        yield server


@pytest.fixture
def nats_server():
    with NatsServer() as server:
        yield server


@pytest.fixture(scope="session")
def nats_210():
    """The path of a nats-server on which stock clients can sign, for `NatsServer(program=...)`."""
    return recent_nats_server() or pytest.skip("needs nats-server 2.10 or later: run scripts/recent-nats-server")


@pytest.fixture(scope="session")
def signing_nats(nats_210):
    """A server with JetStream, whose NKey users `host`, `alice`, `bob` and `carol` share one account."""
    with SigningNats(nats_210) as server:
        yield server


@pytest.fixture(scope="session")
def shared_postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def new_store(request, tmp_path):
    """Makes the URL of an empty job store, in each database in turn."""
    if request.param == "postgres":
        return request.getfixturevalue("shared_postgres").new_database
    return lambda: f"sqlite:///{tmp_path}/{secrets.token_hex(4)}.db"


@pytest.fixture
def job_store(new_store):
    return new_store()


@pytest.fixture
async def dev_synapse():
    server = DevSynapseServer(port=0)
    await server.start()
    yield server.url
    await server.stop()


@pytest.fixture
async def standin():
    """A stand-in in this process, whose runs and requests a test can read."""
    async with StandInGateway() as gateway:
        yield gateway


@pytest.fixture(scope="session", params=["2.0", "2.1-login", *(REAL_URLS or [NO_REAL_GATEWAY])])
def gateway(request):
    """Each Gateway in turn: a test that uses this must pass on the stand-in and on DeerFlow alike."""
    if request.param.startswith("http"):
        yield GatewayAt(request.param, REAL_LOGIN, is_real=True, token=REAL_TOKEN)
        return
    version, _, login = request.param.partition("-")
    flags = ["--version", version, "--internal-token", TOKEN, *(["--login", ":".join(LOGIN)] if login else [])]
    with StandInProcess(*flags) as process:
        yield GatewayAt(process.url, LOGIN if login else ("", ""), token=TOKEN)


@dataclass
class Served:
    host: Command
    name: str  # its owner and its namespace
    nats_url: str


@pytest.fixture(scope="session")
def served(gateway, shared_nats):
    """One host with default settings, on both sides, for the tests that do it no harm."""
    name = f"t{secrets.token_hex(4)}"
    flags = ["--nats-url", shared_nats.url, "--owner", name, "--namespace", name]
    with ForkedCommand("start", *flags, env=gateway.env) as host:
        host.wait_for("serving the Neuron")
        yield Served(host, name, shared_nats.url)
        assert "Traceback" not in host.log


@pytest.fixture
async def caller(served):
    async with calling(served.nats_url, owner=served.name) as caller:
        yield caller


@pytest.fixture
async def orchestrator(served):
    async with orchestrating(served.nats_url, served.name) as dendrite:
        yield dendrite


@pytest.fixture
def run_command(request):
    """Starts serving commands, waits until each is ready, and kills them afterwards."""
    kind = Command if request.node.get_closest_marker("slow") else ForkedCommand
    with ExitStack() as stack:

        async def run(*args, env=None):
            return await asyncio.to_thread(stack.enter_context(kind(*args, env=env)).ready)

        yield run


@pytest.fixture
def start_host(run_command, nats_server):
    """Starts `cosmo-deerflow start` on this test's own NATS. Hosts of one test are replicas."""
    owner = f"t{secrets.token_hex(4)}"

    async def start(gateway, *flags):
        env = gateway.env if isinstance(gateway, GatewayAt) else {"DEERFLOW_URL": gateway.url}
        return await run_command("start", "--nats-url", nats_server.url, "--owner", owner, *flags, env=env)

    return start


@pytest.fixture
async def embed_host(shared_nats, monkeypatch):
    """Starts hosts in this process, for tests that send no signal. Hosts of one test are replicas.

    Keywords are settings. A host is on the shared NATS unless they name another, and is a Neuron too if they
    name a namespace or a Synapse.
    """
    monkeypatch.setattr("cosmo_deerflow.bus.connection.SETTLE_S", 0.5)
    defaults = {"nats_url": shared_nats.url, "owner": f"t{secrets.token_hex(4)}", "drain_s": 0.2}
    async with AsyncExitStack() as stack:

        async def start(gateway, *, synadia=True, **settings):
            where = gateway.settings if isinstance(gateway, GatewayAt) else {"deerflow_url": gateway.url}
            return await stack.enter_async_context(EmbeddedHost(defaults | where | settings, synadia))

        yield start
