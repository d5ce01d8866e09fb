"""What callers may choose, and what they did choose."""

from contextlib import suppress
from typing import get_args

from pydantic import JsonValue

from cosmo_deerflow.errors import BadInput, BridgeError, RunFailed, one_line, quoted
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.model.requests import Mode, RunOptions, RunRequest
from cosmo_deerflow.model.results import Notice
from cosmo_deerflow.settings.runs import RunSettings


def run_options(request: RunRequest, settings: RunSettings, asked: RunOptions | None = None) -> RunOptions:
    """What the caller chose, else what the question being answered ran with, else the settings."""
    limits = [
        ("mode", request.mode, settings.mode, settings.allowed_modes),
        ("model", request.model, settings.model, settings.allowed_models),
        ("assistant", request.assistant, settings.assistant, settings.allowed_assistants or ()),
    ]
    for what, chosen, configured, allowed in limits:
        if chosen not in (None, configured) and allowed is not None and chosen not in allowed:
            choices = ", ".join(dict.fromkeys(filter(None, [configured, *allowed])))
            raise BadInput(f"The {what} {quoted(chosen)} is not allowed here (allowed_{what}s): use {choices}")
    base = asked or settings
    return RunOptions(request.mode or base.mode, request.model or base.model, request.assistant or base.assistant)


async def missing_assistant(gateway: Gateway, name: str) -> RunFailed | None:
    """DeerFlow starts a run for any name, and fails it with only a path. It folds case and `_` in these names."""
    if name != "lead_agent":
        with suppress(BridgeError):
            if name.lower().replace("_", "-") not in await gateway.assistants():
                return RunFailed(f"DeerFlow has no assistant {quoted(name)} for this caller's user")
    return None


async def list_models(gateway: Gateway, settings: RunSettings) -> Notice:
    names = [model.name for model in await gateway.models()]
    defaults = {
        "modes": settings.mode,
        "models": settings.model or next(iter(names), ""),
        "assistants": settings.assistant,
    }
    allowed: dict[str, list[JsonValue]] = {
        "modes": list(dict.fromkeys([*(settings.allowed_modes or get_args(Mode)), settings.mode])),
        "models": [name for name in names if name == settings.model or name in (settings.allowed_models or names)],
        "assistants": list(dict.fromkeys([settings.assistant, *(settings.allowed_assistants or ())])),
    }
    lines = (
        f"{what.capitalize()}: "
        + ", ".join(f"{name}{' (default)' if name == defaults[what] else ''}" for name in choices)
        for what, choices in allowed.items()
    )
    return Notice("\n".join(lines), {**allowed})


async def list_skills(gateway: Gateway) -> Notice:
    skills = [skill for skill in await gateway.skills() if skill.enabled]
    lines = "\n".join(f"/{skill.name}: {one_line(skill.description, 200)}" for skill in skills)
    listed: list[JsonValue] = [{"name": skill.name, "description": skill.description} for skill in skills]
    return Notice(lines or "DeerFlow has no skills.", {"skills": listed})
