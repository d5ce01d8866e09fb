"""A run's token totals, and the older copy of them that the Gateway shows while it runs."""

import asyncio
import math
from collections.abc import Mapping
from typing import Literal

from .records import Run, Version, now

Caller = Literal["lead_agent", "subagent", "middleware"]


class Progress:
    """Counts one run's tokens, and saves the totals at most once in `interval_s`.

    2.0 saves them only when a subagent ends, so they stay at zero all through most of its runs.
    """

    def __init__(self, run: Run, version: Version, interval_s: float) -> None:
        self._run = run
        self._version = version
        self._interval_s = interval_s
        self._totals = run.totals.copy()
        self._saved_at = -math.inf
        self._timer: asyncio.TimerHandle | None = None

    def count_message(self) -> None:
        self._totals["message_count"] += 1

    def count_call(self, caller: Caller, usage: Mapping[str, int]) -> None:
        self._totals["total_input_tokens"] += usage["input_tokens"]
        self._totals["total_output_tokens"] += usage["output_tokens"]
        self._totals["total_tokens"] += usage["total_tokens"]
        self._totals[f"{caller}_tokens"] += usage["total_tokens"]
        if caller != "subagent":
            self._totals["llm_call_count"] += 1
            self.count_message()
        if self._timer or (self._version == "2.0" and caller != "subagent"):
            return
        loop = asyncio.get_running_loop()
        if loop.time() >= (due := self._saved_at + self._interval_s):
            self.save()
        else:
            self._timer = loop.call_at(due, self.save)

    def save(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._saved_at = None, asyncio.get_running_loop().time()
        if self._run.task:  # After a crash it has none, and what was not saved is lost.
            self._run.totals, self._run.updated_at = self._totals.copy(), now()
