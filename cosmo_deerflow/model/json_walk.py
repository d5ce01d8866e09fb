"""The parts of a JSON value, however deeply they are nested."""

from collections.abc import Iterator
from itertools import chain
from typing import Any


def parts(value: object, *, with_names: bool = False) -> Iterator[object]:
    """The value and all that it holds, in the order in which they are written."""
    pending = [value]
    while pending:
        yield (part := pending.pop())
        if isinstance(part, dict):
            pending += reversed(list(chain.from_iterable(part.items())) if with_names else part.values())
        elif isinstance(part, list):
            pending += reversed(part)


def strings(value: object, *, with_names: bool = False) -> Iterator[str]:
    return (part for part in parts(value, with_names=with_names) if isinstance(part, str))


def objects(value: object) -> Iterator[dict[str, Any]]:
    return (part for part in parts(value) if isinstance(part, dict))
