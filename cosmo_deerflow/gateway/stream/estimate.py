"""Token counts for a provider that reports none, from the size of what its model is sent and writes. No I/O."""

import msgspec

from cosmo_deerflow.gateway.stream import cuts
from cosmo_deerflow.gateway.wire import Message, Values
from cosmo_deerflow.usage import Usage

BYTES_PER_TOKEN = 4
SYSTEM_TOKENS = 6000  # DeerFlow 2.1's system prompt, with its default skills, has 25 KB

_read_update = msgspec.json.Decoder(Values).decode


def _tokens(message: Message) -> int:
    parts = message.content, message.additional_kwargs.get("reasoning_content"), [c.args for c in message.tool_calls]
    return len(msgspec.json.encode(parts)) // BYTES_PER_TOKEN


class Context:
    """What one agent's next model call is sent. Nothing is measured until a call comes with no usage."""

    def __init__(self) -> None:
        self._base = SYSTEM_TOKENS  # or all that the last call with a usage was sent and wrote
        self._tokens: dict[object, int] = {}  # by message
        self._unmeasured: list[Message | msgspec.Raw] = []

    def add(self, more: Message | msgspec.Raw) -> None:
        """A message, or the JSON of an update that replays or summarizes the thread."""
        self._unmeasured.append(more)

    def usage_of(self, reply: Message) -> Usage | None:
        """Of the call that gave `reply`, which is then part of the context. None if no model wrote it."""
        if (usage := reply.usage_metadata) and usage.total_tokens:
            self._base, self._tokens, self._unmeasured = usage.total_tokens, {}, []
            return usage
        if reply.is_failure or cuts.is_skill_refusal(reply):
            return None
        unmeasured, self._unmeasured = self._unmeasured, []
        for more in unmeasured:
            for message in [more] if isinstance(more, Message) else _read_update(more).messages:
                if message.id == "__remove_all__":
                    self._base, self._tokens = SYSTEM_TOKENS, {}
                else:
                    self._tokens[message.id or object()] = _tokens(message)
        self._tokens.pop(reply.id, None)
        sent, written = self._base + sum(self._tokens.values()), _tokens(reply)
        self._tokens[reply.id or object()] = written
        return Usage(sent, written, sent + written, estimated_tokens=sent + written)
