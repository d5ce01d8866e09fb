"""Makes the record of a turn that has ended: its text, its checked sources, and a copy of its files."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from cosmo_deerflow.errors import NotFound, quoted
from cosmo_deerflow.gateway.client import FileForbidden, Gateway
from cosmo_deerflow.gateway.wire import RunInfo, unix_time
from cosmo_deerflow.jobs.reader import TurnReader, Verdict
from cosmo_deerflow.jobs.results import ToolResults
from cosmo_deerflow.model.jobs import Failure, Job
from cosmo_deerflow.model.prose import Prose
from cosmo_deerflow.model.questions import unanswered_note
from cosmo_deerflow.model.stored import Output, PresentedFile
from cosmo_deerflow.store.conversations import ConversationStore
from cosmo_deerflow.store.texts import CHUNK_BYTES, TextStore
from cosmo_deerflow.threads import files, history, sources
from cosmo_deerflow.threads.accounts import Accounts

MAX_COPIED_BYTES = 256 << 20  # of one job
LONG_TEXT = 50_000
CHUNKS_AT_ONCE = 10
T = TypeVar("T")


def gone(name: str) -> NotFound:
    return NotFound(f"The file {quoted(name)} does not exist in DeerFlow")


def changed(name: str) -> NotFound:
    return NotFound(f"The file {quoted(name)} was changed in DeerFlow after the job presented it")


async def _on_thread_if_long(length: int, search: Callable[[], T]) -> T:
    """Other streams go on while a long text is searched. A short one is not worth a thread."""
    return await asyncio.to_thread(search) if length > LONG_TEXT else search()


@dataclass
class Recorder:
    """A job is recorded before it ends, so no later job of its conversation can write over its files first."""

    accounts: Accounts
    texts: TextStore
    conversations: ConversationStore
    results: ToolResults

    async def record(self, job: Job, reader: TurnReader, verdict: Verdict, ended: RunInfo | None = None) -> Output:
        """`ended` is for a run that is read some time after its end, when its files may have changed."""
        if not (outcome := verdict.outcome or await reader.salvage(job)):
            return Output()
        where, data = job.conversation, verdict.data
        gateway, paths = self.accounts.client(where.user), list(dict.fromkeys(job.run.files + outcome.files))
        presented = await self._copy_all(gateway, job, files.named(paths), ended) if paths else {}
        citing = [file for file, cites in presented.items() if cites]
        find = partial(sources.cited_in, outcome.answer, data, [await self._prose(file) for file in citing])
        cited = await _on_thread_if_long(len(outcome.answer) + sum(file.size for file in citing), find)
        seen = await self.note_seen(job, reader, wanted=bool(cited))
        checked = await sources.checked(gateway, where.thread_id, cited, seen)
        question, stored_data = None if verdict.error else outcome.question, data.text if data else None
        title, tools = outcome.title or await self.texts.title(job), tuple(reader.tools.values())
        unanswered = tuple(dict.fromkeys((*reader.unanswered, *outcome.unanswered)))
        text = outcome.answer + unanswered_note(unanswered)
        output = Output(text, question, stored_data, title, checked, tuple(presented), tools, unanswered, job.run.told)
        return replace(output, evidence=verdict.evidence, tool_errors=await self.results.errors(job, tools))

    async def note_seen(self, job: Job, reader: TurnReader, *, wanted: bool = False) -> set[str]:
        """Stores the URLs that only the stream has shown, and gives the marks of the whole conversation's."""
        fresh = {sources.mark(url) for url in reader.follower.seen} if reader.follower else set()
        return await self.conversations.seen(job.conversation, fresh) if fresh or wanted else set()

    async def _prose(self, file: PresentedFile) -> Prose:
        prose, length = Prose(), CHUNKS_AT_ONCE * CHUNK_BYTES
        for offset in range(0, file.size, length):
            await _on_thread_if_long(file.size, partial(prose.feed, await self.texts.read_copy(file, offset, length)))
        return prose

    async def _copy_all(
        self, gateway: Gateway, job: Job, paths: dict[str, str], ended: RunInfo | None
    ) -> dict[PresentedFile, bool]:
        """Each file, and whether it may cite a source."""
        earlier = [file for _, output in await self.texts.outputs(job) for file in output.files]
        room, presented = MAX_COPIED_BYTES - sum(file.size for file in earlier if file.copy), {}
        since = await history.written_since(gateway, job.conversation.thread_id, ended.run_id, job.run) if ended else ()
        for name, path in paths.items():
            file, cites = PresentedFile(name, path), False
            try:
                if path in since:
                    raise changed(name)
                file, cites = await self._copy(gateway, job, file, room, unix_time(ended.updated_at) if ended else 0)
                room -= file.size if file.copy else 0
            except (NotFound, FileForbidden) as error:
                file = replace(file, problem=Failure.of(error))
            presented[file] = cites
        return presented

    async def _copy(
        self, gateway: Gateway, job: Job, file: PresentedFile, room: int, ended: float
    ) -> tuple[PresentedFile, bool]:
        """A file that there is no `room` for stays in DeerFlow, with its size and ETag to know it by."""
        copy, offset, length = secrets.token_hex(12), 0, CHUNKS_AT_ONCE * CHUNK_BYTES
        fetch = partial(gateway.download, job.conversation.thread_id, file.path, length=length)
        piece, scan = await fetch(0), sources.AddressScan(file.name)
        while True:
            if not piece:
                raise gone(file.name)
            if (offset and (piece.size, piece.etag) != (file.size, file.etag)) or 0 < ended < piece.modified:
                raise changed(file.name)
            file = replace(file, size=piece.size, etag=piece.etag)
            if file.size > room:
                return file, False
            scanning = _on_thread_if_long(file.size, partial(scan.feed, piece.data))
            keeping = self.texts.add_chunks(job, copy, offset, piece.data), scanning
            if (offset := offset + length) >= file.size:
                await asyncio.gather(*keeping)
                return replace(file, copy=copy), scan.has_found
            piece, _, _ = await asyncio.gather(fetch(offset), *keeping)
