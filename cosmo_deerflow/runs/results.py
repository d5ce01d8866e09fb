"""A finished run as the Neuron's output, with as much of its files as fits the Synapse."""

import posixpath
from dataclasses import asdict, dataclass
from typing import Any

from cosmo_deerflow.errors import BadInput, NotFound, TooLarge, quoted
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.model import files as attachments
from cosmo_deerflow.model.results import Outcome
from cosmo_deerflow.runs.conversations import Place
from cosmo_deerflow.synapse.context import TaskContext

MAX_INLINE_BYTES = 4 << 20  # all of one reply's files
MAX_PIECE_BYTES = 1 << 20
_ENTRY_BYTES = 64  # an artifact's keys, its size and base64's padding


def identity(place: Place, run_id: str) -> dict[str, Any]:
    return {
        "conversation": place.record.conversation,
        "handle": place.handle(run_id),
        "thread_id": place.thread_id,
        "run_id": run_id,
    }


def _file_room(job: TaskContext, output: dict[str, Any], cap: int) -> int:
    return min(job.size.room(output) * 3 // 4, (job.caller and job.caller.max_file_bytes) or cap, cap)


@dataclass(frozen=True, slots=True)
class Finished:
    place: Place
    run_id: str
    outcome: Outcome

    def paths(self) -> dict[str, str]:
        """The presented files by the names that callers see, the same however they were learnt of."""
        ordered = sorted(self.outcome.files)
        names = dict(zip(ordered, attachments.distinct_names(map(posixpath.basename, ordered)), strict=True))
        return {names[path]: path for path in self.outcome.files}

    def meta(self) -> dict[str, Any]:
        return identity(self.place, self.run_id) | {
            "title": self.outcome.title,
            "usage": asdict(self.outcome.usage),
            "total_usage": asdict(self.outcome.total_usage),
        }

    async def add_files(self, gateway: Gateway, job: TaskContext, reply: dict[str, Any], meta: dict[str, Any]) -> None:
        """Puts `artifacts` into `meta`, which lies in `reply`."""
        paths = self.paths()
        meta["artifacts"] = artifacts = []
        if not paths:
            return
        room = min(job.size.room([reply, list(paths)]) - _ENTRY_BYTES * len(paths), MAX_INLINE_BYTES * 4 // 3)
        for name, path in paths.items():
            limit = max(min(room * 3 // 4, _file_room(job, {}, MAX_INLINE_BYTES)), 0)
            piece = await gateway.download(self.place.thread_id, path, 0, max(limit, 1))
            if piece is None:
                meta.setdefault("missing_files", []).append(name)
            elif piece.size <= limit:
                artifacts.append({"filename": name, "size": piece.size, "content": attachments.encoded(piece.data)})
                room -= piece.size * 4 // 3
            else:
                artifacts.append({"filename": name, "size": piece.size})

    async def output(self, gateway: Gateway, job: TaskContext, response: str) -> dict[str, Any]:
        output: dict[str, Any] = {"response": response, "meta": self.meta()}
        await self.add_files(gateway, job, output, output["meta"])
        if job.size.room(output) < 0:
            raise TooLarge(f"The answer is larger than this Synapse carries ({job.size.limit} bytes)").then(
                f'Read it in pieces with action "file", no filename, and handle {output["meta"]["handle"]}'
            )
        return output

    async def piece(self, gateway: Gateway, job: TaskContext, filename: str | None, offset: int) -> dict[str, Any]:
        """Part of a presented file, as it is now. With no `filename`, part of the answer, by characters."""
        meta = identity(self.place, self.run_id)
        paths = self.paths()
        if filename is None:
            answer = self.outcome.answer
            _check_offset(offset, len(answer))
            meta |= {"size": len(answer), "offset": offset, "files": list(paths)}
            return {"response": answer[offset : offset + max(job.size.text_chars - 500, 1)], "meta": meta}
        if filename not in paths:
            raise NotFound(f"That run presented no file {quoted(filename)}; it has: {', '.join(paths) or 'none'}")
        length = _file_room(job, {"meta": meta, "filename": filename, "spare": " " * 512}, MAX_PIECE_BYTES)
        piece = await gateway.download(self.place.thread_id, paths[filename], offset, max(length, 1))
        if piece is None:
            raise NotFound(f"The file {quoted(filename)} no longer exists in DeerFlow")
        _check_offset(offset, piece.size)
        part = {"filename": filename, "size": piece.size, "offset": offset, "etag": piece.etag}
        return {
            "response": "",
            "meta": meta | {"artifacts": [part | {"content": attachments.encoded(piece.data)}]},
        }


def _check_offset(offset: int, size: int) -> None:
    if offset > size:
        raise BadInput(f"The offset {offset} is past the end, at {size}")
