"""The files of prompts and results, and their names."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

import pybase64
from msgspec import Struct

from cosmo_deerflow.errors import BadInput, quoted

MAX_NAME_BYTES = 255
_UNSAFE = re.compile(r"[/\\\x00-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class File:
    """A file, or with `offset` a piece of one. `size` is the whole's; `data` is None if it was not sent."""

    filename: str
    size: int
    data: bytes | None = field(default=None, repr=False)
    offset: int | None = None
    etag: str | None = None


@dataclass(frozen=True, slots=True)
class Attachment:
    """A file that comes with a prompt."""

    filename: str
    data: bytes = field(repr=False)


@dataclass(frozen=True, slots=True)
class StoredObject:
    """A file for a prompt, which its caller left in the Object Store."""

    filename: str
    object: str


class Upload(Struct, kw_only=True):
    """A file in a thread's uploads, with the Markdown that DeerFlow `converted` it to."""

    filename: str
    size: int = 0
    virtual_path: str = ""
    markdown_file: str | None = None
    converted: "Upload | None" = None
    sha256: str | None = None  # of its bytes when it came, since the model can write over it


def checked_name(name: str) -> str:
    if name.strip() in ("", ".", "..") or _UNSAFE.search(name) or len(name.encode()) > MAX_NAME_BYTES:
        raise BadInput(
            f"Unsafe attachment filename {quoted(name)}: use a plain name of at most {MAX_NAME_BYTES} bytes, "
            "with no folder or control character"
        )
    return name


def decoded(name: str, content: str) -> bytes:
    """The bytes of an attachment whose name is safe."""
    checked_name(name)
    try:
        return pybase64.b64decode(content, validate=True)
    except ValueError as error:
        raise BadInput(f"Attachment {quoted(name)} is not valid base64 (standard alphabet, padded)") from error


def encoded(data: bytes) -> str:
    return pybase64.b64encode_as_string(data)


def distinct_names(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """Plain names that differ from each other and from `taken`, in any letter case: `a.txt`, `a_1.txt`."""
    used = {name.casefold() for name in taken}
    tried: dict[str, int] = {}
    result = []
    for wanted in names:
        name = _UNSAFE.sub("_", wanted)
        stem, extension = posixpath.splitext(name)
        while name.casefold() in used:
            tried[wanted] = number = tried.get(wanted, 0) + 1
            tail = f"_{number}{extension[:32]}"
            name = stem.encode()[: MAX_NAME_BYTES - len(tail.encode())].decode(errors="ignore") + tail
        used.add(name.casefold())
        result.append(name)
    return result
