import json
import secrets
from contextlib import AsyncExitStack

import pytest

from cosmo_deerflow import Client
from cosmo_deerflow.settings.secret_files import KEY_SECRET, ensure_secret
from tests.harness.gateways import REAL_URLS

# A caller cannot see DeerFlow's version, so one stand-in is enough.
on_gateways = pytest.mark.parametrize("gateway", ["2.1-login", *REAL_URLS], indirect=True, scope="session")


def play(*replies):
    return f"@play {json.dumps(replies)}"


def asks(question, **more):
    return {"calls": [["ask_clarification", {"question": question, "clarification_type": "missing_info", **more}]]}


@pytest.fixture(autouse=True)
def state(tmp_path_factory, monkeypatch):
    """This test's own secret and history."""
    home = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(home))
    monkeypatch.setattr("cosmo_deerflow.client.follower.PAUSES_S", (0, *[0.2] * 20))
    ensure_secret(KEY_SECRET)
    return home / "cosmo-deerflow"


@pytest.fixture(params=["nats", "dendrite"])
def wire(request):
    return request.param


@pytest.fixture
async def connect(embed_host):
    """Opens a Client for a host, which is closed before that host."""
    async with AsyncExitStack() as stack:

        async def connect(host, wire="nats", **options):
            if wire == "dendrite":
                dendrite = await stack.enter_async_context(host.orchestrator())
                return await stack.enter_async_context(Client.on(dendrite, object_store=host.settings.object_store))
            where = {} if "nats_context" in options else {"nats_url": host.nats_url}
            return await stack.enter_async_context(Client.connect(owner=host.owner, **where, **options))

        yield connect


@pytest.fixture
def serve(embed_host, connect, wire):
    """Starts a host on both sides, and gives a Client on this test's wire."""
    namespace = f"n{secrets.token_hex(4)}"

    async def serve(gateway, **settings):
        serve.host = await embed_host(gateway, namespace=namespace, **settings)
        return await connect(serve.host, wire)

    return serve


def flags_of(host):
    return ["--nats-url", host.nats_url, "--owner", host.owner]


@pytest.fixture
async def ask(gateway, embed_host):
    return ["ask", *flags_of(await embed_host(gateway))]
