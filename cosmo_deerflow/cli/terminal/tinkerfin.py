"""Records as TinkerFin's `NativeStreamPart`s, in the shapes that its `to_frame()` takes."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, assert_never

from cosmo_deerflow.cli.terminal import records

Part = dict[str, Any]
_CONFIRMATIONS = ("risk_confirmation", "suggestion")


def _part(mode: str, data: Any, interrupts: Iterable[Part] = ()) -> Part:
    return {"type": mode, "ns": [], "data": data, "interrupts": list(interrupts)}


def _message(kind: str, message_id: str, content: Any = "", **more: Any) -> Part:
    message = {"messageType": kind, "id": message_id, "content": content, **more}
    return _part(
        "messages", {"message": message, "metadata": {"langgraph_node": "tools" if kind == "tool" else "model"}}
    )


def _custom(record: records.Record) -> Part:
    return _part("custom", record.model_dump())


def _interrupt(question: records.Question) -> Part:
    envelope = {
        "schema": "tinkerfin.runtime-interrupt",
        "kind": "confirmation" if question.clarification_type in _CONFIRMATIONS else "input_required",
        "message": question.question,
        "responseSchema": question.response_schema,
        "metadata": question.model_dump(include={"context", "options", "fields", "clarification_type"}),
    }
    return {"id": f"question-{question.seq}", "value": envelope}


class _Export:
    """The state of one run's export: its open message, its tool calls and its plan."""

    def __init__(self) -> None:
        self._open: str | None = None  # the assistant message that is being streamed
        self._number: int | None = None
        self._calls = 0  # in the open message
        self._refetched: list[str] = []  # the messages that a refetch would replace
        self._tool_names: dict[str, str] = {}
        self._state: dict[str, Any] = {}

    def parts(self, record: records.Record) -> Iterator[Part]:
        match record:
            case records.Start(prompt=text) | records.Reply(text=text):
                yield _message("human", f"message-{record.seq}", text) if text else _custom(record)
            case records.Text():
                if record.message != self._number:
                    yield from self._close()
                self._number = record.message
                yield self._chunk(record, record.text)
            case records.ToolUse():
                self._tool_names[record.id] = record.name
                call = {"index": self._calls, "id": record.id, "name": record.name}
                self._calls += 1
                yield self._chunk(record, "", toolCallChunks=[call | {"arguments": json.dumps(record.input)}])
                # Its results stay, so a refetch must not remove it.
                self._refetched = [message_id for message_id in self._refetched if message_id != self._open]
            case records.ToolResult():
                yield from self._close()
                output = record.output or ""
                yield _message(
                    "tool",
                    f"message-{record.seq}",
                    output if isinstance(output, str) else json.dumps(output),
                    name=self._tool_names.get(record.tool_use_id),
                    toolCallId=record.tool_use_id,
                    toolStatus="error" if record.is_error else "success",
                )
            case records.Retry() | records.Refetch():
                void = self._refetched if isinstance(record, records.Refetch) else [self._open] if self._open else []
                yield from self._close()
                yield from (_message("remove", message_id) for message_id in void)
                self._refetched = [message_id for message_id in self._refetched if message_id not in void]
                yield _custom(record)
            case records.Plan():
                self._state["todos"] = [step.model_dump() for step in record.steps]
                yield self._values()
            case records.Question():
                yield from self._close()
                self._refetched = []
                yield self._values(_interrupt(record))
            case records.End():
                yield from self._close()
                yield _custom(record)
            case records.Queued() | records.Run() | records.Subagent() | records.Status() | records.File():
                yield _custom(record)
            case _:
                assert_never(record)

    def _chunk(self, record: records.Record, text: str, **more: Any) -> Part:
        if self._open is None:
            self._open = f"message-{record.seq}"
            self._refetched.append(self._open)
        return _message("assistant_chunk", self._open, text, **more)

    def _close(self) -> Iterator[Part]:
        if self._open:
            yield _message("assistant_chunk", self._open, chunkPosition="last")
        self._open, self._calls = None, 0

    def _values(self, *interrupts: Part) -> Part:
        data = {"state": dict(self._state), "messages": [], "messagesPresent": False, "interrupts": list(interrupts)}
        return _part("values", data, interrupts)


def native_parts(run: Iterable[records.Record]) -> Iterator[Part]:
    export = _Export()
    for record in run:
        yield from export.parts(record)
