"""`cosmo-deerflow tools`."""

import json
from contextlib import aclosing
from pathlib import Path

import click

from cosmo_deerflow.cli.flags import setting_flags, settings_from
from cosmo_deerflow.host.process import Process, serve
from cosmo_deerflow.settings.common import NatsSettings
from cosmo_deerflow.settings.tools import DEFAULT_TOOLS_PORT
from cosmo_deerflow.tools.install import TOKEN_VARIABLE, deerflow_entry, install, interceptor_source
from cosmo_deerflow.tools.server import checked_token, own_database, serve_tools

SETTINGS = (
    *("tools_port", "tools_host", "tools_token", *NatsSettings.model_fields),
    *("synapse", "namespace", "job_store", "drain_s"),
)


@click.command()
@click.option(
    "--install",
    "checkout",
    metavar="DEERFLOW_DIR",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Put the entry and the interceptor into that checkout of DeerFlow, and exit.",
)
@click.option("--print-entry", is_flag=True, help="Print the entry for DeerFlow's extensions_config.json, and exit.")
@click.option("--print-interceptor", is_flag=True, help="Print DeerFlow's cosmo_deerflow_interceptor.py, and exit.")
@setting_flags(
    SETTINGS,
    tools_port=f"The MCP server's port. Default: {DEFAULT_TOOLS_PORT}.",
    job_store="The hosts' job store, as sqlite:///PATH or postgresql://... It shows which job makes a call.",
    drain_s="How long tool calls get to finish at shutdown. Default: {default}.",
)
def tools(checkout: Path | None, print_entry: bool, print_interceptor: bool, **flags: object) -> None:
    """Serve each [tools.NAME] of the config file to DeerFlow, as an MCP server."""
    if bool(checkout) + print_entry + print_interceptor > 1:
        raise click.UsageError("Give one of --install, --print-entry and --print-interceptor")
    settings = settings_from(flags)
    entry = json.dumps(deerflow_entry(settings), indent=2)

    async def host(process: Process) -> None:
        await checked_token(settings)
        if database := own_database(settings):
            await process.stack.enter_async_context(aclosing(database))
        drain = await serve_tools(process, database)
        click.echo(entry)
        await process.wait()
        await drain(settings.drain_s)

    if checkout:
        written = [f"Wrote {click.format_filename(path)}" for path in install(checkout, settings)]
        click.echo("\n".join(written) or "It was installed already.")
        click.echo(f"DeerFlow needs {TOKEN_VARIABLE} in its environment. Restart it, or rebuild its image.")
    elif print_entry or print_interceptor:
        click.echo(entry if print_entry else interceptor_source().rstrip())
    else:
        serve(settings, host)
