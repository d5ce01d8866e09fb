"""A run's frames to events and token counts, across rejoins and losses. No I/O.

When frames are lost, nothing more is previewed until we know what they held. If the next whole
message is the one that was streaming, they were only its tokens. Otherwise they may have held whole
messages, and the text waits for the thread's state.
"""

import logging
from collections.abc import Sequence
from enum import Enum, auto
from operator import attrgetter

import msgspec

from cosmo_deerflow.gateway.stream.estimate import Context
from cosmo_deerflow.gateway.stream.messages import RunMessages
from cosmo_deerflow.gateway.stream.sse import Frame
from cosmo_deerflow.gateway.wire import (
    AnyJson,
    ErrorEvent,
    Message,
    TaskEvent,
    Token,
    TokenSource,
    Values,
    split_content,
)
from cosmo_deerflow.model.events import Event, Plan, Reasoning, Subagent, UsageUpdate
from cosmo_deerflow.usage import Usage

log = logging.getLogger(__name__)


class _Custom(msgspec.Struct):
    """A `custom` event, read for its type alone."""

    type: AnyJson = None


_read_token = msgspec.json.Decoder(tuple[Token, TokenSource]).decode
# Left unparsed until the node is known: `before_*` nodes replay the whole history.
_read_updates = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_read_update = msgspec.json.Decoder(Values).decode
_read_custom = msgspec.json.Decoder(_Custom).decode
_read_task = msgspec.json.Decoder(TaskEvent).decode
_total = attrgetter("total_tokens")
_NULL = msgspec.Raw(b"null")
_SUBAGENT_STATES = {f"task_{s}": s for s in ("started", "completed", "failed", "cancelled", "timed_out")}


class UsageCounter:
    """The tokens of one run. Every source may lag, so the highest count is the best."""

    def __init__(self, run_id: str) -> None:
        self.listed = Usage()  # by the Gateway, with its own model calls
        self.lead = Usage()
        self.context = Context()
        self._run_id = run_id
        self._task_contexts: dict[str, Context] = {}
        self._lead: dict[object, Usage] = {}  # by message
        self._subagents: dict[str, Usage] = {}  # by task
        self._included: set[str | None] = set()  # tasks whose tokens are in those of a stored message

    @property
    def lead_calls(self) -> list[Usage]:
        return list(self._lead.values())

    @property
    def total(self) -> Usage:
        subagents = (usage for task, usage in self._subagents.items() if task not in self._included)
        return max(self.listed, sum(subagents, self.lead), key=_total)

    def add_call(self, message: Message, usage: Usage | None) -> None:
        if usage and message.id not in self._lead:
            self._lead[message.id or object()] = usage
            self.lead += usage

    def add_task(self, event: TaskEvent) -> None:
        known, step = self._subagents.get(event.task_id, Usage()), None
        if message := event.message:
            context = self._task_contexts.setdefault(event.task_id, Context())
            step = context.usage_of(message) if message.is_lead else None
            if not message.is_lead:
                context.add(message)
        else:
            self._task_contexts.pop(event.task_id, None)
        self._subagents[event.task_id] = (
            max(known, event.usage, key=_total) if event.usage and _total(event.usage) else known + (step or Usage())
        )

    def absorb(self, messages: Sequence[Message]) -> None:
        """Counts a turn's stored messages. If another run began the turn, ours are the last that fit its count."""
        openers = [m.additional_kwargs.get("run_id") for m in messages if m.type == "human"]
        is_resumed = any(openers) and self._run_id not in openers
        room, context, calls = self.listed.total_tokens, Context(), []
        for message in messages:
            if message.is_lead:
                calls.append((message, context.usage_of(message)))
            else:
                context.add(message)
        for age, (message, usage) in enumerate(reversed(calls)):
            room -= usage.total_tokens if usage else 0
            if is_resumed and room < 0:
                return
            if age and message.id not in self._lead:  # the next model call adds its subagents' tokens to it
                self._included.update(call.id for call in message.tool_calls)
            self.add_call(message, usage)


class Sync(Enum):
    """How the events so far stand to what the run has written."""

    LIVE = auto()
    TOKENS_LOST = auto()  # a loss began in the message that is streaming; LIVE again if that is the next to be whole
    MESSAGES_LOST = auto()  # the next whole message is one that the state must reach
    AWAITING_STATE = auto()  # there is such a message, and nothing was lost since


class Decoder:
    """Reads the frames of one run into its turn's messages."""

    def __init__(self, turn: RunMessages, counter: UsageCounter) -> None:
        self.ended = False
        self.error: ErrorEvent | None = None
        self.position: tuple[int, int] | None = None  # of the last frame; an id is `<ms>-<seq>`
        self.resume_id: str | None = None  # for Last-Event-ID
        self._turn = turn
        self._counter = counter
        self._sync = Sync.LIVE
        self._awaited_id: str | None = None  # the message that ends the present state of `_sync`
        self._doubts = 0  # losses that may have held results or files, which only the final state can rule out
        self._replayed_to: tuple[int, int] | None = None  # after a rejoin, frames up to here are repeats
        self._frames_on_connection = 0
        self._streaming_id: str | None = None
        self._tokens: list[str] = []  # of one read, joined into one event
        self._thoughts: list[str] = []
        self._subagents: dict[str, str] = {}
        self._reported = Usage()
        self._last_node = ""
        self._side_work: set[str] = set()  # nodes other than `model` that may have called a model
        self._side_usage: dict[str, Usage] = {}  # for those whose tokens were streamed
        self._events: list[Event] = []

    @property
    def whole(self) -> bool:
        """The stream alone has told the whole run."""
        return self.ended and self._sync is Sync.LIVE and not self._doubts

    @property
    def final_usage(self) -> Usage | None:
        """The run's total, if the stream has shown the graph's own end and every model call.

        A cancelled run's stream has an `end` too, but no `after_agent` before it.
        """
        if self.whole and self._last_node.endswith(".after_agent") and self._side_work <= self._side_usage.keys():
            return sum(self._side_usage.values(), self._counter.lead)
        return None

    @property
    def wants_state(self) -> bool:
        return self._sync is Sync.AWAITING_STATE and not self.ended

    @property
    def in_message(self) -> bool:
        """The model is in the middle of a message, and has written some of it."""
        return self._streaming_id is not None

    def rejoined(self) -> None:
        self._replayed_to, self._frames_on_connection = self.position, 0

    def catch_up(self, stored: Values | None, *, guarded: bool) -> list[Event]:
        """Fills the hole from the state. If that lags behind the stream, the next message tries again."""
        if not (stored and any(message.id == self._awaited_id for message in stored.messages)):
            self._sync = Sync.MESSAGES_LOST
            return []
        # Tokens of the next message may have gone by since, and then previews resume after that one.
        self._sync, self._awaited_id = Sync.TOKENS_LOST if self._streaming_id else Sync.LIVE, self._streaming_id
        self._counter.absorb(stored.messages)
        return [*self.usage_update(), *self._turn.absorb(stored, guarded=guarded)]

    def usage_update(self) -> list[Event]:
        """The run's total, if it has grown since it was last told."""
        total = self._counter.total
        if total.total_tokens <= self._reported.total_tokens:
            return []
        self._reported = total
        return [UsageUpdate(total)]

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
                self._doubts += event != b"messages"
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
        if self._replayed_to and position <= self._replayed_to:
            return False
        # On 2.0 a jump in the sequence is the only sign of a loss.
        if position[1] > last[1] + 1 if last else event != b"metadata":
            self._lose()
        self._replayed_to, self.position, self.resume_id = None, position, event_id.decode()
        return True

    def _lose(self) -> None:
        self._flush_tokens()
        if self._sync is Sync.LIVE and self._streaming_id:
            self._sync, self._awaited_id = Sync.TOKENS_LOST, self._streaming_id
        elif self._sync is not Sync.TOKENS_LOST:
            self._sync = Sync.MESSAGES_LOST

    def _token(self, data: bytes) -> None:
        token, source = _read_token(data)
        if token.type not in ("AIMessageChunk", "ai"):
            return
        if (node := source.langgraph_node or "") != "model":
            if token.usage_metadata and token.type != "ai" and node.endswith(".after_model"):  # 2.0's title
                self._side_usage[node] = self._side_usage.get(node, Usage()) + token.usage_metadata
            return
        notes, message_id = token.additional_kwargs, token.id
        if notes and (notes.hide_from_ui or notes.deerflow_error_fallback):
            return
        if message_id != self._streaming_id:
            if self._turn.has(message_id):
                return
            self._flush_tokens()
            self._streaming_id = message_id
        if self._sync is not Sync.LIVE:
            return
        content = token.content
        if isinstance(content, list) and len(content) > 1 and isinstance(content[-1], str):
            content = content[:-1]  # LangChain joins later tokens onto a first chunk that DeerFlow has yet to send
        text, reasoning = split_content(content)
        if notes and isinstance(notes.reasoning_content, str):
            reasoning = reasoning or notes.reasoning_content
        if reasoning:
            if self._tokens:
                self._flush_tokens()
            self._thoughts.append(reasoning)
        if text and token.type != "ai":  # a message in one piece may be DeerFlow's own, and its update is next
            self._tokens.append(text)

    def _flush_tokens(self) -> None:
        if self._thoughts:
            self._events.append(Reasoning("".join(self._thoughts)))
            self._thoughts = []
        if self._tokens:
            self._events += self._turn.transcript.preview(self._streaming_id, "".join(self._tokens))
            self._tokens = []

    def _other(self, event: bytes, data: bytes) -> None:
        match event:
            case b"updates":
                for node, raw in _read_updates(data).items():
                    self._last_node = node
                    if raw == _NULL:
                        continue
                    if node == "tools" or node.endswith(".before_model"):
                        self._side_work.add(node)
                    if node in ("model", "tools") or node.endswith(".after_model"):
                        self._update(node, _read_update(raw))
                    elif ".before_" in node:
                        self._counter.context.add(raw)
            case b"custom" if data.lstrip().startswith(b"{"):
                self._custom(str(_read_custom(data).type), data)
            case b"error":
                self.error = ErrorEvent(message=data.decode(errors="replace").strip())  # if it has no shape
                self.error = msgspec.json.decode(data, type=ErrorEvent)
            case b"gap":
                self._lose()
                self.resume_id = None  # that id has left the buffer: take whatever is still there
            case b"end":
                self.ended = True
                # Once the buffer has expired, 2.1 answers a rejoin with `end` alone.
                self._doubts += self._frames_on_connection == 0

    def _update(self, node: str, update: Values) -> None:
        turn = self._turn
        if update.title:
            turn.title = update.title
            self._side_work.add(node)
        for message in update.messages:
            if node == "model":
                self._whole_message(message)
            elif node == "tools":
                self._counter.context.add(message)
                self._events += turn.add_result(message) if message.type == "tool" else []
            elif self._sync is Sync.LIVE:
                self._events += turn.rewrite(message)
        if node == "tools":
            turn.present(update.artifacts or [])
            if update.todos is not None:
                turn.todos = update.todos
                self._events.append(Plan(update.todos))

    def _whole_message(self, message: Message) -> None:
        if not message.is_lead:
            return
        self._streaming_id = None
        self._counter.add_call(message, self._counter.context.usage_of(message))
        self._events += self.usage_update()
        if self._sync is Sync.LIVE or (self._sync is Sync.TOKENS_LOST and message.id == self._awaited_id):
            self._sync = Sync.LIVE
            self._events += self._turn.add(message)
        else:
            self._sync, self._awaited_id = Sync.AWAITING_STATE, message.id
            self._doubts += 1

    def _custom(self, kind: str, data: bytes) -> None:
        if kind == "llm_retry" and self._turn.transcript.previewing and self._sync is Sync.LIVE:
            self._events += self._turn.transcript.abandon()
        elif kind == "task_running" or kind in _SUBAGENT_STATES:
            task = _read_task(data)
            self._counter.add_task(task)
            self._events += self.usage_update()
            if task.message:
                self._turn.seen.add(task.message)
            if state := _SUBAGENT_STATES.get(kind):
                description = self._subagents.setdefault(task.task_id, task.description or "")
                self._events.append(Subagent(task.task_id, state, description))
