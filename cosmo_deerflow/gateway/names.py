"""Names for uploads. DeerFlow writes each over whatever has its name."""

import posixpath
import unicodedata
from collections.abc import Iterable

from cosmo_deerflow.model.files import MAX_NAME_BYTES

_CONVERTIBLE = frozenset({".pdf", ".ppt", ".pptx", ".xls", ".xlsx", ".doc", ".docx"})


def needs_conversion(name: str) -> bool:
    """Whether DeerFlow's file tools can read the file only through `uploads.auto_convert_documents`."""
    return posixpath.splitext(name)[1].lower() in _CONVERTIBLE


def stored_name(name: str) -> str:
    """A multipart form escapes quotes, and DeerFlow keeps the escape."""
    return name.replace('"', "%22")


def _key(name: str) -> str:
    """Equal for names that some file system takes as one."""
    return unicodedata.normalize("NFC", stored_name(name)).casefold()


def _written_by(name: str) -> set[str]:
    return {_key(name), _key(posixpath.splitext(name)[0] + ".md")} if needs_conversion(name) else {_key(name)}


def _numbered(name: str, number: int) -> str:
    stem, extension = posixpath.splitext(stored_name(name))
    tail = f"_{number}{extension[:32]}"
    return stem.encode()[: MAX_NAME_BYTES - len(tail.encode())].decode(errors="ignore") + tail


def upload_names(wanted: Iterable[str], taken: Iterable[str]) -> list[str]:
    """Names under which neither a file nor its conversion overwrites another: `a.txt`, `a_1.txt`."""
    used = {_key(name) for name in taken}
    tried: dict[str, int] = {}
    names = []
    for original in wanted:
        name = original
        while used & _written_by(name) or len(stored_name(name).encode()) > MAX_NAME_BYTES:
            tried[original] = tried.get(original, 0) + 1
            name = _numbered(original, tried[original])
        used |= _written_by(name)
        names.append(name)
    return names
