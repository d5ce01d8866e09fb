"""Long-term memory: one document for each user, filled some time after a turn."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from .options import Options
from .records import JsonDict, new_id, now


@dataclass
class Memory:
    """What DeerFlow knows of one user."""

    summary: str = ""
    facts: list[JsonDict] = field(default_factory=list)

    def add(self, content: str, category: str, confidence: float, source: str) -> None:
        fact = {"id": f"fact_{new_id()[:8]}", "content": content, "category": category, "confidence": confidence}
        self.facts.append(fact | {"createdAt": now().isoformat(), "source": source})


class Memories:
    """Every user's memory, and the extractions that are due."""

    def __init__(self, options: Options) -> None:
        self.by_user: defaultdict[str, Memory] = defaultdict(Memory)
        self._options = options
        self._due: dict[tuple[str, str], asyncio.TimerHandle] = {}

    def block(self, user_id: str) -> str:
        """What a thread's first turn tells the model, if anything."""
        if not (self._options.memory and self._options.memory_injection):
            return ""
        memory = self.by_user[user_id]
        facts = "".join(f"\n- [{f['category']} | {f['confidence']:.2f}] {f['content']}" for f in memory.facts)
        parts = [memory.summary and f"User Context:\n- Work: {memory.summary}", facts and f"Facts:{facts}"]
        return "<memory>\n" + "\n\n".join(filter(None, parts)) + "\n</memory>" if any(parts) else ""

    def queue(self, user_id: str, thread_id: str, prompts: Iterable[str]) -> None:
        """Deleting the memory or the thread does not call this off. A later turn puts it back."""
        options = self._options
        if not options.memory or (options.version == "2.1" and options.memory_mode == "tool"):
            return
        if earlier := self._due.get((user_id, thread_id)):
            earlier.cancel()
        words = list(dict.fromkeys(re.findall(r"@remember (\w+)", "\n".join(prompts))))
        self._due[user_id, thread_id] = asyncio.get_running_loop().call_later(
            options.memory_debounce_s, self._extract, user_id, thread_id, words
        )

    def drop_queue(self) -> None:
        while self._due:
            self._due.popitem()[1].cancel()

    def _extract(self, user_id: str, thread_id: str, words: list[str]) -> None:
        del self._due[user_id, thread_id]
        memory = self.by_user[user_id]
        memory.summary = " ".join(f"summary:{word}" for word in words) or memory.summary
        known = {fact["content"] for fact in memory.facts}
        for word in words:
            if f"fact:{word}" not in known:
                memory.add(f"fact:{word}", "context", 0.95, thread_id)
