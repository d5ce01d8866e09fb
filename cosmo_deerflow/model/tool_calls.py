"""The mark by which DeerFlow knows a call that came from DeerFlow's tools.

It is in the trace id, which is all that a Neuron on a stock Axon sees, and which the bridges pass on.
"""

import secrets
from collections.abc import Iterable

from cosmo_deerflow.errors import Forbidden

_ULID_ALPHABET = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
_MARK = "T00CA11S"


def marked(trace_id: str) -> str:
    """Its time, 40 fresh random bits and the mark. ULIDs of one millisecond differ only at their end."""
    return trace_id[:-16] + "".join(secrets.choice(_ULID_ALPHABET) for _ in range(8)) + _MARK


def refuse_tool_call(trace_id: str, via: Iterable[str] = ()) -> None:
    """Such a run could call the tool again without end, or wait for the slot that its own caller holds."""
    if any(step.startswith("trc_") and step.endswith(_MARK) for step in (trace_id, *via)):
        raise Forbidden("DeerFlow may not call itself: this tool leads back to DeerFlow").then(
            "Do the work yourself, or give it to a subagent"
        )
