"""Writes cosmo_deerflow/settings/keywords.py from the settings' fields. Run it after you change a setting.

A type checker reads `**settings: Unpack[...]` only from a TypedDict that is spelt out in a file. It cannot take the
models instead, since a caller gives a str where a field holds a SecretStr, and None for any setting that is unset.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Union, get_args, get_origin

from pydantic import BaseModel, SecretStr

from cosmo_deerflow.model.requests import Mode
from cosmo_deerflow.settings import loading
from cosmo_deerflow.settings.common import NamedCaller
from cosmo_deerflow.settings.loading import Settings
from cosmo_deerflow.settings.tools import ToolSettings

PATH = Path(loading.__file__).with_name("keywords.py")
HEAD = '''\
# Generated from the settings' fields by scripts/write_keywords.py. Do not edit.
"""The settings as typed keywords, for `**settings: Unpack[...]`. None counts as unset."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Required, TypedDict

from cosmo_deerflow.model.requests import Mode
'''
CLIENT_SETTINGS = ("agent", "owner", "session", "caller_grace_s", "key_secret")
GIVEN_AS: dict[object, str] = {
    **{plain: plain.__name__ for plain in (str, int, float, bool)},
    NoneType: "None",
    SecretStr: "str",
    Path: "str | Path",
    Mode: "Mode",
    NamedCaller: "CallerKeywords",
    ToolSettings: "Mapping[str, object]",
}


def given_as(held: object) -> str:
    """The type that a caller gives for a field of the type `held`."""
    origin, args = get_origin(held), get_args(held)
    if origin is Annotated:
        return given_as(args[0])
    if origin in (Union, UnionType):
        return " | ".join(map(given_as, args))
    if origin is tuple:
        return f"Sequence[{given_as(args[0])}]"
    if origin is dict:
        return f"Mapping[str, {given_as(args[1])}]"
    return GIVEN_AS[held]


def setting_keys(names: Iterable[str]) -> Iterator[str]:
    for name in names:
        yield f"{name}: {given_as(Settings.model_fields[name].annotation).removesuffix(' | None')} | None"


def table_keys(table: type[BaseModel]) -> Iterator[str]:
    for name, field in table.model_fields.items():
        given = given_as(field.annotation)
        yield f"{name}: Required[{given}]" if field.is_required() else f"{name}: {given}"


def name_of(model: type) -> str:
    return "TypedDict" if model is BaseModel else model.__name__.replace("Settings", "Keywords")


def typed_dict(name: str, bases: Iterable[str], doc: str | None, keys: Iterable[str]) -> str:
    body = "".join(f"    {key}\n" for key in keys)
    return f'class {name}({", ".join(bases)}, total=False):\n    """{doc}"""\n\n{body}'


def source() -> str:
    classes = [typed_dict("CallerKeywords", ["TypedDict"], "One entry of `callers`.", table_keys(NamedCaller))]
    for model in reversed(Settings.__mro__[1 : Settings.__mro__.index(BaseModel)]):
        keys = setting_keys(model.__annotations__)
        classes.append(typed_dict(name_of(model), map(name_of, model.__bases__), model.__doc__, keys))
    classes += [
        typed_dict(
            "SettingKeywords",
            map(name_of, Settings.__bases__),
            "Every setting but `neuron_id`, which most constructors take as a parameter of their own.",
            setting_keys(name for name in Settings.__annotations__ if name != "neuron_id"),
        ),
        typed_dict("AllKeywords", ["SettingKeywords"], Settings.__doc__, setting_keys(["neuron_id"])),
        typed_dict("ConnectKeywords", ["NatsKeywords"], "The settings of a Client.", setting_keys(CLIENT_SETTINGS)),
    ]
    return "\n\n".join([HEAD, *classes])


if __name__ == "__main__":
    PATH.write_text(source())
