"""When a job with `wrap_up` must stop researching, so that its report still fits. No I/O, and no clock.

Each model call is sent the whole context again, so the latest calls are the best guide to what the next will take.
"""

from collections.abc import Sequence
from itertools import pairwise

from cosmo_deerflow.usage import Usage

# A report is longer than any step towards it. It gets this share of a limit, up to these bounds.
REPORT_SHARE, REPORT_TOKENS, REPORT_S = 0.1, 8000, 360
TURN_S = 1  # to cancel one run and start the next
RECENT_CALLS = 8


class Pace:
    """What the steps of one job have cost and taken, as its present owner has seen them."""

    def __init__(self, now: float, total_tokens: int) -> None:
        self._waiting_since = now  # for the model
        self._longest_call_s = 0.0
        self._round_began_at = total_tokens
        self._last_round = 0  # tokens from one of the lead agent's calls to the next, with its subagents'

    def model_was_called(self, now: float) -> None:
        self._waiting_since = now

    def model_answered(self, now: float, total_tokens: int) -> None:
        self._longest_call_s = max(self._longest_call_s, now - self._waiting_since)
        self._last_round, self._round_began_at = total_tokens - self._round_began_at, total_tokens

    def is_short_of_tokens(self, calls: Sequence[Usage], used: int, budget: int) -> bool:
        """Whether one more round of research would leave too little for the report. `calls` are the lead agent's."""
        recent = calls[-RECENT_CALLS:]
        latest, written = (
            recent[-1].total_tokens if recent else 0,
            max((one.output_tokens for one in recent), default=0),
        )
        growth = max((0, *(later.input_tokens - one.total_tokens for one, later in pairwise(recent)))) + written
        next_round = max(latest + growth, self._last_round, used - self._round_began_at)
        report = latest + 2 * growth + min(REPORT_SHARE * budget, REPORT_TOKENS)
        return used + next_round + report > budget

    def is_short_of_time(self, left_s: float, timeout_s: float) -> bool:
        return left_s < 2 * self._longest_call_s + TURN_S + min(REPORT_SHARE * timeout_s, REPORT_S)
