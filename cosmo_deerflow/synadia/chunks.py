"""The reply stream's one writer and one reader, with no I/O: events and endings as chunks, and back.

`response` chunks are for any caller: the text as it was written, notes, and files. The statuses `question`
and `summary` carry the rest of the Neuron's reply, so that the reader can put it together again exactly.
"""

import hashlib
import json
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple, TypeVar, assert_never

from nats.micro.request import ERROR_CODE_HEADER, ERROR_HEADER
from pydantic import BaseModel, JsonValue, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json
from synadia_ai.agents import Attachment, Chunk, QueryChunk, ResponseChunk

from cosmo_deerflow.errors import BadInput, BridgeError, PartLost, TooLarge, error_for, one_line
from cosmo_deerflow.model import events, files, questions
from cosmo_deerflow.model.events import MESSAGE_SEPARATOR, Event
from cosmo_deerflow.model.files import File
from cosmo_deerflow.synadia.codes import relayed_error, status_of
from cosmo_deerflow.synapse.outputs import Json, write_file
from cosmo_deerflow.synapse.signals import Clarification, Ending, Output, Permission
from cosmo_deerflow.usage import Usage

ACK = to_json({"type": "status", "data": "ack"})
MAX_REPLY_CHARS = 64 << 20  # that a reader holds: text, statuses and base64 together
_ESCAPED_BYTES = 7  # the most that a character takes, in JSON within JSON
_COUNTS = ("usage", "total_usage")
Span = tuple[int, int]


class Frame(NamedTuple):
    """One encoded chunk. It is `needed` if the reply is not whole without it."""

    data: bytes
    needed: bool = False


class _Artifact(BaseModel):
    filename: str
    size: int | None = None
    content: str | None = None
    offset: int | None = None  # set on a piece of a file
    etag: str | None = None


class _Closing(BaseModel):
    """What `summary` and `question` have in common."""

    sha256: str | None = None
    attached: list[int] = []  # which of the artifacts came as attachments


class _Summary(_Closing):
    answer: list[Span] | None = None
    data: list[Span] | None = None
    response: str | None = None
    meta: Json = {}
    output: bool = False  # a status of that name came before
    question: bool = False


class _Failure(BaseModel):
    code: str | None = None
    recoverable: bool | None = None
    handle: str | None = None
    conversation: str | None = None
    usage: Usage | None = None


C = TypeVar("C", bound=_Closing)
_ARTIFACTS = TypeAdapter(list[_Artifact])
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


def _json(value: object) -> str:
    return to_json(value, fallback=str, inf_nan_mode="null").decode()


def _chunk(kind: str, data: object) -> bytes:
    return to_json({"type": kind, "data": data})


def _spans(text: str, answer: str) -> list[Span] | None:
    """Where `answer` stands in `text`: at its end, or as whole lines with others between them."""
    if text.endswith(answer):
        return [(len(text) - len(answer), len(text))]
    spans: list[Span] = []
    lines, end = text.split("\n"), len(text) + 1
    for wanted in reversed(answer.split("\n")):
        while lines and lines[-1] != wanted:
            end -= len(lines.pop()) + 1
        if not lines:
            return None
        start = end - len(lines.pop()) - 1
        if spans and spans[-1][0] == end:
            spans[-1] = start, spans[-1][1]
        else:
            spans.append((start, end if spans else end - 1))  # the last line has no line break
        end = start
    return spans[::-1]


class ChunkWriter:
    """The writer of one prompt's reply, across its questions. Deltas are a preview: the output decides.

    `how_to_fetch(handle, filename)` is a sentence for a file that is too large. With `bare`, the text is to
    be nothing but the answer, so such files are told of by a status alone.
    """

    def __init__(self, max_payload: int, how_to_fetch: Callable[[str, str], str], *, tool_outputs: bool) -> None:
        self.room = max_payload - min(1024, max_payload // 8)  # headers count toward the server's limit too
        self.bare = False
        self.handle: str | None = None
        self.conversation: str | None = None
        self.usage: Usage | None = None
        self._how_to_fetch = how_to_fetch
        self._tool_outputs = tool_outputs
        self._hash = hashlib.sha256()
        self._chars = 0
        self._turn: list[str] = []  # the last stretch of text, which the output's `response` may repeat
        self._separate = False
        self._counts: dict[str, Counter[str]] = {"usage": Counter()}

    @property
    def size(self) -> int:
        """The characters that it holds."""
        return sum(map(len, self._turn))

    def event(self, event: Event) -> Iterator[Frame]:
        match event:
            case events.Text(delta):
                yield from self._say(delta)
            case events.RunStarted():
                self.handle, self.conversation = event.handle, event.conversation
                self._separate, self._turn = self._chars > 0, []
                job = {} if event.job_id is None else {"job_id": event.job_id}
                yield self._status("run", {"handle": event.handle, "conversation": event.conversation} | job)
            case events.Queued():
                yield self._status("queued")
            case events.Retry():
                yield self._status("retry")
            case events.ToolCall():
                yield self._status("tool_use", {"id": event.id, "name": event.name, "input": event.input})
            case events.ToolResult(call_id, _, is_error, output):
                shown = {"output": output} if self._tool_outputs and output is not None else {}
                yield self._status("tool_result", {"tool_use_id": call_id, "is_error": is_error} | shown)
            case events.Plan():
                yield self._status("plan", {"steps": event.steps})
            case events.Subagent():
                yield self._status("subagent", event)
            case events.UsageUpdate(usage):
                self.usage = usage
                yield self._status("usage", usage)
            case events.FileSoFar(file):
                yield from self._files({"artifacts": [write_file(file)]}, [])
            case events.Status(line):
                yield self._status(line)
            case events.Reasoning() | events.Keepalive():
                pass
            case _:
                assert_never(event)

    def output(self, output: JsonValue, *, lost_signals: bool = False) -> Iterator[Frame]:
        """The end of a reply: the text that was not streamed, the files, and the summary."""
        if not (isinstance(output, dict) and isinstance(response := output.get("response"), str)):
            output, response = {}, _json_text(output)
        rest = {name: value for name, value in output.items() if name != "response"}
        meta = rest.get("meta")
        meta = meta if isinstance(meta, dict) and meta and rest.pop("meta") else {}
        spans: list[Span] = []
        attached: list[int] = []
        summary: dict[str, object] = {"answer": spans}
        if "job_id" in meta and "data" in rest:
            self.bare, summary = True, {"data": spans, "response": response}
            response = _json_text(rest.pop("data"))
        yield from self._complete(response, spans, lost_signals)
        if rest:
            summary["output"] = True
            yield from self._whole("output", rest)
        yield from self._files(meta, attached)
        meta = self._counted(meta)
        hoisted = {"sources": meta.pop("sources")} if "sources" in meta else {}
        more = {name: value for name, value in (("meta", meta), ("attached", attached)) if value}
        yield from self._summary(summary | hoisted | more)

    def question(self, asked: Clarification | Permission) -> Iterator[Frame]:
        """All of a question but its `query`: the files so far, and its structure."""
        context, attached = asked.payload.get("context"), list[int]()
        if isinstance(asked, Permission):  # its context may hold the very output that a policy holds back
            shown = {name: value for name, value in asked.payload.items() if name != "context"}
            question, context = questions.Question(permission_text(asked)), {"permission": shown}
        else:
            question = questions.from_payload(asked.payload)
            context = context if isinstance(context, dict) else {}
        yield from self._files(context, attached)
        rest = {name: context[name] for name in _COUNTS if name in context} | self._counted(context)
        rest.pop("attachments", None)  # they go with the query
        closing = {"question": question.question, "sha256": self._hash.hexdigest(), "attached": attached}
        yield from self._whole("question", rest | questions.structure(question) | closing)
        if self.handle:  # a job's next output starts afresh; an attached agent's has all of its text
            self._turn = []

    def query(self, text: str, attachments: JsonValue, reply_subject: str) -> Frame:
        query = {"id": uuid.uuid4().hex, "reply_subject": reply_subject, "prompt": text}
        chunk = _chunk("query", query | ({"attachments": attachments} if attachments else {}))
        if len(chunk) > self.room:
            raise TooLarge("The agent's question is larger than a NATS message")
        return Frame(chunk, needed=True)

    def leave_question_open(self) -> Iterator[Frame]:
        """The end of a reply whose caller will answer with a new request."""
        return self._summary({"question": True})

    def error(self, error: BridgeError) -> tuple[Frame, dict[str, str], bytes]:
        """The status that goes before an error, and that error's headers and body."""
        facts = _Failure(code=error.wire_code[:100], recoverable=error.recoverable, usage=error.usage or self.usage)
        facts.handle, facts.conversation = error.handle or self.handle, error.conversation or self.conversation
        if len(_json(facts.model_dump())) * 2 > self.room:
            facts.conversation = None  # the caller chose it, since ours are short
        message = _fitted(error.message, facts.handle, self.room - 100)
        body = {"error": error.wire_code[:100].lower(), "message": message, "recoverable": error.recoverable}
        encoded = to_json(body)
        if len(message.encode()) + len(encoded) > self.room - 100:
            encoded = b""  # the protocol's body is optional, and stock callers read the header
        headers = {ERROR_CODE_HEADER: str(status_of(error)), ERROR_HEADER: message}
        return self._status("error", facts.model_dump()), headers, encoded

    def _complete(self, response: str, spans: list[Span], lost_signals: bool) -> Iterator[Frame]:
        sent = "".join(self._turn)
        if response.startswith(sent):
            yield from self._say(response[len(sent) :])
        elif not lost_signals and (found := _spans(sent, response)):
            spans += [(start + self._chars - len(sent), end + self._chars - len(sent)) for start, end in found]
            return
        else:
            yield self._status("retry")
            self._separate = True
            yield from self._say(response)
        spans.append((self._chars - len(response), self._chars))

    def _files(self, meta: Json, attached: list[int]) -> Iterator[Frame]:
        for number, artifact in enumerate(_artifacts(meta)):
            name = artifact.filename
            if artifact.offset is not None:
                yield self._status("file", artifact.model_dump(exclude={"content"}))
            if artifact.content is not None and len(artifact.content) < self.room:
                chunk = _chunk(
                    "response", {"text": "", "attachments": [{"filename": name, "content": artifact.content}]}
                )
                if len(chunk) <= self.room:
                    attached.append(number)
                    yield Frame(chunk, needed=True)
                    continue
            yield self._status("file", {"filename": name, "size": artifact.size})
            how = self._how_to_fetch(str(meta.get("handle") or self.handle or ""), name)
            yield from self._note(f"The file {one_line(name)} ({artifact.size} bytes) is too large to send here. {how}")
        for missing in names if isinstance(names := meta.get("missing_files"), list) else []:
            yield self._status("missing_file", {"filename": missing})
            yield from self._note(f"The file {one_line(str(missing))} was presented, but does not exist.")

    def _counted(self, meta: Json) -> Json:
        """`meta` less its files' contents and its token counts, which are added up unless they are a job's."""
        rest = dict(meta)
        for name in _COUNTS:
            if isinstance(counts := meta.get(name), dict):
                del rest[name]
                if "job_id" in meta or name not in self._counts:
                    self._counts[name] = Counter()
                self._counts[name].update({kind: n for kind, n in counts.items() if type(n) is int})
        if isinstance(listed := meta.get("artifacts"), list) and _artifacts(meta):
            bare = ({k: v for k, v in one.items() if k != "content"} for one in listed if isinstance(one, dict))
            rest["artifacts"] = list(bare)
        return rest

    def _summary(self, fields: Mapping[str, object]) -> Iterator[Frame]:
        always = {"sha256": self._hash.hexdigest()} | {name: dict(counts) for name, counts in self._counts.items()}
        return self._whole("summary", always | dict(fields), always)

    def _whole(self, kind: str, detail: Mapping[str, object], short: Mapping[str, object] = {}) -> Iterator[Frame]:
        """A status that must not be cut. The JSON of one that is too large goes before it, as `part` statuses."""
        text = _json(detail)
        if len(chunk := _chunk("status", f"{kind}:{text}")) > self.room or "parts" in detail:
            step = (self.room - 60) // _ESCAPED_BYTES
            for at in range(0, len(text), step):
                yield Frame(_chunk("status", "part:" + _json({"json": text[at : at + step]})), needed=True)
            chunk = _chunk("status", f"{kind}:{_json({**short, 'parts': -(-len(text) // step)})}")
        yield Frame(chunk, needed=True)

    def _status(self, kind: str, detail: object = None) -> Frame:
        chunk = _chunk("status", kind if detail is None else f"{kind}:{_json(detail)}")
        return Frame(chunk if len(chunk) <= self.room else _chunk("status", kind[:40] + ':{"truncated":true}'))

    def _note(self, text: str) -> Iterator[Frame]:
        """Text of our own, which repeats a status for a caller who shows none."""
        if not self.bare:
            text = (MESSAGE_SEPARATOR if self._chars else "") + text.rstrip()
            yield Frame(self._status("note", {"chars": len(text)}).data, needed=True)
            yield from self._text(text)
            self._separate, self._turn = True, []

    def _say(self, text: str) -> Iterator[Frame]:
        if text:
            self._turn.append(text)
            separate, self._separate = self._separate, False
            yield from self._text(MESSAGE_SEPARATOR + text if separate else text)

    def _text(self, text: str) -> Iterator[Frame]:
        self._chars += len(text)
        step = (self.room - 40) // 6
        for at in range(0, len(text), step):
            part = text[at : at + step].encode(errors="replace")
            self._hash.update(part)
            yield Frame(_chunk("response", part), needed=True)


def permission_text(asked: Permission) -> str:
    payload = asked.payload
    details = [f"{key.capitalize()}: {payload[key]}" for key in ("reason", "scope") if payload.get(key)]
    return "\n".join([f"Permission needed: {payload.get('action')}", *details, "Reply yes to allow it."])


def _json_text(value: JsonValue) -> str:
    return json.dumps(from_json(_json(value)), ensure_ascii=False)


def _artifacts(meta: Json) -> list[_Artifact]:
    try:
        return _ARTIFACTS.validate_python(meta.get("artifacts") or [])
    except ValidationError:
        return []  # another Neuron's meaning of the word


def _fitted(message: str, handle: str | None, limit: int) -> str:
    """`message` in at most `limit` bytes. Its middle goes, since its end says what to do; a handle stays whole."""
    encoded = one_line(message, 2 * len(message)).encode()
    if len(encoded) <= limit:
        return encoded.decode()
    half = (limit - 5 - len(handle or "")) // 2
    head, tail = (part.decode(errors="ignore") for part in (encoded[:half], encoded[len(encoded) - half :]))
    lost = f" {handle}" if handle and handle in message and handle not in head and handle not in tail else ""
    return f"{head}…{tail}{lost}"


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
        self._kept: list[str] = []  # without notes, and without what was abandoned
        self._message_at = 0  # in `_kept`
        self._lead: str | None = None  # after a retry, what the abandoned message began with
        self._note_chars = 0
        self.size = 0  # the characters that it holds
        self._files: list[File] = []
        self._closed_at = 0  # in `_files`, at the last question or summary
        self._attached: list[File] = []  # those that it lists
        self._tools: dict[str, str] = {}
        self._parts: list[str] = []
        self._whole: dict[str, Json] = {}
        self._failure = _Failure()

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
        with suppress(ValueError):  # free text, or another agent's meaning of the word
            if isinstance(detail := from_json(rest, allow_inf_nan=False) if colon else {}, dict):
                return self._status(kind, detail, len(rest))
        return [events.Status(chunk.status)]

    def query(self, query: QueryChunk) -> Clarification | Permission:
        self._message_at = len(self._kept)
        asked = self._question() if "question" in self._whole else Clarification({"question": query.prompt})
        if query.attachments and isinstance(asked, Clarification):
            context = known if isinstance(known := asked.payload.get("context"), dict) else {}
            sent: JsonValue = [write_file(_file(attachment)) for attachment in query.attachments]
            return Clarification(asked.payload | {"context": context | {"attachments": sent}})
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
        meta = summary.meta | {name: raw[name] for name in _COUNTS if raw.get(name)}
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
                facts = _Failure.model_validate(said | {"code": str(said.get("error") or "").upper() or None})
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
        """Raises ValueError for a status that is not one of ours."""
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
                self._failure = _Failure.model_validate(detail)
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

    def _question(self) -> Clarification | Permission:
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
        except ValidationError:  # another agent's meaning of the other words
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
