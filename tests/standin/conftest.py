from contextlib import AsyncExitStack

import pytest

from cosmo_deerflow.testing import StandInGateway
from tests.harness.gateways import NO_REAL_GATEWAY, REAL_LOGIN, REAL_URLS

from .raw import Client

ACCOUNT = ("someone@example.com", "a-password")
STAND_INS = {
    f"stand-in-{version}-{'login' if login else 'open'}": {"version": version, "login": login}
    for version in ("2.0", "2.1")
    for login in (None, ACCOUNT)
}


@pytest.fixture(params=[*STAND_INS, *(REAL_URLS or [NO_REAL_GATEWAY])])
async def api(request):
    """A client of each stand-in and each real Gateway, logged in where that is needed."""
    async with AsyncExitStack() as stack:
        url, account = request.param, REAL_LOGIN
        if url in STAND_INS:
            url, account = (await stack.enter_async_context(StandInGateway(**STAND_INS[url]))).url, ACCOUNT
        client = await stack.enter_async_context(Client(url))
        if (await client.get("/api/models")).status_code == 401:
            if not all(account):
                pytest.skip(f"{url} needs TEST_DEERFLOW_USERNAME and TEST_DEERFLOW_PASSWORD")
            (await client.login(*account)).raise_for_status()
            client.account = account
        client.version = "2.0" if (await client.get("/api/features")).status_code == 404 else "2.1"
        yield client


@pytest.fixture
async def serve():
    """Starts a stand-in with the given options, and returns it with a client."""
    async with AsyncExitStack() as stack:

        async def start(**options):
            gateway = await stack.enter_async_context(StandInGateway(**options))
            return gateway, await stack.enter_async_context(Client(gateway.url))

        yield start
