"""Replies from the bus as text. DeerFlow's model is sent nothing else, and a file part can break its thread."""

import base64
import codecs
import json
from collections.abc import Iterator, Mapping

from pydantic import JsonValue

from cosmo_deerflow.errors import one_line
from cosmo_deerflow.model import questions
from cosmo_deerflow.model.json_object import Json
from cosmo_deerflow.settings.tools import ANSWER_TOOL

MAX_RESULT_CHARS = 1_000_000
_FILE_LISTS = ("artifacts", "attachments")
_SHOWN_IN_A_QUESTION = {"context", "options", "fields", "clarification_type", "response_schema"}


def output_text(output: JsonValue) -> str:
    """An output as text: its `response`, then its other fields as JSON, then its files."""
    return _joined(_parts(output)) or "The call succeeded, and returned nothing."


def question_text(tool: str, question_id: str, payload: Mapping[str, JsonValue]) -> str:
    context = payload.get("context")
    rest = {k: v for k, v in context.items() if k not in _SHOWN_IN_A_QUESTION} if isinstance(context, dict) else {}
    how = (
        f"{tool} has no result yet, and asks a question. Answer it with the {ANSWER_TOOL} tool and question_id "
        f'"{question_id}". If only the user can know, ask the user first.'
    )
    return _joined(iter([how, questions.render(questions.from_payload(dict(payload))), *_parts(rest)]))


def _joined(parts: Iterator[str]) -> str:
    text = "\n\n".join(filter(None, parts))
    if len(text) > MAX_RESULT_CHARS:
        text = f"[Cut: these are the first {MAX_RESULT_CHARS} of {len(text)} characters.]\n{text[:MAX_RESULT_CHARS]}"
    return text.encode(errors="replace").decode()


def _parts(output: JsonValue) -> Iterator[str]:
    if not isinstance(output, dict):
        yield output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
        return
    rest, files = _without_files(output)
    if isinstance(meta := rest.pop("meta", None), dict):
        meta, more = _without_files(meta)
        files += more
    if isinstance(response := rest.get("response"), str):
        del rest["response"]
        yield response
    elif meta:  # beside a `response` it is a provider's bookkeeping, and otherwise the caller's data
        rest["meta"] = meta
    if rest:
        yield json.dumps(rest, ensure_ascii=False)
    yield from map(_file_text, files)


def _without_files(fields: Json) -> tuple[Json, list[Json]]:
    rest, files = dict(fields), []
    for key in _FILE_LISTS:
        if isinstance(listed := fields.get(key), list):
            found = [each for each in listed if isinstance(each, dict) and "filename" in each]
            if len(found) == len(listed):
                del rest[key]
                files += found
    return rest, files


def _file_text(file: Json) -> str:
    name, content = one_line(str(file["filename"]), 255), file.get("content")
    if not isinstance(content, str):
        return f"[The file {name} was named, but not sent.]"
    try:
        data = base64.b64decode(content, validate=True)
    except ValueError:
        return f"[The file {name} came damaged: it is not base64.]"
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        if "\0" not in text and not text.startswith("%PDF-"):
            return f"[The file {name}:]\n{text}"
    except UnicodeDecodeError:
        pass
    return f"[The file {name} ({len(data)} bytes) is not text, and cannot be shown.]"
