"""A prompt that starts with `/name` activates that skill."""

import re
from collections.abc import Mapping

from .model_input import ChatMessage

SLASH_NAME = re.compile(r"/([a-z0-9]+(?:-[a-z0-9]+)*)(?:\s|$)")
COMMANDS = {"bootstrap", "goal", "help", "memory", "models", "new", "status"}


def activate_skill(messages: list[ChatMessage], skills: Mapping[str, str]) -> str | None:
    """Puts the skill before the latest prompt. For an unknown one, returns what DeerFlow answers by itself."""
    at = next((at for at in reversed(range(len(messages))) if messages[at].typed is not None), None)
    named = None if at is None else SLASH_NAME.match(messages[at].typed or "")
    if at is None or named is None or named[1] in COMMANDS:
        return None
    if named[1] not in skills:
        return f"Skill `/{named[1]}` is not installed."
    text = f"The user explicitly activated the `{named[1]}` skill for this turn.\n{skills[named[1]]}"
    messages.insert(at, ChatMessage("user", f"<slash_skill_activation>\n{text}\n</slash_skill_activation>"))
    return None
