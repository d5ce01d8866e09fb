"""Returned files, saved whole or not at all, under names that overwrite nothing."""

import base64
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import IO

import click
from pydantic import BaseModel, ValidationError
from synadia_ai.agents import Attachment, Envelope, ResponseChunk, StatusChunk, save_attachments

from cosmo_deerflow.cli.terminal import records
from cosmo_deerflow.cli.terminal.hearing import split_status
from cosmo_deerflow.errors import BridgeError, PartLost, quoted
from cosmo_deerflow.synadia.client import AgentClient


class SaveFailed(BridgeError):
    code = "SAVE_FAILED"


class _Piece(BaseModel):
    size: int
    offset: int
    etag: str | None = None


def _content(attachment: Attachment) -> bytes:
    try:
        return base64.b64decode(attachment.content, validate=True)
    except ValueError:
        raise BridgeError(f"The agent sent a damaged file: {quoted(attachment.filename)} is not base64") from None


class Downloads:
    """A result that is fetched again brings its files again. Each is saved once."""

    def __init__(self, client: AgentClient, folder: Path, show: records.Show, doing: Callable[[str], None]) -> None:
        self._client = client
        self._folder = folder
        self._show = show
        self._doing = doing
        self._saved: set[tuple[str | None, ...]] = set()

    def save(self, handle: str | None, attachment: Attachment) -> None:
        data = _content(attachment)
        key = handle, attachment.filename, hashlib.sha256(data).hexdigest()
        if key not in self._saved:
            with self._saving(attachment.filename) as file:
                file.write(data)
            self._saved.add(key)

    async def fetch(self, handle: str | None, name: str) -> None:
        if (handle, name) in self._saved:
            return
        if handle is None:
            raise PartLost(f"The file {quoted(name)} cannot be fetched: its run's handle was lost on the way")
        with self._saving(name) as file:
            first: _Piece | None = None
            while first is None or file.tell() < first.size:
                piece, data = await self._piece(handle, name, file.tell())
                first = first or piece
                if (piece.size, piece.etag) != (first.size, first.etag):
                    raise PartLost(f"The file {quoted(name)} changed while it was being fetched")
                left = piece.size - file.tell()
                if piece.offset != file.tell() or not min(left, 1) <= len(data) <= left:
                    raise PartLost(f"A piece of the file {quoted(name)} does not fit its place")
                file.write(data)
                self._doing(f"Fetching {name}, {100 * file.tell() // max(piece.size, 1)}%")
        self._saved.add((handle, name))

    async def _piece(self, handle: str, name: str, offset: int) -> tuple[_Piece, bytes]:
        detail, attached = None, []
        async with aclosing(self._client.prompt(Envelope(prompt=f"/file {handle} {offset} {name}"))) as messages:
            async for message in messages:
                if isinstance(message, ResponseChunk):
                    attached += message.attachments or []
                elif isinstance(message, StatusChunk) and message.status.startswith("file:"):
                    detail = split_status(message.status)[1]
        try:
            return _Piece.model_validate(detail), _content(attached[0])
        except (ValidationError, IndexError):
            raise PartLost(f"A piece of the file {quoted(name)} was lost on the way") from None

    @contextmanager
    def _saving(self, name: str) -> Iterator[IO[bytes]]:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".cosmo-deerflow-", dir=self._folder) as scratch:
                part = Path(scratch, "part")
                with part.open("wb") as file:
                    yield file
                    size = file.tell()
                # The SDK makes the name safe, and claims a free one with an empty file.
                [claimed] = save_attachments([Attachment(filename=name, content="")], self._folder)
                assert claimed.path
                os.replace(part, claimed.path)
        except OSError as error:
            raise SaveFailed(f"{quoted(name)} could not be saved in {self._folder}: {error.strerror}") from None
        self._show(records.File(filename=name, size=size, path=click.format_filename(self._folder / claimed.path.name)))
