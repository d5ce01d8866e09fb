"""Starts the MCP server."""

import json
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from importlib.util import find_spec

from aiohttp import web

from cosmo_deerflow.errors import BadInput, BadSetting
from cosmo_deerflow.schemas import check_schema
from cosmo_deerflow.settings.loading import Settings
from cosmo_deerflow.settings.tools import ToolServerSettings
from cosmo_deerflow.store.opening import Database, database_for, is_shared
from cosmo_deerflow.tools.askers import Askers
from cosmo_deerflow.tools.http import MAX_REQUEST_BYTES, Endpoint
from cosmo_deerflow.tools.install import TOKEN_VARIABLE, deerflow_entry
from cosmo_deerflow.tools.targets import Connections, open_targets
from cosmo_deerflow.tools.toolbox import Toolbox

log = logging.getLogger(__name__)


class PortTaken(BadSetting):
    """The server cannot listen."""


def own_database(settings: Settings) -> Database | None:
    """The job store of a server with no host in its process. It must be named, since a host's default is unknown."""
    if is_shared(settings):
        return database_for(settings)
    if needy := [name for name, tool in settings.tools.items() if tool.needs_job]:
        raise BadSetting(
            f"The tool {needy[0]} must know its caller's job, so job_store must name the hosts' store"
        ).then("Set it, or serve the tools from `start` with tools_port, or make each tool `open` and none `required`")
    return None


async def checked_token(settings: ToolServerSettings) -> str:
    """The server's token. Raises BadSetting unless the tools can be served."""
    if not find_spec("mcp"):
        raise BadSetting("The tools need `pip install 'cosmo-deerflow[tools]'`")
    if not settings.tools:
        raise BadSetting("There is no tool to serve: add a [tools.NAME] table to the config file")
    if not settings.tools_token:
        raise BadSetting(f"tools_token is not set: set {TOKEN_VARIABLE} to a secret, as from `openssl rand -hex 32`")
    for name, tool in settings.tools.items():
        try:
            await check_schema(tool.input_schema or {}, f"tools.{name}.input_schema")
        except BadInput as error:
            raise BadSetting(f"Bad setting {error}") from None
    return settings.tools_token.get_secret_value()


async def serve_tools(process: Connections, database: Database | None) -> Callable[[float], Awaitable[None]]:
    """Serves until the process's stack closes. Returns a function that drains the calls within a grace."""
    settings, stack = process.settings, process.stack
    token = await checked_token(settings)
    from cosmo_deerflow.tools.protocol import mcp_app  # it needs an extra, and takes a second to import

    if database:
        await database.open()
    toolbox = Toolbox(settings.tools, await open_targets(process), Askers(settings, database))
    app = web.Application(client_max_size=MAX_REQUEST_BYTES)
    sdk = AsyncExitStack()
    stack.push_async_callback(sdk.aclose)  # if the SDK saw the process's error, its task group would wrap it
    endpoint = Endpoint(await sdk.enter_async_context(mcp_app(toolbox)), token, lambda: toolbox.last_call)
    app.router.add_route("*", "/mcp{slash:/?}", endpoint.handle)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=2)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    stack.push_async_callback(toolbox.aclose, 0)
    try:
        await web.TCPSite(runner, settings.tools_host, settings.tools_port_or_default, backlog=1024).start()
    except (OSError, UnicodeError) as error:
        raise PortTaken(f"The tools cannot listen at {settings.tools_url}: {error}").then(
            "Set tools_port or tools_host"
        ) from None
    log.info(
        "serving the tools %s at %s. DeerFlow needs %s in its environment, and `cosmo-deerflow tools --install "
        "DEERFLOW_DIR`, which adds the interceptor and this entry: %s",
        *(", ".join(settings.tools), settings.tools_url, TOKEN_VARIABLE, json.dumps(deerflow_entry(settings))),
    )
    return toolbox.aclose
