"""The one writer of a reply, with no I/O: events, endings and errors as chunks. reader.py reads them back.

`response` chunks are for any caller: the text as it was written, notes, and files. The statuses `question`
and `summary` carry the rest of the Neuron's reply, so that the reader can put it together again exactly.
"""

import hashlib
import json
import re
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, assert_never, get_args

from nats.micro.request import ERROR_CODE_HEADER, ERROR_HEADER
from pydantic import BaseModel, JsonValue, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from cosmo_deerflow import errors
from cosmo_deerflow.errors import BridgeError, TooLarge, one_line
from cosmo_deerflow.model import events, files, questions
from cosmo_deerflow.model.events import MESSAGE_SEPARATOR, Event
from cosmo_deerflow.model.json_object import Json
from cosmo_deerflow.model.steering import StopReason, early_note
from cosmo_deerflow.synapse.outputs import write_file
from cosmo_deerflow.synapse.signals import Asked, Clarification, Permission, context_of
from cosmo_deerflow.usage import Usage

ACK = to_json({"type": "status", "data": "ack"})
MESSAGE_WITHDRAWN = "[The message above is withdrawn: disregard it. It is written again below.]"
ALL_WITHDRAWN = "[The text above is withdrawn: disregard it. The whole answer follows.]"
_ESCAPED_BYTES = 7  # the most that a character takes, in JSON within JSON
RAW = b"\0"
"""Begins a message that holds a piece of a file in place of JSON: then come its name, this again, and its bytes."""
COUNTS = ("usage", "total_usage")
Span = tuple[int, int]
_STATUS: dict[str, int] = {
    errors.BadInput.code: 400,
    errors.Forbidden.code: 403,
    errors.NotFound.code: 404,
    errors.Busy.code: 409,
    errors.AlreadyAnswered.code: 409,
    errors.KeyConflict.code: 409,
    errors.NotRunning.code: 409,
    errors.Overloaded.code: 429,
}


class Frame(NamedTuple):
    """One encoded chunk. It is `needed` if the reply is not whole without it."""

    data: bytes
    needed: bool = False


class _Artifact(BaseModel):
    """One of `meta.artifacts`."""

    filename: str
    size: int | None = None
    content: str | None = None
    offset: int | None = None  # set on a piece of a file
    etag: str | None = None


class Failure(BaseModel):
    """The `error` status."""

    code: str | None = None
    recoverable: bool | None = None
    handle: str | None = None
    conversation: str | None = None
    usage: Usage | None = None


_ARTIFACTS = TypeAdapter(list[_Artifact])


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
        self.knows_retry = False  # the caller has said that it heeds the status `retry`
        self.takes_raw = False  # the caller has asked for the pieces of files as RAW messages
        self.handle: str | None = None
        self.conversation: str | None = None
        self.usage: Usage | None = None
        self._how_to_fetch = how_to_fetch
        self._tool_outputs = tool_outputs
        self._hash = hashlib.sha256()
        self._chars = 0
        self._passage: list[str] = []  # the latest text, which the output's `response` may repeat
        self._separate = False
        self._counts: dict[str, Counter[str]] = {"usage": Counter()}

    @property
    def size(self) -> int:
        """The characters that it holds."""
        return sum(map(len, self._passage))

    def event(self, event: Event) -> Iterator[Frame]:
        match event:
            case events.Text(delta):
                yield from self._say(delta)
            case events.RunStarted():
                self.handle, self.conversation = event.handle, event.conversation
                self._separate, self._passage = self._chars > 0, []
                job = {} if event.job_id is None else {"job_id": event.job_id}
                yield self._status("run", {"handle": event.handle, "conversation": event.conversation} | job)
            case events.Queued():
                yield self._status("queued")
            case events.Retry():
                yield from self._withdraw(MESSAGE_WITHDRAWN)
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
                yield self._status("usage", usage.as_json())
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
            data = rest.pop("data")
            response = str(meta.get("exact_data") or _json_text(data))
        yield from self._complete(response, spans, lost_signals)
        if rest:
            summary["output"] = True
            yield from self._whole("output", rest)
        yield from self._files(meta, attached)
        for reason in get_args(StopReason) if "job_id" in meta else ():
            yield from self._note(early_note(reason)) if meta.get("stop_reason") == reason else ()
        meta = self._counted(meta)
        hoisted = {"sources": meta.pop("sources")} if "sources" in meta else {}
        more = {name: value for name, value in (("meta", meta), ("attached", attached)) if value}
        yield from self._summary(summary | hoisted | more)

    def question(self, asked: Asked) -> Iterator[Frame]:
        """The chunks that go before a question's `query`: the files so far, and the question's structure."""
        question, context, attached = question_of(asked), context_of(asked), list[int]()
        if isinstance(asked, Permission):  # its context may hold the very output that a policy holds back
            context = {"permission": {name: value for name, value in asked.payload.items() if name != "context"}}
        yield from self._files(context, attached)
        rest = {name: context[name] for name in COUNTS if name in context} | self._counted(context)
        rest.pop("attachments", None)  # they go with the query
        closing = {"question": question.question, "sha256": self._hash.hexdigest(), "attached": attached}
        yield from self._whole("question", rest | questions.structure(question) | closing)
        if self.handle:  # a job's next output has only new text, but an attached agent's repeats it all
            self._passage = []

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
        facts = Failure(code=error.wire_code[:100], recoverable=error.recoverable, usage=error.usage or self.usage)
        facts.handle, facts.conversation = error.handle or self.handle, error.conversation or self.conversation
        if len(_json(facts.model_dump())) * 2 > self.room:
            facts.conversation = None  # only a name that the caller chose can be this long
        message = _fitted(error.message, facts.handle, self.room - 100)
        body = {"error": error.wire_code[:100].lower(), "message": message, "recoverable": error.recoverable}
        encoded = to_json(body)
        if len(message.encode()) + len(encoded) > self.room - 100:
            encoded = b""  # the protocol's body is optional, and stock callers read the header
        headers = {ERROR_CODE_HEADER: str(status_of(error)), ERROR_HEADER: message}
        return self._status("error", facts.model_dump()), headers, encoded

    def _complete(self, response: str, spans: list[Span], lost_signals: bool) -> Iterator[Frame]:
        sent = "".join(self._passage)
        if response.startswith(sent):
            yield from self._say(response[len(sent) :])
        elif not lost_signals and (found := _spans(sent, response)):
            spans += [(start + self._chars - len(sent), end + self._chars - len(sent)) for start, end in found]
            return
        else:
            yield from self._withdraw(ALL_WITHDRAWN)
            self._separate = True
            yield from self._say(response)
        spans.append((self._chars - len(response), self._chars))

    def _files(self, meta: Json, attached: list[int]) -> Iterator[Frame]:
        for number, artifact in enumerate(_artifacts(meta)):
            name = artifact.filename
            if artifact.offset is not None:
                yield self._status("file", artifact.model_dump(exclude={"content"}))
            if artifact.content is not None and len(artifact.content) < self.room:
                if self.takes_raw and artifact.offset is not None:
                    chunk = RAW.join((b"", name.encode(), files.decoded("piece", artifact.content)))
                else:
                    attachment = {"filename": name, "content": artifact.content}
                    chunk = _chunk("response", {"text": "", "attachments": [attachment]})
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
        for name in COUNTS:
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

    def _withdraw(self, notice: str) -> Iterator[Frame]:
        if self._passage and not self.knows_retry:
            self._passage.append(MESSAGE_SEPARATOR + notice)
            yield from self._own_text(MESSAGE_SEPARATOR + notice)
        yield self._status("retry")

    def _note(self, text: str) -> Iterator[Frame]:
        if not self.bare:
            yield from self._own_text((MESSAGE_SEPARATOR if self._chars else "") + text.rstrip())
            self._separate, self._passage = True, []

    def _own_text(self, text: str) -> Iterator[Frame]:
        """Text of our own, which repeats a status for a caller who shows none."""
        yield Frame(self._status("note", {"chars": len(text)}).data, needed=True)
        yield from self._text(text)

    def _say(self, text: str) -> Iterator[Frame]:
        if text:
            self._passage.append(text)
            separate, self._separate = self._separate, False
            yield from self._text(MESSAGE_SEPARATOR + text if separate else text)

    def _text(self, text: str) -> Iterator[Frame]:
        self._chars += len(text)
        step = (self.room - 40) // 6
        for at in range(0, len(text), step):
            part = text[at : at + step].encode(errors="replace")
            self._hash.update(part)
            yield Frame(_chunk("response", part), needed=True)


def status_of(error: errors.BridgeError) -> int:
    if isinstance(error, errors.BudgetExceeded) and not error.handle:
        return 429
    relayed = re.fullmatch(r"SYNADIA_(400|401|403|404|409|429)", error.wire_code)
    return int(relayed[1]) if relayed else _STATUS.get(error.wire_code, 500)


def relayed_error(status: int, message: str) -> errors.BridgeError:
    """Another agent's error. Its status survives a way back over the bridge."""
    return errors.error_for(f"SYNADIA_{status}", message, status in (409, 429))


def question_of(asked: Asked) -> questions.Question:
    """What a caller is asked. A request for permission becomes a question to answer with yes or no."""
    payload = asked.payload
    if isinstance(asked, Clarification):
        return questions.from_payload(payload)
    details = [f"{key.capitalize()}: {payload[key]}" for key in ("reason", "scope") if payload.get(key)]
    lines = [f"Permission needed: {payload.get('action')}", *details, "Reply yes to allow it."]
    return questions.Question("\n".join(lines))


def _json_text(value: JsonValue) -> str:
    return json.dumps(from_json(_json(value)), ensure_ascii=False)


def _artifacts(meta: Json) -> list[_Artifact]:
    try:
        return _ARTIFACTS.validate_python(meta.get("artifacts") or [])
    except ValidationError:
        return []  # another Neuron uses `artifacts` for something else


def _fitted(message: str, handle: str | None, limit: int) -> str:
    """`message` in at most `limit` bytes. Its middle goes, since its end says what to do; a handle stays whole."""
    encoded = one_line(message, 2 * len(message)).encode()
    if len(encoded) <= limit:
        return encoded.decode()
    half = (limit - 5 - len(handle or "")) // 2
    head, tail = (part.decode(errors="ignore") for part in (encoded[:half], encoded[len(encoded) - half :]))
    lost = f" {handle}" if handle and handle in message and handle not in head and handle not in tail else ""
    return f"{head}…{tail}{lost}"
