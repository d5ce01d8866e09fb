"""`cosmo-deerflow replay`."""

import time
from typing import IO

import click

from cosmo_deerflow.cli.terminal.jsonl import json_line, read_records, record_line
from cosmo_deerflow.cli.terminal.output import FRAME_S, View, write_stdout
from cosmo_deerflow.cli.terminal.records import Record, Start
from cosmo_deerflow.cli.terminal.tinkerfin import native_parts
from cosmo_deerflow.errors import BadInput


@click.command()
@click.argument("file", type=click.File("rb"))
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "json", "tinkerfin"], case_sensitive=False),
    default="text",
    help="text: as `ask` shows it (the default). json: the records. tinkerfin: NativeStreamParts, as JSON Lines.",
)
@click.option(
    "--speed",
    type=click.FloatRange(min=0, min_open=True),
    metavar="FACTOR",
    help="Play the text at this multiple of the recorded pace. Default: all at once.",
)
def replay(file: IO[bytes], form: str, speed: float | None) -> int:
    """Show a run that `ask --record` wrote to FILE (`-` reads stdin). Needs no server.

    Exit status: 0 if the file is whole, however its run ended; 1 if it is damaged or cut short.
    """
    view = View()
    run: list[Record] = []
    try:
        for record in read_records(file, click.format_filename(getattr(file, "name", "stdin"))):
            run.append(record)
    except BadInput:
        if form == "text" and view.shows_text:  # a person can use the first part; a program might take it for all
            _play(run, view, speed)
        raise
    if form == "text":
        _play(run, view, speed)
    else:
        for line in map(record_line, run) if form == "json" else map(json_line, native_parts(run)):
            write_stdout(line)
    return 0


def _play(run: list[Record], view: View, speed: float | None) -> None:
    began, drawn_at = time.monotonic(), 0.0
    try:
        for record in run:
            while speed and (played_s := (time.monotonic() - began) * speed) < record.t:
                if time.monotonic() - drawn_at >= FRAME_S:
                    view.screen.draw(played_s)
                    drawn_at = time.monotonic()
                time.sleep(min(FRAME_S, (record.t - played_s) / speed))
            if isinstance(record, Start) and record.prompt and view.shows_text:
                view.screen.said(record.prompt)
            view.show(record)
    finally:
        view.screen.close()
