"""What tools have returned to a job: for its evidence, and so that a bus tool need not act twice."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from cosmo_deerflow.model import ids
from cosmo_deerflow.model.jobs import Job
from cosmo_deerflow.model.stored import Returned
from cosmo_deerflow.store.database import Database, Work, query
from cosmo_deerflow.store.rows import decode, encode

MAX_JOB_BYTES = 64 << 20
MAX_CONVERSATION_BYTES = 128 << 20  # that one check reads, of the latest jobs
CallState = Literal["done", "failed", "lost"]

_ADD = """INSERT INTO cosmo_results SELECT id, $2, {now}, $3, $4, $5, $6, $7, $8 FROM cosmo_jobs WHERE id = $1
    AND (SELECT coalesce(sum(size), 0) FROM cosmo_results WHERE job = $1) + CAST($7 AS BIGINT) <= CAST($9 AS BIGINT)
    ON CONFLICT DO NOTHING"""


@dataclass(frozen=True, slots=True)
class BusCall:
    """A call that the tools server made for a job. It is `lost` if DeerFlow no longer has its result."""

    id: str
    call: str  # the same for calls with the same tool and arguments
    state: CallState
    tool: str
    chars: int  # of its result


@dataclass(frozen=True, slots=True)
class ResultStore:
    """Past MAX_JOB_BYTES, and for a job that has been erased, nothing more is kept."""

    database: Database

    async def add(self, job: Job, returned: Sequence[Returned]) -> None:
        def add() -> Work[None]:
            for one, body in zip(returned, map(encode, returned), strict=True):
                name = _file_id(one.kind, one.path) if one.path else ids.digest(one.tool, one.args, one.text)
                yield _ADD, job.id, name, None, None, one.tool, len(one.text), len(body), body, MAX_JOB_BYTES

        await self.database.write(add())

    async def add_call(self, job: Job, call: Returned, state: CallState) -> None:
        row = ids.new_key(), _call_id(call.tool, call.args), state, call.tool, len(call.text)
        await self.database.write(query(_ADD, job.id, *row, len(body := encode(call)), body, MAX_JOB_BYTES))

    async def calls(self, job: Job) -> list[BusCall]:
        """In the order of their ends."""
        calls = "SELECT id, call, state, tool, chars FROM cosmo_results WHERE job = $1 AND call IS NOT NULL"
        return [BusCall(*row) for row in await self.database.read(query(f"{calls} ORDER BY time", job.id))]

    async def mark_lost(self, job: Job, lost: Sequence[BusCall]) -> None:
        mark = "UPDATE cosmo_results SET state = 'lost' WHERE job = $2 AND id IN {ids}"
        await self.database.write(query(mark, json.dumps([one.id for one in lost]), job.id))

    async def take_lost(self, job: Job, tool: str, args: str) -> str | None:
        """The result of such a call that was lost. Each is given once."""
        earliest = "SELECT id FROM cosmo_results WHERE job = $1 AND call = $2 AND state = 'lost' ORDER BY time LIMIT 1"
        take = f"UPDATE cosmo_results SET state = 'done' WHERE job = $1 AND state = 'lost' AND id = ({earliest})"
        rows = await self.database.write(query(f"{take} RETURNING body", job.id, _call_id(tool, args)))
        return decode(Returned, rows[0][0]).text if rows else None

    async def of_jobs(self, jobs: Sequence[Job]) -> list[Returned]:
        found, room = list[Returned](), MAX_CONVERSATION_BYTES
        for job in reversed(jobs):
            kept = "SELECT body FROM cosmo_results WHERE job = $1 AND coalesce(state, '') <> 'failed'"
            for (body,) in await self.database.scan(query(kept, job.id)) if room > 0 else ():
                found += [decode(Returned, body)] if (room := room - len(body)) >= 0 else []
        return found

    async def paths(self, jobs: Sequence[Job], paths: Sequence[str]) -> set[str]:
        """Those of these uploads whose text one of the jobs has."""
        kept = query(
            "SELECT id FROM cosmo_results WHERE job IN {ids} AND tool = ''", json.dumps([job.id for job in jobs])
        )
        names = {name for (name,) in await self.database.read(kept)}
        return {path for path in paths if _file_id("upload", path) in names}


def _file_id(kind: str, path: str) -> str:
    return ids.digest(kind, path)


def _call_id(tool: str, args: str) -> str:
    return ids.digest(tool, args)
