"""A job's text and files, read with the `file` action."""

import json
from dataclasses import replace

from cosmo_deerflow.client.follower import Follower
from cosmo_deerflow.client.transport import expect
from cosmo_deerflow.errors import PartLost
from cosmo_deerflow.model.files import File
from cosmo_deerflow.model.requests import FileRequest, JobRef, ResultRequest
from cosmo_deerflow.model.results import Answer, FilePiece, TextPiece
from cosmo_deerflow.synapse.outputs import read_result


async def file_piece(follower: Follower, handle: str, name: str, offset: int) -> File:
    return expect(FilePiece, await follower.send(FileRequest(JobRef(handle), name, offset))).file


async def whole(follower: Follower) -> Answer:
    """What a job has written, however it ended and however large it is. Its files come without their data."""
    text = await _joined(follower, FileRequest(await follower.ref()))
    rest = json.loads((await _joined(follower, FileRequest(JobRef(text.ids.handle), part="rest"))).text)
    return replace(expect(Answer, read_result(ResultRequest(JobRef(text.ids.handle)), rest)), text=text.text)


async def _joined(follower: Follower, request: FileRequest) -> TextPiece:
    first = expect(TextPiece, await follower.send(request))
    parts, offset = [first.text], len(first.text)
    while offset < first.size:
        piece = expect(TextPiece, await follower.send(replace(request, offset=offset)))
        if piece.size != first.size or not piece.text:
            raise PartLost("The job's result changed while it was being fetched")
        parts.append(piece.text)
        offset += len(piece.text)
    return replace(first, text="".join(parts))
