"""A prompt's files, put into its thread."""

import io
import tempfile
from contextlib import ExitStack
from typing import IO

from cosmo_deerflow.bus.objects import Bucket
from cosmo_deerflow.errors import BadInput
from cosmo_deerflow.gateway.names import upload_names
from cosmo_deerflow.gateway.wire import Upload
from cosmo_deerflow.model.requests import RunRequest
from cosmo_deerflow.runs.store import Age, Conversation


def check_objects(request: RunRequest, bucket: Bucket | None) -> None:
    if request.objects and bucket is None:
        raise BadInput(
            "This host takes no objects, only attachments within its max_payload: "
            "for larger files its operator must set object_store"
        )


async def upload(conversation: Conversation, request: RunRequest, bucket: Bucket | None) -> list[Upload]:
    """An upload overwrites an earlier one of its name, so the conversation must be claimed, or unused."""
    files: list[tuple[str, IO[bytes]]] = [(file.filename, io.BytesIO(file.data)) for file in request.attachments]
    with ExitStack() as stack:
        for stored in request.objects:
            assert bucket
            file = stack.enter_context(tempfile.TemporaryFile())
            await bucket.fetch(stored.object, file)
            file.flush()  # httpx takes the size from the disk
            files.append((stored.filename, file))
        gateway, thread_id = conversation.gateway, conversation.thread_id
        taken = await gateway.upload_names(thread_id) if conversation.age is Age.USED else []
        names = upload_names((name for name, _ in files), taken)
        return await gateway.upload(thread_id, {name: file for name, (_, file) in zip(names, files, strict=True)})


async def discard_objects(request: RunRequest, bucket: Bucket | None) -> None:
    """Called once the job exists. Until then a caller can try again without uploading again."""
    for name in {stored.object for stored in request.objects}:
        assert bucket
        await bucket.delete(name)
