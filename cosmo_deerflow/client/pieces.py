"""A job's text and files, read with the `file` action."""

from dataclasses import replace

from cosmo_deerflow.client.follower import Follower
from cosmo_deerflow.client.transport import expect
from cosmo_deerflow.errors import NotFound, PartLost, TooLarge
from cosmo_deerflow.model.files import File
from cosmo_deerflow.model.requests import FileRequest, JobRef, ResultRequest, Schema
from cosmo_deerflow.model.results import Answer, Data, FilePiece, TextPiece
from cosmo_deerflow.synapse.outputs import read_result


async def file_piece(follower: Follower, handle: str, name: str, offset: int) -> File:
    return expect(FilePiece, await follower.send(FileRequest(JobRef(handle), name, offset))).file


async def so_far(follower: Follower) -> Answer:
    """What a job has written, however it ended. Of each file it holds the first piece."""
    text, files, missing = await _whole_text(follower), [], []
    for name in text.files:
        try:
            files.append(await file_piece(follower, text.ids.handle, name, 0))
        except NotFound:
            missing.append(name)
    return Answer(text.ids, text.text, files=tuple(files), missing_files=tuple(missing))


async def whole_answer(follower: Follower, error: TooLarge, schema: Schema | None) -> Answer:
    """The answer that was larger than a signal. Raises `error` if that cannot be had."""
    if error.rest is None:
        raise error
    rest = expect(Answer, read_result(ResultRequest(await follower.ref()), error.rest))
    answer = replace(rest, text=(await _whole_text(follower)).text)
    if not error.rest.get("data_in_text"):
        return answer
    from cosmo_deerflow.schemas import read_data  # late: few callers ever need jsonschema

    if schema is None or not isinstance(data := await read_data(schema, answer.text), Data):
        raise error.then("Give the job its `output`, and the data is read from the text")
    return replace(answer, data=data)


async def _whole_text(follower: Follower) -> TextPiece:
    ref = await follower.ref()
    first = expect(TextPiece, await follower.send(FileRequest(ref)))
    parts, offset = [first.text], len(first.text)
    while offset < first.size:
        piece = expect(TextPiece, await follower.send(FileRequest(ref, offset=offset)))
        if piece.size != first.size or not piece.text:
            raise PartLost("The job's text changed while it was being fetched")
        parts.append(piece.text)
        offset += len(piece.text)
    return replace(first, text="".join(parts))
