"""The one reader of a reply, with no I/O: chunks as events, an ending or an error. chunks.py writes them."""

import hashlib
from contextlib import suppress
from typing import TypeVar

from pydantic import BaseModel, JsonValue, TypeAdapter, ValidationError
from pydantic_core import from_json
from synadia_ai.agents import Attachment, Chunk, QueryChunk, ResponseChunk

from cosmo_deerflow.errors import BadInput, BridgeError, PartLost, TooLarge, error_for
from cosmo_deerflow.model import events, files
from cosmo_deerflow.model.events import MESSAGE_SEPARATOR, Event
from cosmo_deerflow.model.files import File
from cosmo_deerflow.model.json_object import Json
from cosmo_deerflow.synadia.chunks import COUNTS, RAW, Failure, Span, relayed_error
from cosmo_deerflow.synapse.outputs import write_file
from cosmo_deerflow.synapse.signals import Asked, Clarification, Ending, Output, Permission, context_of
from cosmo_deerflow.usage import Usage

MAX_REPLY_CHARS = 64 << 20  # the most that a reader holds, of text, statuses and base64 together


class _Closing(BaseModel):
    """What `summary` and `question` have in common."""

    sha256: str | None = None
    attached: list[int] = []  # which of the artifacts came as attachments


class _Summary(_Closing):
    """The `summary` status."""

    answer: list[Span] | None = None
    data: list[Span] | None = None
    response: str | None = None
    meta: Json = {}
    output: bool = False  # an `output` status came before this one
    question: bool = False


C = TypeVar("C", bound=_Closing)
_EVENTS: dict[str, TypeAdapter[Event]] = {
    "queued": TypeAdapter(events.Queued),
    "retry": TypeAdapter(events.Retry),
    "run": TypeAdapter(events.RunStarted),
    "tool_use": TypeAdapter(events.ToolCall),
    "tool_result": TypeAdapter(events.ToolResult),
    "plan": TypeAdapter(events.Plan),
    "subagent": TypeAdapter(events.Subagent),
    "usage": TypeAdapter(events.UsageUpdate),
}


class ChunkReader:
    """The reader of one prompt's reply, from our adapter or from any other agent.

    `is_ours` says that the agent is our adapter, whose reply is not whole without its summary.
    """

    def __init__(self, *, is_ours: bool) -> None:
        self.handle: str | None = None
        self.conversation: str | None = None
        self.usage: Usage | None = None
        self._is_ours = is_ours
        self._hash = hashlib.sha256()
        self._received: list[str] = []
        self._kept: list[str] = []  # the text, without our notes and without abandoned messages
        self._message_at = 0  # where the latest message begins in `_kept`
        self._lead: str | None = None  # after a retry, what the abandoned message began with
        self._note_chars = 0
        self.size = 0  # the characters that it holds
        self._files: list[File] = []
        self._closed_at = 0  # the length of `_files` at the last question or summary
        self._attached: list[File] = []  # the files that came with that question or summary
        self._tools: dict[str, str] = {}
        self._parts: list[str] = []
        self._whole: dict[str, Json] = {}
        self._failure = Failure()

    @property
    def text(self) -> str:
        """All that the agent has said, less the messages that it abandoned."""
        return "".join(self._kept)

    @property
    def files(self) -> list[File]:
        """Every attachment of its responses so far."""
        return [file for file in self._files if file.data is not None]

    def feed(self, chunk: Chunk) -> list[Event]:
        """The events in a response or a status."""
        if isinstance(chunk, ResponseChunk):
            return self._response(chunk)
        if isinstance(chunk, QueryChunk) or chunk.status == "ack":
            return []
        kind, colon, rest = chunk.status.partition(":")
        with suppress(ValueError):  # the status is free text, or another agent uses the word differently
            if isinstance(detail := from_json(rest, allow_inf_nan=False) if colon else {}, dict):
                return self._status(kind, detail, len(rest))
        return [events.Status(chunk.status)]

    def feed_raw(self, message: bytes) -> None:
        """Takes a RAW message as it would an attachment."""
        self._hold(len(message))
        name, _, data = message[1:].partition(RAW)
        self._files.append(File(name.decode(errors="replace"), len(data), data))

    def query(self, query: QueryChunk) -> Asked:
        self._message_at = len(self._kept)
        asked = self._question() if "question" in self._whole else Clarification({"question": query.prompt})
        if query.attachments and isinstance(asked, Clarification):
            sent: JsonValue = [write_file(_file(attachment)) for attachment in query.attachments]
            return Clarification(asked.payload | {"context": context_of(asked) | {"attachments": sent}})
        return asked

    def finish(self) -> Ending:
        """What a stream that ended cleanly adds up to. Raises PartLost unless all of it arrived."""
        raw = self._whole.get("summary", {})
        if self._is_ours and not raw:
            raise PartLost("The end of the answer was lost on the way: no summary came")
        summary = self._checked(_Summary, raw)
        if (summary.question and "question" not in self._whole) or (summary.output and "output" not in self._whole):
            raise PartLost("Part of the answer was lost on the way")
        if summary.question:
            return self._question()
        meta = summary.meta | {name: raw[name] for name in COUNTS if raw.get(name)}
        meta |= {"sources": raw["sources"]} if "sources" in raw else {}
        spans, received = summary.answer or summary.data, "".join(self._received)
        if spans is None:
            return Output({"response": self.text, "meta": meta | {"artifacts": list(map(write_file, self.files))}})
        text = "".join(received[start:end] for start, end in spans)
        output: Json = {"response": summary.response, "data": from_json(text)} if summary.data else {"response": text}
        meta = self._with_contents(meta, summary.attached)
        return Output(output | ({"meta": meta} if meta else {}) | self._whole.get("output", {}))

    def error(self, status: int, message: str, body: bytes) -> BridgeError:
        """The error that ended the stream. Only our adapter's codes are known to mean what ours do."""
        facts = self._failure
        with suppress(ValueError):
            said = from_json(body)
            if isinstance(said, dict) and facts.code is None:  # the status was lost, or the agent sends none
                facts = Failure.model_validate(said | {"code": str(said.get("error") or "").upper() or None})
        error = (
            error_for(facts.code, message, False) if self._is_ours and facts.code else relayed_error(status, message)
        )
        error.recoverable = error.recoverable if facts.recoverable is None else facts.recoverable
        error.handle, error.conversation, error.usage = facts.handle, facts.conversation, facts.usage
        return error

    def _response(self, chunk: ResponseChunk) -> list[Event]:
        for attachment in chunk.attachments or []:
            self._hold(len(attachment.content))
            self._files.append(_file(attachment))
        if not (text := chunk.text):
            return []
        self._hold(len(text))
        self._hash.update(text.encode(errors="replace"))
        self._received.append(text)
        if self._note_chars > 0:
            self._note_chars -= len(text)
            return []
        lead, self._lead = self._lead, None
        self._kept.append(text if lead is None else lead + text.removeprefix(MESSAGE_SEPARATOR))
        return [events.Text(text)]

    def _status(self, kind: str, detail: Json, size: int) -> list[Event]:
        """The events in one status. Raises ValueError for a status that is not one of ours."""
        match kind, detail:
            case "part", {"json": str(part)}:
                self._hold(size)
                self._parts.append(part)
            case "summary" | "question" | "output", {"parts": int(count)}:
                parts, self._parts = self._parts, []
                if len(parts) != count or not isinstance(whole := from_json("".join(parts)), dict):
                    raise PartLost("Part of the answer was lost on the way")
                self._close(kind, whole)
            case ("summary", {"sha256": str()}) | ("question", {"question": str()}):
                self._close(kind, detail)
            case "output", _ if self._is_ours:
                self._whole[kind] = detail
            case "note", {"chars": int(chars)} if self._is_ours:
                self._note_chars = chars
            case "error", {"code": str(), "recoverable": bool()}:
                self._failure = Failure.model_validate(detail)
                return [events.FileSoFar(file) for file in self._files[self._closed_at :] if self._is_ours]
            case "file", {"filename": str(name), "size": int(whole_size)} if self._is_ours:
                self._files += [] if "offset" in detail else [File(name, whole_size)]
            case "missing_file", _ if self._is_ours:
                pass
            case _ if kind in _EVENTS:
                return [self._event(kind, detail)]
            case _:
                raise ValueError(kind)
        return []

    def _close(self, kind: str, detail: Json) -> None:
        self._whole[kind] = detail
        if kind != "output" and detail.get("question") is not True:
            self._attached = [file for file in self._files[self._closed_at :] if file.data is not None]
            self._closed_at = len(self._files)

    def _event(self, kind: str, detail: Json) -> Event:
        if kind == "tool_result":
            call_id = detail.get("tool_use_id")
            detail = {"is_error": False} | detail | {"id": call_id, "name": self._tools.pop(str(call_id), "")}
        event = _EVENTS[kind].validate_python({"usage": detail} if kind == "usage" else detail)
        match event:
            case events.RunStarted():
                self.handle, self.conversation, self._message_at = event.handle, event.conversation, len(self._kept)
                self._whole.pop("question", None)
            case events.UsageUpdate():
                self.usage = event.usage
            case events.ToolCall():
                self._hold(len(event.id) + len(event.name))
                self._tools[event.id] = event.name
            case events.ToolResult():
                self._message_at = len(self._kept)
            case events.Retry() if abandoned := self._kept[self._message_at :]:
                del self._kept[self._message_at :]
                self._lead = MESSAGE_SEPARATOR if self._kept and abandoned[0].startswith(MESSAGE_SEPARATOR) else ""
        return event

    def _question(self) -> Asked:
        context = dict(self._whole["question"])
        closing = self._checked(_Closing, context)
        question = context.pop("question")
        context = {name: value for name, value in context.items() if name not in _Closing.model_fields}
        if isinstance(permission := context.get("permission"), dict):
            return Permission(permission)
        return Clarification({"question": question, "context": self._with_contents(context, closing.attached)})

    def _checked(self, shape: type[C], raw: Json) -> C:
        try:
            closing = shape.model_validate(raw)
        except ValidationError:  # another agent uses the other fields differently
            closing = shape.model_validate({"sha256": str(raw.get("sha256"))})
        if closing.sha256 not in (None, self._hash.hexdigest()):
            raise PartLost("Part of the answer was lost on the way: its hash does not match")
        return closing

    def _with_contents(self, meta: Json, attached: list[int]) -> Json:
        """`meta` with the attachments put back in its artifacts."""
        got, listed = self._attached, meta.get("artifacts")
        if not (attached and isinstance(listed, list)):
            return meta
        if len(got) != len(attached):
            raise PartLost("A file was lost on the way")
        contents = {number: files.encoded(file.data or b"") for number, file in zip(attached, got, strict=True)}
        artifacts: list[JsonValue] = [
            one | {"content": contents[number]} if number in contents and isinstance(one, dict) else one
            for number, one in enumerate(listed)
        ]
        return meta | {"artifacts": artifacts}

    def _hold(self, chars: int) -> None:
        self.size += chars
        if self.size > MAX_REPLY_CHARS:
            raise TooLarge(f"The agent's answer is larger than {MAX_REPLY_CHARS >> 20} MiB")


def _file(attachment: Attachment) -> File:
    name = attachment.filename
    try:
        files.checked_name(name)
    except BadInput:  # a caller will write it to disk under this name
        name = "file_" + files.distinct_names([name[-50:]])[0]
    try:
        data = files.decoded(name, attachment.content)
    except BadInput as error:
        raise BridgeError(f"The agent sent a damaged file: {error}") from None
    return File(name, len(data), data)
