"""A job's files, fetched in pieces where they are large, and saved whole or not at all."""

import asyncio
import hashlib
import os
import tempfile
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from pathlib import Path

from synadia_ai.agents import Attachment, save_attachments

from cosmo_deerflow.errors import BridgeError, NotFound, PartLost, quoted
from cosmo_deerflow.model.files import File

PIECES_AHEAD = 8
AHEAD_S = 1.0  # NATS drops a client that takes 10 s over what is waiting for it, and other replies wait behind that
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
        """Writes the file into `folder`, under a safe name that overwrites nothing, and returns its path.

        If an earlier save left the same content there under this name, it returns that file's path instead.
        """
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".cosmo-deerflow-", dir=folder) as scratch:
                part = _claim(self.name, scratch)
                part.unlink()  # the SDK's file is private, and a saved one gets the usual mode
                with part.open("wb") as file:
                    async with aclosing(self.pieces()) as pieces:
                        async for piece in pieces:
                            file.write(piece)
                return _copy_of(part, Path(folder)) or part.replace(_claim(self.name, folder))
        except OSError as error:
            raise SaveFailed(f"{quoted(self.name)} could not be saved in {folder}: {error.strerror}") from None

    async def pieces(self) -> AsyncGenerator[bytes]:
        """Yields the content in order. Raises PartLost if the file changes meanwhile."""
        if self._data is not None or not self.size:
            yield self._data or b""
            return
        if self._fetch is None:
            raise NotFound(f"This copy of a result lacks the content of {quoted(self.name)}").then(
                "Get the result again, with job(handle).result()"
            )
        async with aclosing(_fetched(self._fetch, self.name)) as fetched:
            async for data in fetched:
                yield data


async def _fetched(fetch: FetchPiece, name: str) -> AsyncGenerator[bytes]:
    """Asks ahead for as many pieces as have been coming in AHEAD_S, on the guess that each is as long as the last."""
    first, offset, ahead = None, 0, dict[int, asyncio.Future[File]]()
    began = time.monotonic()
    try:
        while first is None or offset < first.size:
            piece = await (ahead.pop(offset, None) or fetch(name, offset))
            first, data, left = first or piece, piece.data or b"", piece.size - offset
            if (piece.size, piece.etag) != (first.size, first.etag):
                raise PartLost(f"The file {quoted(name)} changed while it was being fetched")
            if piece.offset != offset or not min(left, 1) <= len(data) <= left:
                raise PartLost(f"A piece of the file {quoted(name)} does not fit its place")
            offset += len(data)
            length, took = len(data) or 1, max(time.monotonic() - began, 1e-6)
            wanted = min(max(int(offset / length * AHEAD_S / took), 1), PIECES_AHEAD)
            for start in range(offset, first.size, length)[:wanted]:
                if start not in ahead and len(ahead) < wanted:
                    ahead[start] = asyncio.ensure_future(fetch(name, start))
            yield data
    finally:
        for fetching in ahead.values():
            fetching.cancel()
        await asyncio.gather(*ahead.values(), return_exceptions=True)


def _claim(name: str, folder: str | os.PathLike[str]) -> Path:
    """Makes an empty file in `folder`. The SDK makes `name` safe, and numbers it if it is taken."""
    [claimed] = save_attachments([Attachment(filename=name, content="")], folder)
    assert claimed.path
    return Path(folder, claimed.path.name)


def _copy_of(file: Path, folder: Path) -> Path | None:
    """The regular file in `folder` with the content of `file` and its name, or that name as `_claim` numbers it."""
    path, number = folder / file.name, 1
    while os.path.lexists(path):
        with suppress(OSError):  # a file that cannot be read is no copy
            if path.is_file() and not path.is_symlink() and _is_same(file, path):
                return path
        number += 1
        path = folder / f"{file.stem} ({number}){file.suffix}"
    return None


def _is_same(one: Path, other: Path) -> bool:
    if one.stat().st_size != other.stat().st_size:
        return False
    with one.open("rb") as first, other.open("rb") as second:
        return hashlib.file_digest(first, "sha256").digest() == hashlib.file_digest(second, "sha256").digest()
