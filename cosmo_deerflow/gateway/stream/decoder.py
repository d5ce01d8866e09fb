"""A run's frames to events, across rejoins and losses. No I/O.

When frames are lost, nothing more is previewed until we know what they held. If the next whole
message is the one that was streaming, they were only its tokens. Otherwise they may have held whole
messages, and the text waits for the thread's state.
"""

import logging
from typing import Any

import msgspec

from cosmo_deerflow.gateway.stream.messages import RunMessages
from cosmo_deerflow.gateway.stream.sse import Frame
from cosmo_deerflow.gateway.wire import ErrorEvent, Message, Token, TokenSource, Values, split_content
from cosmo_deerflow.model.events import Event, Plan, Reasoning, Subagent

log = logging.getLogger(__name__)

_read_token = msgspec.json.Decoder(tuple[Token, TokenSource]).decode
# Left unparsed until the node is known: `before_*` nodes replay the whole history.
_read_updates = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_read_update = msgspec.json.Decoder(Values | None).decode
_read_object = msgspec.json.Decoder(dict[str, Any]).decode
_SUBAGENT_STATES = {f"task_{s}": s for s in ("started", "completed", "failed", "cancelled", "timed_out")}


class Decoder:
    def __init__(self, turn: RunMessages) -> None:
        self.turn = turn
        self.ended = False
        self.position: tuple[int, int] | None = None  # of the last frame; an id is `<ms>-<seq>`
        self.resume_id: str | None = None  # for Last-Event-ID
        self._replaying = False
        self._frames_on_connection = 0
        self._blind = False
        self._lost_in: str | None = None  # the message that was streaming when the loss began
        self._holed = False  # whole messages, results or files may have been lost
        self._awaited: Message | None = None  # the state must reach this far to fill the hole
        self._lost_since_awaited = False
        self._streaming_id: str | None = None
        self._tokens: list[str] = []  # of one read, joined into one event
        self._subagents: dict[str, str] = {}
        self._events: list[Event] = []

    @property
    def whole(self) -> bool:
        """The stream alone has told the whole run."""
        return self.ended and not (self._blind or self._holed)

    @property
    def wants_state(self) -> bool:
        return self._awaited is not None and not self.ended

    def rejoined(self) -> None:
        self._replaying, self._frames_on_connection = self.position is not None, 0

    def catch_up(self, stored: Values | None) -> list[Event]:
        """Fills the hole from the state. If that lags behind the stream, the next message tries again."""
        awaited, self._awaited = self._awaited, None
        if not (stored and awaited and any(message.id == awaited.id for message in stored.messages)):
            return []
        # Frames of the next message may have gone by since, and then previews resume after that one.
        self._blind = self._streaming_id is not None or self._lost_since_awaited
        self._lost_in = None if self._lost_since_awaited else self._streaming_id
        return self.turn.absorb(stored)

    def feed(self, frames: list[Frame]) -> list[Event]:
        for event, data, event_id in frames:
            if self.ended or not event or (event_id and event != b"end" and not self._advance(event, event_id)):
                continue
            try:
                if event == b"messages":
                    self._token(data)
                else:
                    self._flush_tokens()
                    self._other(event, data)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                log.warning("DeerFlow sent a %r event that cannot be read", event.decode(errors="replace"))
                self._lose()
                self._holed |= event != b"messages"
            self._frames_on_connection += 1
        self._flush_tokens()
        events, self._events = self._events, []
        return events

    def _advance(self, event: bytes, event_id: bytes) -> bool:
        """False for a frame that was seen before a rejoin."""
        ms, _, seq = event_id.partition(b"-")
        if not (ms.isdigit() and seq.isdigit()):
            return True
        position, last = (int(ms), int(seq)), self.position
        if self._replaying and last and position <= last:
            return False
        # On 2.0 a jump in the sequence is the only sign of a loss.
        if position[1] > last[1] + 1 if last else event != b"metadata":
            self._lose()
        self._replaying, self.position, self.resume_id = False, position, event_id.decode()
        return True

    def _lose(self) -> None:
        self._flush_tokens()
        self._lost_since_awaited = True
        if not self._blind:
            self._blind, self._lost_in = True, self._streaming_id

    def _token(self, data: bytes) -> None:
        token, source = _read_token(data)
        if source.langgraph_node != "model" or token.type not in ("AIMessageChunk", "ai"):
            return
        notes, message_id = token.additional_kwargs, token.id
        if notes and (notes.hide_from_ui or notes.deerflow_error_fallback):
            return
        if message_id != self._streaming_id:
            if self.turn.has(message_id):
                return
            self._flush_tokens()
            self._streaming_id = message_id
        if self._blind:
            return
        text, reasoning = split_content(token.content)
        if notes and isinstance(notes.reasoning_content, str):
            reasoning += notes.reasoning_content
        if reasoning:
            self._flush_tokens()
            self._events.append(Reasoning(reasoning))
        if text:
            self._tokens.append(text)

    def _flush_tokens(self) -> None:
        if self._tokens:
            self._events += self.turn.transcript.preview(self._streaming_id, "".join(self._tokens))
            self._tokens = []

    def _other(self, event: bytes, data: bytes) -> None:
        match event:
            case b"updates":
                for node, raw in _read_updates(data).items():
                    if (node in ("model", "tools") or node.endswith(".after_model")) and (update := _read_update(raw)):
                        self._update(node, update)
            case b"custom" if data.lstrip().startswith(b"{"):
                self._custom(_read_object(data))
            case b"error":
                self.turn.error = ErrorEvent(message=data.decode(errors="replace").strip())  # if it has no shape
                self.turn.error = msgspec.json.decode(data, type=ErrorEvent)
            case b"gap":
                self._lose()
                self.resume_id = None  # that id has left the buffer: take whatever is still there
            case b"end":
                self.ended = True
                # Once the buffer has expired, 2.1 answers a rejoin with `end` alone.
                self._holed |= self._frames_on_connection == 0

    def _update(self, node: str, update: Values) -> None:
        self.turn.title = update.title or self.turn.title
        for message in update.messages:
            if node == "model":
                self._whole_message(message)
            elif node == "tools":
                self._events += self.turn.add_result(message) if message.type == "tool" else []
            elif not self._blind:
                self._events += self.turn.rewrite(message)
        if node == "tools":
            self.turn.present(update.artifacts or [])
            if update.todos is not None:
                self._events.append(Plan(update.todos))

    def _whole_message(self, message: Message) -> None:
        if not message.is_lead:
            return
        only_its_tokens = message.id is not None and message.id == self._lost_in
        self._streaming_id = None
        if self._blind and not only_its_tokens:
            self._holed, self._lost_in = True, None
            self._awaited, self._lost_since_awaited = message, False
        else:
            self._blind = False
            self._events += self.turn.add(message)

    def _custom(self, data: dict[str, Any]) -> None:
        kind = str(data.get("type"))
        if kind == "llm_retry" and self.turn.transcript.previewing and not self._blind:
            self._events += self.turn.transcript.abandon()
        elif state := _SUBAGENT_STATES.get(kind):
            task_id = str(data.get("task_id"))
            description = self._subagents.setdefault(task_id, str(data.get("description") or ""))
            self._events.append(Subagent(task_id, state, description))
