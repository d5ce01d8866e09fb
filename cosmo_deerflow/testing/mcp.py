"""The tools of the configured MCP servers, which every user's agents get."""

import os
from contextlib import AbstractAsyncContextManager

import aiohttp
from pydantic import BaseModel, Field

from . import mcp_client
from .options import Options
from .records import JsonDict, new_id
from .tool_output import ToolOutput, raised

FAILURES = (aiohttp.ClientError, mcp_client.McpError, ValueError, KeyError)


class Server(BaseModel):
    """One entry of `mcpServers`."""

    enabled: bool = True
    type: str = "stdio"
    command: str | None = None
    args: list[str] = Field(default_factory=list)
    env: dict[str, str] = Field(default_factory=dict)
    url: str | None = None
    headers: dict[str, str] = Field(default_factory=dict)
    oauth: None = None
    description: str = ""

    def connect(self) -> AbstractAsyncContextManager[mcp_client.Session]:
        return mcp_client.connect(_expand(self.url or ""), {name: _expand(v) for name, v in self.headers.items()})


class McpTools:
    """The list of MCP tools, cached until the configuration changes. A failed listing is cached too."""

    def __init__(self, options: Options) -> None:
        self.listed: dict[str, tuple[Server, str]] = {}
        """By `SERVER_tool`, the server and its own name for the tool."""
        self._options = options
        self._listed_for: dict[str, Server] | None = None

    @property
    def servers(self) -> dict[str, Server]:
        return {name: Server.model_validate(entry) for name, entry in self._options.mcp_servers.items()}

    def reset(self) -> None:
        self._listed_for = None

    async def refresh(self) -> None:
        servers = self.servers
        if servers == self._listed_for:
            return
        listed: dict[str, tuple[Server, str]] = {}
        for prefix, server in servers.items():
            if not server.enabled or server.type != "http":
                continue
            try:
                async with server.connect() as session:
                    tools = (await session.request("tools/list"))["tools"]
                listed |= {f"{prefix}_{tool['name']}": (server, tool["name"]) for tool in tools}
            except FAILURES:
                if self._options.version == "2.0":  # One bad server costs it every server's tools.
                    listed.clear()
                    break
        self.listed, self._listed_for = listed, servers


async def call(name: str, server: Server, tool: str, args: JsonDict) -> ToolOutput:
    try:
        async with server.connect() as session:
            result = await session.request("tools/call", name=tool, arguments=args)
    except mcp_client.McpError as error:
        return raised(name, "McpError", str(error))
    except FAILURES:
        return raised(name, "ExceptionGroup", "unhandled errors in a TaskGroup (1 sub-exception)")
    blocks = [_block(content) for content in result.get("content", ())]
    if result.get("isError"):
        return raised(name, "ToolException", "\n".join(block.get("text", "") for block in blocks))
    structured = result.get("structuredContent")
    return ToolOutput(blocks, fields={} if structured is None else {"artifact": {"structured_content": structured}})


def _block(content: JsonDict) -> JsonDict:
    content = content.get("resource", content)
    if "text" in content:
        return {"type": "text", "text": content["text"], "id": f"lc_{new_id()}"}
    return {"type": "file", "mime_type": content.get("mimeType"), "id": f"lc_{new_id()}"}


def _expand(value: str) -> str:
    return os.environ.get(value[1:], "") if value.startswith("$") else value
