"""What DeerFlow remembers of a user."""

from collections.abc import Iterator

from pydantic import JsonValue

from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.model import json_walk
from cosmo_deerflow.model.results import Notice


async def show_memory(gateway: Gateway) -> Notice:
    memory = await gateway.memory()
    lines = "\n".join(f"- {line}" for line in dict.fromkeys(_remembered(memory)))
    return Notice(lines or "DeerFlow remembers nothing of you.", {"memory": memory})


def _remembered(value: JsonValue) -> Iterator[str]:
    """DeerFlow keeps sections with a `summary`, and facts with a `content`."""
    texts = (part.get(name) for part in json_walk.objects(value) for name in ("summary", "content"))
    return (text for text in texts if isinstance(text, str) and text)
