"""What DeerFlow remembers of a user."""

from collections.abc import Iterator

from pydantic import JsonValue

from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.model.results import Notice


async def show_memory(gateway: Gateway) -> Notice:
    memory = await gateway.memory()
    lines = "\n".join(f"- {line}" for line in dict.fromkeys(_remembered(memory)))
    return Notice(lines or "DeerFlow remembers nothing of you.", {"memory": memory})


def _remembered(value: JsonValue) -> Iterator[str]:
    """DeerFlow keeps sections with a `summary`, and facts with a `content`."""
    if isinstance(value, dict):
        yield from (text for name in ("summary", "content") if isinstance(text := value.get(name), str) and text)
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else []:
        yield from _remembered(part)
