"""JSON Pointers, as models write them."""

import re
from urllib.parse import unquote

Path = tuple[str, ...]
NOWHERE = object()


def value_of(data: object, field: str) -> object:
    """None for a field that `data` lacks."""
    return None if (value := value_at(data, path_of(field, data))) is NOWHERE else value


def path_of(pointer: str, root: object) -> Path:
    """Models leave out the first slash, and count from the object that holds `data`."""
    pointer = unquote(pointer[1:]) if pointer.startswith("#") else pointer
    steps = pointer.removeprefix("/").split("/") if pointer.strip("/") else []
    path = tuple(step.replace("~1", "/").replace("~0", "~") for step in steps)
    return path[1:] if path[:1] == ("data",) and value_at(root, path) is NOWHERE else path


def pointer_to(path: Path) -> str:
    return "".join("/" + step.replace("~", "~0").replace("/", "~1") for step in path)


def value_at(value: object, path: Path) -> object:
    for step in path:
        if isinstance(value, list) and re.fullmatch(r"0|[1-9][0-9]{0,9}", step) and int(step) < len(value):
            value = value[int(step)]
        else:
            value = value.get(step, NOWHERE) if isinstance(value, dict) else NOWHERE
    return value
