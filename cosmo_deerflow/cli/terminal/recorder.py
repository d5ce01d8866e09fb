"""A job's events as the records that tell it. No I/O."""

from typing import assert_never

from pydantic import ValidationError

from cosmo_deerflow.cli.terminal import records
from cosmo_deerflow.cli.terminal.records import Record
from cosmo_deerflow.client import JobProgress, Refetch
from cosmo_deerflow.model import events
from cosmo_deerflow.model.events import MESSAGE_SEPARATOR


class Recorder:
    """Makes records of events. It numbers the messages, which in the events are parted only by a blank line."""

    def __init__(self) -> None:
        self.has_text = False  # whether text has come since the latest question
        self._message = -1
        self._is_open = False  # text goes on the latest message
        self._may_break = False

    def restart_text(self) -> None:
        """Notes that the text begins again, as it does after a question or a refetch."""
        self.has_text = self._is_open = False

    def record(self, event: JobProgress) -> Record | None:
        try:
            return self._record(event)
        except ValidationError:  # another agent's event may not fit, as with a step that has no content
            return records.Status(status=str(event))

    def _record(self, event: JobProgress) -> Record | None:
        match event:
            case events.Text(text):
                return self._text(text) if text else None
            case events.Retry():
                self._is_open = False
                return records.Retry()
            case Refetch(reason):
                self.restart_text()
                return records.Refetch(reason=reason)
            case events.Queued():
                return records.Queued()
            case events.RunStarted(handle, conversation):
                self._may_break = True
                return records.Run(handle=handle, conversation=conversation)
            case events.ToolCall():
                self._may_break = True
                return records.ToolUse(id=event.id, name=event.name, input=event.input)
            case events.ToolResult():
                self._may_break = True
                return records.ToolResult(tool_use_id=event.id, is_error=event.is_error, output=event.output)
            case events.Plan(steps):
                return records.Plan.model_validate({"steps": steps})
            case events.Subagent():
                return records.Subagent(id=event.id, state=event.state, description=event.description)
            case events.Status(status):
                return records.Status(status=status)
            case events.Reasoning() | events.UsageUpdate() | events.FileSoFar() | events.Keepalive():
                return None
            case _:
                assert_never(event)

    def _text(self, text: str) -> Record:
        if not self._is_open or (self._may_break and text.startswith(MESSAGE_SEPARATOR)):
            text = text.removeprefix(MESSAGE_SEPARATOR) if self._message >= 0 else text
            self._message += 1
        self.has_text, self._is_open, self._may_break = True, True, False
        return records.Text(message=self._message, text=text)
