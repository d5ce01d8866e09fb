"""`cosmo-deerflow usage`."""

import asyncio
import csv
import sys
from collections import Counter
from contextlib import aclosing
from datetime import UTC, datetime

import click
from rich.table import Table
from rich.text import Text

from cosmo_deerflow.cli.flags import setting_flags
from cosmo_deerflow.cli.start import host_settings, side_flags
from cosmo_deerflow.cli.terminal.jsonl import json_line
from cosmo_deerflow.cli.terminal.output import plain_console, write_stdout
from cosmo_deerflow.host.host import scopes_of
from cosmo_deerflow.settings.loading import Settings
from cosmo_deerflow.store import spending
from cosmo_deerflow.store.jobs import DAY_S
from cosmo_deerflow.store.opening import database_for

_PERIODS = {"day": "%Y-%m-%d", "month": "%Y-%m"}


async def _tokens(settings: Settings, period: str, *, synadia: bool) -> Counter[tuple[str, str]]:
    names, tokens = settings.caller_names, Counter[tuple[str, str]]()
    async with aclosing(database_for(settings)) as database:
        for scope in scopes_of(settings, synadia=synadia):
            for label, day, spent in await spending.by_day(database, scope):
                when = datetime.fromtimestamp(day * DAY_S, UTC).strftime(_PERIODS[period])
                tokens[when, names.get(label, label)] += spent
    return tokens


@click.command()
@click.option("--by", "period", type=click.Choice(list(_PERIODS)), default="day", show_default=True, help="In UTC.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@side_flags
@setting_flags()
def usage(period: str, as_json: bool, as_csv: bool, synadia: bool, local: bool, **flags: object) -> None:
    """Show the tokens that each caller has spent, from the job store. Takes the flags of `start`."""
    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, and not both")
    tokens = asyncio.run(_tokens(host_settings(flags, synadia=synadia, local=local), period, synadia=synadia))
    columns, rows = (period, "caller", "tokens"), [(*key, spent) for key, spent in sorted(tokens.items())]
    if as_json:
        write_stdout(json_line([dict(zip(columns, row, strict=True)) for row in rows]))
    elif as_csv:  # no caller's name can begin as a spreadsheet's formula does
        csv.writer(sys.stdout).writerows([columns, *rows])
    else:
        table = Table(*map(str.upper, columns), box=None, pad_edge=False)
        table.columns[1].overflow, table.columns[2].justify = "fold", "right"
        for when, caller, spent in [*rows, ("Total", "", tokens.total())]:
            table.add_row(when, Text(caller), f"{spent:,}")
        plain_console(sys.stdout).print(table)
