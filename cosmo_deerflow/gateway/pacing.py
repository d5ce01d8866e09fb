"""When to read a stream of tokens.

Waking for a token costs a hundred times more than decoding it. So while a model writes steadily, its
socket is left unread for a moment, and the tokens that gather there become one event.
"""

WINDOW_S = 0.085  # the longest that a token waits in the socket
GRID_S = 0.01  # streams resume at multiples of this, and so share their wake-ups
# A message is read at once until it has been this long and this many reads in coming, so that its
# first token never waits, nor the end of a short answer.
STEADY_S = 0.06
STEADY_READS = 4
BURST_BYTES = 128 * 1024  # after a read this large more is waiting, and DeerFlow's buffer is small


class Pacer:
    """The pace of one connection."""

    def __init__(self) -> None:
        self._reads = 0
        self._since = 0.0

    def next_read_at(self, now: float, size: int, *, in_message: bool) -> float | None:
        """When to read again after `size` bytes came at `now`. None is at once."""
        self._reads = self._reads + 1 if in_message else 0
        if self._reads <= 1:
            self._since = now
        if self._reads < STEADY_READS or now - self._since < STEADY_S or size >= BURST_BYTES:
            return None
        return (now + WINDOW_S) // GRID_S * GRID_S
