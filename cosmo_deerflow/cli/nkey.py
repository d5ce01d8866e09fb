"""`cosmo-deerflow nkey`."""

import json
import os
import re
import secrets
from pathlib import Path

import click
import nkeys
from synadia_ai.agents import NatsContextError, read_context_file

from cosmo_deerflow.bus.credentials import public_key_in
from cosmo_deerflow.errors import BadSetting
from cosmo_deerflow.settings.editing import replacing

_SERVER = r"(nats|tls|wss?)://[^\s@,/]+(/[^\s@,]*)?"


def _context_path(name: str) -> Path:
    """Where the NATS CLI and Synadia's SDK look for it."""
    config_home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return Path(os.environ.get("NATS_CONFIG_HOME") or config_home / "nats").expanduser() / "context" / f"{name}.json"


def _context(name: str, url: str, seed_file: Path) -> bytes:
    """A context that is there keeps its other fields. It may get a new key or a new URL, but is not taken over."""
    ours = {"url": url, "nkey": str(seed_file)}
    try:
        fields = read_context_file(name).fields if _context_path(name).exists() else ours
    except NatsContextError as error:
        raise BadSetting(str(error)) from None
    is_same_login = fields.get("url") == url or fields.get("nkey") == str(seed_file)
    if not (fields.get("nkey") and is_same_login) or fields.get("creds") or fields.get("user_jwt"):
        raise BadSetting(f"The NATS context {name} is for another login: choose another name with --nats-context")
    return json.dumps({**fields, **ours}, indent=2).encode() + b"\n"


def _save(path: Path, data: bytes) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with replacing(path, data):
        click.echo(f"Wrote {click.format_filename(path)}", err=True)


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--nats-url", metavar="URL", help="Also save a NATS context that logs in to this server with the key.")
@click.option("--nats-context", metavar="NAME", default="team", show_default=True, help="That context's name.")
def nkey(file: Path, nats_url: str | None, nats_context: str) -> None:
    """Make a user NKey, unless FILE has one, and print its public key. FILE holds the seed: give it to nobody."""
    if nats_url and not re.fullmatch(f"(?i){_SERVER}(,{_SERVER})*", nats_url):
        raise click.UsageError("--nats-url must be a URL such as nats://localhost:4222, with no password")
    if nats_context == "current" or not re.fullmatch(r"\w[\w-]{0,63}", nats_context):
        raise click.UsageError("--nats-context must be 1 to 64 letters, digits, `_` or `-`, and not `current`")
    file = file.expanduser().absolute()
    try:
        context = _context(nats_context, nats_url, file) if nats_url else None
        if not file.exists():
            _save(file, nkeys.encode_seed(secrets.token_bytes(32), nkeys.PREFIX_BYTE_USER))
        key = public_key_in(file)
        if context:
            _save(_context_path(nats_context), context)
    except OSError as error:
        raise BadSetting(f"{error.filename or file} cannot be written: {error.strerror}") from None
    click.echo(key)
