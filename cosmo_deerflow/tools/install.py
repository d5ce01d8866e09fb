"""Puts the server's entry and the interceptor into a checkout of DeerFlow."""

import json
import os
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from cosmo_deerflow.errors import BadSetting
from cosmo_deerflow.model.tool_calls import SERVER_NAME
from cosmo_deerflow.settings.loading import ENV_PREFIX, state_folder
from cosmo_deerflow.settings.tools import ToolServerSettings

TOKEN_VARIABLE = f"{ENV_PREFIX}TOOLS_TOKEN"
MODULE = "cosmo_deerflow_interceptor"
BUILDER = f"{MODULE}:build"
MARK = "Cosmo-Interceptor"  # a header of the entry, since DeerFlow's API shows those and not its interceptors
HOW_TO_INSTALL = "Run `cosmo-deerflow tools --install DEERFLOW_DIR`, and restart DeerFlow or rebuild its image"
CONFIG_VARIABLE = "DEER_FLOW_EXTENSIONS_CONFIG_PATH"
_CONFIG_NAMES = ("extensions_config.json", "mcp_config.json")


def deerflow_entry(settings: ToolServerSettings) -> dict[str, JsonValue]:
    """What DeerFlow's extensions_config.json needs. DeerFlow reads the token from its own environment."""
    headers: JsonValue = {"Authorization": f"${TOKEN_VARIABLE}", "Prefer": "processing", MARK: "1"}
    server: JsonValue = {"enabled": True, "type": "http", "url": settings.tools_url, "headers": headers}
    return {"mcpServers": {SERVER_NAME: server}, "mcpInterceptors": [BUILDER]}


def interceptor_source() -> str:
    return (files(__package__) / "interceptor.py").read_text("utf-8")


def install(checkout: Path, settings: ToolServerSettings) -> list[Path]:
    """Installs into `checkout`, and gives the changed files. An existing entry keeps its values, such as its URL."""
    if not (checkout / "backend" / "app" / "gateway").is_dir():
        raise BadSetting(f"{checkout} is no checkout of DeerFlow: it has no backend/app/gateway")
    module, changed = _module(checkout), list[Path]()
    try:
        named = _named_config(checkout)
        merged = {path: _merged(path, settings) for path in ([named] if named else _configs(checkout))}
        if not (module.exists() and module.read_text("utf-8", "replace") == interceptor_source()):
            module.write_text(interceptor_source(), "utf-8")
            changed.append(module)
        for path, config in merged.items():
            if changed or config != _read(path):  # DeerFlow loads its interceptors again when this file changes
                # It is written in place, since a container may have the file itself mounted.
                path.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", "utf-8")
                changed.append(path)
        _noted(settings).parent.mkdir(0o700, parents=True, exist_ok=True)
        for link, target in (_noted(settings), checkout), (_noted_config(settings), named):
            link.unlink(missing_ok=True)
            if target:
                link.symlink_to(target.resolve())
    except OSError as error:
        raise BadSetting(f"{error.filename} cannot be used: {error.strerror}") from None
    return changed


def installed_at(settings: ToolServerSettings) -> float | None:
    """When the checkout in which this user installed the interceptor last changed, if there is one.

    Raises BadSetting if that checkout has lost the interceptor's module or its entry.
    """
    if not (checkout := _noted(settings).resolve()).is_dir():
        return None
    noted = _noted_config(settings)
    named = _named_config(checkout) or (noted.resolve() if noted.is_symlink() else None)
    module, configs = _module(checkout), [named] if named else _configs(checkout)
    lacking = [module] * (not module.is_file()) + [path for path in configs if BUILDER not in _builders(_read(path))]
    if lacking:
        cause = f"The interceptor is missing from {lacking[0]}. DeerFlow 2.0 drops it when anyone toggles a skill"
        raise BadSetting(cause).then(HOW_TO_INSTALL)
    return max(path.stat().st_mtime for path in (module, *configs))


def _noted(settings: ToolServerSettings) -> Path:
    return state_folder() / f"deerflow-of-tools-{settings.tools_port_or_default}"


def _noted_config(settings: ToolServerSettings) -> Path:
    """A link to the file that CONFIG_VARIABLE named at the installation, for a `doctor` that lacks the variable."""
    return _noted(settings).with_suffix(".json")


def _named_config(checkout: Path) -> Path | None:
    """The file that CONFIG_VARIABLE names, which DeerFlow reads in place of any other. Its Gateway runs in backend/."""
    if not (name := os.environ.get(CONFIG_VARIABLE)):
        return None
    if not (path := checkout / "backend" / name).is_file():
        raise BadSetting(f"{CONFIG_VARIABLE} names {path}, which is no file: correct or unset it")
    return path


def _module(checkout: Path) -> Path:
    return checkout / "backend" / f"{MODULE}.py"


def _configs(checkout: Path) -> list[Path]:
    """The checkout's config files. Which of them DeerFlow reads depends on how it is started."""
    found = (folder / name for folder in (checkout, checkout / "backend") for name in _CONFIG_NAMES)
    return [path for path in found if path.exists()] or [checkout / _CONFIG_NAMES[0]]


def _read(path: Path) -> dict[str, Any]:
    try:
        config = json.loads((path.read_bytes() if path.exists() else b"").strip() or "{}")
    except (ValueError, RecursionError, OSError) as error:
        raise BadSetting(f"{path} cannot be read as JSON: {error}") from None
    if not (isinstance(config, dict) and isinstance(config.get("mcpServers") or {}, dict)):
        raise BadSetting(f"{path} must hold an object, whose mcpServers is one too")
    return config


def _builders(config: dict[str, Any]) -> list[Any]:
    named = config.get("mcpInterceptors") or []
    return named if isinstance(named, list) else [named]


def _merged(path: Path, settings: ToolServerSettings) -> dict[str, Any]:
    config, entry = _read(path), dict[str, Any](deerflow_entry(settings))
    servers, ours = config.get("mcpServers") or {}, entry["mcpServers"][SERVER_NAME]
    match servers.get(SERVER_NAME):
        case None:
            server = ours
        case {"type": "http", "headers": dict(headers)} as theirs:
            server = ours | theirs | {"headers": headers | {MARK: "1"}}
        case _:
            raise BadSetting(f"{path} has another MCP server by the name of {SERVER_NAME}: rename or remove it")
    builders = _builders(config) + [BUILDER] * (BUILDER not in _builders(config))
    return config | {"mcpServers": servers | {SERVER_NAME: server}, "mcpInterceptors": builders}
