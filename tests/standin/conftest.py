import os
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from cosmo_deerflow.testing import StandInGateway
from tests.harness.gateways import NO_REAL_GATEWAY, REAL_LOGIN, REAL_URLS

from .raw import Client

ACCOUNT = ("someone@example.com", "a-password")
OTHER_ACCOUNT = ("other@example.com", "Another-pass-3141")
TOKEN = "a-token"
VERSIONS = ["2.0", "2.1"]
REAL_TOKEN = os.environ.get("TEST_DEERFLOW_TOKEN")
SPARE_URLS = [url for url in os.environ.get("TEST_DEERFLOW_SPARE_URLS", "").split(",") if url]


@asynccontextmanager
async def _admin_of(target, **options):
    async with AsyncExitStack() as stack:
        url, account, token = target, REAL_LOGIN, REAL_TOKEN
        if target in VERSIONS:
            account, token = ACCOUNT, TOKEN
            standin = StandInGateway(version=target, login=account, internal_token=token, **options)
            url = (await stack.enter_async_context(standin)).url
        elif not all(account):
            pytest.skip(f"{url} needs TEST_DEERFLOW_USERNAME and TEST_DEERFLOW_PASSWORD")
        client = await stack.enter_async_context(Client(url))
        (await client.login(*account)).raise_for_status()
        client.account, client.token = account, token
        client.version = "2.0" if (await client.get("/api/features")).status_code == 404 else "2.1"
        yield client


@pytest.fixture(params=[*VERSIONS, *(REAL_URLS or [NO_REAL_GATEWAY])])
async def api(request):
    """The admin's client of each stand-in and each real Gateway."""
    async with _admin_of(request.param) as client:
        yield client


@pytest.fixture(params=[*VERSIONS, *SPARE_URLS])
async def spare(request):
    """The same for Gateways with memory and document conversion on, whose accounts and MCP servers may change."""
    options = {"progress_s": 0.05, "memory": True, "convert_documents": True, "accounts": dict([OTHER_ACCOUNT])}
    async with _admin_of(request.param, **options) as client:
        await client.post("/api/v1/auth/register", json={"email": OTHER_ACCOUNT[0], "password": OTHER_ACCOUNT[1]})
        await client.login(*client.account)
        yield client


@pytest.fixture
async def owner():
    """Makes a client that acts for a new user of that Gateway, by the internal token."""
    async with AsyncExitStack() as stack:

        async def make(api, name=None):
            if not api.token:
                pytest.skip("needs TEST_DEERFLOW_TOKEN")
            return await stack.enter_async_context(api.as_owner(name or os.urandom(8).hex()))

        yield make


@pytest.fixture
async def serve():
    """Starts a stand-in with the given options, and returns it with a client."""
    async with AsyncExitStack() as stack:

        async def start(**options):
            gateway = await stack.enter_async_context(StandInGateway(**options))
            return gateway, await stack.enter_async_context(Client(gateway.url))

        yield start
