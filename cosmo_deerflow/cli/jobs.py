"""`cosmo-deerflow jobs`, and its commands for one job."""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from cosmo_deerflow.cli.flags import settings_from
from cosmo_deerflow.cli.terminal.escape import escape_controls, escape_line
from cosmo_deerflow.cli.terminal.jsonl import json_line
from cosmo_deerflow.cli.terminal.listing import list_jobs, print_table
from cosmo_deerflow.cli.terminal.options import out_dir_option, word
from cosmo_deerflow.cli.terminal.output import plain_console, write_stdout
from cosmo_deerflow.cli.terminal.peer import Peer, agent_flags
from cosmo_deerflow.client.nats import NatsTransport
from cosmo_deerflow.client.transport import checked
from cosmo_deerflow.errors import BadInput
from cosmo_deerflow.model.requests import DEFAULT_PAGE, MAX_OFFSET, MAX_PAGE, JobRef, ListRequest
from cosmo_deerflow.model.results import JobState, JobStatus
from cosmo_deerflow.synadia.commands import job_ref
from cosmo_deerflow.synapse.outputs import status_json, status_text

R = TypeVar("R")
_JOB = click.argument("job", callback=word)


def _with_peer(flags: dict[str, Any], work: Callable[[Peer], Awaitable[R]]) -> R:
    """Runs `work` with the agent that the flags name. They may stand before a command of `jobs`, or after it."""
    earlier = click.get_current_context().find_object(dict) or {}
    settings = settings_from({name: value or earlier.get(name) for name, value in flags.items()})

    async def run() -> R:
        async with aclosing(NatsTransport(settings)) as transport:
            return await work(await Peer.find(transport))

    logging.basicConfig(format="warning: %(message)s")
    return asyncio.run(run())


async def _status(peer: Peer, ref: JobRef) -> JobStatus:
    """The job's status, with its key as the user typed it. Of an unsigned key the host knows only what was derived."""
    status = await peer.job(ref).status()
    entry = peer.history.find(status.handle) if status.key and not (ref.key or peer.agent.sender) else None
    return replace(status, key=ref.key or (entry and entry.key) or status.key)


@click.group(invoke_without_command=True)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array.")
@click.option("--state", type=click.Choice(get_args(JobState), case_sensitive=False), help="Only jobs in this state.")
@click.option("--since", metavar="TIME", callback=word, help="Only jobs active since then, as in 2027-01-31 or 7d.")
@click.option("--search", metavar="TEXT", callback=word, help="Only your jobs with this in a prompt, title or key.")
@click.option("--limit", type=click.IntRange(1, MAX_PAGE), default=DEFAULT_PAGE, show_default=True, help="How many.")
@click.option("--offset", type=click.IntRange(0, MAX_OFFSET), default=0, help="How many to skip.")
@click.option("--stop", metavar="ID|HANDLE", callback=word, help="Stop this job. An operator may stop anyone's.")
@agent_flags
@click.pass_context
def jobs(context: click.Context, /, as_json: bool, stop: str | None, **flags: Any) -> None:
    """List your jobs, the most recently active first. An operator sees everyone's, without their text.

    The host cannot tell unsigned callers apart, so they see what `ask` and `chat` have kept for this OS user.
    JOB, in the commands below, is a handle, a key or an id.
    """
    try:
        request = checked(ListRequest(*(flags.pop(name) for name in ("offset", "limit", "state", "since", "search"))))
    except BadInput as error:
        raise click.UsageError(error.message) from None
    if context.invoked_subcommand:
        if stop or request != ListRequest():
            raise click.UsageError(f"`jobs {context.invoked_subcommand}` takes none of the options of a list")
        context.obj = flags | {"as_json": as_json}
    elif stop:
        stopped = _with_peer(flags, lambda peer: peer.stop(JobRef(stop)))
        said = "The job is stopped.\n" if stopped else "The job had already ended.\n"
        facts = {"stopped": stopped.stopped, "usage": stopped.usage.as_json()}
        write_stdout(json_line(facts) if as_json else said.encode())
    elif as_json:
        write_stdout(json_line(list(map(asdict, _with_peer(flags, lambda peer: list_jobs(peer, request))))))
    else:
        print_table(plain_console(sys.stdout), _with_peer(flags, lambda peer: list_jobs(peer, request)))


@jobs.command()
@_JOB
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@agent_flags
@click.pass_obj
def show(earlier: dict[str, Any], /, job: str, as_json: bool, **flags: Any) -> None:
    """Show a job's state, error, question, tokens, files and tool calls."""
    status = _with_peer(flags, lambda peer: _status(peer, job_ref(job)))
    is_json = as_json or earlier["as_json"]
    write_stdout(json_line(status_json(status)) if is_json else f"{escape_controls(status_text(status))}\n".encode())


@jobs.command()
@_JOB
@out_dir_option("it")
@agent_flags
def export(job: str, out_dir: Path, **flags: Any) -> None:
    """Save a job's conversation as conversation.md, with its files. A pipe also gets the Markdown."""
    paths = _with_peer(flags, lambda peer: peer.job(job_ref(job)).export(out_dir))
    for path in paths:
        click.echo(f"Saved {escape_line(click.format_filename(path))}", err=True)
    if not sys.stdout.isatty():
        write_stdout(paths[0].read_bytes())


@jobs.command()
@_JOB
@agent_flags
def delete(job: str, **flags: Any) -> None:
    """Stop and erase a job's whole conversation: on the host, in DeerFlow and in your list of jobs."""
    click.echo(escape_line(_with_peer(flags, lambda peer: peer.delete(job_ref(job)))))
