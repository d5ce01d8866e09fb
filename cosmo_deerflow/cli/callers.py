"""`cosmo-deerflow callers`."""

import base64
import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click
import nkeys

from cosmo_deerflow.cli.flags import setting_flags
from cosmo_deerflow.errors import BadSetting, nearest, quoted
from cosmo_deerflow.host import nats_accounts
from cosmo_deerflow.settings.common import USER_KEY
from cosmo_deerflow.settings.editing import ConfigText, replacing
from cosmo_deerflow.settings.loading import Settings, config_path, load_settings

# So it is on nats-server 2.10.27, where such an account gets "no responders" until then.
RELOAD_AGAIN = "Then reload NATS again: a new account's imports work only from its second reload."


@contextmanager
def _editing(config_file: Path | None) -> Iterator[tuple[Settings, ConfigText]]:
    """Gives the settings and their text. Then writes the changed text and NATS's accounts, or neither if one is bad."""
    path = config_path(config_file)
    load_settings(config_file=path)  # its errors say best what is wrong with a file
    try:
        with ExitStack() as stack:
            stack.callback(os.close, folder := os.open(path.parent, os.O_RDONLY))
            fcntl.flock(folder, fcntl.LOCK_EX)  # of two commands at once, the second must see the first's change
            yield load_settings(config_file=path), (text := ConfigText(path.read_bytes()))
            said = _write(path, text)
    except OSError as error:
        raise BadSetting(f"The files in {path.parent} cannot be changed: {error.strerror}") from None
    click.echo(said)


def _write(path: Path, text: ConfigText) -> str:
    accounts_path = nats_accounts.path_beside(path)
    with replacing(path, text.encoded()) as draft:
        try:
            settings = load_settings(config_file=draft)
        except BadSetting as error:
            raise BadSetting(f"Nothing was changed. {error.message.removesuffix(f' (from {draft})')}") from None
        accounts = nats_accounts.accounts_text(settings)
        if before := accounts_path.read_text("utf-8", "replace") if accounts_path.exists() else "":
            if not before.startswith(nats_accounts.HEADER):
                raise BadSetting(f"{accounts_path} was not written by this command: move it away")
            if accounts is None:
                raise BadSetting(f"{accounts_path} needs the host's NKey: set nats_nkey or nats_context as for `start`")
        if accounts is None:
            return f"Wrote {path}. The host has no plain NKey, so change NATS's users yourself. Then restart the hosts."
        again = (
            f" {RELOAD_AGAIN}" if before and nats_accounts.names_in(accounts) - nats_accounts.names_in(before) else ""
        )
        with replacing(accounts_path, accounts.encode(), 0o644):  # nats-server may run as another user
            return f"Wrote {path} and {accounts_path}. Reload NATS, and restart the hosts.{again}"


def _refuse_seeds(*words: str) -> None:
    """This comes before any check whose error would quote a word."""
    if any(re.search(r"SU[A-Z2-7]{56}", word.upper()) for word in words):
        raise click.UsageError("That is a seed, which only its owner may know. Have them make a new key")


def _public_key(word: str, name: str) -> str:
    """Checks the checksum too, since nats-server refuses its whole config for one mistyped key."""
    if not (re.fullmatch(USER_KEY, key := word.strip().upper()) and _has_its_checksum(key)):
        raise click.UsageError(f"The key of {quoted(name)} is not a public user NKey, or is mistyped: copy it again")
    return key


def _has_its_checksum(key: str) -> bool:
    raw = base64.b32decode(key)
    return bool(nkeys.crc16_checksum(raw[:-2]) == raw[-2:])


def _listed(name: str, settings: Settings) -> str:
    """The name as the file has it."""
    for listed in settings.callers:
        if listed.casefold() == name.casefold():
            return listed
    raise click.UsageError(f"There is no caller {quoted(name)}{nearest(name, settings.callers)}")


@click.group()
def callers() -> None:
    """Change [callers] in the config file, and write nats-accounts.conf beside it, with an account for each.

    A change takes effect once NATS is reloaded and the hosts are restarted.
    """


@callers.command()
@click.argument("words", metavar="NAME KEY [NAME KEY]...", nargs=-1, required=True)
@setting_flags([])
def add(words: tuple[str, ...], config_file: Path | None) -> None:
    """Add callers, each with the public key that `cosmo-deerflow nkey` gave them."""
    _refuse_seeds(*words)
    if len(words) % 2:
        raise click.UsageError("Give a NAME and a KEY for each caller")
    with _editing(config_file) as (settings, text):
        keys = {name.casefold(): caller.key for name, caller in settings.callers.items()}
        for name, word in zip(words[::2], words[1::2], strict=True):
            key = _public_key(word, name)
            if name.casefold() not in keys:
                text.add(name, keys.setdefault(name.casefold(), key))
            elif keys[name.casefold()] != key:
                raise click.UsageError(f"{quoted(name)} has another key. To replace it, use `callers rekey`")


@callers.command()
@click.argument("name")
@setting_flags([])
def remove(name: str, config_file: Path | None) -> None:
    """Remove a caller. Their waiting jobs are cancelled, and their other jobs and their memory stay."""
    _refuse_seeds(name)
    with _editing(config_file) as (settings, text):
        caller = settings.callers[name := _listed(name, settings)]
        if caller.key in (settings.allowed_senders or ()):
            raise click.UsageError(f"{name} could still call: first take their key out of allowed_senders")
        if len(settings.identities) == 1:
            raise click.UsageError(f"{name} is the last caller, and with no list anyone may call: add another first")
        for tool, options in settings.tools.items():
            if name.casefold() in map(str.casefold, options.callers or ()):
                raise click.UsageError(f"First take {name} out of tools.{tool}.callers")
        text.remove(name)
    click.echo(f"To erase the jobs and the memory of {name}: cosmo-deerflow erase {caller.identity}")


@callers.command()
@click.argument("name")
@click.argument("key")
@setting_flags([])
def rekey(name: str, key: str, config_file: Path | None) -> None:
    """Replace a caller's key. They keep their jobs, limits and memory, and the old key is refused."""
    _refuse_seeds(name, key)
    with _editing(config_file) as (settings, text):
        caller, key = settings.callers[name := _listed(name, settings)], _public_key(key, name)
        if key == caller.key:
            return
        if key == caller.first_key:
            raise click.UsageError(f"That key of {name} has been replaced before: have them make a new one")
        if {key, caller.key} & set(settings.allowed_senders or ()):
            raise click.UsageError(f"First take the old and the new key of {name} out of allowed_senders")
        text.set(name, "key", key)
        text.set(name, "first_key", caller.identity)


@callers.command()
@setting_flags([])
def sync(config_file: Path | None) -> None:
    """Write nats-accounts.conf again, after the config file was changed by hand."""
    with _editing(config_file):
        pass
