"""Bus tools and evidence, through a crash of the Gateway or the host. A real one needs the interceptor."""

import asyncio

import pytest

from tests.chaos.scripts import Order, new_mark
from tests.chaos.test_resumption import STORING_S, restart
from tests.evidence.test_jobs import FACT, FILE, LIE, LONG, A, claims, quoted, web_tools
from tests.harness.callers import until
from tests.jobs.conftest import play
from tests.tools.conftest import ToolServer, calls, client_of, entry_of
from tests.tools.team import Team

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


async def test_only_a_call_of_the_step_that_was_cut_is_answered_from_its_record(
    deerflow, inspector, embed_host, shared_nats
):
    kept, cut = (("bus_pricing", {"company": name}) for name in ("Kept", "Cut"))
    before = [calls(*kept), calls(*cut, "bus_helper", {"prompt": "sleep 300"})]
    after = [calls(*cut), calls(*kept), calls(*cut), claims(("pricing", '"price": 42'), ("pricing", '"price": 43'))]
    async with (
        Team(shared_nats.url) as team,
        ToolServer(nats_url=team.nats_url, namespace=team.name, tools=team.tools) as server,
    ):
        await inspector.call("PUT", "/api/mcp/config", json={"mcp_servers": {"bus": entry_of(server.settings)}})
        client = await client_of(await embed_host(deerflow.at, namespace=team.name), team)
        job = await client.start(play(*before, *after), output=list[bool], evidence="report")
        await until(lambda: len(team.inputs) == 3, 90)
        await asyncio.sleep(STORING_S)
        await restart(deerflow)
        assert quoted((await job.result()).evidence) == [True, False]
        await inspector.call("PUT", "/api/mcp/config", json={"mcp_servers": {}})
    assert [input["company"] for input in team.inputs if "company" in input] == ["Kept", "Cut", "Kept", "Cut"]


async def test_evidence_outlives_a_host_that_is_killed(new_fleet, deerflow, inspector, shared_nats):
    fleet, long = new_fleet(), calls("web_fetch", {"url": LONG})
    answer = claims((A, FACT), (LONG, FACT), ("acme.txt", FACT), (LONG, LIE))
    prompt = f"{(mark := new_mark())} " + play(calls("web_fetch", {"url": A}), long, long | {"sleep": 5}, answer)
    async with Team(shared_nats.url) as team:
        tools = await web_tools(team)
        async with ToolServer(nats_url=team.nats_url, namespace=team.name, tools=tools) as server:
            await inspector.call("PUT", "/api/mcp/config", json={"mcp_servers": {"web": entry_of(server.settings)}})
            host = await fleet.start()
            async with fleet.routes() as ways:
                job = await ways["client"].client.start(prompt, files=[FILE], output=list[bool], evidence="report")
                await inspector.has_calls(3, Order(mark, prompt))
                host.kill()
                await fleet.start()
                assert quoted((await job.result()).evidence) == [True, True, True, False]
            await inspector.call("PUT", "/api/mcp/config", json={"mcp_servers": {}})
