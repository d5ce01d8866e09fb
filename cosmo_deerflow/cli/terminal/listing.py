"""A caller's jobs: from the host if it can tell the caller apart, and else from the local history."""

import asyncio
from collections.abc import Sequence
from datetime import datetime

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from cosmo_deerflow.cli.terminal.escape import escape_line
from cosmo_deerflow.cli.terminal.history import JobEntry, now, state_after
from cosmo_deerflow.cli.terminal.peer import Peer
from cosmo_deerflow.client import InputRequired, JobProgress
from cosmo_deerflow.errors import BridgeError, one_line
from cosmo_deerflow.model import events
from cosmo_deerflow.model.results import JobInfo

LOOK_S = 0.5  # at a job under way, for its state and its tokens
OPEN_STATES = ("queued", "running", "input_required")
KEY_CHARS = 24
_STYLES = {"completed": "green", "running": "cyan", "queued": "cyan", "input_required": "yellow", "failed": "red"}


async def list_jobs(peer: Peer, offset: int, limit: int) -> list[JobInfo]:
    if peer.agent.sender:
        return await peer.client.jobs(offset=offset, limit=limit)
    page = peer.history.jobs()[offset : offset + limit]
    return list(map(_info, await asyncio.gather(*(refreshed(peer, entry) for entry in page))))


async def refreshed(peer: Peer, entry: JobEntry) -> JobEntry:
    """`entry` as its job now stands. A question that is found here has not been shown, so it is not kept."""
    if entry.state not in OPEN_STATES:
        return entry
    seen = entry

    def on_event(event: JobProgress) -> None:
        nonlocal seen
        if isinstance(event, events.Queued | events.RunStarted):
            seen = seen.now_in("queued" if isinstance(event, events.Queued) else "running", None)
        elif isinstance(event, events.UsageUpdate):
            seen = seen.now_in(seen.state, event.usage)

    try:
        job = peer.client.job(entry.handle, on_event=on_event)
        result = await asyncio.wait_for(job.result(), LOOK_S if await job.is_under_way() else None)
        seen = seen.now_in("completed", result.usage)
    except TimeoutError:
        return seen if seen.state != "input_required" else seen.now_in("running", None)
    except BridgeError as error:
        state = state_after(error)
        if state is None or (isinstance(error, InputRequired) and error.run_id == entry.run_id):
            return entry
        seen = seen.now_in(state, error.usage)
    peer.history.save(seen)
    return seen


def _info(entry: JobEntry) -> JobInfo:
    times = (time.isoformat(timespec="seconds") for time in (entry.created_at, entry.updated_at))
    created_at, updated_at = times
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
