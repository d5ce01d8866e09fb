"""The seam between the adapter and what one Neuron makes of a request."""

from dataclasses import dataclass
from typing import Any, Protocol


class Translator(Protocol):
    def translate(self, text: str, fields: dict[str, Any]) -> dict[str, Any] | str:
        """The TASK's input for a request's text and its envelope's other fields, or a text that answers
        the request with no TASK. Raises BadInput. The adapter adds the attachments."""

    def how_to_resume(self, handle: str) -> str:
        """A sentence for a caller who was cut off from a run, or "" if there is no way."""

    def how_to_fetch(self, handle: str, filename: str) -> str:
        """A sentence for a caller who was not sent a file, or "" if there is no way."""

    def how_to_send_more(self) -> str:
        """A sentence for a caller whose request is too large."""


@dataclass(frozen=True, slots=True)
class PassThrough:
    """Hands over the text untouched, under `input_key`, and no other field."""

    input_key: str = "prompt"

    def translate(self, text: str, fields: dict[str, Any]) -> dict[str, Any] | str:
        return {self.input_key: text}

    def how_to_resume(self, handle: str) -> str:
        return ""

    def how_to_fetch(self, handle: str, filename: str) -> str:
        return ""

    def how_to_send_more(self) -> str:
        return "Send less, or ask the operator to raise it"
