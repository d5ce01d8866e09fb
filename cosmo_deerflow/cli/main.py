"""The command group. A command's module is imported only when it runs."""

import gc
import keyword
import sys
from importlib import import_module

import click

from cosmo_deerflow import __version__
from cosmo_deerflow.errors import BadSetting, BridgeError, one_line

COMMANDS = {
    "start": "Serve DeerFlow as a Synadia agent, a Neuron or both.",
    "doctor": "Check the settings, and all that a host needs.",
    "configure": "Print the config file's path.",
    "callers": "Add or remove a caller, or replace a caller's key.",
    "backup": "Copy the job store to a file.",
    "restore": "Fill an empty job store from a backup or another store.",
    "import": "Bring the jobs that DeerFlow holds into the job store.",
    "usage": "Show the tokens that each caller has spent.",
    "erase": "Erase a caller's conversations and memory.",
    "demo": "Show the whole path on a stand-in, with no set-up.",
    "ask": "Send a prompt to DeerFlow, or to any agent or Neuron.",
    "chat": "Talk with DeerFlow in the terminal.",
    "jobs": "List, show, export and delete your jobs.",
    "replay": "Show a run that `ask --record` wrote.",
    "expose": "Republish any Neuron as a Synadia agent.",
    "attach": "Host a Synadia agent as a Neuron.",
    "tools": "Serve your agents to DeerFlow as tools.",
    "init": "Add DeerFlow to a `cosmo init` project.",
    "nkey": "Make a key for NATS, and a context that uses it.",
    "secret": "Make the secret for an unsigned caller's keys.",
}
"""Their lines in `--help` stand here, since to import them all takes a second."""
EXIT_FAILURE, EXIT_USAGE, EXIT_INTERRUPTED = 1, 2, 130


class _Commands(click.Group):
    """The commands, each imported when it is named."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        name = cmd_name + "_" * keyword.iskeyword(cmd_name)
        # What imports make stays for good, so no collection need walk it: not now, not later and not at the exit.
        gc.disable()
        try:
            command: click.Command = getattr(import_module(f"cosmo_deerflow.cli.{name}"), name)
        finally:
            gc.freeze()
            gc.enable()
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
def group() -> None:
    """DeerFlow as a cosmonapse Neuron and a Synadia agent on NATS."""


def main() -> None:
    """Every failure is one line on stderr."""
    try:
        sys.exit(group(prog_name="cosmo-deerflow", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(EXIT_USAGE)
    except click.ClickException as error:
        click.echo(f"error: {one_line(error.format_message())}", err=True)
        sys.exit(error.exit_code)
    except BridgeError as error:
        click.echo(f"error: {error}", err=True)
        sys.exit(EXIT_USAGE if isinstance(error, BadSetting) else EXIT_FAILURE)
    except click.Abort:
        sys.exit(EXIT_INTERRUPTED)
