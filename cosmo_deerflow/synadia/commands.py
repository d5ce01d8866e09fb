"""A request on the Synadia wire: an envelope as a TASK's input, DeerFlow's text commands, and our own envelope."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from pydantic import JsonValue
from pydantic_core import from_json
from synadia_ai.agents import Envelope

from cosmo_deerflow.errors import BadInput
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.json_object import Json
from cosmo_deerflow.model.requests import JobRef, Request
from cosmo_deerflow.synapse.inputs import read_request, write_request

INPUT = "cosmo_input"
"""The envelope field that holds a whole input for DeerFlow. A question ends the reply to such a request."""
FIELDS = (
    *("objects", "conversation", "mode", "model", "assistant", "stream", "key", "token_budget", "output_schema"),
    *("action", "handle", "filename", "part", "offset", "limit", "wrap_up", "evidence", "state", "since", "search"),
)
USAGE = {
    "detach": ("/detach PROMPT", "start a job, and get its handle at once"),
    "key": ("/key KEY PROMPT", "start the job with that key, or join it"),
    "budget": ("/budget TOKENS PROMPT", "cancel the job once it has used that many tokens"),
    "wrap-up": ("/wrap-up PROMPT", "write up what it has before its budget or its time is spent"),
    "final": ("/final PROMPT", "get the answer alone, without what the model says on its way"),
    "schema": ("/schema JSON PROMPT", "get the answer as JSON that fits that JSON Schema"),
    "evidence": ("/evidence MODE PROMPT", "with /schema: check a quote for each field, and `report` or `require` that"),
    "result": ("/result HANDLE", "follow a job, or get its answer; a key does for the handle"),
    "stop": ("/stop HANDLE", "cancel a job; a key or a job id does for the handle"),
    "status": ("/status HANDLE", "show a job's state, tokens, files and tool calls at once"),
    "steer": ("/steer HANDLE TEXT", "tell a running job more"),
    "finish": ("/finish HANDLE", "have a running job write up what it has"),
    "transcript": ("/transcript HANDLE", "get a job's conversation as Markdown"),
    "delete": ("/delete HANDLE", "stop and erase a job's whole conversation"),
    "file": ("/file HANDLE OFFSET [NAME]", "get a piece of a returned file or, with no name, of the text"),
    "list": ("/list [OFFSET [LIMIT]] [state=S] [since=7d] [search=TEXT]", "list your jobs"),
    "continue": (
        "/continue CONVERSATION PROMPT",
        "go on with a conversation; a handle does, and a random UUID begins one",
    ),
    "new": ("/new", "move a named session to a fresh thread"),
    "mode": ("/mode NAME PROMPT", "run in flash, thinking, pro or ultra mode"),
    "model": ("/model NAME PROMPT", "run with that model"),
    "assistant": ("/assistant NAME PROMPT", "run with that assistant"),
    "models": ("/models", "list the modes, models and assistants"),
    "skills": ("/skills", "list DeerFlow's skills"),
    "memory": ("/memory", "show what DeerFlow remembers of you; unsigned, send /continue CONVERSATION /memory"),
    "forget": ("/forget", "erase that"),
    "help": ("/help", "show this list"),
}
HELP = "\n".join(
    [
        *(f"{usage}: {meaning}" for usage, meaning in USAGE.values()),
        "Commands that take a PROMPT chain. Any other /word goes to DeerFlow.",
    ]
)
DESCRIPTION = (
    "DeerFlow, a research agent. A job can take an hour. Send `/detach PROMPT` to get its handle at once, then "
    "`/result HANDLE` to wait for its answer, `/status HANDLE` to look, or `/stop HANDLE` to cancel it. For a "
    "follow-up, send `/continue HANDLE PROMPT`. `/final PROMPT` gives the answer alone. `/help` lists all commands."
)
_COMMAND = re.compile(rf"\s*/({'|'.join(USAGE)})(?:\s+|$)")
_NAMED = {"continue": "conversation"} | {name: name for name in ("mode", "model", "assistant", "key", "evidence")}
_FLAGS: dict[str, Json] = {"detach": {"action": "detach"}, "wrap-up": {"wrap_up": True}, "final": {"stream": False}}
_OF_A_JOB = ("result", "stop", "status", "finish", "transcript", "delete")
_MAY_FOLLOW = {"key": (*_OF_A_JOB, "steer"), "continue": ("memory", "forget", "transcript"), "final": ("result",)}
_FILTER = re.compile(r"(?i)(?:^|\s)(state|since|search)=")
_NUMBER = re.compile(r"[0-9]{1,18}")


class Translator(Protocol):
    """Makes a Synadia request into the input of one kind of Neuron. `metadata` goes into discovery."""

    @property
    def metadata(self) -> Mapping[str, str]: ...

    def translate(self, text: str, fields: Json, *, signed: bool) -> Json | str:
        """The TASK's input for a request's text and its envelope's other fields, or a text that answers
        the request with no TASK. Raises BadInput. The adapter adds the attachments."""

    def is_errand(self, input: Json) -> bool:
        """Whether `input` starts no work and ends at once, so that a full host should still take it."""

    def how_to_resume(self, handle: str) -> str:
        """A sentence for a caller who was cut off from a run, or "" if there is no way."""

    def how_to_fetch(self, handle: str, filename: str) -> str:
        """A sentence for a caller who was not sent a file, or "" if there is no way."""

    def how_to_send_more(self) -> str:
        """A sentence for a caller whose request is too large."""


@dataclass(frozen=True, slots=True)
class PassThrough:
    """The Translator for any Neuron: the text goes untouched under `input_key`, and no other field passes.

    With `json_input` the text is a JSON object, and that is the input.
    """

    input_key: str = "prompt"
    json_input: bool = False

    @property
    def metadata(self) -> Mapping[str, str]:
        return {"input": "json"} if self.json_input else {}

    def translate(self, text: str, fields: Json, *, signed: bool) -> Json | str:
        if not self.json_input:
            return {self.input_key: text}
        try:
            input = from_json(text.removeprefix("\ufeff"), allow_inf_nan=False)
        except ValueError as error:
            raise BadInput(f"This agent takes a JSON object as its prompt: {error}") from None
        if not isinstance(input, dict):
            raise BadInput('This agent takes a JSON object as its prompt, such as {"name": "value"}')
        for name in input.keys() & {"clarification", "permission", "repair"}:  # a caller could grant itself anything
            raise BadInput(f"The input may not have {name}: only a follow-up to the Neuron's own request does")
        return input

    def is_errand(self, input: Json) -> bool:
        return False

    def how_to_resume(self, handle: str) -> str:
        return ""

    def how_to_fetch(self, handle: str, filename: str) -> str:
        return ""

    def how_to_send_more(self) -> str:
        return "Send less, or ask the operator to raise it"


@dataclass(frozen=True, slots=True)
class DeerFlowTranslator:
    """The Translator for DeerFlow: its envelope fields, and commands for callers who can send only text."""

    object_store: str | None = None

    @property
    def metadata(self) -> Mapping[str, str]:
        bucket = {"object_store": self.object_store} if self.object_store else {}
        return {"commands": "cosmo-deerflow", "input": INPUT} | bucket

    def translate(self, text: str, fields: Json, *, signed: bool) -> Json | str:
        if INPUT not in fields:
            return _parse(text, {name: fields[name] for name in FIELDS if name in fields}, signed)
        if not isinstance(input := fields[INPUT], dict):
            raise BadInput(f"{INPUT} must be an object")
        return input

    def is_errand(self, input: Json) -> bool:
        return input.get("action") not in (None, "run", "detach", "result", "new")

    def how_to_resume(self, handle: str) -> str:
        return f"The run is kept in DeerFlow. Get its answer or question with /result {handle}"

    def how_to_fetch(self, handle: str, filename: str) -> str:
        return f"Get it in pieces with /file {handle} 0 {filename}"

    def how_to_send_more(self) -> str:
        if self.object_store:
            return f"Put large files in the Object Store bucket {self.object_store}, and name them in `objects`"
        return "For larger files the operator must set object_store"


def write_envelope(request: Request) -> Envelope:
    """`request` for a host whose metadata has `input: cosmo_input`. Its prompt is never read as a command."""
    return Envelope.model_validate({"prompt": "/help", INPUT: write_request(request), "raw": True})


def read_command(text: str, *, signed: bool) -> Request | str:
    """The request in a text that may begin with commands, or the text of `/help`."""
    input = _parse(text, {}, signed)
    return input if isinstance(input, str) else read_request(input)


def _usage(command: str) -> BadInput:
    return BadInput(f"Usage: {USAGE[command][0]}")


def _parse(text: str, input: Json, signed: bool) -> Json | str:
    chained: list[str] = []
    while match := _COMMAND.match(text):
        command, text = match[1], text[match.end() :]
        if command in chained:
            raise BadInput(f"Usage: /{command} may be given once")
        if command in _FLAGS:
            input |= _FLAGS[command]
        elif command == "schema":
            input["output_schema"], text = _leading_json(text)
        elif command == "budget" or command in _NAMED:
            word, text = [*text.split(maxsplit=1), "", ""][:2]
            if command == "budget" and not _NUMBER.fullmatch(word):
                raise _usage(command)
            input |= {"token_budget": int(word)} if command == "budget" else {_NAMED[command]: word}
        elif not all(command in _MAY_FOLLOW.get(earlier, ()) for earlier in chained):
            raise _usage(chained[-1])
        else:
            has_job = "key" in input or "handle" in input
            action = _standalone(
                command, text, signed, has_job=has_job or (command == "transcript" and "conversation" in input)
            )
            return HELP if command == "help" else input | action
        if not text:
            raise _usage(command)
        chained.append(command)
    return input | {"prompt": text}


def _leading_json(text: str) -> tuple[JsonValue, str]:
    try:
        _, end = json.JSONDecoder().raw_decode(text)
        return from_json(text[:end], allow_inf_nan=False), text[end:].lstrip()
    except (ValueError, RecursionError) as error:
        problem = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise BadInput(f"Usage: {USAGE['schema'][0]}. The schema is not valid JSON: {problem}") from None


def _standalone(command: str, rest: str, signed: bool, *, has_job: bool) -> Json:
    match command, rest.split(maxsplit=2):
        case _, [] if has_job and command in _OF_A_JOB:
            return {"action": command}
        case _, [job] if command in _OF_A_JOB:
            return {"action": command} | _job(job, signed)
        case "steer", [_, *_] if has_job:
            return {"action": command, "prompt": rest}
        case "steer", [job, _, *_]:
            return {"action": command, "prompt": rest.split(maxsplit=1)[1], **_job(job, signed)}
        case "file", [job, offset, *name] if _NUMBER.fullmatch(offset):
            filename = name[0].strip() if name else None
            return {"action": command, "offset": int(offset), "filename": filename, **_job(job, signed)}
        case "list", _:
            start, *pairs = _FILTER.split(rest)
            filters = {
                name.lower(): value.strip().strip("\"'") for name, value in zip(pairs[::2], pairs[1::2], strict=True)
            }
            numbers = start.split()
            if len(numbers) <= 2 and all(map(_NUMBER.fullmatch, numbers)) and len(filters) * 2 == len(pairs):
                return {"action": command, **dict(zip(("offset", "limit"), map(int, numbers), strict=False)), **filters}
        case "new" | "models" | "skills" | "memory" | "forget" | "help", []:
            return {"action": command}
    raise _usage(command)


def _job(word: str, signed: bool) -> Json:
    """`word` as a key or a handle. An unsigned caller's key is a UUID, so any other word of theirs is a handle."""
    is_key = ids.is_uuid(word) or (signed and not word.startswith("h1_") and not ids.is_job_id(word))
    return {"key" if is_key else "handle": word}


def job_ref(word: str) -> JobRef:
    """A JOB as a person types it."""
    return JobRef(key=word) if "key" in _job(word, signed=True) else JobRef(word)


def is_command(text: str) -> bool:
    return _COMMAND.match(text) is not None
