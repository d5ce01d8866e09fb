"""Records as JSON Lines, and back."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from pydantic import ValidationError
from pydantic_core import from_json

from cosmo_deerflow.cli.terminal.records import RECORD, VERSION, End, Record, Start
from cosmo_deerflow.errors import BadInput, first_problem

MAX_LINE_BYTES = 64 << 20
# JSON allows these bare, but terminals obey some of them, and line readers split on others.
_RISKY = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def json_line(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return _RISKY.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode() + b"\n"


def record_line(record: Record) -> bytes:
    return json_line({"type": record.type} | record.model_dump())


def read_records(file: IO[bytes], name: str) -> Iterator[Record]:
    """Yields a file's records. Raises BadInput, with the line's number, unless the file holds one whole run."""
    previous: Record | None = None
    last_line = 1
    for number in itertools.count(1):
        line = file.readline(MAX_LINE_BYTES + 1)
        if not line:
            break
        try:
            record = _parsed(line)
            if record is None:
                continue
            _check_order(previous, record)
        except ValueError as problem:
            raise BadInput(f"{name}, line {number}: {problem}") from None
        previous, last_line = record, number
        yield record
    if previous is None:
        raise BadInput(f"{name}, line 1: the file holds no records")
    if not isinstance(previous, End):
        raise BadInput(f"{name}, line {last_line}: the file is cut short here, with no `end` record")


def _parsed(line: bytes) -> Record | None:
    if len(line) > MAX_LINE_BYTES:
        raise ValueError(f"the line is longer than {MAX_LINE_BYTES >> 20} MiB")
    try:
        text = line.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise ValueError("not UTF-8: the file is damaged, or was saved in another encoding") from None
    if not text:
        return None
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        cause = str(error).replace(" at line 1 column", " at column")
        raise ValueError(f"the file is damaged, cut short, or not one JSON record a line ({cause})") from None
    if not isinstance(value, dict):
        raise ValueError("not a record: each line must be one JSON object")
    # The version is checked before validation, since another version may have other fields.
    if value.get("type") == "start" and isinstance(version := value.get("version"), int) and version != VERSION:
        raise ValueError(f"the record has version {version}, and this release reads {VERSION}: upgrade")
    try:
        return RECORD.validate_python(value)
    except ValidationError as error:
        raise ValueError(f"not a valid record: {first_problem(error)}") from None


def _check_order(previous: Record | None, record: Record) -> None:
    if isinstance(previous, End):
        raise ValueError("there is more after the `end` record: a file holds one run")
    if isinstance(record, Start) != (previous is None):
        raise ValueError("the `start` record must come first, and only once")
    due = previous.seq + 1 if previous else 0
    if record.seq != due:
        raise ValueError(f"seq is {record.seq} where {due} is due: a line is missing, repeated or moved")
