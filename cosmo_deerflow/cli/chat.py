"""`cosmo-deerflow chat`."""

import asyncio
import logging
import sys
from contextlib import aclosing
from pathlib import Path
from typing import Any

import click

from cosmo_deerflow.cli.flags import settings_from
from cosmo_deerflow.cli.terminal.conversation import Conversation
from cosmo_deerflow.cli.terminal.options import prompt_options
from cosmo_deerflow.cli.terminal.peer import Peer, agent_flags
from cosmo_deerflow.cli.terminal.prompts import Choices
from cosmo_deerflow.client.nats import NatsTransport
from cosmo_deerflow.errors import BadInput
from cosmo_deerflow.settings.loading import Settings


@click.command()
@prompt_options
@click.option("--last", is_flag=True, help="Go on with the conversation of your last job.")
@agent_flags
def chat(files: tuple[Path, ...], out_dir: Path, last: bool, **flags: Any) -> None:
    """Talk with DeerFlow in the terminal. /help lists the commands, Ctrl-C stops a run, and Ctrl-D leaves."""
    choices = Choices(
        **{name: flags.pop(name) for name in ("mode", "model", "assistant", "token_budget", "wrap_up", "conversation")}
    )
    if last and choices.conversation:
        raise click.UsageError("--last cannot go with --continue")
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        raise click.UsageError("chat needs a terminal: in a script or a pipe, use `cosmo-deerflow ask`")
    logging.getLogger().addHandler(logging.NullHandler())  # a line on stderr would tear the editor
    try:
        if not asyncio.run(_run(settings_from(flags), choices, files, out_dir, last)):
            raise click.Abort
    except BadInput as error:
        raise click.UsageError(error.message) from None


async def _run(settings: Settings, choices: Choices, files: tuple[Path, ...], out_dir: Path, last: bool) -> bool:
    async with aclosing(NatsTransport(settings)) as transport:
        peer = await Peer.find(transport)
        await transport.host()
        return await Conversation(peer, choices, files, out_dir).run(from_last=last)
