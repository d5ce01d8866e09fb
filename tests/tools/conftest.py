import asyncio
import json
import os
from contextlib import AsyncExitStack, aclosing

import aiohttp
import pytest

from cosmo_deerflow import Client
from cosmo_deerflow.host.process import Process
from cosmo_deerflow.settings.loading import load_settings
from cosmo_deerflow.store.opening import database_for
from cosmo_deerflow.testing import StandInGateway
from cosmo_deerflow.tools.install import deerflow_entry
from cosmo_deerflow.tools.server import serve_tools
from tests.harness.gateways import REAL_LOGIN, GatewayAt
from tests.harness.processes import free_port
from tests.tools.team import Team

# Tests replace a Gateway's MCP servers, so real ones are named apart. They need the interceptor.
REAL = [url for url in os.environ.get("TEST_DEERFLOW_TOOLS_URLS", "").split(",") if url]
TOKEN = "a-token-for-the-tools"
HEADERS = {"Authorization": f"Bearer {TOKEN}", "Accept": "application/json, text/event-stream"}


def tool_call(name, arguments):
    return {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": {"name": name, "arguments": arguments}}


def last_message(body):
    return json.loads(body.strip().split("\n")[-1].removeprefix("data: "))


class ToolServer:
    """The MCP server in a task of its own, and a plain HTTP client of it."""

    def __init__(self, **settings):
        self.settings = load_settings({"tools_port": free_port(), "tools_token": TOKEN} | settings)
        self.url = self.settings.tools_url
        self._stopping = asyncio.Event()

    async def result(self, name, **arguments):
        async with self.http.post(self.url, json=tool_call(name, arguments), headers=HEADERS) as response:
            result = last_message(await response.text())["result"]
        [content] = result["content"]
        return content["text"], result.get("isError", False)

    async def text(self, name, **arguments):
        text, failed = await self.result(name, **arguments)
        assert not failed, text
        return text

    async def error(self, name, **arguments):
        text, failed = await self.result(name, **arguments)
        assert failed, text
        return text

    async def stop(self):
        self._stopping.set()
        await self._serving

    async def _serve(self, started):
        async with AsyncExitStack() as stack:
            database = await stack.enter_async_context(aclosing(database_for(self.settings)))
            await serve_tools(Process(self.settings, stack), database)
            started.set_result(None)
            await self._stopping.wait()

    async def __aenter__(self):
        started = asyncio.Future()
        self._serving = asyncio.create_task(self._serve(started))
        done, _ = await asyncio.wait([started, self._serving], return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
        self.http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        return self

    async def __aexit__(self, *_):
        await self.http.close()
        await self.stop()


@pytest.fixture
async def team(shared_nats):
    async with Team(shared_nats.url) as team:
        yield team


@pytest.fixture(autouse=True)
def _little_patience(monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.tools.targets.AWAY_S", 0.5)
    monkeypatch.setattr("cosmo_deerflow.synadia.finder.LOOK_AGAIN_S", 0.1)
    monkeypatch.setattr("cosmo_deerflow.tools.toolbox.HOLD_S", 3)
    monkeypatch.setattr("cosmo_deerflow.jobs.changes.POLL_S", 0.05)


@pytest.fixture
def is_open():
    """Whether the tools take calls that come from no job, as those of `ToolServer` do."""
    return True


@pytest.fixture
async def serve(team, is_open):
    """Starts tool servers for the team. Keywords are settings."""
    async with AsyncExitStack() as stack:

        async def start(tools=team.tools, **settings):
            tools = {name: {"open": is_open} | dict(tool) for name, tool in tools.items()}
            defaults = {"nats_url": team.nats_url, "namespace": team.name, "tools": tools}
            return await stack.enter_async_context(ToolServer(**defaults | settings))

        yield start


@pytest.fixture
async def server(serve):
    return await serve()


@pytest.fixture(params=["2.0", "2.1", *REAL])
async def deerflow(request):
    """A Gateway, and the way to give it servers' entries by name."""
    async with AsyncExitStack() as stack:
        if request.param in REAL:
            gateway = GatewayAt(request.param, REAL_LOGIN, is_real=True)
        else:
            standin = await stack.enter_async_context(StandInGateway(version=request.param, convert_documents=True))
            gateway = GatewayAt(standin.url)

        async def register(headers=None, **settings):
            servers = {name: entry_of(each, headers) for name, each in settings.items()}
            if not gateway.is_real:
                standin.mcp_servers = servers
            for method, path in [("PUT", "/api/mcp/config"), ("POST", "/api/mcp/cache/reset")] * gateway.is_real:
                (await asyncio.to_thread(gateway.call, method, path, json={"mcp_servers": servers})).raise_for_status()

        yield gateway, register


def entry_of(settings, headers=None):
    entry = deerflow_entry(settings)["mcpServers"]["bus"]
    return entry | {"headers": entry["headers"] | {"Authorization": TOKEN} | (headers or {})}


@pytest.fixture
async def host_of(deerflow, embed_host, team):
    gateway, register = deerflow

    async def start(settings, headers=None, others=None, **host_settings):
        await register(headers, bus=settings, **others or {})
        return await embed_host(gateway, namespace=team.name, owner=team.name, **host_settings)

    return start


@pytest.fixture
async def caller_of(host_of, team):
    async def connect(*args, **keywords):
        return await team.stack.enter_async_context((await host_of(*args, **keywords)).caller())

    return connect


async def client_of(host, team):
    return Client.on(await team.stack.enter_async_context(host.orchestrator()))


def call(tool, **arguments):
    return f"@call bus_{tool} {json.dumps(arguments)}"


def calls(*made, **reply):
    """A played reply that calls each tool with its arguments."""
    return {"calls": [[name, arguments] for name, arguments in zip(made[::2], made[1::2], strict=True)], **reply}
