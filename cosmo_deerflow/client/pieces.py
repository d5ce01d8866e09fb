"""A job's text and files, read with the `file` action."""

import json
from dataclasses import replace
from typing import TypeVar

from cosmo_deerflow.client.follower import Follower
from cosmo_deerflow.client.transport import expect
from cosmo_deerflow.errors import PartLost
from cosmo_deerflow.model.files import File
from cosmo_deerflow.model.requests import FileRequest, JobRef, ResultRequest, TranscriptRequest
from cosmo_deerflow.model.results import Answer, FilePiece, TextPiece, Transcript
from cosmo_deerflow.synapse.outputs import read_result

P = TypeVar("P", TextPiece, Transcript)


async def file_piece(follower: Follower, handle: str, name: str, offset: int) -> File:
    return expect(FilePiece, await follower.send(FileRequest(JobRef(handle), name, offset))).file


async def whole(follower: Follower) -> Answer:
    """What a job has written, however it ended and however large it is. Its files come without their data."""
    text = await _joined(follower, FileRequest(await follower.ref()), TextPiece)
    rest = json.loads((await _joined(follower, FileRequest(JobRef(text.ids.handle), part="rest"), TextPiece)).text)
    return replace(expect(Answer, read_result(ResultRequest(JobRef(text.ids.handle)), rest)), text=text.text)


async def transcript(follower: Follower, request: TranscriptRequest) -> Transcript:
    return await _joined(follower, request, Transcript)


async def _joined(follower: Follower, request: FileRequest | TranscriptRequest, kind: type[P]) -> P:
    first = expect(kind, await follower.send(request))
    parts, offset = [first.text], len(first.text)
    while offset < first.size:
        piece = expect(kind, await follower.send(replace(request, offset=offset)))
        if piece.size != first.size or not piece.text:
            raise PartLost("The job's result changed while it was being fetched")
        parts.append(piece.text)
        offset += len(piece.text)
    return replace(first, text="".join(parts))
