"""What a job's tools returned: kept as it runs, and checked against its model's quotes when it answers."""

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from cosmo_deerflow.errors import one_line
from cosmo_deerflow.evidence import checking, passages
from cosmo_deerflow.gateway.client import FileForbidden
from cosmo_deerflow.gateway.request import beside_a_cut_call
from cosmo_deerflow.gateway.stream.seen import Step, seen_urls
from cosmo_deerflow.gateway.wire import Message, Values
from cosmo_deerflow.jobs.reader import Verdict
from cosmo_deerflow.model.files import Upload
from cosmo_deerflow.model.jobs import Job
from cosmo_deerflow.model.stored import Returned, ToolUse
from cosmo_deerflow.model.tool_calls import PROSE_TOOLS, SANDBOX_TOOLS
from cosmo_deerflow.store.jobs import JobStore
from cosmo_deerflow.store.results import MAX_JOB_BYTES, ResultStore
from cosmo_deerflow.store.texts import TextStore
from cosmo_deerflow.threads.accounts import Accounts

MAX_FILE_BYTES = MAX_JOB_BYTES // 2
MAX_TOOL_ERRORS = 100


@dataclass
class ToolResults:
    """The model can write over any file of its thread, so a file counts only while it is known to be unchanged."""

    accounts: Accounts
    store: JobStore
    texts: TextStore

    def __post_init__(self) -> None:
        self._results = ResultStore(self.store.database)

    async def keep_uploads(self, job: Job, latest: Sequence[Upload]) -> None:
        """Those of the whole conversation, before the job's model can touch them."""
        jobs = await self.store.of_conversation(job.conversation, None)
        earlier = [upload for one in jobs for upload in await self.texts.uploads(one)]
        files = {(upload.converted or upload).virtual_path: upload for upload in (*latest, *earlier)}
        for path in files.keys() - await self._results.paths(jobs, list(files)):
            file = files[path].converted or files[path]
            data = await self._download(job, path, file.size) if file.size <= MAX_FILE_BYTES else b""
            if data and b"\0" not in data and hashlib.sha256(data).hexdigest() == file.sha256:
                text, names = data.decode("utf-8-sig", "replace"), (files[path].filename, file.filename)
                await self._results.add(job, [Returned("upload", text, path=path, names=names)])

    async def keep(self, job: Job, steps: Sequence[Step]) -> None:
        if returned := await self._returned(job, steps):
            await self._results.add(job, returned)

    async def judged(self, job: Job, verdict: Verdict, schema: str | None) -> Verdict:
        """With the statuses of its claims. What is not quoted is repaired, and then fails only if that is required."""
        if verdict.claims is None or not ((data := verdict.data) and schema):
            return verdict
        jobs = await self.store.of_conversation(job.conversation, None)
        returned = await self._results.of_jobs([one for one in jobs if abs(one.position) <= abs(job.position)])
        evidence = await asyncio.to_thread(checking.checked, data, verdict.claims, returned)
        if any(entry.status == "not_found" for entry in evidence):  # jobs without `evidence` keep nothing
            seen_urls(await self._messages(job), steps := list[Step]())
            if more := set(await self._returned(job, steps, {one.path for one in returned})).difference(returned):
                evidence = await asyncio.to_thread(checking.checked, data, verdict.claims, [*returned, *more])
        verdict = replace(verdict, evidence=evidence)
        if not (problem := checking.problem(evidence, data)):
            return verdict
        return verdict.refused(job, schema, f"The evidence does not hold: {one_line(problem, 500)}", problem)

    async def note_lost(self, job: Job, removed: Collection[str]) -> None:
        """Marks the bus calls that the model may make again: those of a step that was cut, and all whose results its
        thread lacks, or will once the messages `removed` are gone."""
        if calls := [one for one in await self._results.calls(job) if one.state == "done"]:
            messages = await self._messages(job)
            gone = {*removed, *(message.id for message in beside_a_cut_call(messages))}
            stored = (message for message in messages if message.id not in gone)
            kept = Counter((m.name, (passages.moved_to(m.text) or ("", len(m.text)))[1]) for m in stored)
            lost = []
            for call in calls:
                kept[call.tool, call.chars] -= 1
                lost += [call] if kept[call.tool, call.chars] < 0 else []
            await self._results.mark_lost(job, lost)

    async def errors(self, job: Job, uses: Iterable[ToolUse]) -> tuple[str, ...]:
        """The tools that failed, unless the same call went well later. Only the server sees subagents' bus calls."""
        if not (uses := list(uses)) and job.run.number <= 1:
            return ()
        ended = {use.id: use for use in (*await self.texts.calls(job), *uses) if use.is_error is not None}
        served = {(one.tool, one.call): one.state == "failed" for one in await self._results.calls(job)}
        seen = {(use.name, use.input): use.is_error for use in ended.values()}
        names = (one_line(tool, 64) for (tool, _), failed in (*seen.items(), *served.items()) if failed)
        return tuple(dict.fromkeys(names))[:MAX_TOOL_ERRORS]

    async def _returned(self, job: Job, steps: Sequence[Step], known: set[str] | None = None) -> list[Returned]:
        """With `known` paths, the steps are from the thread's state, which does not show what subagents wrote."""
        returned: list[Returned] = []
        last_task = max((at for at, (call, _) in enumerate(steps) if call.name == "task"), default=-1)
        for at, (call, text) in enumerate(steps):
            args = json.dumps(call.args, sort_keys=True)
            if text is None and passages.may_write_results(call.name, call.args):
                returned.append(Returned("write", tool=call.name, args=args))
            if text is None or call.name in PROSE_TOOLS | SANDBOX_TOOLS:
                continue
            returned.append(Returned("result", text, call.name, args))
            path, chars = passages.moved_to(text) or ("", 0)
            if path and (known is None or (path not in known and at > last_task)):
                whole = (await self._download(job, path, min(4 * chars, MAX_FILE_BYTES))).decode(errors="replace")
                returned += [Returned("result", whole, call.name, args, path)] if len(whole) == chars else []
        return returned

    async def _messages(self, job: Job) -> list[Message]:
        where = job.conversation
        return (await self.accounts.client(where.user).state(where.thread_id) or Values()).messages

    async def _download(self, job: Job, path: str, length: int) -> bytes:
        where = job.conversation
        try:
            piece = await self.accounts.client(where.user).download(where.thread_id, path, 0, length + 1)
        except FileForbidden:
            return b""
        return piece.data if piece else b""
