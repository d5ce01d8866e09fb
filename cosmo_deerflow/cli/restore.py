"""`cosmo-deerflow restore`."""

import asyncio
from pathlib import Path

import click
from pydantic import SecretStr, ValidationError

from cosmo_deerflow.cli.flags import setting_flags, settings_from
from cosmo_deerflow.errors import first_problem
from cosmo_deerflow.settings.common import shown
from cosmo_deerflow.settings.runs import SQLITE, RunSettings
from cosmo_deerflow.store import copying
from cosmo_deerflow.store.opening import store_url


def _url(source: str) -> str:
    if ":/" not in source:
        return f"{SQLITE}{Path(source).absolute()}"
    try:
        return store_url(RunSettings(job_store=SecretStr(source)))
    except ValidationError as error:
        raise click.UsageError(f"SOURCE is a file, or a URL as for {first_problem(error)}") from None


@click.command()
@click.argument("source")
@setting_flags(["job_store", "deerflow_url"], deerflow_url="The DeerFlow whose default job store is meant.")
def restore(source: str, **flags: object) -> None:
    """Fill the job store, which must be empty, from SOURCE: a backup's file, or another store's file or URL.

    No host may be using either. If it is cut, run it again. Give SOURCE's password in PGPASSWORD.
    """
    target = store_url(settings_from(flags))
    jobs = asyncio.run(copying.restore(_url(source), target))
    click.echo(f"The job store {shown(target)} has all of the source, with {jobs} jobs. Let no host use the source.")
