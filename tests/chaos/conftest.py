import logging
import os
from pathlib import Path

import pytest

from cosmo_deerflow.testing import StandInGateway
from tests.chaos.gateways import REAL, Inspector, RealGateway, StandIn
from tests.chaos.rig import Fleet
from tests.chaos.scripts import CountedTool
from tests.harness.gateways import LOGIN, TOKEN
from tests.harness.processes import NatsServer


@pytest.fixture(scope="session")
def real_gateway():
    gateway = RealGateway()
    yield gateway
    gateway.close()


@pytest.fixture(params=["v2.0", "v2.1", REAL])
async def deerflow(request, real_gateway):
    """A Gateway that the test may kill."""
    if request.param == "real":
        await real_gateway.start()
        yield real_gateway
        return
    async with StandInGateway(version=request.param[1:], login=LOGIN, internal_token=TOKEN) as gateway:
        yield StandIn(gateway)


@pytest.fixture
async def inspector(deerflow):
    async with Inspector(deerflow) as inspector:
        yield inspector


@pytest.fixture
async def tool(deerflow, inspector):
    async with CountedTool().serving() as tool:
        await inspector.call("PUT", "/api/mcp/config", json={"mcp_servers": {"bench": tool.entry}})
        yield tool
        await deerflow.start()
        await inspector.call("PUT", "/api/mcp/config", json={"mcp_servers": {}})


@pytest.fixture
def servers():
    with NatsServer("-js") as server:
        yield [server]


@pytest.fixture
def new_fleet(servers, deerflow, inspector, caplog):
    """Makes Fleets. Their hosts must log no traceback. With TEST_CHAOS_LOGS their logs are kept in that folder."""
    caplog.set_level(logging.CRITICAL, "nats")
    fleets = []

    def make(*flags, **options):
        fleets.append(Fleet(servers, deerflow, inspector, *flags, **options))
        return fleets[-1]

    yield make
    logs = {fleet.owner: fleet.log for fleet in fleets}
    for fleet in fleets:
        fleet.close()
    for owner, log in logs.items() if (folder := os.environ.get("TEST_CHAOS_LOGS")) else ():
        Path(folder, f"{owner}.log").write_text(log)
    for log in logs.values():
        assert "Traceback" not in log, log[log.index("Traceback") - 300 :][:6000]
