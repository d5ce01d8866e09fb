"""`cosmo-deerflow jobs`."""

import asyncio
import logging
import sys
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

import click

from cosmo_deerflow.cli.flags import settings_from
from cosmo_deerflow.cli.terminal.jsonl import json_line
from cosmo_deerflow.cli.terminal.listing import list_jobs, print_table
from cosmo_deerflow.cli.terminal.options import word
from cosmo_deerflow.cli.terminal.output import plain_console, write_stdout
from cosmo_deerflow.cli.terminal.peer import Peer, agent_flags
from cosmo_deerflow.client.nats import NatsTransport
from cosmo_deerflow.model.requests import DEFAULT_PAGE, MAX_OFFSET, MAX_PAGE, JobRef
from cosmo_deerflow.settings.loading import Settings


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array.")
@click.option("--limit", type=click.IntRange(1, MAX_PAGE), default=DEFAULT_PAGE, show_default=True, help="How many.")
@click.option("--offset", type=click.IntRange(0, MAX_OFFSET), default=0, help="How many to skip.")
@click.option("--stop", metavar="ID|HANDLE", callback=word, help="Stop this job. An operator may stop anyone's.")
@agent_flags
def jobs(as_json: bool, limit: int, offset: int, stop: str | None, **flags: Any) -> None:
    """List your jobs, the most recently active first. An operator sees everyone's, without their text.

    The host cannot tell unsigned callers apart, so they see what `ask` and `chat` have kept for this OS user.
    """
    logging.basicConfig(format="warning: %(message)s")
    asyncio.run(_run(settings_from(flags), as_json, limit, offset, stop))


async def _run(settings: Settings, as_json: bool, limit: int, offset: int, stop: str | None) -> None:
    async with aclosing(NatsTransport(settings)) as transport:
        peer = await Peer.find(transport)
        if stop:
            stopped = await peer.stop(JobRef(stop))
            said = "The job is stopped.\n" if stopped else "The job had already ended.\n"
            write_stdout(json_line(asdict(stopped)) if as_json else said.encode())
            return
        found = await list_jobs(peer, offset, limit)
    if as_json:
        write_stdout(json_line([asdict(job) for job in found]))
    else:
        print_table(plain_console(sys.stdout), found)
