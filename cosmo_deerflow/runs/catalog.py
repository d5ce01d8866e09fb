"""What callers may choose, as the `models` action lists it."""

from typing import Any, get_args

from cosmo_deerflow.gateway.wire import Model
from cosmo_deerflow.model.requests import Mode
from cosmo_deerflow.settings.runs import RunSettings


def catalog(options: RunSettings, models: list[Model]) -> dict[str, Any]:
    names = [model.name for model in models]
    defaults = {
        "modes": options.mode,
        "models": options.model or next(iter(names), ""),
        "assistants": options.assistant,
    }
    allowed: dict[str, list[str]] = {
        "modes": list(dict.fromkeys([*(options.allowed_modes or get_args(Mode)), options.mode])),
        "models": [name for name in names if name == options.model or name in (options.allowed_models or names)],
        "assistants": list(dict.fromkeys([options.assistant, *(options.allowed_assistants or ())])),
    }
    lines = (
        f"{what.capitalize()}: "
        + ", ".join(f"{name} (default)" if name == defaults[what] else name for name in choices)
        for what, choices in allowed.items()
    )
    return {"response": "\n".join(lines), "meta": allowed}
