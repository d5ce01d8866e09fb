"""The lead agent's messages as one stream of text. Tokens are a preview; whole messages decide."""

from cosmo_deerflow.gateway.stream.think import ThinkSplitter
from cosmo_deerflow.model.events import MESSAGE_SEPARATOR, Event, Reasoning, Retry, Text


class Transcript:
    """Whatever is lost or restarted, the text ends with the last settled message, whole."""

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
