"""DeerFlow at the Synadia edge: which envelope fields pass, and commands for text-only callers."""

import re
from dataclasses import dataclass
from typing import Any

from cosmo_deerflow.errors import BadInput

FIELDS = (
    "objects",
    "conversation",
    "mode",
    "model",
    "assistant",
    "stream",
    "action",
    "handle",
    "filename",
    "offset",
)
USAGE = {
    "detach": ("/detach PROMPT", "start a run, and get its handle at once"),
    "result": ("/result HANDLE", "follow a run, or get its answer"),
    "stop": ("/stop HANDLE", "cancel a run"),
    "file": ("/file HANDLE OFFSET NAME", "get a piece of a returned file"),
    "continue": ("/continue CONVERSATION PROMPT", "go on with a conversation"),
    "new": ("/new", "move a named session to a fresh thread"),
    "mode": ("/mode NAME PROMPT", "run in flash, thinking, pro or ultra mode"),
    "model": ("/model NAME PROMPT", "run with that model"),
    "assistant": ("/assistant NAME PROMPT", "run with that assistant"),
    "models": ("/models", "list the modes, models and assistants"),
    "help": ("/help", "show this list"),
}
HELP = "\n".join(
    [
        *(f"{usage}: {meaning}" for usage, meaning in USAGE.values()),
        "Commands that take a PROMPT chain. Any other /word goes to DeerFlow.",
    ]
)
_COMMAND = re.compile(rf"\s*/({'|'.join(USAGE)})(?:\s+|$)")
_NAMED = {"continue": "conversation", "mode": "mode", "model": "model", "assistant": "assistant"}


def _usage(command: str) -> BadInput:
    return BadInput(f"Usage: {USAGE[command][0]}")


def _standalone(command: str, rest: str) -> dict[str, Any]:
    match command, rest.split(maxsplit=2):
        case "result" | "stop", [handle]:
            return {"action": command, "handle": handle}
        case "file", [handle, offset, name] if re.fullmatch(r"[0-9]{1,18}", offset):
            return {"action": command, "handle": handle, "offset": int(offset), "filename": name.strip()}
        case "new" | "models" | "help", []:
            return {"action": command}
    raise _usage(command)


@dataclass(frozen=True, slots=True)
class DeerFlowTranslator:
    object_store: str | None = None

    def translate(self, text: str, fields: dict[str, Any]) -> dict[str, Any] | str:
        input = {name: fields[name] for name in FIELDS if name in fields}
        chained: list[str] = []
        while match := _COMMAND.match(text):
            command, text = match[1], text[match.end() :]
            if command in chained:
                raise BadInput(f"Usage: /{command} may be given once")
            if command == "detach":
                input["action"] = "detach"
            elif command in _NAMED:
                input[_NAMED[command]], text = [*text.split(maxsplit=1), "", ""][:2]
            elif chained:
                raise _usage(chained[-1])
            else:
                action = _standalone(command, text)
                return HELP if command == "help" else input | action
            if not text:
                raise _usage(command)
            chained.append(command)
        return input | {"prompt": text}

    def how_to_resume(self, handle: str) -> str:
        return f"The run is kept in DeerFlow. Get its answer or question with /result {handle}"

    def how_to_fetch(self, handle: str, filename: str) -> str:
        return f"Get it in pieces with /file {handle} 0 {filename}"

    def how_to_send_more(self) -> str:
        if self.object_store:
            return f"Put large files in the Object Store bucket {self.object_store}, and name them in `objects`"
        return "For larger files the operator must set object_store"
