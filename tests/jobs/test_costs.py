"""What jobs cost DeerFlow, in requests to its thread routes: under a login, with the queue on."""

import asyncio

import pytest

from cosmo_deerflow.testing import StandInGateway
from tests.harness.gateways import LOGIN, GatewayAt


@pytest.mark.parametrize("version", ["2.0", "2.1"])
async def test_requests_to_the_thread_routes(replica, shared_nats, scope, version):
    async with StandInGateway(version=version, login=LOGIN) as standin:
        host = await replica(GatewayAt(standin.url, LOGIN), job_queue=scope, nats_url=shared_nats.url)

        def count():
            return sum(n for (_, route), n in standin.requests.items() if route.startswith("/api/threads"))

        async def cost(work):
            before = count()
            await work
            await asyncio.sleep(0.1)
            return count() - before

        await cost(host.ok("hi", conversation="case"))
        costs = {
            "prompt": await cost(host.ok("hi")),
            "keyed": await cost(host.ok("hi", key="k")),
            "keyed follow-up": await cost(host.ok("hi", key="next", conversation="case")),
            "result": await cost(host.ok(action="result", key="next")),
            "idle": await cost(asyncio.sleep(1)),
        }
        most = {"prompt": 3, "keyed": 3, "keyed follow-up": 5, "result": 0, "idle": 0}
        assert {name: n for name, n in costs.items() if n > most[name]} == {}
        await host.neuron.aclose()
