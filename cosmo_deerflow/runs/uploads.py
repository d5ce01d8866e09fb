"""A prompt's files, put into its thread."""

import io
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import IO

from cosmo_deerflow.bus.objects import Bucket
from cosmo_deerflow.errors import BadInput
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.gateway.wire import Upload
from cosmo_deerflow.model import files as attachments
from cosmo_deerflow.runs.conversations import Place
from cosmo_deerflow.runs.request import Request

FILES_PER_REQUEST = 10  # DeerFlow's default limit


class Uploads:
    """Made before the prompt waits or a thread exists, so that a bad file is refused at once."""

    def __init__(self, request: Request, bucket: Bucket | None) -> None:
        if request.objects and bucket is None:
            raise BadInput(
                "This host takes no objects, only attachments within its max_payload: "
                "for larger files its operator must set object_store"
            )
        self._inline = [(a.filename, attachments.decoded(a.filename, a.content)) for a in request.attachments]
        self._objects = request.objects
        self._bucket = bucket

    async def send(self, gateway: Gateway, place: Place) -> list[Upload]:
        if not (self._inline or self._objects):
            return []
        stored: list[Upload] = []
        async with self._opened() as files:
            # An upload overwrites an earlier one of its name.
            taken = [] if place.unused else await gateway.upload_names(place.thread_id)
            names = attachments.distinct_names((name for name, _ in files), taken)
            named = [(name, file) for name, (_, file) in zip(names, files, strict=True)]
            for at in range(0, len(named), FILES_PER_REQUEST):
                stored += await gateway.upload(place.thread_id, dict(named[at : at + FILES_PER_REQUEST]))
        return stored

    async def discard(self) -> None:
        """Called once the run exists. Until then a caller can retry without uploading again."""
        self._inline = []
        if self._bucket:
            for key in {stored.object for stored in self._objects}:
                await self._bucket.delete(key)

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[list[tuple[str, IO[bytes]]]]:
        files: list[tuple[str, IO[bytes]]] = [(name, io.BytesIO(data)) for name, data in self._inline]
        with ExitStack() as stack:
            for stored in self._objects:
                assert self._bucket
                file = stack.enter_context(tempfile.TemporaryFile())
                await self._bucket.fetch(stored.object, file)
                file.flush()  # httpx takes the size from the disk
                files.append((stored.filename, file))
            yield files
