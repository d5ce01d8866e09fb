"""Every way a prompt can fail. Each error has a stable code, and its text names the cause."""

import re
from typing import Any

from pydantic import ValidationError

MAX_MESSAGE_CHARS = 700
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]+")


def one_line(text: str, limit: int = MAX_MESSAGE_CHARS) -> str:
    """`text` made fit for a header, a log line or a terminal."""
    flat = _CONTROL.sub(" ", text[: limit + 1]).strip()
    return flat if len(text) <= limit else flat[: limit - 1] + "…"


def quoted(value: object) -> str:
    """A caller's value as it appears in an error."""
    return one_line(repr(value), 80)


def first_problem(error: ValidationError) -> str:
    """The field at fault and why, without its value, which may be a secret."""
    problem = error.errors(include_input=False)[0]
    where = ".".join(map(str, problem["loc"]))
    why = problem["msg"].removeprefix("Value error, ")
    return f"{where}: {why}" if where else why


class BridgeError(Exception):
    """`recoverable` says that sending the same request again may succeed."""

    code = "FAILED"
    recoverable = False

    def __init__(self, message: str, *, code: str | None = None, recoverable: bool | None = None) -> None:
        super().__init__(message)
        self.message = one_line(message, MAX_MESSAGE_CHARS)
        if code is not None:
            self.code = code
        if recoverable is not None:
            self.recoverable = recoverable

    def __str__(self) -> str:
        return self.message

    def then(self, next_step: str) -> "BridgeError":
        """This error with `next_step` appended. The step is never cut off."""
        if next_step and next_step not in self.message:
            self.message = f"{self.message.rstrip('.')}. {next_step}"
        return self

    def marker(self) -> dict[str, Any]:
        """The error as a Neuron returns it."""
        return {
            "__error__": True,
            "code": self.code,
            "message": self.message,
            "recoverable": self.recoverable,
        }


class BadSetting(BridgeError):
    code = "BAD_SETTING"


class BadInput(BridgeError):
    code = "BAD_INPUT"


class Forbidden(BridgeError):
    code = "FORBIDDEN"


class NotFound(BridgeError):
    code = "NOT_FOUND"


class Busy(BridgeError):
    code = "BUSY"
    recoverable = True


class AlreadyAnswered(BridgeError):
    code = "ALREADY_ANSWERED"


class Overloaded(BridgeError):
    """Refused before any work began."""

    code = "OVERLOADED"
    recoverable = True


class ShuttingDown(BridgeError):
    """The host stopped while the work was under way."""

    code = "SHUTTING_DOWN"
    recoverable = True


class TimedOut(BridgeError):
    code = "TIMED_OUT"


class TooLarge(BridgeError):
    code = "TOO_LARGE"


class Unreachable(BridgeError):
    """The Gateway, NATS, a Neuron or an agent did not answer."""

    code = "UNREACHABLE"
    recoverable = True


class PartLost(BridgeError):
    code = "PART_LOST"
    recoverable = True


class LoginFailed(BridgeError):
    code = "LOGIN_FAILED"


class GatewayError(BridgeError):
    """The Gateway answered, with a refusal or with something that is not DeerFlow's."""

    code = "GATEWAY_ERROR"


class ModelFailed(BridgeError):
    code = "MODEL_FAILED"


class RunFailed(BridgeError):
    code = "RUN_FAILED"


class RunCancelled(BridgeError):
    code = "RUN_CANCELLED"


class StopFailed(BridgeError):
    """The run could not be cancelled, and may go on."""

    code = "STOP_FAILED"
