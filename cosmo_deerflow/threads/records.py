"""What we keep in DeerFlow's metadata, so that jobs can be found without the store. See docs/architecture.md."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from pydantic import JsonValue, TypeAdapter, ValidationError

from cosmo_deerflow.errors import GatewayError

MAIN = "cosmo_deerflow"  # of a thread, its ThreadRecord; of a run, its Run; of a prompt, its job's schema
SCOPE = "cosmo_deerflow_scope"
MAKER = "cosmo_deerflow_maker"  # a random number, by which a request knows that it made the thread
KEY = "cosmo_deerflow_key"
SESSION = "cosmo_deerflow_session"
RETIRED = "cosmo_deerflow_retired"
PINNED = "deerflow_pinned"  # DeerFlow's own

Metadata = dict[str, JsonValue]
R = TypeVar("R")


@dataclass(frozen=True, slots=True)
class ThreadRecord:
    """The conversation that a thread holds."""

    locator: str
    conversation: str
    made: bool = True  # False for a named session's thread that was there before us
    v: Literal[1] = 1


@dataclass(frozen=True, slots=True)
class KeyRecord:
    """A key's job, and the locator of its conversation. The key is taken once that job is stored or has a run."""

    job: str
    locator: str
    fingerprints: tuple[str, ...]
    key: str | None = None
    store: str | None = None  # the id of the job store that wrote this
    v: Literal[1] = 1


@functools.cache
def _adapter(shape: type) -> TypeAdapter[Any]:
    return TypeAdapter(shape)


def dump(record: object) -> Metadata:
    """Defaults are left out: DeerFlow repeats a run's metadata with each token."""
    shape: type = type(record)
    return {"v": 1, **_adapter(shape).dump_python(record, mode="json", exclude_defaults=True)}


def read(shape: type[R], metadata: Mapping[str, object], key: str = MAIN) -> R | None:
    if metadata.get(key) is None:
        return None
    try:
        record: R = _adapter(shape).validate_python(metadata[key])  # type: ignore[arg-type]
    except ValidationError as error:
        raise GatewayError(
            "DeerFlow holds metadata that this release cannot read: upgrade cosmo-deerflow on this host"
        ) from error
    return record
