import asyncio
import json
from contextlib import AsyncExitStack

import aiohttp
import pytest

from cosmo_deerflow.host.process import Process
from cosmo_deerflow.settings.loading import load_settings
from cosmo_deerflow.tools.server import serve_tools
from tests.harness.processes import free_port
from tests.tools.team import Team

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
            await serve_tools(Process(self.settings, stack))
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


@pytest.fixture
async def serve(team):
    """Starts tool servers for the team. Keywords are settings."""
    async with AsyncExitStack() as stack:

        async def start(**settings):
            defaults = {"nats_url": team.nats_url, "namespace": team.name, "tools": team.tools}
            return await stack.enter_async_context(ToolServer(**defaults | settings))

        yield start


@pytest.fixture
async def server(serve):
    return await serve()
