"""Claims about MCP tools that hold for the stand-in and for real Gateways alike."""

import json

import pytest

from .mcp_server import TOOLS, McpServer

SUBAGENTS = {"subagent_enabled": True}


def as_sent(text):
    return json.dumps([{"type": "text", "text": text}])


async def configure(api, **servers):
    return (await api.put("/api/mcp/config", json={"mcp_servers": servers})).raise_for_status()


async def offered(api):
    return [name for name in (await api.run("@tools")).answer["content"].split() if name.startswith("bus_")]


@pytest.fixture
async def bus(spare):
    async with McpServer().serving() as server:
        await configure(spare, bus=server.entry)
        yield server
        await configure(spare)


async def test_tools_are_listed_once_and_each_call_is_a_new_session(spare, bus):
    assert await offered(spare) == [f"bus_{tool}" for tool in TOOLS]
    bus.methods.clear()
    run = await spare.run('@call bus_echo {"word": "w"}')
    [result] = run.updates("tools")[0]["messages"]
    assert [(block["type"], block["text"]) for block in result["content"]] == [("text", '{"word": "w"}')]
    assert result["artifact"] == {"structured_content": {"word": "w"}}
    assert bus.methods[:3] == ["initialize", "notifications/initialized", "tools/call"]


async def test_each_way_for_a_call_to_end_is_a_result_that_the_model_reads(spare, bus):
    results = {
        "streamed": as_sent("streamed"),
        "resumed": as_sent("resumed"),
        "fail": "Error: Tool 'bus_fail' failed with ToolException: No such price.",
        "refuse": "Error: Tool 'bus_refuse' failed with McpError: Bad arguments.",
        "cut": "Error: Tool 'bus_cut' failed with ExceptionGroup",
    }
    for tool, result in results.items():
        run = await spare.run(f"@call bus_{tool}")
        assert run.answer["content"].startswith(f"RESULT: {result}")
        assert (run.updates("tools")[0]["messages"][0]["status"] == "error") == result.startswith("Error")


async def test_a_long_result_is_cut_and_saved(spare, bus):
    [result] = (await spare.run("@call bus_long")).results
    assert len(result) < 12_000
    assert "/mnt/user-data/outputs/.tool-results/bus_long-" in result


async def test_a_subagent_gets_the_tools(spare, bus):
    run = await spare.run("@sub call bus_streamed", context=SUBAGENTS)
    assert run.answer["content"] == f"SUBAGENT: Task Succeeded. Result: RESULT: {as_sent('streamed')}"


async def test_a_cancelled_call_hangs_up_and_is_not_made_again(spare, bus):
    thread = await spare.thread()
    async with spare.running(thread, "@call bus_wait"):
        await bus.waiting.wait()
    await bus.hung_up.wait()
    resumed = await spare.run("", thread, input=None)
    assert resumed.answer["content"] == "RESULT: [Tool call was interrupted and did not return a result.]"
    assert (bus.methods.count("tools/call"), "notifications/cancelled" in bus.methods) == (1, False)


async def test_secrets_are_masked_and_survive_a_round_trip(spare, bus):
    servers = (await spare.json("/api/mcp/config"))["mcp_servers"]
    assert (servers["bus"]["url"], servers["bus"]["headers"]) == (bus.entry["url"], {"Authorization": "***"})
    await configure(spare, **servers)
    assert (await spare.post("/api/mcp/cache/reset")).json()["success"]
    assert await offered(spare)


async def test_on_2_0_one_bad_server_removes_every_servers_tools(spare, bus):
    await configure(spare, bus=bus.entry, bad=bus.entry | {"headers": {}})
    assert bool(await offered(spare)) == (spare.version == "2.1")
