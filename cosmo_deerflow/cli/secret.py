"""`cosmo-deerflow secret`."""

import click

from cosmo_deerflow.settings.secret_files import KEY_SECRET, ensure_secret, secret_path


@click.command()
@click.option("--show", is_flag=True, help="Print the secret itself, as a value for key_secret.")
def secret(show: bool) -> None:
    """Make the secret from which unsigned text keys are derived, unless there is one. Prints its path."""
    made = ensure_secret(KEY_SECRET)
    click.echo(f"v1:{made.hex()}" if show else secret_path(KEY_SECRET))
