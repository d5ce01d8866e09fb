"""What one run has cost, from its stream, the thread's state and DeerFlow's own count. No I/O."""

from collections.abc import Sequence

from cosmo_deerflow.gateway.wire import Message, TaskEvent
from cosmo_deerflow.usage import Usage


def _most(*counts: Usage) -> Usage:
    return max(counts, key=lambda usage: usage.total_tokens)


class Spending:
    """The tokens of one run. Every source may lag, so the highest count is the best."""

    def __init__(self, run_id: str) -> None:
        self.listed = Usage()  # by the Gateway, with its own model calls
        self._run_id = run_id
        self._lead: dict[object, Usage] = {}  # by message
        self._subagents: dict[str, Usage] = {}  # by task
        self._included: set[str | None] = set()  # tasks whose tokens are in those of a stored message

    @property
    def lead(self) -> Usage:
        return sum(self._lead.values(), Usage())

    @property
    def total(self) -> Usage:
        subagents = (usage for task, usage in self._subagents.items() if task not in self._included)
        return _most(self.listed, sum(subagents, self.lead))

    def add_call(self, message: Message) -> None:
        if message.usage_metadata:
            self._lead.setdefault(message.id or object(), message.usage_metadata)

    def add_task(self, event: TaskEvent) -> None:
        known = self._subagents.get(event.task_id, Usage())
        step = event.message.usage_metadata if event.message else None
        self._subagents[event.task_id] = _most(known, event.usage) if event.usage else known + (step or Usage())

    def absorb(self, messages: Sequence[Message]) -> None:
        """Counts a turn's stored messages. If another run began the turn, ours are the last that fit its count."""
        openers = [m.additional_kwargs.get("run_id") for m in messages if m.type == "human"]
        is_resumed = any(openers) and self._run_id not in openers
        room = self.listed.total_tokens
        for age, message in enumerate(m for m in reversed(messages) if m.is_lead):
            room -= message.usage_metadata.total_tokens if message.usage_metadata else 0
            if is_resumed and room < 0:
                return
            if age and message.id not in self._lead:  # the next model call adds its subagents' tokens to it
                self._included.update(call.id for call in message.tool_calls)
            self.add_call(message)
