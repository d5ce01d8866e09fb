"""A job's files, fetched in pieces where they are large, and saved whole or not at all."""

import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from synadia_ai.agents import Attachment, save_attachments

from cosmo_deerflow.errors import BridgeError, NotFound, PartLost, quoted
from cosmo_deerflow.model.files import File

FetchPiece = Callable[[str, int], Awaitable[File]]
"""Gives the piece of the named file that starts at an offset."""


class SaveFailed(BridgeError):
    """A file could not be written to the caller's disk."""

    code = "SAVE_FAILED"


@dataclass
class ResultFile:
    """A file that a job presented. Read or save it while its Client is open: a large one is fetched only then.

    As JSON it is its name and size. A pickle or a copy has its content too, if that came with the result.
    """

    name: str
    size: int

    def __post_init__(self) -> None:
        self._data: bytes | None = None
        self._fetch: FetchPiece | None = None

    @classmethod
    def of(cls, file: File, fetch: FetchPiece | None = None) -> "ResultFile":
        made = cls(file.filename, file.size)
        made._data, made._fetch = file.data if len(file.data or b"") == file.size else None, fetch
        return made

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_fetch": None}

    async def read(self) -> bytes:
        return b"".join([piece async for piece in self.pieces()])

    async def save(self, folder: str | os.PathLike[str] = ".") -> Path:
        """Writes the file into `folder`, under a safe name that overwrites nothing, and returns its path."""
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".cosmo-deerflow-", dir=folder) as scratch:
                part = Path(scratch, "part")
                with part.open("wb") as file:
                    async for piece in self.pieces():
                        file.write(piece)
                # The SDK makes the name safe, and claims a free one with an empty file.
                [claimed] = save_attachments([Attachment(filename=self.name, content="")], folder)
                assert claimed.path
                os.replace(part, claimed.path)
        except OSError as error:
            raise SaveFailed(f"{quoted(self.name)} could not be saved in {folder}: {error.strerror}") from None
        return Path(folder, claimed.path.name)

    async def pieces(self) -> AsyncIterator[bytes]:
        """The content in order. Raises PartLost if the file changes meanwhile."""
        if self._data is not None or not self.size:
            yield self._data or b""
            return
        if self._fetch is None:
            raise NotFound(f"This copy of a result lacks the content of {quoted(self.name)}").then(
                "Get the result again, with job(handle).result()"
            )
        first, offset = None, 0
        while first is None or offset < first.size:
            piece = await self._fetch(self.name, offset)
            first, data, left = first or piece, piece.data or b"", piece.size - offset
            if (piece.size, piece.etag) != (first.size, first.etag):
                raise PartLost(f"The file {quoted(self.name)} changed while it was being fetched")
            if piece.offset != offset or not min(left, 1) <= len(data) <= left:
                raise PartLost(f"A piece of the file {quoted(self.name)} does not fit its place")
            offset += len(data)
            yield data
