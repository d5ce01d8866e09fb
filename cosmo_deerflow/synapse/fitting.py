"""Makes a result fit its Synapse. Whatever is left out, the action `file` gives in pieces."""

import json
from dataclasses import replace

from cosmo_deerflow.errors import TooLarge
from cosmo_deerflow.model.json_object import Json
from cosmo_deerflow.model.requests import check_offset
from cosmo_deerflow.model.results import Answer, FilePiece, JobStatus, Result, TextPiece, Transcript
from cosmo_deerflow.synapse.outputs import write_result
from cosmo_deerflow.synapse.sizes import SizeLimit


def fitted(result: Result, size: SizeLimit) -> Json:
    """`result` as a reply within `size`. Raises TooLarge for an answer whose text or data does not fit."""
    if isinstance(result, FilePiece):  # it was cut to fit
        return write_result(result)
    if isinstance(result, TextPiece | Transcript):
        return _fitted_text(result, size)
    while size.room(reply := write_result(result)) < 0:
        if isinstance(result, JobStatus) and (calls := result.tool_calls):
            dropped = (len(calls) + 1) // 2
            result = replace(result, tool_calls=calls[dropped:], omitted_calls=result.omitted_calls + dropped)
        elif isinstance(result, Answer):
            result = _smaller(result, size)
        else:
            break
    return reply


def _fitted_text(piece: TextPiece | Transcript, size: SizeLimit) -> Json:
    """As much of the piece's start as fits."""
    most, least = max(size.room(""), 1), max(size.text_chars - 500, 1)  # characters
    piece = replace(piece, text=piece.text[:most])
    while (room := size.room(reply := write_result(piece))) < 0:
        if (chars := len(piece.text)) > least:
            piece = replace(piece, text=piece.text[: max(int(0.95 * chars * most / (most - room)), least)])
        elif isinstance(piece, TextPiece) and piece.files:
            piece = replace(piece, files=())
        else:
            break
    return reply


def _smaller(answer: Answer, size: SizeLimit) -> Answer:
    if whole := [file for file in answer.files if file.data]:
        return replace(answer, files=tuple(replace(it, data=None) if it is whole[-1] else it for it in answer.files))
    if answer.sources:  # unseen sources are dropped last, so that a caller who checks for any still finds one
        kept = sorted(answer.sources, key=lambda source: source.seen)[: len(answer.sources) // 2]
        if kept or all(source.seen for source in answer.sources):
            omitted = answer.omitted_sources + len(answer.sources) - len(kept)
            return replace(answer, sources=tuple(kept), omitted_sources=omitted)
    if answer.question and answer.text:
        return replace(answer, text="")
    ids, cause = answer.ids, f"The answer is larger than this Synapse carries ({size.limit} bytes)"
    raise TooLarge(cause, handle=ids.handle, conversation=ids.conversation, usage=answer.total_usage).then(
        f'Read its text, and with part "rest" all else, in pieces: action "file", no filename, and handle {ids.handle}'
    )


def piece_of_rest(rest: Answer, offset: int) -> TextPiece:
    text = json.dumps(write_result(rest), separators=(",", ":"))
    check_offset(offset, len(text))
    return TextPiece(rest.ids, text[offset:], offset, len(text), ())
