"""The server's HTTP, its settings, its command and `doctor`'s checks."""

import asyncio
import json
import socket
from contextlib import AsyncExitStack

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from cosmo_deerflow.errors import BadSetting
from cosmo_deerflow.host.process import Process
from cosmo_deerflow.settings.loading import load_settings
from cosmo_deerflow.testing import StandInGateway
from cosmo_deerflow.tools import checks, http
from cosmo_deerflow.tools.server import checked_token, deerflow_entry
from tests.harness.callers import until
from tests.harness.processes import free_port
from tests.tools.conftest import HEADERS, TOKEN, last_message, tool_call
from tests.tools.team import PRICE


@pytest.fixture(autouse=True)
def _quick_keepalives(monkeypatch):
    monkeypatch.setattr(http, "QUICK_S", 0.02)
    monkeypatch.setattr(http, "KEEPALIVE_S", 0.02)


@pytest.mark.parametrize("mode", ["legacy", "auto"])
@pytest.mark.parametrize("prefer", [{}, {"Prefer": "processing"}])
async def test_the_official_client_lists_and_calls(server, team, mode, prefer):
    async with (
        httpx2.AsyncClient(headers=HEADERS | prefer) as web,
        Client(streamable_http_client(server.url, http_client=web), mode=mode) as client,
    ):
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        slow = await client.call_tool("helper", {"prompt": "sleep 0.1"})
        odd = await client.call_tool("legal", {"prompt": "a\u2028b"})
    assert set(tools) == {*team.tools, "answer_question"}
    assert (tools["pricing"].description, tools["pricing"].input_schema) == ("Prices a company.", PRICE)
    assert [slow.content[0].text, odd.content[0].text] == ["helped with sleep 0.1", "cleared a\u2028b"]


async def test_every_request_needs_the_token(server, team, caplog):
    for given in (None, "", "Bearer", "Bearer wrong-secret", f"Basic {TOKEN}", f"Bearer {TOKEN}x", "Bearer é"):
        headers = {"Last-Event-ID": "37"} | ({} if given is None else {"Authorization": given})
        for method in ("POST", "GET", "DELETE"):
            call = tool_call("helper", {"prompt": "x"})
            async with server.http.request(method, server.url, json=call, headers=headers) as response:
                assert response.status == 401
    assert not team.inputs and TOKEN not in caplog.text and "wrong-secret" not in caplog.text
    assert server.url.startswith("http://127.0.0.1:")


@pytest.mark.parametrize(
    ("body", "status"), [(b"{", 400), (b"[]", 400), (b"\xff", 400), (b" " * (5 << 20), 413)], ids=range(4)
)
async def test_a_malformed_request_is_refused(server, body, status):
    headers = HEADERS | {"Content-Type": "application/json"}
    async with server.http.post(server.url, data=body, headers=headers) as response:
        assert response.status == status


async def test_a_slow_call_that_prefers_it_is_kept_alive_before_its_response_begins(server, team):
    reader, writer = await asyncio.open_connection("127.0.0.1", server.settings.tools_port)
    body = json.dumps(tool_call("helper", {"prompt": "sleep 60"}))
    headers = HEADERS | {
        "Host": "x",
        "Prefer": "processing",
        "Content-Type": "application/json",
        "Content-Length": len(body),
    }
    writer.write("\r\n".join(["POST /mcp HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items()), "", body]).encode())
    assert [await reader.readuntil(b"\r\n\r\n") for _ in range(3)] == [b"HTTP/1.1 102 Processing\r\n\r\n"] * 3
    await until(lambda: team.inputs)
    writer.close()
    await until(lambda: team.cancelled)


async def test_a_cut_stream_stops_its_call_and_any_server_says_that_it_is_lost(serve, team):
    first, second = await serve(), await serve()
    async with first.http.post(first.url, json=tool_call("helper", {"prompt": "sleep 60"}), headers=HEADERS) as cut:
        opening = (await cut.content.readuntil(b"\n\n")).decode()
        assert await cut.content.readuntil(b"\n\n") == b": ping\n\n"
        await until(lambda: team.inputs)
    await until(lambda: team.cancelled)
    event_id = dict(line.split(": ") for line in opening.splitlines() if line)["id"]
    async with second.http.get(second.url, headers=HEADERS | {"Last-Event-ID": event_id}) as resumed:
        message = last_message(await resumed.text())
    assert message["id"] == 7 and message["result"] == {
        "content": [{"type": "text", "text": http.LOST}],
        "isError": True,
    }


async def test_a_shutdown_tells_waiting_calls_and_stops_them_and_open_questions(server, team):
    await server.text("helper", prompt="ask")
    call = asyncio.create_task(server.error("helper", prompt="sleep 60"))
    await until(lambda: len(team.inputs) == 2)
    await server.stop()
    assert "SHUTTING_DOWN" in await call
    await until(lambda: len(team.stops) == 2)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tools_token": None}, "tools_token is not set"),
        ({"tools_token": "two words"}, "no spaces"),
        ({"tools": {}}, "no tool to serve"),
        ({"tools": {"a": {}}}, "exactly one of"),
        ({"tools": {"a": {"neuron": "n", "engram": "e"}}}, "exactly one of"),
        ({"tools": {"a": {"effector": "e"}}}, "go together"),
        ({"tools": {"a": {"nueron": "n"}}}, "nueron"),
        ({"tools": {"a": {"agent": "a b"}}}, "AGENT.OWNER.NAME"),
        ({"tools": {"a b": {"neuron": "n"}}}, "'a b' must be"),
        ({"tools": {"answer_question": {"neuron": "n"}}}, "is taken"),
        ({"tools": {"a": {"neuron": "n", "timeout_s": 0}}}, "timeout_s"),
        ({"tools": {"a": {"neuron": "n", "timeout_s": True}}}, "timeout_s"),
        ({"tools": {"a": {"neuron": "n", "input_schema": {"type": "string"}}}}, '"object"'),
        ({"tools": {"a": {"neuron": "n", "input_schema": {"$ref": "other.json"}}}}, "tools.a.input_schema"),
    ],
)
async def test_a_bad_setting_serves_nothing(settings, cause):
    with pytest.raises(BadSetting, match=cause):
        await checked_token(load_settings({"tools": {"a": {"neuron": "n"}}, "tools_token": TOKEN} | settings))


async def test_a_taken_port_is_named(serve):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(BadSetting, match="cannot listen at"):
        await serve(tools_port=taken.getsockname()[1])


async def test_the_command_prints_an_entry_without_the_token_and_ends_cleanly(team, run_command, tmp_path):
    config, port = tmp_path / "config.toml", free_port()
    config.write_text(f'\ufefftools_port = {port}\r\n[tools.pricing]\r\nneuron = "pricing"\r\n')
    flags = ["--config-file", config, "--nats-url", team.nats_url]
    command = await run_command("tools", *flags, env={"COSMO_DEERFLOW_TOOLS_TOKEN": TOKEN})
    printed = await asyncio.to_thread(command.wait_for, r"(?sm)^\{$.*^\}$")
    assert json.loads(printed[0])["mcpServers"]["bus"] == {
        "enabled": True,
        "type": "http",
        "url": f"http://127.0.0.1:{port}/mcp",
        "headers": {"Authorization": "$COSMO_DEERFLOW_TOOLS_TOKEN", "Prefer": "processing", "Cosmo-Interceptor": "1"},
    }
    command.terminate()
    assert await asyncio.to_thread(command.process.wait) == 0
    assert TOKEN not in command.log and "Traceback" not in command.log


async def problems_of(settings, **changes):
    async with AsyncExitStack() as stack:
        return {
            name: problem
            async for name, problem in checks.check_tools(Process(settings.model_copy(update=changes), stack))
        }


async def test_doctor_checks_the_whole_way(serve, team, monkeypatch):
    monkeypatch.setattr(checks, "WAIT_S", 1.5)
    async with StandInGateway() as gateway:
        server = await serve(deerflow_url=gateway.url)
        settings = server.settings
        problems = await problems_of(settings)
        assert {name for name, problem in problems.items() if problem} == {
            *("tools_in_deerflow", "tool_no_neuron", "tool_no_agent", "tool_no_engram")
        }
        assert {"tools_server", "tool_pricing", "tool_legal", "tool_notes"} < set(problems)
        notes = {"notes": settings.tools["notes"]}
        used = await serve(deerflow_url=gateway.url, tools=notes)
        headers = HEADERS | {"MCP-Protocol-Version": "2025-11-25"}
        async with used.http.post(used.url, json=tool_call("notes", {"query": "a"}), headers=headers):
            assert await problems_of(used.settings) == dict.fromkeys(["tools_config", "tools_server", "tool_notes"])
        gateway.mcp_servers = deerflow_entry(settings)["mcpServers"]
        problems = await problems_of(settings, tools=notes)
        assert problems["tools_in_deerflow"] is None and "offers other tools" in problems["tools_server"]
        token = type(settings.tools_token)("other")
        assert "another tools_token" in (await problems_of(settings, tools=notes, tools_token=token))["tools_server"]
        await server.stop()
        assert "No tools server answers" in (await problems_of(settings, tools=notes))["tools_server"]
