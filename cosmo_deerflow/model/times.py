"""A time as a caller types it."""

import re
from datetime import UTC, datetime

from cosmo_deerflow.errors import BadInput, quoted

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def since(text: str, now: float) -> float:
    """The Unix time of an ISO 8601 date or time, which is in UTC unless it says otherwise, or of an age such as 7d."""
    if age := re.fullmatch(r"(\d{1,12}(?:\.\d{1,9})?) ?([smhdw])", text.strip().lower()):
        return now - float(age[1]) * _UNITS_S[age[2]]
    try:
        when = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        forms = "a date such as 2027-01-31, a time in ISO 8601, or an age such as 90m, 12h or 7d"
        raise BadInput(f"since must be {forms}, not {quoted(text)}") from None
    return when.replace(tzinfo=when.tzinfo or UTC).timestamp()
