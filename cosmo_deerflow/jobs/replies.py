"""What a job's caller is told, from its record: its answer or question, its files, or its error and the way on."""

from contextlib import suppress
from dataclasses import dataclass, replace

from cosmo_deerflow.errors import (
    WAY_BROKE,
    BadInput,
    BadOutput,
    BridgeError,
    BudgetExceeded,
    Busy,
    Incomplete,
    NotFound,
    Overloaded,
    quoted,
)
from cosmo_deerflow.jobs.recorder import changed, gone
from cosmo_deerflow.model.events import FileSoFar, Text
from cosmo_deerflow.model.files import File
from cosmo_deerflow.model.jobs import Job
from cosmo_deerflow.model.requests import FileRequest, RequestContext, check_offset
from cosmo_deerflow.model.results import Answer, Data, FilePiece, TextPiece
from cosmo_deerflow.model.stored import Output, PresentedFile
from cosmo_deerflow.store.texts import CHUNK_BYTES, TextStore
from cosmo_deerflow.threads.accounts import Accounts

MAX_INLINE_BYTES = 4 << 20  # all of one reply's files
MAX_QUOTED_KEY_CHARS = 64


def _check_recorded(job: Job, has_output: bool) -> None:
    if job.is_under_way:
        raise Busy("The run is still going: its files come with its result")
    if job.error and not has_output:
        raise job.error.error()


@dataclass
class Replies:
    """It asks DeerFlow only for a file that was too large to copy."""

    accounts: Accounts
    texts: TextStore

    async def answer(self, job: Job, output: Output, context: RequestContext) -> Answer:
        problems = [(file.name, file.problem.error()) for file in output.files if file.problem]
        for _, error in problems:
            if not isinstance(error, NotFound):
                raise error
        data = None if output.data is None else Data.of(output.data)
        files = await self._inline(output, context)
        facts = output.title, job.usage, job.total_usage, files, tuple(name for name, _ in problems), output.sources
        return Answer(
            job.ids,
            output.text,
            output.question,
            data,
            *facts,
            output.unanswered,
            job.error is not None,
            job.run.stop_reason,
            output.evidence,
            output.tool_errors,
        )

    async def _inline(self, output: Output, context: RequestContext) -> tuple[File, ...]:
        """The files, with the data of as many as fit a reply."""
        files, room = [], min(context.reply_bytes, MAX_INLINE_BYTES)
        for file in (file for file in output.files if not file.problem):
            data = None
            if file.copy and file.size <= min(room, context.file_bytes):
                data, room = await self.texts.read_copy(file, 0, file.size), room - file.size
            files.append(File(file.name, file.size, data))
        return tuple(files)

    async def piece(
        self, job: Job, run_id: str | None, request: FileRequest, context: RequestContext
    ) -> TextPiece | FilePiece | Answer:
        """For the part `rest` it gives the answer without its text and its files' data, however the job ended."""
        if request.filename is not None:
            file = await self._presented(job, run_id, request.filename)
            data = await self._read(job, file, request.offset, min(context.file_bytes, CHUNK_BYTES))
            return FilePiece(job.ids, File(file.name, file.size, data, request.offset, file.etag))
        turns = await self.texts.outputs(job, limit=1)
        _check_recorded(job, bool(turns))
        output = turns[0][1] if turns else Output()
        if request.part:
            return await self.answer(job, replace(output, text=""), replace(context, reply_bytes=0))
        check_offset(offset := request.offset, len(output.text))
        names = tuple(file.name for file in output.files)
        return TextPiece(job.ids, output.text[offset:], offset, len(output.text), names)

    async def _presented(self, job: Job, run_id: str | None, name: str) -> PresentedFile:
        """It is looked for in the turn of `run_id`, which its handle names, and then from the latest turn back."""
        turns = await self.texts.files(job)
        for turn, files in turns:
            if turn == run_id and name in files:
                return files[name]
        _check_recorded(job, bool(turns))
        for _, files in turns:
            if name in files:
                return files[name]
        names = ", ".join(turns[0][1]) if turns else ""
        raise NotFound(f"That run presented no file {quoted(name)}; it has: {names or 'none'}")

    async def _read(self, job: Job, file: PresentedFile, offset: int, length: int) -> bytes:
        if file.problem:
            raise file.problem.error()
        check_offset(offset, file.size)
        if file.copy:
            return await self.texts.read_copy(file, offset, length)
        where = job.conversation
        if not (piece := await self.accounts.client(where.user).download(where.thread_id, file.path, offset, length)):
            raise gone(file.name)
        if (piece.size, piece.etag) != (file.size, file.etag) or (job.successor and not file.etag):
            raise changed(file.name)
        return piece.data

    async def explain(
        self, job: Job, output: Output | None, error: BridgeError, context: RequestContext, was_streamed: bool = False
    ) -> None:
        """Adds the job's names and cost to its error, and sends what it wrote to a caller who cannot fetch it."""
        ids = job.ids
        error.handle, error.conversation, error.usage = ids.handle, ids.conversation, job.total_usage
        if isinstance(error, BadInput | NotFound):
            return
        if isinstance(error, WAY_BROKE | Overloaded) and not (job.error and output):
            error.then(f'The run may go on in DeerFlow. Get its answer with /result {ids.handle} (action "result")')
            return
        if output and job.run_id and isinstance(error, Incomplete | BadOutput | BudgetExceeded):
            if context.pushes_partial:
                with suppress(BridgeError):
                    text = [Text(output.text)] if output.text and not was_streamed else []
                    await context.emit([*text, *map(FileSoFar, await self._inline(output, context))])
            else:
                error.then(f'The action "file" with the handle {ids.handle} gives its text and files so far')
        is_plain = len(ids.conversation) <= MAX_QUOTED_KEY_CHARS and ids.conversation.isprintable()
        name = ids.conversation if is_plain else "KEY"
        ways = [f"continue its conversation: /continue {name} PROMPT"] if job.run_id else []
        if job.key and job.may_retry(1 << 62):
            ways.insert(0, "send its key again" + ("" if job.may_retry(None) else " with a larger token_budget"))
        if isinstance(error, BudgetExceeded) and job.run_id and not job.run.wrap_up:
            error.then(f"For a report of what it has found, send /continue {name} Write up what you have")
            error.then("With wrap_up (/wrap-up), a job writes one before its budget is spent")
        hints = [f"to go on, {', or '.join(ways)}"] * bool(ways) + ["to start afresh, use a new key"] * bool(job.key)
        error.then((hint := "; ".join(hints))[:1].upper() + hint[1:])
