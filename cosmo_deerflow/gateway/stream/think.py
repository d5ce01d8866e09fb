"""Separates the think block that opens a message from its text, wherever the tokens split a tag."""

from enum import Enum, auto

TAGS = {f"<{name}>": f"</{name}>" for name in ("think", "thinking", "mm:think")}


class _Part(Enum):
    """Where in its message a splitter is."""

    START = auto()
    THOUGHT = auto()
    GAP = auto()  # the white space between the block and the text
    TEXT = auto()


class ThinkSplitter:
    """Reads one message token by token. What it holds back when the message ends, `visible` decides."""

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
