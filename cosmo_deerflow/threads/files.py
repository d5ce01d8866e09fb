"""A prompt's files, put into its thread, and the names of those that a run presents."""

import asyncio
import hashlib
import io
import posixpath
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from typing import IO, cast

from cosmo_deerflow.bus.objects import Bucket
from cosmo_deerflow.errors import BadInput
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.gateway.names import upload_names
from cosmo_deerflow.model.files import Upload, distinct_names
from cosmo_deerflow.model.requests import RunRequest


def named(paths: Sequence[str]) -> dict[str, str]:
    """The presented files by the names that callers see, the same however they were learnt of."""
    ordered = sorted(paths)
    names = dict(zip(ordered, distinct_names(map(posixpath.basename, ordered)), strict=True))
    return {names[path]: path for path in paths}


def check_objects(request: RunRequest, bucket: Bucket | None) -> None:
    if request.objects and bucket is None:
        raise BadInput(
            "This host takes no objects, only attachments within its max_payload: "
            "for larger files its operator must set object_store"
        )


async def upload(
    gateway: Gateway, thread_id: str, request: RunRequest, bucket: Bucket | None, confirm: Callable[[], Awaitable[None]]
) -> list[Upload]:
    """An upload overwrites an earlier one of its name, so `confirm` raises unless the conversation is still ours."""
    files: list[tuple[str, IO[bytes]]] = [(file.filename, io.BytesIO(file.data)) for file in request.attachments]
    with ExitStack() as stack:
        for stored in request.objects:
            assert bucket
            file = stack.enter_context(tempfile.TemporaryFile())
            await bucket.fetch(stored.object, file)
            file.flush()  # httpx takes the size from the disk
            files.append((stored.filename, file))
        names = upload_names((name for name, _ in files), await gateway.upload_names(thread_id))
        await confirm()
        uploads = await gateway.upload(thread_id, {name: file for name, (_, file) in zip(names, files, strict=True)})
        for one, (_, sent) in zip(uploads, files, strict=True):
            if text := one.converted:
                piece = await gateway.download(thread_id, text.virtual_path, 0, text.size or 1)
                sent = io.BytesIO(piece.data if piece else b"")
            (text or one).sha256 = await asyncio.to_thread(_sha256, sent)
        return uploads


def _sha256(file: IO[bytes]) -> str:
    file.seek(0)
    return hashlib.file_digest(cast(io.BytesIO, file), "sha256").hexdigest()


async def discard_objects(request: RunRequest, bucket: Bucket | None) -> None:
    """Called once the job exists. Until then a caller can try again without uploading again."""
    for name in {stored.object for stored in request.objects}:
        assert bucket
        await bucket.delete(name)
