"""A turn's messages, from a run's stream or from the thread's state, and what they add up to. No I/O."""

import posixpath
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import Enum, auto

from cosmo_deerflow.errors import quoted
from cosmo_deerflow.gateway.stream import clarification, cuts
from cosmo_deerflow.gateway.stream.seen import SeenUrls
from cosmo_deerflow.gateway.stream.transcript import Transcript, visible
from cosmo_deerflow.gateway.wire import JsonObject, Message, Values
from cosmo_deerflow.model.events import MESSAGE_SEPARATOR, Event, ToolCall, ToolResult
from cosmo_deerflow.model.questions import Question

OUTPUTS = "/mnt/user-data/outputs/"
BROWSER_FRAMES = "/.browser-frames/"
BOOKKEEPING = frozenset({"write_todos", "present_files"})


class Calls(Enum):
    """What kind of tools a message called."""

    NONE = auto()
    BOOKKEEPING = auto()
    WORKING = auto()


@dataclass(slots=True)
class LeadMessage:
    """What is kept of one of the lead agent's messages."""

    id: str | None
    text: str  # the model's own, without a think block or a notice of DeerFlow's
    calls: Calls
    cut: str | None  # why the provider did not let it finish
    guard: str | None  # why DeerFlow withdrew its calls

    @classmethod
    def of(cls, message: Message, text: str, guard: str | None, accepted: Collection[str]) -> "LeadMessage":
        names = {call.name for call in message.tool_calls}
        if guard or message.invalid_tool_calls or names - BOOKKEEPING:
            calls = Calls.WORKING
        else:
            calls = Calls.BOOKKEEPING if names else Calls.NONE
        is_deerflows = message.is_failure or cuts.is_skill_refusal(message)
        cut = cuts.provider_cut(message, accepted)
        return cls(message.id, "" if is_deerflows else visible(text), calls, cut, guard)


class RunMessages:
    """The messages between a prompt and its answer. One may come from both stream and state, and counts once."""

    def __init__(self, accepted: Collection[str] = ()) -> None:
        self._accepted = accepted
        self._askers: list[Message] = []
        self.transcript = Transcript()
        self.seen = SeenUrls()
        self.title: str | None = None
        self.todos: list[JsonObject] = []
        self.last: Message | None = None  # of the lead agent
        self.latest_results: list[Message] = []  # of its calls
        self.files: dict[str, None] = {}
        self._messages: list[LeadMessage] = []
        self._cut_files: dict[str, str] = {}  # by path, why the call that last wrote it was cut
        self._ids: set[str | None] = set()
        self._results: set[str | None] = set()
        self._questions: dict[str | None, Message] = {}

    def has(self, message_id: str | None) -> bool:
        return message_id is not None and message_id in self._ids

    def add(self, message: Message, *, guarded: bool = False) -> list[Event]:
        """A whole message of the lead agent. If it is `guarded`, a notice at its end is DeerFlow's."""
        if self.has(message.id):
            return []
        guarded = guarded or "safety_termination" in message.additional_kwargs
        text, guard = cuts.split_notice(message.text) if guarded else (message.text, None)
        kept = LeadMessage.of(message, text, guard, self._accepted)
        if any(call.name == clarification.TOOL for call in message.tool_calls):
            self._askers.append(message)
        self._ids.add(message.id)
        self._messages.append(kept)
        self.last, self.latest_results = message, []
        self.seen.add(message)
        self._note_writes(message, kept.cut)
        if message.is_failure:
            return []
        calls = [ToolCall(call.id or "", call.name, call.args) for call in message.tool_calls]
        return [*self.transcript.settle(kept.text), *calls]

    def _note_writes(self, message: Message, cut: str | None) -> None:
        """LangChain closes the arguments of a call that was cut, and DeerFlow writes half a file."""
        for call in message.tool_calls:
            if call.name in ("write_file", "str_replace"):
                path = posixpath.normpath(str(call.args.get("path")))
                self._cut_files.pop(path, None)
                if cut and call is message.tool_calls[-1]:
                    self._cut_files[path] = cut

    def rewrite(self, message: Message, *, guarded: bool = False) -> list[Event]:
        """DeerFlow replaced or removed a message. Only the latest can still change the answer."""
        before = self.last
        if before is None or message.id != before.id:
            return []
        if not message.is_lead:
            return self._drop_last()
        text, guard = message.text, self._messages[-1].guard
        withdrawn = len(message.tool_calls) < len(before.tool_calls)
        if text == before.text and guarded and not guard:  # it was read from the state before that was known
            text, guard = cuts.split_notice(text)
        elif text == before.text and not (withdrawn or message.is_failure):
            return []
        elif withdrawn or "safety_termination" in message.additional_kwargs:
            guard = cuts.split_notice(text)[1] or (None if message.tool_calls else cuts.OTHER_GUARD)
            text = before.text if text.startswith(before.text) else text
        self.last, self._messages[-1] = message, LeadMessage.of(message, text, guard, self._accepted)
        if message.is_failure or self.transcript.previewing:
            return []
        return self.transcript.rewrite(self._messages[-1].text)

    def add_result(self, message: Message) -> list[Event]:
        if message.name == clarification.TOOL:
            self._questions[message.tool_call_id] = message
        if message.tool_call_id in self._results:
            return []
        self._results.add(message.tool_call_id)
        self.latest_results.append(message)
        self.seen.add(message)
        return [ToolResult(message.tool_call_id or "", message.name or "", message.is_tool_error, message.text)]

    def present(self, paths: Iterable[object]) -> None:
        normal = (posixpath.normpath(path) for path in paths if isinstance(path, str))
        self.files |= dict.fromkeys(p for p in normal if p.startswith(OUTPUTS) and BROWSER_FRAMES not in p)

    def absorb(self, stored: Values, *, guarded: bool) -> list[Event]:
        """Takes this turn's part of the thread's state. `guarded` says that one of DeerFlow's guards acted in it."""
        events: list[Event] = []
        presenting: dict[str | None, object] = {}
        for message in stored.messages:
            if message.is_lead:
                take = self.rewrite if self.has(message.id) else self.add
                events += take(message, guarded=guarded)
                for call in message.tool_calls:
                    if call.name == "present_files":
                        presenting[call.id] = call.args.get("filepaths")
                    elif isinstance(todos := call.args.get("todos"), list) and call.name == "write_todos":
                        self.todos = [todo for todo in todos if isinstance(todo, dict)]
            elif message.type == "tool":
                events += self.add_result(message)
                if isinstance(paths := presenting.get(message.tool_call_id), list) and not message.is_tool_error:
                    self.present(paths)
        self.present(stored.artifacts or [])
        self.title, self.todos = stored.title or self.title, stored.todos or self.todos
        return events

    def rewind(self, stored: Values) -> list[Event]:
        """Abandons what the stream showed and a crash kept from the state: the model will write it again."""
        stored_ids = {message.id for message in stored.messages}
        events = self.transcript.abandon() if self.transcript.previewing else []
        while self._messages and self._messages[-1].id not in stored_ids:  # checkpoints can lag by several steps
            events += self._drop_last()
        return events

    def _drop_last(self) -> list[Event]:
        self.last = None
        self._messages.pop()
        return self.transcript.abandon()

    @property
    def question(self) -> Question | None:
        return clarification.open_question(self.last, self._questions) if self.last else None

    @property
    def unanswered(self) -> tuple[str, ...]:
        """The questions after which the model went on, as it does if it calls another tool beside one."""
        asked = [one for message in self._askers for one in clarification.questions_of(message, self._questions)]
        still_open = clarification.questions_of(self.last, self._questions) if self.last else []
        return tuple(dict.fromkeys(clarification.in_a_line(one) for one in asked if one not in still_open))

    @property
    def looks_finished(self) -> bool:
        """Whether the lead agent had nothing left to do after its last message."""
        if self.last is None or self.transcript.previewing:
            return False
        return self.question is not None or not self.last.tool_calls

    @property
    def has_open_todo(self) -> bool:
        """In plan mode DeerFlow sends a model that answers with one open back to work."""
        return any(todo.get("status") != "completed" for todo in self.todos)

    def _answer(self) -> tuple[list[LeadMessage], list[LeadMessage]]:
        """The messages that called no tool before the last working tool's result, and all that came after it."""
        before_latest = self._messages if self.transcript.previewed else self._messages[:-1]
        start = max((at + 1 for at, kept in enumerate(before_latest) if kept.calls is Calls.WORKING), default=0)
        return [kept for kept in self._messages[:start] if kept.calls is Calls.NONE], self._messages[start:]

    @property
    def answer(self) -> str:
        """What the model said to the caller, as far as it got."""
        earlier, closing = self._answer()
        texts = [*(kept.text for kept in (*earlier, *closing)), self.transcript.previewed]
        return MESSAGE_SEPARATOR.join(text for text in texts if text.strip())

    @property
    def incomplete(self) -> str | None:
        """Why the messages of a run that has ended are neither a whole answer nor a question."""
        if self.last is None:
            return cuts.NO_ANSWER
        earlier, closing = self._answer()
        if cause := closing[-1].cut or (None if self.last.tool_calls else closing[-1].guard):
            return cause
        if self.question:
            return None
        if cuts.lost_its_call(self.last):
            return cuts.BROKEN_CALL
        if any(call.name != clarification.TOOL and call.name not in BOOKKEEPING for call in self.last.tool_calls):
            return cuts.OPEN_CALL
        if not any(kept.text.strip() for kept in closing):
            return cuts.NO_ANSWER
        if path := next((path for path in self.files if path in self._cut_files), None):
            return f"{self._cut_files[path]}, in the file {quoted(posixpath.basename(path))}"
        # In plan mode a sign-off can follow a report that was cut.
        return next((s.cut for s in (*earlier, *closing) if s.cut and s.text and s.calls is Calls.NONE), None)
