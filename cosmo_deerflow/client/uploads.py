"""A prompt's files: attached if they fit one message, else left in the host's Object Store bucket."""

import io
import os
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from cosmo_deerflow.bus.objects import MAX_OBJECT_BYTES, Bucket
from cosmo_deerflow.errors import BadInput, Busy, Forbidden, NotFound, Overloaded, quoted
from cosmo_deerflow.model.files import Attachment, StoredObject, checked_name
from cosmo_deerflow.model.requests import MAX_FILES, RunRequest
from cosmo_deerflow.settings.agent import size_as_text

FileInput = str | os.PathLike[str] | tuple[str, bytes]
"""A path, or a name with its content."""
ENTRY_BYTES = 64  # the JSON around one attachment takes at most this


@dataclass(frozen=True, slots=True)
class Upload:
    """A file that is to go with a prompt. One on disk is read only as it is sent."""

    name: str
    size: int
    source: Path | bytes

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            with self.source.open("rb") if isinstance(self.source, Path) else io.BytesIO(self.source) as file:
                yield file
        except OSError as error:
            raise BadInput(f"{quoted(self.name)} cannot be read: {error.strerror}") from None

    def attachment(self) -> Attachment:
        with self.open() as file:
            return Attachment(self.name, file.read())


def checked_uploads(files: Iterable[FileInput]) -> tuple[Upload, ...]:
    if isinstance(files, str | bytes | os.PathLike):
        raise BadInput("files must be a list of paths, or of (name, bytes) pairs")
    uploads = tuple(map(_upload, files))
    if len(uploads) > MAX_FILES:
        raise BadInput(f"A prompt takes at most {MAX_FILES} files")
    for upload in uploads:
        checked_name(upload.name)
        if upload.size > MAX_OBJECT_BYTES:
            raise BadInput(f"{quoted(upload.name)} is too large: one file may be {size_as_text(MAX_OBJECT_BYTES)}")
    return uploads


def _upload(file: object) -> Upload:
    match file:
        case str(name), bytes(data):
            return Upload(name, len(data), data)
        case str() | os.PathLike():
            if not os.path.isfile(file):
                raise BadInput(f"{os.fspath(file)} is not a regular file, or does not exist")
            return Upload(Path(file).name, os.path.getsize(file), Path(file))
    raise BadInput(f"A file must be a path or a (name, bytes) pair, not {quoted(type(file).__name__)}")


def inline_bytes(files: Sequence[Upload]) -> int:
    """The most bytes that `files` can add to a message as attachments."""
    return sum((file.size + 2) // 3 * 4 + 14 * len(file.name) + ENTRY_BYTES for file in files)


def attached(request: RunRequest, files: Sequence[Upload]) -> RunRequest:
    return replace(request, attachments=tuple(file.attachment() for file in files))


@asynccontextmanager
async def stored(request: RunRequest, files: Sequence[Upload], bucket: Bucket) -> AsyncIterator[RunRequest]:
    """`request` with its files in `bucket`. The host deletes what it takes; what it refuses is deleted here."""
    objects: list[StoredObject] = []
    try:
        for file in files:
            with file.open() as content:
                objects.append(StoredObject(file.name, await bucket.put(content)))
        yield replace(request, objects=tuple(objects))
    except (BadInput, Forbidden, Busy, Overloaded, NotFound):
        for stored_object in objects:
            await bucket.delete(stored_object.object)
        raise
