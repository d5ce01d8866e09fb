"""The log line of each run, and of each prompt that fails outside one."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from cosmo_deerflow.errors import BadInput, BridgeError, NotFound, one_line
from cosmo_deerflow.model.jobs import Job
from cosmo_deerflow.model.requests import Caller

log = logging.getLogger("cosmo_deerflow.runs")


@dataclass(frozen=True, slots=True)
class RunReport:
    """One run that this host has stopped following."""

    caller: str
    duration_s: float
    tokens: int | None  # None while the run goes on: the host that sees its end counts them
    outcome: str  # answer, question, repaired, resumed, stopped, handed_over, or an error's code in lower case


class Reports:
    """Logs, and tells the listeners. `name` gives a caller's name in logs and metrics."""

    def __init__(self, name: Callable[[Caller], str]) -> None:
        self.on_run: list[Callable[[RunReport], None]] = []
        self.on_failure: list[Callable[[str, str], None]] = []
        self._name = name

    def run(self, trace_id: str, job: Job, duration_s: float, tokens: int | None, outcome: str) -> None:
        report = RunReport(self._name(job.caller), duration_s, tokens, outcome)
        names = _word(trace_id), job.conversation.thread_id, job.run_id, job.id, _word(report.caller)
        line = "run trace=%s thread=%s run=%s job=%s caller=%s duration_s=%.2f %soutcome=%s"
        log.info(line, *names, duration_s, "" if tokens is None else f"tokens={tokens} ", outcome)
        for listener in self.on_run:
            listener(report)

    def failure(self, trace_id: str, caller: Caller, error: BridgeError) -> None:
        """The cause of a caller's own mistake may quote the prompt."""
        name, code = self._name(caller), error.code.lower()
        cause = "" if isinstance(error, BadInput | NotFound) else f": {error.cause}"
        log.warning("prompt trace=%s outcome=%s caller=%s%s", _word(trace_id), code, _word(name), cause)
        for listener in self.on_failure:
            listener(name, code)


def _word(text: str) -> str:
    return one_line(text, 64).replace(" ", "_") or "-"
