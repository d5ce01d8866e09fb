"""What `doctor` checks of the tools: from DeerFlow's config, through the server, to each target."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

import aiohttp
from pydantic import BaseModel, JsonValue

from cosmo_deerflow.errors import BadSetting, BridgeError, LoginFailed, Unreachable, one_line
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.model.tool_calls import SERVER_NAME
from cosmo_deerflow.settings.loading import Settings
from cosmo_deerflow.settings.tools import ToolSettings
from cosmo_deerflow.synapse.context import Origin
from cosmo_deerflow.synapse.registry import census
from cosmo_deerflow.tools.http import IN_USE, LAST_CALL
from cosmo_deerflow.tools.install import HOW_TO_INSTALL, MARK, installed_at
from cosmo_deerflow.tools.server import checked_token
from cosmo_deerflow.tools.targets import AgentTarget, Connections, Target, open_targets
from cosmo_deerflow.tools.toolbox import definitions

WAIT_S = 3
CENSUS_S = 1


class _Named(BaseModel):
    """A tool in a listing."""

    name: str


class _Tools(BaseModel):
    """The result of `tools/list`."""

    tools: list[_Named]


class _Listing(BaseModel):
    """The JSON-RPC response to `tools/list`."""

    result: _Tools


class _Entry(BaseModel):
    """One of DeerFlow's MCP servers, with its header values masked."""

    enabled: bool = True
    type: str = "stdio"
    url: str | None = None
    headers: dict[str, str] = {}


class _McpConfig(BaseModel):
    """The body of DeerFlow's `GET /api/mcp/config`."""

    mcp_servers: dict[str, _Entry]


@dataclass(frozen=True, slots=True)
class ServerState:
    """What the server says of its use: whether an MCP client has come, and the time and kind of its last call."""

    is_in_use: bool = False
    called_at: float = 0
    had_thread: bool = False  # the last call named its thread


async def check_tools(process: Connections) -> AsyncIterator[tuple[str, str | None]]:
    """Yields each check's name, and its problem if it has one. A check that cannot be made is left out."""
    settings = process.settings
    try:
        token, targets = await checked_token(settings), await open_targets(process)
    except BridgeError as error:
        yield "tools_config", str(error)
        return
    yield "tools_config", None
    server = asyncio.create_task(check_server(settings, token))
    entry = asyncio.create_task(_check_deerflow(settings, server))
    checks: dict[str, Awaitable[object]] = {"tools_server": server, "tools_in_deerflow": entry}
    if any(tool.needs_job for tool in settings.tools.values()):
        checks["tools_interceptor"] = _check_interceptor(settings, server, entry)
    for name, tool in settings.tools.items():
        if not tool.effector:  # an Effector answers only real calls, and those have effects
            checks[f"tool_{name}"] = _check_target(process, tool, targets[name])
    for name, problem in zip(checks, await asyncio.gather(*map(_problem, checks.values())), strict=True):
        if not isinstance(problem, _Unknown):
            yield name, str(problem) if problem else None


class _Unknown(BridgeError):
    """The check could not be made."""


async def _problem(check: Awaitable[object]) -> BridgeError | None:
    try:
        await check
    except BridgeError as error:
        return error
    return None


async def check_server(settings: Settings, token: str) -> ServerState:
    url = settings.tools_url
    headers = {"Authorization": f"Bearer {token}", "Accept": "application/json, text/event-stream"}
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(WAIT_S)) as session,
            session.post(url, headers=headers, json={"jsonrpc": "2.0", "id": 1, "method": "tools/list"}) as response,
        ):
            if response.status == 401:
                raise LoginFailed(f"The server at {url} has another tools_token: restart it, or correct the setting")
            served = {tool.name for tool in _Listing.model_validate_json(await response.read()).result.tools}
    except (aiohttp.ClientError, TimeoutError, ValueError):
        raise Unreachable(f"No tools server answers at {url}: run `cosmo-deerflow tools`") from None
    if served != set(definitions(settings.tools)):
        raise BadSetting(f"The server at {url} offers other tools ({', '.join(sorted(served))}): restart it")
    return ServerState(IN_USE in response.headers, *json.loads(response.headers.get(LAST_CALL, "null")) or ())


async def _check_interceptor(settings: Settings, server: Awaitable[ServerState], entry: Awaitable[_Entry]) -> None:
    """Raises if DeerFlow lacks the interceptor.

    The latest call decides, or else the files that `--install` wrote on this machine, or else DeerFlow's entry.
    """
    state, changed_at = ServerState(), installed_at(settings)
    with suppress(BridgeError):
        state = await server
    if state.called_at > (changed_at or 0) and not state.had_thread:
        cause = "DeerFlow's latest call named no thread, so it lacked the interceptor or could not import it"
        raise BadSetting(cause).then(HOW_TO_INSTALL)
    if not (state.had_thread or changed_at):
        listed = None
        with suppress(BridgeError):
            listed = await entry
        if listed is None or MARK in listed.headers:
            raise _Unknown("")
        raise BadSetting("DeerFlow's entry for the tools was made without the interceptor").then(HOW_TO_INSTALL)


async def _check_deerflow(settings: Settings, server: Awaitable[ServerState]) -> _Entry:
    gateway = Gateway(settings.model_copy(update={"deerflow_timeout_s": WAIT_S}))
    try:
        config = _McpConfig.model_validate_json((await gateway.http.request("GET", "/api/mcp/config")).content)
    except (BridgeError, ValueError):  # only an admin may read it, and other checks cover the Gateway
        raise _Unknown("") from None
    finally:
        await gateway.aclose()
    ours = {name: entry for name, entry in config.mcp_servers.items() if _may_lead_to_us(name, entry, settings)}
    for entry in ours.values():
        if entry.enabled and entry.type == "http" and "authorization" in map(str.lower, entry.headers):
            return entry
    # Runs use an edit of the file at once, but the API shows it only after a restart.
    may_be_stale = False
    with suppress(BridgeError):
        may_be_stale = (await server).is_in_use
    if may_be_stale:
        raise _Unknown("")
    names = one_line(", ".join(ours))
    problem = (
        f"DeerFlow's MCP server {names} is not enabled, of the type http, and with an Authorization header"
        if ours
        else f"DeerFlow lists no MCP server at {settings.tools_url}"
    )
    raise BadSetting(problem).then(HOW_TO_INSTALL)


def _may_lead_to_us(name: str, entry: _Entry, settings: Settings) -> bool:
    """Whether `entry` may be ours. A container sees another host, and a proxy hides the port too, leaving the name."""
    try:
        url = urlsplit(entry.url or "")
        is_proxied = name == SERVER_NAME and url.port is None
        return url.path.rstrip("/").endswith("/mcp") and (is_proxied or url.port == urlsplit(settings.tools_url).port)
    except ValueError:
        return False


async def _never_asked(payload: Mapping[str, JsonValue]) -> JsonValue:
    raise AssertionError("an Engram asks nothing")


async def _check_target(process: Connections, tool: ToolSettings, target: Target) -> None:
    absent = Unreachable(f"The {tool.kind} {tool.target} does not answer in the namespace {process.namespace}")
    if isinstance(target, AgentTarget):
        await target.finder.find()
    elif tool.engram:
        try:
            await asyncio.wait_for(target.call({"text": "doctor", "top_k": 1}, Origin(), _never_asked), WAIT_S)
        except TimeoutError:
            raise absent from None
    elif tool.neuron == process.settings.neuron_id:
        raise BadSetting(f"The neuron {tool.neuron} is DeerFlow, which refuses calls from its own tools")
    elif tool.neuron not in await census(await process.synapse(), process.namespace, CENSUS_S):
        raise absent
