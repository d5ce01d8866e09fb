"""Our error codes as the protocol's statuses, and back."""

import re

from cosmo_deerflow import errors

_STATUS: dict[str, int] = {
    errors.BadInput.code: 400,
    errors.Forbidden.code: 403,
    errors.NotFound.code: 404,
    errors.Busy.code: 409,
    errors.AlreadyAnswered.code: 409,
    errors.KeyConflict.code: 409,
    errors.Overloaded.code: 429,
}


def status_of(error: errors.BridgeError) -> int:
    if isinstance(error, errors.BudgetExceeded) and not error.handle:
        return 429
    relayed = re.fullmatch(r"SYNADIA_(400|401|403|404|409|429)", error.wire_code)
    return int(relayed[1]) if relayed else _STATUS.get(error.wire_code, 500)


def relayed_error(status: int, message: str) -> errors.BridgeError:
    """Another agent's error. Its status survives a way back over the bridge."""
    return errors.error_for(f"SYNADIA_{status}", message, status in (409, 429))
