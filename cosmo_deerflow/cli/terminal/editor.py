"""The line editor of `chat`: its history, its keys and its completion."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from typing import get_args

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import History
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from rich.console import Console
from rich.text import Text

from cosmo_deerflow.cli.terminal.escape import escape_controls, escape_line
from cosmo_deerflow.cli.terminal.history import HistoryFile, TypedEntry
from cosmo_deerflow.cli.terminal.keyboard import Keyboard
from cosmo_deerflow.model.requests import Mode

MAX_KEPT_CHARS = 100_000  # a longer prompt is not kept, since it would push many others out of the history


class _TypedHistory(History):
    """Earlier prompts, in a private file."""

    def __init__(self) -> None:
        super().__init__()
        self._file = HistoryFile("prompts.jsonl", TypedEntry)

    def load_history_strings(self) -> Iterable[str]:
        return [entry.text for entry in reversed(self._file.read())]

    def store_string(self, string: str) -> None:
        if len(string) <= MAX_KEPT_CHARS:
            self._file.add(TypedEntry(text=string.encode(errors="replace").decode()))


class _Commands(Completer):
    """Completes a `/word`, a mode after `/mode`, and a path after `/attach`."""

    def __init__(self, meanings: Mapping[str, str]) -> None:
        self._meanings = meanings

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        command, space, rest = document.text_before_cursor.partition(" ")
        if command.startswith("/") and not space:
            for name, meaning in self._meanings.items():
                if f"/{name}".startswith(command):
                    yield Completion(f"/{escape_line(name)}", -len(command), display_meta=escape_line(meaning)[:60])
        elif command == "/mode":
            yield from (Completion(mode, -len(rest)) for mode in (*get_args(Mode), "off") if mode.startswith(rest))
        elif command == "/attach":
            yield from PathCompleter(expanduser=True).get_completions(Document(rest), complete_event)


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


class Editor(Keyboard):
    """Reads prompts and answers. A paste is one entry, however many lines it has.

    `meanings` are the words to complete after a slash, and may grow. Ctrl-C at a question calls `on_interrupt`.
    """

    def __init__(self, console: Console, meanings: Mapping[str, str], on_interrupt: Callable[[], None]) -> None:
        super().__init__(console)
        self._on_interrupt = on_interrupt
        self._answers = PromptSession[str](key_bindings=_keys())
        self._prompts = PromptSession[str](
            history=_TypedHistory(), completer=_Commands(meanings), key_bindings=_keys(), complete_while_typing=False
        )

    def discard_typed(self) -> None:
        super().discard_typed()
        clear_typeahead(self._prompts.input)

    async def prompt(self, label: str, draft: str = "") -> str:
        """Reads the next prompt, which is empty after Ctrl-C. Raises EOFError at Ctrl-D."""
        try:
            message = [("ansibrightblack", escape_controls(label)), ("bold ansicyan", "> ")]
            return await self._prompts.prompt_async([*message], default=draft, handle_sigint=False)
        except KeyboardInterrupt:
            return ""

    async def line(self, prompt: Text) -> str:
        try:
            return (await self._answers.prompt_async([("bold", prompt.plain)], handle_sigint=False)).strip()
        except KeyboardInterrupt:
            self._on_interrupt()
        return await asyncio.Future[str]()  # waits until the interrupt cancels this call
