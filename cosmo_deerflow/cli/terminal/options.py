"""The options that `ask` and `chat` share."""

from collections.abc import Callable
from pathlib import Path
from typing import get_args

import click

from cosmo_deerflow.cli.flags import F
from cosmo_deerflow.client.uploads import checked_uploads
from cosmo_deerflow.errors import BadInput
from cosmo_deerflow.model.requests import Mode


def word(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    """Checks a flag's value. An empty one, as from an unset shell variable, must not pass for no flag at all."""
    if value is not None and not (value.strip() and value.strip().isprintable()):
        raise click.BadParameter("it is empty, or not printable")
    return value and value.strip()


def _files(ctx: click.Context, param: click.Parameter, paths: tuple[Path, ...]) -> tuple[Path, ...]:
    try:
        checked_uploads(paths)
    except BadInput as error:
        raise click.BadParameter(error.message) from None
    return paths


def out_dir_option(what: str) -> Callable[[F], F]:
    folder = click.Path(file_okay=False, writable=True, path_type=Path)
    return click.option("--out-dir", default=".", type=folder, help=f"Save {what} here. Default: the current folder.")


_OPTIONS = (
    click.option(
        "--file",
        "files",
        multiple=True,
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        callback=_files,
        help="Send this file with the prompt. May be repeated.",
    ),
    click.option("--mode", type=click.Choice(get_args(Mode), case_sensitive=False), help="Default: the host's."),
    click.option("--model", metavar="NAME", callback=word, help="Default: the host's. `/models` lists them."),
    click.option("--assistant", metavar="NAME", callback=word, help="Default: the host's."),
    click.option(
        "--budget", "token_budget", type=click.IntRange(min=1), metavar="TOKENS", help="Cancel a job that uses more."
    ),
    click.option("--wrap-up", is_flag=True, help="Write up what it has before the budget or the time is spent."),
    click.option(
        "--continue",
        "--conversation",
        "conversation",
        metavar="CONVERSATION",
        callback=word,
        help="Go on with this conversation.",
    ),
    out_dir_option("returned files"),
)


def prompt_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
