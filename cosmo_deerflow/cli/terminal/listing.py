"""A caller's jobs: from the host if it can tell the caller apart, and else from the local history."""

import asyncio
from collections.abc import Sequence
from datetime import datetime

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from cosmo_deerflow.cli.terminal.escape import escape_line
from cosmo_deerflow.cli.terminal.history import JobEntry, now
from cosmo_deerflow.cli.terminal.peer import Peer
from cosmo_deerflow.client.transport import expect
from cosmo_deerflow.errors import BridgeError, NotFound, one_line
from cosmo_deerflow.model import times
from cosmo_deerflow.model.requests import ListRequest
from cosmo_deerflow.model.results import JobInfo, JobPage

OPEN_STATES = ("queued", "running", "input_required")
KEY_CHARS = 24
_STYLES = {"completed": "green", "running": "cyan", "queued": "cyan", "input_required": "yellow", "failed": "red"}


async def list_jobs(peer: Peer, request: ListRequest) -> list[JobInfo]:
    if peer.agent.sender:
        return list(expect(JobPage, await peer.client.request(request)).jobs)
    since = 0 if request.since is None else times.since(request.since, now().timestamp())
    wanted, end = (request.search or "").casefold(), request.offset + request.limit
    entries = [
        entry
        for entry in peer.history.jobs()
        if entry.updated_at.timestamp() >= since and wanted in f"{entry.title}\n{entry.key or ''}".casefold()
    ]
    entries = await asyncio.gather(*(refreshed(peer, entry) for entry in entries[: None if request.state else end]))
    return [_info(entry) for entry in entries if request.state in (None, entry.state)][request.offset : end]


async def refreshed(peer: Peer, entry: JobEntry) -> JobEntry:
    """`entry` as its job now stands. A question that is found here has not been shown, so it is not kept."""
    if entry.state not in OPEN_STATES:
        return entry
    try:
        status = await peer.client.job(entry.handle).status()
        if status.state == "input_required" and status.run_id == entry.run_id:
            return entry
        seen = entry.now_in(status.state, status.usage)
    except NotFound:
        seen = entry.now_in("expired", None)
    except BridgeError:
        return entry
    if seen.state not in ("queued", "running"):
        peer.history.save(seen)
    return seen


def _info(entry: JobEntry) -> JobInfo:
    created_at, updated_at = (time.isoformat(timespec="seconds") for time in (entry.created_at, entry.updated_at))
    names = entry.key, entry.handle, entry.conversation, entry.title
    return JobInfo(entry.id, entry.state, created_at, updated_at, entry.tokens, None, *names)


def _age(time: str) -> str:
    seconds = max((now() - datetime.fromisoformat(time)).total_seconds(), 0)
    size, unit = next((unit for unit in ((86400, "d"), (3600, "h"), (60, "m")) if seconds >= unit[0]), (1, "s"))
    return f"{seconds // size:.0f}{unit}"


def print_table(console: Console, jobs: Sequence[JobInfo]) -> None:
    """No id or handle is ever cut or folded. On a terminal the handle has a line of its own, for its length."""
    if not jobs:
        console.print(Text("No jobs.", "dim"))
        return
    columns: dict[str, Sequence[str | None]] = {
        "ID": [job.id for job in jobs],
        "CALLER": [job.caller for job in jobs],
        "STATE": [job.state for job in jobs],
        "AGE": [_age(job.created_at) for job in jobs],
        "TOKENS": [f"{job.tokens:,}" for job in jobs],
        "HANDLE": [None if console.is_terminal else job.handle for job in jobs],
        "KEY": [job.key and (one_line(job.key, KEY_CHARS) if console.is_terminal else job.key) for job in jobs],
        "TITLE": [job.title for job in jobs],
    }
    cells = {name: [name, *(escape_line(c or "-") for c in column)] for name, column in columns.items() if any(column)}
    widths = {name: max(map(cell_len, column)) for name, column in cells.items()}
    for at, job in enumerate([None, *jobs]):
        row = Text(style="" if job else "bold")
        for name, column in cells.items():
            cell = Text(column[at], _STYLES.get(column[at], "") if name == "STATE" else "")
            cell.align("right" if name in ("AGE", "TOKENS") else "left", widths[name])
            row.append(cell).append("  ")
        row.rstrip()
        if console.is_terminal:
            row.truncate(max(console.width, widths["ID"] + 30), overflow="ellipsis")
        console.print(row, soft_wrap=True)
        if job and job.handle and console.is_terminal:
            console.print(Text(f"  {escape_line(job.handle)}", "dim"), soft_wrap=True)
