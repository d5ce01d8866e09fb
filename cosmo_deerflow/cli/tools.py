"""`cosmo-deerflow tools`."""

import json

import click

from cosmo_deerflow.cli.flags import setting_flags, settings_from
from cosmo_deerflow.host.process import Process, serve
from cosmo_deerflow.settings.common import NatsSettings
from cosmo_deerflow.tools.server import deerflow_entry, serve_tools

SETTINGS = ("tools_port", "tools_host", "tools_token", *NatsSettings.model_fields, "synapse", "namespace", "drain_s")


@click.command()
@click.option("--print-entry", is_flag=True, help="Print the entry for DeerFlow's extensions_config.json, and exit.")
@setting_flags(SETTINGS)
def tools(print_entry: bool, **flags: object) -> None:
    """Serve each [tools.NAME] of the config file to DeerFlow, as an MCP server."""
    settings = settings_from(flags)
    entry = json.dumps(deerflow_entry(settings), indent=2)

    async def host(process: Process) -> None:
        drain = await serve_tools(process)
        click.echo(entry)
        await process.wait()
        await drain(settings.drain_s)

    if print_entry:
        click.echo(entry)
    else:
        serve(settings, host)
