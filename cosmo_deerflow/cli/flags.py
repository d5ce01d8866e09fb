"""A flag for each setting, derived from its field."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

import click
from pydantic import SecretStr

from cosmo_deerflow.settings.loading import CONFIG_VARIABLE, DEFAULT_CONFIG_FILE, TABLES, Settings, load_settings

F = TypeVar("F", bound=Callable[..., object])


def _help(name: str, own: str | None) -> str:
    field = Settings.model_fields[name]
    default = field.default.get_secret_value() if isinstance(field.default, SecretStr) else field.default
    if own:
        return own.format(default=default)
    return f"{field.description}" + (f" Default: {default}." if default else "")


def setting_flags(names: Iterable[str] = Settings.model_fields, /, **helps: str) -> Callable[[F], F]:
    """Gives a command a flag for each of the settings `names`, and `--config-file`.

    A field describes what its setting means to `start`. `helps` has the help for those that mean something else
    here, with `{default}` for the default. Flags stay text, so that a value is checked the same way wherever it
    came from.
    """

    def decorate(command: F) -> F:
        for name in reversed([name for name in dict.fromkeys(names) if name not in TABLES]):
            flag = "--" + name.replace("_", "-")
            if Settings.model_fields[name].annotation is bool:
                option = click.option(f"{flag}/--no-{flag[2:]}", default=None, help=_help(name, helps.get(name)))
            else:
                option = click.option(flag, metavar="VALUE", help=_help(name, helps.get(name)))
            command = option(command)
        described = f"TOML file of settings. Default: ${CONFIG_VARIABLE}, or {DEFAULT_CONFIG_FILE}."
        return click.option("--config-file", type=click.Path(path_type=Path), help=described)(command)

    return decorate


def settings_from(flags: Mapping[str, object]) -> Settings:
    given = dict(flags)
    config_file = given.pop("config_file")
    return load_settings(given, None if config_file is None else str(config_file))
