"""`cosmo-deerflow backup`."""

import asyncio
from pathlib import Path

import click

from cosmo_deerflow.cli.flags import setting_flags, settings_from
from cosmo_deerflow.store.copying import back_up
from cosmo_deerflow.store.opening import store_url


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@setting_flags(["job_store", "deerflow_url"], deerflow_url="The DeerFlow whose default job store is meant.")
def backup(file: Path, **flags: object) -> None:
    """Copy the job store to FILE, a new SQLite file that only you can read. The hosts may go on running."""
    if ":/" in str(file):  # a URL may hold a password, which no error may quote
        raise click.UsageError("FILE must be a file's name. To move the store to another database, use `restore`")
    jobs = asyncio.run(back_up(store_url(settings_from(flags)), file.absolute()))
    click.echo(f"Copied the job store, with {jobs} jobs, to {click.format_filename(file)}")
