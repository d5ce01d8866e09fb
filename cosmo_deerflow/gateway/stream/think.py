"""Separates inline `<think>` reasoning from the text round it, wherever the tokens split a tag."""

import re

OPEN, CLOSE = "<think>", "</think>"
_BACKTICKS = re.compile(r"`+")


class ThinkSplitter:
    """Reads one message. A tag inside Markdown code is text: the answer is quoting it."""

    def __init__(self) -> None:
        self._held = ""  # may be the start of a tag
        self._thinking = False
        self._thought: list[str] = []
        self._spoke = False
        self._in_code = False
        self._after_backtick = False

    def feed(self, data: str) -> tuple[str, str]:
        """The text and the reasoning that are now certain."""
        data, self._held = self._held + data, ""
        text: list[str] = []
        reasoning: list[str] = []
        position = 0
        while position < len(data):
            tag = CLOSE if self._thinking else OPEN
            end = found = data.find(tag, position)
            if found < 0:
                end = data.rfind("<", max(position, len(data) - len(tag)))
                if end < 0 or not tag.startswith(data[end:]):
                    end = len(data)
            part = data[position:end]
            if self._thinking:
                reasoning.append(part)
                self._thought.append(part)
            else:
                text.append(self._said(part))
            if found < 0:
                self._held = data[end:]
                break
            if self._in_code:
                text.append(self._said(tag))
            else:
                self._thinking, self._thought = not self._thinking, []
            position = found + len(tag)
        return "".join(text), "".join(reasoning)

    def finish(self) -> str:
        """The text still held. An unclosed tag opens reasoning only at the message's start."""
        if not self._thinking:
            return self._held
        return "".join([OPEN, *self._thought, self._held]) if self._spoke else ""

    def _said(self, part: str) -> str:
        if part:
            if "`" in part:
                runs = len(_BACKTICKS.findall(part)) - (self._after_backtick and part[0] == "`")
                self._in_code ^= runs % 2 == 1
            self._after_backtick = part[-1] == "`"
            self._spoke = self._spoke or not part.isspace()
        return part


def visible(text: str) -> str:
    splitter = ThinkSplitter()
    return splitter.feed(text)[0] + splitter.finish()
