"""Pieces of a job's files and text, whether it ended well or not."""

from collections import OrderedDict
from dataclasses import dataclass

from cosmo_deerflow.errors import BridgeError, Busy, NotFound, quoted
from cosmo_deerflow.jobs import lookup
from cosmo_deerflow.jobs.follower import WAY_BROKE
from cosmo_deerflow.jobs.scope import Scope
from cosmo_deerflow.jobs.watch import JobWatch
from cosmo_deerflow.model.events import ignore
from cosmo_deerflow.model.requests import Caller, FileRequest, JobRef, RequestContext
from cosmo_deerflow.model.results import FilePiece, JobIds, TextPiece
from cosmo_deerflow.runs import downloads
from cosmo_deerflow.runs import run as runs
from cosmo_deerflow.runs.run import Run
from cosmo_deerflow.runs.store import Conversation

REMEMBERED_DOWNLOADS = 32


@dataclass(frozen=True, slots=True)
class _Written:
    """What one run wrote."""

    conversation: Conversation
    ids: JobIds
    text: str
    paths: dict[str, str]


class JobFiles:
    """The `file` action. A download asks for hundreds of pieces, and only its first reads the run."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._recent: OrderedDict[tuple[Caller, JobRef, str | None], _Written] = OrderedDict()

    async def piece(self, request: FileRequest, context: RequestContext) -> TextPiece | FilePiece:
        key, name, offset = (context.caller, request.job, request.filename), request.filename, request.offset
        written = (self._recent.get(key) if offset else None) or await self._find(*key)
        self._recent[key] = written
        self._recent.move_to_end(key)
        if len(self._recent) > REMEMBERED_DOWNLOADS:
            self._recent.popitem(last=False)
        if name is None:
            downloads.check_offset(offset, len(written.text))
            text = written.text[offset : offset + context.text_chars]
            return TextPiece(written.ids, text, offset, len(written.text), tuple(written.paths))
        if name not in written.paths:
            raise NotFound(f"That run presented no file {quoted(name)}; it has: {', '.join(written.paths) or 'none'}")
        file = await downloads.download_piece(
            written.conversation, name, written.paths[name], offset, context.file_bytes
        )
        return FilePiece(written.ids, file)

    async def _find(self, caller: Caller, ref: JobRef, name: str | None) -> _Written:
        """A file is looked for in the handle's own run, in the job's latest, then in its earlier ones."""
        found = await lookup.find_job(self._scope, caller, ref)
        watch = JobWatch(self._scope, found, ignore)
        if name and found.run and not found.run.info.active and name in (own := await _read(watch, found.run)).paths:
            return own
        if (found.job and found.job.state == "queued") or (latest := await watch.locate()).info.active:
            raise Busy("The run is still going: its files come with its result")
        written = await _read(watch, latest)
        if name and name not in written.paths and found.job:
            for run in await runs.list_runs(found.conversation):
                if (
                    run.record.job == found.job.id
                    and run.id != latest.id
                    and name in (then := await _read(watch, run)).paths
                ):
                    return then
        return written


async def _read(watch: JobWatch, run: Run) -> _Written:
    reader = runs.follower(watch.conversation, run, ignore)
    try:
        outcome = await reader.collect()
    except BridgeError as error:
        if isinstance(error, WAY_BROKE):
            raise
        outcome = await reader.salvage()
    paths = downloads.named(list(dict.fromkeys([*run.record.files, *outcome.files])))
    return _Written(watch.conversation, watch.conversation.ids(watch.record, run.id), outcome.answer, paths)
