"""One run's messages, from its stream or from the thread's state, and what they add up to. No I/O."""

import posixpath
import re
from collections.abc import Iterable

from cosmo_deerflow.errors import ModelFailed, RunCancelled, RunFailed
from cosmo_deerflow.gateway.scrub import scrub
from cosmo_deerflow.gateway.stream import clarification
from cosmo_deerflow.gateway.stream.think import visible
from cosmo_deerflow.gateway.stream.transcript import Transcript
from cosmo_deerflow.gateway.wire import ErrorEvent, Message, RunInfo, Values
from cosmo_deerflow.model.events import Event, ToolCall, ToolResult
from cosmo_deerflow.model.results import Outcome
from cosmo_deerflow.usage import Usage

OUTPUTS = "/mnt/user-data/outputs/"
_PASSING_STATUS = re.compile(r"\b(?:code|status)\W{0,3}(?:408|429|5\d\d)\b", re.IGNORECASE)


def _model_failure(message: Message) -> ModelFailed:
    notes = message.additional_kwargs
    reason, detail = notes.get("error_reason"), notes.get("error_detail")
    cause = str(detail or f"{reason}. {message.text}")
    passing = reason in ("transient", "busy", "circuit_open") or bool(_PASSING_STATUS.search(cause))
    return ModelFailed(f"DeerFlow's model failed: {scrub(cause)}", recoverable=passing and reason != "quota")


class RunMessages:
    """Messages may arrive twice, from the stream and from the state; each counts once."""

    def __init__(self) -> None:
        self.transcript = Transcript()
        self.title: str | None = None
        self.error: ErrorEvent | None = None
        self._usage: dict[str | None, Usage] = {}  # by message id, for every message seen
        self._last: Message | None = None
        self._results: set[str | None] = set()
        self._questions: dict[str | None, Message] = {}
        self._files: dict[str, None] = {}

    @property
    def usage(self) -> Usage:
        return sum(self._usage.values(), Usage())

    def has(self, message_id: str | None) -> bool:
        return message_id is not None and message_id in self._usage

    def add(self, message: Message) -> list[Event]:
        """A whole message of the lead agent."""
        if self.has(message.id):
            return []
        self._usage[message.id] = message.usage_metadata or Usage()
        self._last = message
        if message.is_failure:
            return []
        calls = [ToolCall(call.id or "", call.name, call.args) for call in message.tool_calls]
        return [*self.transcript.settle(visible(message.text)), *calls]

    def rewrite(self, message: Message) -> list[Event]:
        """DeerFlow replaced or removed a message. Only the latest can still change the answer."""
        if self._last is None or message.id != self._last.id:
            return []
        if not message.is_lead:
            self._last = None
            return self.transcript.abandon()
        unchanged = message.content == self._last.content
        self._last = message
        if unchanged or message.is_failure or self.transcript.previewing:
            return []
        return self.transcript.rewrite(visible(message.text))

    def add_result(self, message: Message) -> list[Event]:
        if message.name == clarification.TOOL:
            self._questions[message.tool_call_id] = message
        if message.tool_call_id in self._results:
            return []
        self._results.add(message.tool_call_id)
        return [ToolResult(message.tool_call_id or "", message.name or "", _failed(message), message.text)]

    def present(self, paths: Iterable[object]) -> None:
        normal = (posixpath.normpath(path) for path in paths if isinstance(path, str))
        self._files |= dict.fromkeys(path for path in normal if path.startswith(OUTPUTS))

    def absorb(self, stored: Values) -> list[Event]:
        """Takes this run's part of the thread's state."""
        events: list[Event] = []
        presenting: dict[str | None, object] = {}
        for message in stored.messages:
            if message.is_lead:
                events += self.rewrite(message) if self.has(message.id) else self.add(message)
                presenting |= {c.id: c.args.get("filepaths") for c in message.tool_calls if c.name == "present_files"}
            elif message.type == "tool":
                events += self.add_result(message)
                if isinstance(paths := presenting.get(message.tool_call_id), list) and not _failed(message):
                    self.present(paths)
        self.present(stored.artifacts or [])
        self.title = stored.title or self.title
        return events

    def outcome(self, run: RunInfo) -> Outcome:
        """How the finished run ended. Raises unless that was with a whole answer or a question.

        Status `error` alone decides nothing: 2.0 gives it to every run after a model failure in the
        thread, and 2.1 to a good answer that left a file unpresented.
        """
        last = self._last
        if self.error:
            raise RunFailed(f"DeerFlow's run failed: {scrub(f'{self.error.name}: {self.error.message}')}")
        if run.status == "interrupted":
            raise RunCancelled("The run was stopped: it was cancelled in DeerFlow before it finished")
        if last and last.is_failure:
            raise _model_failure(last)
        question = clarification.open_question(last, self._questions) if last else None
        finished = run.status == "success" or (
            run.status != "timeout"
            and run.stop_reason != "orphan_recovered"
            and (question or not (last and last.tool_calls))
        )
        if last is None or self.transcript.previewing or not finished:
            raise RunFailed(
                f"DeerFlow's run was cut short before its answer (status {scrub(run.stop_reason or run.status)}): "
                "the Gateway may have been restarted, or the run rolled back",
                recoverable=True,
            )
        usage = self.usage
        total = Usage(run.total_input_tokens, run.total_output_tokens, run.total_tokens)
        return Outcome(
            answer=visible(last.text),
            question=question,
            files=tuple(self._files),
            title=self.title,
            usage=usage,
            total_usage=total if total.total_tokens >= usage.total_tokens else usage,
        )


def _failed(result: Message) -> bool:
    """DeerFlow's own tools report most failures as text, with status `success`."""
    return result.status == "error" or result.text.startswith("Error:")
