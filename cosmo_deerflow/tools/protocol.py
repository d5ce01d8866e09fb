"""The toolbox as an MCP server, on the official SDK."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from cosmo_deerflow.errors import BridgeError, one_line
from cosmo_deerflow.model.tool_calls import failure_text
from cosmo_deerflow.tools.http import Asgi
from cosmo_deerflow.tools.interceptor import THREAD_HEADER
from cosmo_deerflow.tools.toolbox import Toolbox


@asynccontextmanager
async def mcp_app(toolbox: Toolbox) -> AsyncIterator[Asgi]:
    """The MCP server as an ASGI app.

    It is stateless, so that a restart loses no session. It lists tools from memory, since DeerFlow blocks meanwhile.
    """
    tools = [
        types.Tool(name=name, description=tool.description, input_schema=tool.schema)
        for name, tool in toolbox.definitions.items()
    ]

    async def list_tools(_: ServerRequestContext[object], __: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=tools)

    async def call_tool(
        context: ServerRequestContext[object], call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        thread_id = context.request.headers.get(THREAD_HEADER) if context.request else None
        try:
            text, failed = await toolbox.call(call.name, call.arguments or {}, thread_id), False
        except BridgeError as error:
            text, failed = failure_text(one_line(call.name, 64), one_line(error.wire_code, 64), error), True
        return types.CallToolResult(content=[types.TextContent(text=text)], is_error=failed)

    server = Server[object](
        "cosmo-deerflow", version=version("cosmo-deerflow"), on_list_tools=list_tools, on_call_tool=call_tool
    )
    manager = StreamableHTTPSessionManager(server, json_response=True, stateless=True)
    async with manager.run():
        yield manager.handle_request
