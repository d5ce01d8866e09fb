"""The Gateway's endpoints. Paths are `/api/threads/...`, which works with and without nginx."""

import copy
import io
import logging
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import IO, TypeVar, Unpack
from urllib.parse import quote

import httpx
import msgspec
from pydantic import JsonValue

from cosmo_deerflow.errors import BadInput, GatewayError, quoted
from cosmo_deerflow.gateway import wire
from cosmo_deerflow.gateway.http import RETRY_DELAYS_S, Arguments, Http, HttpStatusError, TransportError, close
from cosmo_deerflow.gateway.names import stored_name
from cosmo_deerflow.gateway.transport import NEW_CONNECTION, PAUSE
from cosmo_deerflow.model.files import Upload
from cosmo_deerflow.settings.gateway import GatewaySettings

log = logging.getLogger(__name__)

T = TypeVar("T")
SEARCH_PAGE = 500
# DeerFlow's nginx takes 100 MiB with the form's own bytes, whatever the Gateway allows.
MAX_UPLOAD_REQUEST_BYTES = 99 << 20


def _thread(thread_id: str) -> str:
    return f"/api/threads/{quote(thread_id, safe='')}"


def _run(thread_id: str, run_id: str) -> str:
    return f"{_thread(thread_id)}/runs/{quote(run_id, safe='')}"


def _batches(files: Mapping[str, IO[bytes]], limits: wire.UploadLimits) -> Iterator[dict[str, IO[bytes]]]:
    batch: dict[str, IO[bytes]] = {}
    most = room = min(limits.max_total_size, MAX_UPLOAD_REQUEST_BYTES)
    for name, file in files.items():
        size = file.seek(0, io.SEEK_END)  # httpx rewinds it
        if batch and (size > room or len(batch) >= limits.max_files):
            yield batch
            batch, room = {}, most
        batch[name] = file
        room -= size
    if batch:
        yield batch


@dataclass(frozen=True, slots=True)
class Piece:
    """Some bytes of a file."""

    data: bytes
    size: int  # of the whole file
    etag: str | None
    modified: float = 0  # to the second, by DeerFlow's clock


class FileForbidden(GatewayError):
    """DeerFlow, or its proxy, will not serve a file."""


@dataclass(frozen=True, slots=True)
class Stream:
    """An open event stream, which its reader closes."""

    response: httpx.Response
    body: AsyncIterator[bytes]

    @property
    def run_id(self) -> str:
        return str(self.response.headers.get("content-location", "").partition("/runs/")[2])

    def pause_until(self, when: float) -> None:
        """Leaves what arrives in the socket until that time of the event loop."""
        if pause := self.response.extensions.get(PAUSE):
            pause(when)

    async def aclose(self) -> None:
        await close(self.response)


class Gateway:
    """DeerFlow's HTTP API, as the login or as one user."""

    def __init__(self, options: GatewaySettings, transport: httpx.AsyncBaseTransport | None = None) -> None:
        self.http = Http(options, transport)

    def as_user(self, user_id: str) -> "Gateway":
        """The same Gateway and connections, for the user whom `deerflow_token` speaks for."""
        other = copy.copy(self)
        other.http = self.http.as_user(user_id)
        return other

    async def aclose(self) -> None:
        await self.http.aclose()

    def _not_deerflow(self, what: str) -> GatewayError:
        return GatewayError(
            f"{self.http.origin} did not answer as DeerFlow's Gateway does ({what}): check deerflow_url and its proxy"
        )

    async def _json(self, shape: type[T], method: str, path: str, **request: Unpack[Arguments]) -> T:
        response = await self.http.request(method, path, **request)
        if "html" in response.headers.get("content-type", ""):
            raise self._not_deerflow("an HTML page")
        return self._decoded(shape, response.content)

    def _decoded(self, shape: type[T], data: bytes | msgspec.Raw) -> T:
        try:
            return msgspec.json.decode(data, type=shape, strict=False)  # 2.0 sends sizes as text
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise self._not_deerflow("unexpected JSON") from error

    async def _unless_missing(self, shape: type[T], method: str, path: str, **request: Unpack[Arguments]) -> T | None:
        try:
            return await self._json(shape, method, path, **request)
        except HttpStatusError as error:
            if error.status != 404:
                raise
            return None

    async def models(self) -> list[wire.Model]:
        return (await self._json(wire.Models, "GET", "/api/models")).models

    async def email(self) -> str:
        return (await self._json(wire.Account, "GET", "/api/v1/auth/me")).email

    async def memory_config(self) -> wire.MemoryConfig:
        return await self._json(wire.MemoryConfig, "GET", "/api/memory/config")

    async def memory(self) -> dict[str, JsonValue]:
        return await self._json(wire.JsonObject, "GET", "/api/memory")

    async def erase_memory(self) -> None:
        """An extraction that is already due still writes its facts afterwards."""
        await self.http.request("DELETE", "/api/memory")

    async def skills(self) -> list[wire.Skill]:
        return (await self._json(wire.Skills, "GET", "/api/skills")).skills

    async def assistants(self) -> list[str]:
        """The lead agent, and this user's custom agents."""
        listed = await self._json(list[wire.Assistant], "POST", "/api/assistants/search", json={"limit": 1000})
        return [assistant.assistant_id for assistant in listed]

    async def create_thread(self, thread_id: str, metadata: Mapping[str, object]) -> wire.Thread:
        """Makes the thread, or returns the one that exists with its own metadata."""
        body = {"thread_id": thread_id, "metadata": metadata}
        try:
            return await self._json(wire.Thread, "POST", "/api/threads", json=body)
        except HttpStatusError as error:
            if error.status != 500:
                raise
        # The loser of two simultaneous requests may get 500.
        return await self.thread(thread_id) or await self._json(wire.Thread, "POST", "/api/threads", json=body)

    async def thread(self, thread_id: str) -> wire.Thread | None:
        return await self._unless_missing(wire.Thread, "GET", _thread(thread_id))

    async def touch(self, thread_id: str) -> wire.Thread | None:
        """Marks the thread as in use. Unlike `thread`, this does not make the Gateway send its history."""
        return await self._unless_missing(wire.Thread, "PATCH", _thread(thread_id), json={"metadata": {}})

    async def annotate(self, thread_id: str, metadata: Mapping[str, object]) -> None:
        """Merges keys into the thread's metadata."""
        await self._unless_missing(wire.Ignored, "PATCH", _thread(thread_id), json={"metadata": metadata})

    async def search(
        self, metadata: Mapping[str, object], status: str | None = None, *, limit: int | None = None
    ) -> list[wire.Thread]:
        """The threads whose metadata has these values, the most recently updated first."""
        found: dict[str, wire.Thread] = {}  # an update between two pages can repeat a row
        offset = 0
        while size := SEARCH_PAGE if limit is None else min(SEARCH_PAGE, limit - len(found)):
            body = {"metadata": metadata, "status": status, "limit": size, "offset": offset}
            page = await self._json(list[msgspec.Raw], "POST", "/api/threads/search", json=body)
            for row in page:
                try:
                    thread = self._decoded(wire.Thread, row)
                    found.setdefault(thread.thread_id, thread)
                except GatewayError:
                    log.warning("DeerFlow listed a thread that cannot be read, which is passed over")
            if len(page) < size:
                break
            offset += size
        return list(found.values())

    async def delete_thread(self, thread_id: str) -> None:
        await self._unless_missing(wire.Ignored, "DELETE", _thread(thread_id))

    async def checkpoint(self, thread_id: str) -> wire.Checkpoint | None:
        return await self._unless_missing(wire.Checkpoint, "GET", f"{_thread(thread_id)}/state")

    async def state(self, thread_id: str) -> wire.Values | None:
        state = await self._unless_missing(wire.State, "GET", f"{_thread(thread_id)}/state")
        return state.values if state else None

    async def state_at(self, thread_id: str, checkpoint_id: str) -> wire.Values | None:
        """Despite its name, `before` gives that very checkpoint."""
        body = {"limit": 1, "before": checkpoint_id}
        states = await self._unless_missing(list[wire.State], "POST", f"{_thread(thread_id)}/history", json=body)
        return states[0].values if states else None

    async def runs(self, thread_id: str) -> list[wire.RunInfo]:
        """The thread's latest 100 runs, newest first."""
        return await self._unless_missing(list[wire.RunInfo], "GET", f"{_thread(thread_id)}/runs") or []

    async def latest_run(self, thread_id: str) -> wire.RunInfo | None:
        """The only one that can be active. The Gateway has no way to list fewer, so the rest go unparsed."""
        listed = await self._unless_missing(list[msgspec.Raw], "GET", f"{_thread(thread_id)}/runs")
        return self._decoded(wire.RunInfo, listed[0]) if listed else None

    async def run(self, thread_id: str, run_id: str) -> wire.RunInfo | None:
        return await self._unless_missing(wire.RunInfo, "GET", _run(thread_id, run_id))

    async def run_input(self, thread_id: str, run_id: str) -> JsonValue:
        """The `input` that the run was started with, which may be large."""
        run = await self._unless_missing(wire.RunRequest, "GET", _run(thread_id, run_id))
        return run.kwargs.input if run else None

    async def run_error(self, thread_id: str, run_id: str) -> wire.ErrorEvent | None:
        """The run's `error` event, if the journal still has it."""
        for entry in await self.journal(thread_id, run_id, "run.error"):
            return wire.ErrorEvent(name=str(entry.metadata.get("error_type")), message=str(entry.content))
        return None

    async def journal(self, thread_id: str, run_id: str, event_type: str) -> list[wire.JournalEntry]:
        """The run's recorded events of one type. By default DeerFlow keeps them until it restarts."""
        path = f"{_run(thread_id, run_id)}/events?event_types={event_type}"
        entries = await self._unless_missing(list[wire.JournalEntry], "GET", path) or []
        return [entry for entry in entries if entry.event_type == event_type]

    async def cancel(self, thread_id: str, run_id: str) -> None:
        await self.http.request("POST", f"{_run(thread_id, run_id)}/cancel?wait=true", headers=NEW_CONNECTION)

    async def start_run(self, thread_id: str, body: Mapping[str, object], tag: str = "") -> Stream:
        """Sent once: on a Gateway that does not know `Idempotency-Key`, a repeat would start a second run."""
        headers = {"Idempotency-Key": tag} if tag else {}
        return await self._stream("POST", f"{_thread(thread_id)}/runs/stream", json=body, headers=headers)

    async def join(self, thread_id: str, run_id: str, after: str | None, timeout_s: float | None) -> Stream:
        headers = NEW_CONNECTION | ({"Last-Event-ID": after} if after else {})
        return await self._stream("GET", f"{_run(thread_id, run_id)}/join", headers=headers, timeout_s=timeout_s)

    async def _stream(self, method: str, path: str, **request: Unpack[Arguments]) -> Stream:
        response = await self.http.once(method, path, **(request | {"stream": True}))
        kind = response.headers.get("content-type", "")
        if not kind.startswith("text/event-stream"):
            await response.aclose()
            what = "an HTML page" if "html" in kind else "no event stream"
            raise TransportError(self._not_deerflow(what).message, sent=True)
        return Stream(response, self.http.body(response))

    async def upload_names(self, thread_id: str) -> list[str]:
        return list(await self._uploads(thread_id))

    async def _uploads(self, thread_id: str) -> dict[str, Upload]:
        listed = await self._unless_missing(wire.Uploads, "GET", f"{_thread(thread_id)}/uploads/list")
        return {file.filename: file for file in listed.files} if listed else {}

    async def upload(self, thread_id: str, files: Mapping[str, IO[bytes]]) -> list[Upload]:
        """Stores the files, in their order, by as many requests as DeerFlow's limits call for."""
        limits = None
        if len(files) > 1:
            limits = await self._unless_missing(wire.UploadLimits, "GET", f"{_thread(thread_id)}/uploads/limits")
        stored: list[Upload] = []
        for batch in _batches(files, limits or wire.UploadLimits()):
            stored += await self._upload(thread_id, batch)
        if any(upload.markdown_file for upload in stored):
            listed = await self._uploads(thread_id)  # only the list gives a conversion's size
            for upload in stored:
                upload.converted = listed.get(upload.markdown_file or "")
        return stored

    async def _upload(self, thread_id: str, files: Mapping[str, IO[bytes]]) -> list[Upload]:
        parts = [("files", (name, file)) for name, file in files.items()]
        try:
            stored = await self._json(wire.Uploads, "POST", f"{_thread(thread_id)}/uploads", files=parts)
        except HttpStatusError as error:
            if error.status not in (400, 413):
                raise
            raise BadInput(f"DeerFlow refused the attachments (HTTP {error.status}): {error.detail}") from error
        # The Gateway drops a file whose name it dislikes, and still reports success.
        if len(stored.files) != len(files):
            kept = {file.filename for file in stored.files}
            lost = [name for name in files if stored_name(name) not in kept]
            raise BadInput(f"DeerFlow did not store the attachments {lost}: rename them")
        return stored.files

    async def download(self, thread_id: str, path: str, offset: int, length: int) -> Piece | None:
        """At most `length` bytes from `offset`, or None if the file is gone."""
        for _ in RETRY_DELAYS_S:
            try:
                return await self._download(thread_id, path, offset, length)
            except TransportError as error:
                if not error.sent or error.timed_out:
                    raise
        return await self._download(thread_id, path, offset, length)

    async def _download(self, thread_id: str, path: str, offset: int, length: int) -> Piece | None:
        # Without `download`, 2.0 rewrites line ends and ignores Range.
        url = f"{_thread(thread_id)}/artifacts{quote(path)}?download=true"
        headers = {"Range": f"bytes={offset}-{offset + length - 1}"}
        try:
            response = await self.http.request("GET", url, headers=headers, stream=True)
        except HttpStatusError as error:
            if error.status == 416:  # nothing lies at that offset; the size comes with a range that does
                whole = await self._download(thread_id, path, 0, 1) if offset else Piece(b"", 0, None)
                return whole and Piece(b"", whole.size, whole.etag)
            if error.status in (400, 404):  # a folder, or nothing
                return None
            if error.status == 403:
                name = quoted(path.rpartition("/")[2])
                raise FileForbidden(
                    f"DeerFlow or its proxy forbids the file {name} (HTTP 403): {error.detail}"
                ) from error
            raise
        ranged = response.status_code == 206
        position, parts = offset if ranged else 0, []
        try:
            async for part in self.http.body(response):  # a proxy may ignore Range: keep only the piece
                parts.append(part[max(offset - position, 0) : max(offset + length - position, 0)])
                position += len(part)
        finally:
            await close(response)
        size = int(response.headers["content-range"].rpartition("/")[2]) if ranged else position
        modified = parsedate_tz(response.headers.get("last-modified"))
        return Piece(b"".join(parts), size, response.headers.get("etag"), mktime_tz(modified) if modified else 0)
