"""The lead agent's messages as one stream of text. Tokens are a preview; whole messages decide."""

from enum import Enum, auto

from cosmo_deerflow.model.events import MESSAGE_SEPARATOR, Event, Reasoning, Retry, Text

TAGS = {f"<{name}>": f"</{name}>" for name in ("think", "thinking", "mm:think")}


class _Part(Enum):
    """Where in its message a splitter is."""

    START = auto()
    THOUGHT = auto()
    GAP = auto()  # the white space between the block and the text
    TEXT = auto()


class ThinkSplitter:
    """The reader of one message's tokens, which tells its opening think block from its text.

    What it still holds back when the message ends, `visible` decides.
    """

    def __init__(self) -> None:
        self._part = _Part.START
        self._indent: list[str] = []
        self._held = ""  # may be the start of a tag
        self._close = ""

    def feed(self, data: str) -> tuple[str, str]:
        """The text that is now certain, and the reasoning."""
        if self._part is _Part.TEXT:
            return data, ""
        data, self._held, reasoning = self._held + data, "", ""
        if self._part is _Part.START:
            start = data.lstrip()
            self._indent.append(data[: len(data) - len(start)])
            if tag := next((tag for tag in TAGS if start.startswith(tag)), None):
                self._part, self._close, data = _Part.THOUGHT, TAGS[tag], start[len(tag) :]
            elif any(tag.startswith(start) for tag in TAGS):
                self._held = start
                return "", ""
            else:
                self._part = _Part.TEXT
                return "".join([*self._indent, start]), ""
        if self._part is _Part.THOUGHT:
            reasoning, closed, data = data.partition(self._close)
            if not closed:
                at = reasoning.rfind("<", -len(self._close))
                if at >= 0 and self._close.startswith(reasoning[at:]):
                    reasoning, self._held = reasoning[:at], reasoning[at:]
                return "", reasoning
        text = data.lstrip()
        self._part = _Part.TEXT if text else _Part.GAP
        return text, reasoning


def visible(text: str) -> str:
    """A whole message without the closed think block that opens it. Anywhere else the tags are text."""
    start = text.lstrip()
    for tag, close in TAGS.items():
        if start.startswith(tag) and (end := start.find(close)) >= 0:
            return start[end + len(close) :].lstrip()
    return text


class Transcript:
    """The text that has been sent. Whatever is lost or restarted, it ends with the last settled message, whole."""

    def __init__(self) -> None:
        self._spoke = False
        self._sent: list[str] = []  # of the current message
        self._preview_id: str | None = None
        self._splitter: ThinkSplitter | None = None  # while a preview is open

    @property
    def previewing(self) -> bool:
        return self._splitter is not None

    @property
    def previewed(self) -> str:
        """The text of the message that is not yet whole."""
        return "".join(self._sent) if self.previewing else ""

    def preview(self, message_id: str | None, tokens: str) -> list[Event]:
        events: list[Event] = []
        if self._splitter is None or message_id != self._preview_id:
            events += self.abandon() if self.previewing else []
            self._sent, self._preview_id, self._splitter = [], message_id, ThinkSplitter()
        text, reasoning = self._splitter.feed(tokens)
        return [*events, *([Reasoning(reasoning)] if reasoning else []), *self._say(text)]

    def settle(self, text: str) -> list[Event]:
        """A new message is whole."""
        if not self.previewing:
            self._sent = []
        self._splitter = None
        return self.rewrite(text)

    def rewrite(self, text: str) -> list[Event]:
        """The current message now reads `text`."""
        sent = "".join(self._sent)
        if text.startswith(sent):
            return self._say(text[len(sent) :])
        return self.abandon() + self._say(text)

    def abandon(self) -> list[Event]:
        """The current message will not stand."""
        had_text = bool(self._sent)
        self._sent, self._splitter = [], None
        return [Retry()] if had_text else []

    def _say(self, text: str) -> list[Event]:
        if not text:
            return []
        separator = MESSAGE_SEPARATOR if self._spoke and not self._sent else ""
        self._spoke = True
        self._sent.append(text)
        return [Text(separator + text)]
