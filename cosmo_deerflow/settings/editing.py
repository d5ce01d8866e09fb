"""Changes the `[callers.NAME]` tables of a config file, and leaves its comments and the rest as they were written."""

import codecs
import os
import re
import secrets
import tempfile
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import InlineTable, Table

from cosmo_deerflow.errors import BadSetting


def _spelling(setting: str, keys: Iterable[str]) -> str:
    """The setting's name as the file spells it, which may be in any letter case and with hyphens."""
    return next((key for key in keys if key.lower().replace("-", "_") == setting), setting)


class ConfigText:
    """The text of a config file that has been loaded, and so is valid."""

    def __init__(self, data: bytes) -> None:
        self._bom = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
        self._newline = "\r\n" if b"\r\n" in data else "\n"
        self._text = data.decode("utf-8-sig").replace("\r\n", "\n")
        self._values = tomllib.loads(self._text)  # each change is made here too, to check the text against
        self._callers = _spelling("callers", self._values)

    def add(self, name: str, key: str) -> None:
        self._values.setdefault(self._callers, {})[name] = {"key": key}
        with self._document() as document:
            if isinstance(callers := document.get(self._callers), InlineTable):
                callers[name] = tomlkit.value(f"{{key = {tomlkit.string(key).as_string()}}}")
                return
        self._text = self._text.rstrip("\n") + "\n\n" + tomlkit.dumps({self._callers: {name: {"key": key}}})

    def set(self, name: str, setting: str, value: str) -> None:
        values = self._values[self._callers][name]
        values[setting := _spelling(setting, values)] = value
        with self._document() as document:
            document[self._callers][name][setting] = value

    def remove(self, name: str) -> None:
        """Keeps the table's comment lines, since tomlkit counts those above the next table among them."""
        del self._values[self._callers][name]
        mark = secrets.token_hex(16)
        with self._document() as document:
            table = document[self._callers][name]
            if isinstance(table, Table) and not table.is_super_table():
                table.clear()
                table.comment(mark)
            else:
                del document[self._callers][name]
        self._text = re.sub(rf"(?m)^.*{mark}\n*", "", self._text)

    def encoded(self) -> bytes:
        try:
            is_as_meant = tomllib.loads(self._text) == self._values
        except tomllib.TOMLDecodeError:
            is_as_meant = False
        if not is_as_meant:
            raise _not_editable()
        return self._bom + self._text.replace("\n", self._newline).encode()

    @contextmanager
    def _document(self) -> Iterator[Any]:
        try:
            yield (document := tomlkit.parse(self._text))
        except TOMLKitError:
            raise _not_editable() from None
        self._text = document.as_string()


def _not_editable() -> BadSetting:
    return BadSetting("The config file's callers are laid out in a way that cannot be edited safely").then(
        "Change them by hand, and run `cosmo-deerflow callers sync`"
    )


@contextmanager
def replacing(path: Path, data: bytes, new_mode: int = 0o600) -> Iterator[Path]:
    """Gives a draft with `data`, which takes the place of `path` in one step unless the block raises.

    A file that is there keeps its mode and its owner, and a link keeps leading to it.
    """
    path = path.resolve()
    descriptor, name = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    draft = Path(name)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        old, own = path.stat() if path.exists() else None, draft.stat()
        if old and (old.st_uid, old.st_gid) != (own.st_uid, own.st_gid):
            os.chown(draft, old.st_uid, old.st_gid)
        draft.chmod(old.st_mode if old else new_mode)
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
