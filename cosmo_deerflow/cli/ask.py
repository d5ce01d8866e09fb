"""`cosmo-deerflow ask`."""

import asyncio
import logging
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any, get_args

import click

from cosmo_deerflow.cli.flags import setting_flags, settings_from
from cosmo_deerflow.cli.terminal import records
from cosmo_deerflow.cli.terminal.call import Request
from cosmo_deerflow.cli.terminal.lifetime import Lifetime
from cosmo_deerflow.cli.terminal.output import COMMAND, LogToStatus, Output, View
from cosmo_deerflow.errors import BadInput, BridgeError
from cosmo_deerflow.model.files import checked_name
from cosmo_deerflow.model.requests import Mode
from cosmo_deerflow.settings.common import NatsSettings, shown

MAX_PROMPT_BYTES = 8 << 20
EXIT_CODES: dict[records.Outcome, int] = {
    "answer": 0,
    "detached": 0,
    "failed": 1,
    "refused": 2,
    "question": 3,
    "interrupted": 130,
}


def _word(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    """An empty value, as from an unset shell variable, must not pass for no flag at all."""
    if value is not None and not (value.strip() and value.strip().isprintable()):
        raise click.BadParameter("it is empty, or not printable")
    return value and value.strip()


def _files(ctx: click.Context, param: click.Parameter, paths: tuple[Path, ...]) -> tuple[Path, ...]:
    for path in paths:
        if not path.is_file():
            raise click.BadParameter(f"{path} is not a regular file")
        try:
            checked_name(path.name)
        except BadInput as error:
            raise click.BadParameter(error.message) from None
    return paths


@click.command()
@click.argument("words", metavar="[PROMPT]", nargs=-1)
@click.option(
    "--file",
    "files",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    callback=_files,
    help="Send this file with the prompt. May be repeated.",
)
@click.option("--mode", type=click.Choice(get_args(Mode), case_sensitive=False), help="Default: the host's.")
@click.option("--model", metavar="NAME", callback=_word, help="Default: the host's. `ask /models` lists them.")
@click.option("--assistant", metavar="NAME", callback=_word, help="Default: the host's.")
@click.option(
    "--continue",
    "--conversation",
    "conversation",
    metavar="CONVERSATION",
    callback=_word,
    help="Go on with this conversation.",
)
@click.option("--detach", is_flag=True, help="Print the run's handle at once, and leave it running.")
@click.option("--result", metavar="HANDLE", callback=_word, help="Follow this run. A PROMPT answers its question.")
@click.option(
    "--out-dir",
    default=".",
    type=click.Path(file_okay=False, writable=True, path_type=Path),
    help="Save returned files here. Default: the current folder.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the run's records as JSON Lines.")
@click.option("--record", type=click.Path(path_type=Path), help="Write the records to this new file, for `replay`.")
@setting_flags(["agent", "owner", "session", *NatsSettings.model_fields])
def ask(
    words: tuple[str, ...],
    files: tuple[Path, ...],
    detach: bool,
    result: str | None,
    out_dir: Path,
    as_json: bool,
    record: Path | None,
    **flags: Any,
) -> int:
    """Send PROMPT (`-` reads stdin) to DeerFlow, or to any Synadia agent, and show the run.

    Piped, it prints the answer alone. Ctrl-C stops the run.
    Exit status: 0 answer, 1 failure, 2 usage, 3 a question is open, 130 Ctrl-C.
    """
    # Not settings here: a host's defaults in the shared config file must not become this caller's choices.
    fields = {name: value for name in ("mode", "model", "assistant", "conversation") if (value := flags.pop(name))}
    fields |= {"action": "detach"} if detach else {}
    if result and fields:
        raise click.UsageError("--result cannot go with --continue, --detach, --mode, --model or --assistant")
    if not words and (files or not result):
        raise click.UsageError("Give a PROMPT, or - to read it from stdin")
    settings = settings_from(flags)
    request = Request(_prompt(words) if words else "", result, fields, files, out_dir)
    view = View(as_json=as_json, may_ask=True, command=_command(flags))
    with _created(record) as file:
        output = Output(view, file)
        logging.getLogger().addHandler(LogToStatus(output.show))
        now = datetime.now(UTC).isoformat(timespec="seconds")
        output.show(
            records.Start(version=records.VERSION, time=now, prompt=request.prompt, files=[f.name for f in files])
        )
        lifetime = Lifetime(settings, request, output)
        try:
            end = asyncio.run(lifetime.run())
        finally:
            view.screen.close()
        output.show(end)
    if record and (end.outcome == "refused" or not lifetime.was_sent):  # so that the same command can be given again
        record.unlink(missing_ok=True)
    elif output.recording_error:
        raise BridgeError(f"The record {record} is incomplete: {output.recording_error}")
    return EXIT_CODES[end.outcome]


def _prompt(words: tuple[str, ...]) -> str:
    try:
        data = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1) if words == ("-",) else " ".join(words).encode()
        if len(data) > MAX_PROMPT_BYTES:
            raise click.UsageError(f"The prompt is larger than {MAX_PROMPT_BYTES >> 20} MiB: send it with --file")
        prompt = data.decode("utf-8-sig")
    except UnicodeError:
        raise click.UsageError("The prompt is not UTF-8 text") from None
    if not prompt.strip():
        raise click.UsageError("The prompt is empty")
    return prompt


def _command(flags: dict[str, Any]) -> str:
    """This command with the flags that reach the same agent again, but with no password."""
    given = {name: str(value) for name, value in flags.items() if value}
    if "nats_url" in given and shown(given["nats_url"]) != given["nats_url"]:
        given["nats_url"] = "URL"
    return " ".join([COMMAND, *(f"--{name.replace('_', '-')} {shlex.quote(value)}" for name, value in given.items())])


@contextmanager
def _created(path: Path | None) -> Iterator[IO[bytes] | None]:
    try:
        file = path.open("xb") if path else None
    except FileExistsError:
        raise click.UsageError(f"--record: {path} exists already: name a new file") from None
    except OSError as error:
        raise click.UsageError(f"--record: {path} cannot be written: {error.strerror}") from None
    try:
        yield file
    finally:
        if file:
            with suppress(OSError):  # only what a failed write left over, and that is reported
                file.close()
