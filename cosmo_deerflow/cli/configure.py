"""`cosmo-deerflow configure`."""

from pathlib import Path

import click

from cosmo_deerflow.cli.flags import setting_flags
from cosmo_deerflow.settings.loading import config_path


@click.command()
@setting_flags()
def configure(config_file: Path | None, **_: object) -> None:
    """Print the config file's path. Changes nothing."""
    click.echo(config_path(config_file))
