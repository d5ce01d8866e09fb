"""What runs were sent and what they left: prompts, outputs, the bytes of files, and the ways to questions."""

from collections.abc import Collection, Iterable
from functools import cached_property

from cosmo_deerflow.model.files import Upload
from cosmo_deerflow.model.ids import unknown_handle
from cosmo_deerflow.model.jobs import Job
from cosmo_deerflow.model.stored import Ask, Output, PresentedFile, Prompt, ToolUse
from cosmo_deerflow.store.database import Work, query
from cosmo_deerflow.store.rows import SERVED, Rows, decode, encode, words_of

CHUNK_BYTES = 750 << 10  # as base64 it fits a NATS message of the default size, so a piece is read from one row
REMEMBERED_REASKS = 32  # of one job
REMEMBERED_FILE_LISTS = 64

FileLists = list[tuple[str | None, dict[str, PresentedFile]]]


class TextStore(Rows):
    """The texts of jobs that a JobStore has given."""

    async def prompt(self, job: Job) -> Prompt:
        """The latest. A resumption has none of its own, and keeps the schema of this one."""
        latest = "SELECT prompt FROM cosmo_runs WHERE job = $1 AND prompt IS NOT NULL ORDER BY number DESC LIMIT 1"
        rows = await self.database.read(query(latest, job.id))
        return decode(Prompt, rows[0][0]) if rows else Prompt()

    async def output(self, job: Job) -> Output:
        """That of the job as it was read. One that was stopped while it asked, or waited, has that of its last run."""
        if not (turns := await self.outputs(job, limit=1)) and not job.error:
            raise unknown_handle()  # it has been erased since
        return turns[0][1] if turns else Output()

    async def outputs(self, job: Job, limit: int = 1 << 30) -> list[tuple[str | None, Output]]:
        """That of each turn, with its run's id, the latest first."""
        turns = "SELECT id, output FROM cosmo_runs WHERE job = $1 AND number <= $2 AND output IS NOT NULL"
        rows = await self.database.read(query(f"{turns} ORDER BY number DESC LIMIT $3", job.id, job.run.number, limit))
        return [(run_id, decode(Output, body)) for run_id, body in rows]

    async def files(self, job: Job) -> FileLists:
        """Those of each of its `outputs`, by name. Every piece of a file needs them, and an output can be megabytes."""
        lists = self._file_lists
        if (found := lists.pop(as_read := (job.id, job.version, job.updated), None)) is None:
            found = [(run_id, {file.name: file for file in output.files}) for run_id, output in await self.outputs(job)]
        lists[as_read] = found
        if len(lists) > REMEMBERED_FILE_LISTS:
            del lists[next(iter(lists))]
        return found

    @cached_property
    def _file_lists(self) -> dict[tuple[str, int, float], FileLists]:
        return {}

    async def runs(self, job: Job) -> list[tuple[str | None, Prompt | None, Output | None]]:
        """The id, the prompt and the output of each run, as far as it has them, the oldest first."""
        runs = query("SELECT id, prompt, output FROM cosmo_runs WHERE job = $1 ORDER BY number", job.id)
        return [
            (run_id, prompt and decode(Prompt, prompt), output and decode(Output, output))
            for run_id, prompt, output in await self.database.read(runs)
        ]

    async def uploads(self, job: Job) -> list[Upload]:
        prompts = query("SELECT prompt FROM cosmo_runs WHERE job = $1 AND prompt IS NOT NULL", job.id)
        return [upload for (body,) in await self.database.read(prompts) for upload in decode(Prompt, body).uploads]

    async def calls(self, job: Job) -> list[ToolUse]:
        """Those that were noted as the job ran, in their order."""
        rows = await self.database.read(query("SELECT body FROM cosmo_calls WHERE job = $1 ORDER BY time", job.id))
        return [decode(ToolUse, body) for (body,) in rows]

    async def title(self, job: Job) -> str | None:
        """That of its conversation."""
        title = f"SELECT title FROM cosmo_conversations WHERE {SERVED} AND thread_id = $4"
        rows = await self.look_up(title, job.conversation.thread_id)
        return decode(str, rows[0][0]) if rows and rows[0][0] else None

    async def add_runs(self, job_id: str, runs: Iterable[tuple[int, str, Prompt | None, Output | None]]) -> None:
        """The earlier runs of a job that is imported: their numbers, ids, prompts and outputs."""

        def add() -> Work[None]:
            for number, run_id, prompt, output in runs:
                insert = "INSERT INTO cosmo_runs VALUES ($1, $2, $3, $4, NULL, $5, $6) ON CONFLICT DO NOTHING"
                yield (
                    insert,
                    job_id,
                    number,
                    run_id,
                    words_of(prompt),
                    prompt and encode(prompt),
                    output and encode(output),
                )

        await self.database.write(add())

    async def add_chunks(self, job: Job, copy: str, start: int, data: bytes) -> None:
        """Nothing is stored for a conversation that has been erased."""

        def add() -> Work[None]:
            insert = f"INSERT INTO cosmo_chunks SELECT $5, $6, $7, $8 FROM cosmo_conversations WHERE {SERVED}"
            where, view = (*self.served, job.conversation.thread_id), memoryview(data)
            for at in range(0, len(data), CHUNK_BYTES):
                yield f"{insert} AND thread_id = $4", *where, copy, start + at, job.id, view[at : at + CHUNK_BYTES]

        await self.database.write(add())

    async def read_copy(self, file: PresentedFile, offset: int, length: int) -> bytes:
        first = "SELECT max(start) FROM cosmo_chunks WHERE copy = $1 AND start <= $2"
        chunks = f"SELECT start, data FROM cosmo_chunks WHERE copy = $1 AND start >= ({first}) AND start < $3"
        rows = await self.database.read(query(f"{chunks} ORDER BY start", file.copy, offset, offset + length))
        data = b"".join(chunk[max(offset - start, 0) : offset + length - start] for start, chunk in rows)
        if len(data) != min(length, file.size - offset):
            raise unknown_handle()  # it has been erased since
        return data

    async def add_ask(self, ask_id: str, ask: Ask, *, again: bool) -> None:
        """Asking a question `again` takes no more room, however often."""

        def add() -> Work[None]:
            insert = "INSERT INTO cosmo_asks VALUES ($1, $2, $3, $4) ON CONFLICT (id, job) DO UPDATE SET body = $4"
            yield insert, ask_id, ask.job, self.now() if again else None, encode(ask)
            kept = "SELECT id FROM cosmo_asks WHERE job = $1 AND again IS NOT NULL ORDER BY again DESC LIMIT $2"
            trim = f"DELETE FROM cosmo_asks WHERE job = $1 AND again IS NOT NULL AND id NOT IN ({kept})"
            yield trim, ask.job, REMEMBERED_REASKS

        await self.database.write(add())

    async def asks(self, ask_id: str) -> Collection[Ask]:
        rows = await self.database.read(query("SELECT body FROM cosmo_asks WHERE id = $1", ask_id))
        return [decode(Ask, body) for (body,) in rows]
