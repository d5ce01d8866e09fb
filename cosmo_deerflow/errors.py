"""Every way a prompt can fail. Each error has a stable code, and its text names the cause."""

import difflib
import re
from collections.abc import Iterable
from typing import Literal, Self, get_args

from pydantic import ValidationError

from cosmo_deerflow.usage import Usage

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


def nearest(name: str, known: Iterable[str]) -> str:
    """The end of a message about a misspelt name, if a known one is near it."""
    return "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(name[:100], list(known), 1))


ErrorCode = Literal[
    "BAD_SETTING",
    "BAD_INPUT",
    "FORBIDDEN",
    "NOT_FOUND",
    "BUSY",
    "ALREADY_ANSWERED",
    "KEY_CONFLICT",
    "NOT_RUNNING",
    "OVERLOADED",
    "SHUTTING_DOWN",
    "TIMED_OUT",
    "TOO_LARGE",
    "UNREACHABLE",
    "PART_LOST",
    "LOGIN_FAILED",
    "GATEWAY_ERROR",
    "MODEL_FAILED",
    "RUN_FAILED",
    "RUN_CANCELLED",
    "STOP_FAILED",
    "INCOMPLETE",
    "BUDGET_EXCEEDED",
    "BAD_OUTPUT",
    "FAILED",
    "SAVE_FAILED",
    "INPUT_REQUIRED",
    "SYNADIA_400",
    "SYNADIA_401",
    "SYNADIA_403",
    "SYNADIA_404",
    "SYNADIA_409",
    "SYNADIA_429",
    "SYNADIA_500",
]


class BridgeError(Exception):
    """A failure, with its `cause` and a `hint` at what to do next.

    `recoverable` says that trying again may succeed. Where there is a job, `handle` leads to it, and
    `usage` is what it has cost.
    """

    code: ErrorCode = "FAILED"
    recoverable = False

    def __init__(
        self,
        cause: str,
        *,
        recoverable: bool | None = None,
        handle: str | None = None,
        conversation: str | None = None,
        usage: Usage | None = None,
    ) -> None:
        super().__init__(cause)
        self.cause = one_line(cause)
        self.hint = ""
        self.handle = handle
        self.conversation = conversation
        self.usage = usage
        self.wire_code: str = self.code  # differs for a Neuron or an agent that has codes of its own
        if recoverable is not None:
            self.recoverable = recoverable

    @property
    def message(self) -> str:
        return f"{self.cause.rstrip('.')}. {self.hint}" if self.hint else self.cause

    def __str__(self) -> str:
        return self.message

    def then(self, next_step: str) -> Self:
        """This error with `next_step` added to its hint, which is never cut off."""
        if next_step and next_step not in self.message:
            self.hint = f"{self.hint.rstrip('.')}. {next_step}" if self.hint else next_step
        return self


class BadSetting(BridgeError):
    """A setting is missing or wrong."""

    code = "BAD_SETTING"


class BadInput(BridgeError):
    """A request is malformed, or asks for what is not allowed."""

    code = "BAD_INPUT"


class Forbidden(BridgeError):
    """This caller may not do that here."""

    code = "FORBIDDEN"


class NotFound(BridgeError):
    """A handle, key, conversation, question or file is not this caller's."""

    code = "NOT_FOUND"


class Busy(BridgeError):
    """The conversation has a run. `handle` is that run's."""

    code = "BUSY"
    recoverable = True


class AlreadyAnswered(BridgeError):
    """A question got a second answer."""

    code = "ALREADY_ANSWERED"


class KeyConflict(BridgeError):
    """A key was used for another request."""

    code = "KEY_CONFLICT"


class NotRunning(BridgeError):
    """A job cannot be steered, since it asks or has ended."""

    code = "NOT_RUNNING"


class Overloaded(BridgeError):
    """The host refused before any work began."""

    code = "OVERLOADED"
    recoverable = True


class ShuttingDown(BridgeError):
    """The host stopped while the work was under way."""

    code = "SHUTTING_DOWN"
    recoverable = True


class TimedOut(BridgeError):
    """A time limit ran out."""

    code = "TIMED_OUT"


class TooLarge(BridgeError):
    """A reply does not fit its way."""

    code = "TOO_LARGE"


class Unreachable(BridgeError):
    """The Gateway, NATS, a Neuron or an agent did not answer."""

    code = "UNREACHABLE"
    recoverable = True


class StoreFailed(Unreachable):
    """The job store is away, locked, full, unwritable, corrupt, or newer than this release."""


class PartLost(BridgeError):
    """Part of a reply was lost on its way."""

    code = "PART_LOST"
    recoverable = True


class LoginFailed(BridgeError):
    """DeerFlow or NATS rejected our credentials."""

    code = "LOGIN_FAILED"


class GatewayError(BridgeError):
    """The Gateway answered, with a refusal or with something that is not DeerFlow's."""

    code = "GATEWAY_ERROR"


class ModelFailed(BridgeError):
    """The model's provider failed."""

    code = "MODEL_FAILED"


class RunFailed(BridgeError):
    """DeerFlow reported an error, or lost the run."""

    code = "RUN_FAILED"


class RunCancelled(BridgeError):
    """Someone stopped the run."""

    code = "RUN_CANCELLED"


class StopFailed(BridgeError):
    """The run could not be cancelled, and may go on."""

    code = "STOP_FAILED"


class Incomplete(BridgeError):
    """The run ended with a cut answer, or with none."""

    code = "INCOMPLETE"


class BudgetExceeded(BridgeError):
    """The job's or the caller's tokens ran out. With no `handle`, no run was started."""

    code = "BUDGET_EXCEEDED"


class BadOutput(BridgeError):
    """The answer never fitted `output_schema`."""

    code = "BAD_OUTPUT"


WAY_BROKE = Unreachable | GatewayError | LoginFailed | ShuttingDown | StopFailed
"""After these errors the run itself may be whole, or still going."""
_CLASSES: dict[str, type[BridgeError]] = {kind.code: kind for kind in BridgeError.__subclasses__()}
_CODES: dict[str, ErrorCode] = {code: code for code in get_args(ErrorCode)}
MAX_RELAYED_CHARS = 4000


def error_for(code: str, message: str, recoverable: bool) -> BridgeError:
    """The error that a wire or a record tells of. Its message has its hint already, so it is kept longer."""
    error = _CLASSES.get(code, BridgeError)(message, recoverable=recoverable)
    error.cause, error.code, error.wire_code = one_line(message, MAX_RELAYED_CHARS), _CODES.get(code, "FAILED"), code
    return error
