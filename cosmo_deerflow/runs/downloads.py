"""A run's presented files and its text, whole or in pieces."""

import posixpath
from collections.abc import Sequence

from cosmo_deerflow.errors import BadInput, NotFound, quoted
from cosmo_deerflow.model.files import File, distinct_names
from cosmo_deerflow.model.requests import RequestContext
from cosmo_deerflow.runs.store import Conversation

MAX_INLINE_BYTES = 4 << 20  # all of one reply's files
MAX_PIECE_BYTES = 1 << 20


def named(paths: Sequence[str]) -> dict[str, str]:
    """The presented files by the names that callers see, the same however they were learnt of."""
    ordered = sorted(paths)
    names = dict(zip(ordered, distinct_names(map(posixpath.basename, ordered)), strict=True))
    return {names[path]: path for path in paths}


async def download(
    conversation: Conversation, paths: Sequence[str], context: RequestContext
) -> tuple[tuple[File, ...], tuple[str, ...]]:
    """The files, with the data of as many as fit a reply, and the names of those that do not exist."""
    files, missing, room = [], [], min(context.reply_bytes, MAX_INLINE_BYTES)
    for name, path in named(paths).items():
        limit = min(room, context.file_bytes)
        piece = await conversation.gateway.download(conversation.thread_id, path, 0, max(limit, 1))
        if piece is None:
            missing.append(name)
        elif piece.size <= limit:
            files.append(File(name, piece.size, piece.data))
            room -= piece.size
        else:
            files.append(File(name, piece.size))
    return tuple(files), tuple(missing)


async def download_piece(conversation: Conversation, name: str, path: str, offset: int, most: int) -> File:
    """Part of a file, as it is now."""
    piece = await conversation.gateway.download(conversation.thread_id, path, offset, min(most, MAX_PIECE_BYTES))
    if piece is None:
        raise NotFound(f"The file {quoted(name)} no longer exists in DeerFlow")
    check_offset(offset, piece.size)
    return File(name, piece.size, piece.data, offset, piece.etag)


def check_offset(offset: int, size: int) -> None:
    if offset > size:
        raise BadInput(f"The offset {offset} is past the end, at {size}")
