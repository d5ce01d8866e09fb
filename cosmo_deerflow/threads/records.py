"""What we keep in DeerFlow's metadata, so that jobs can be found without the store. See docs/architecture.md."""

from collections.abc import Mapping
from typing import Literal, TypeVar

from msgspec import Struct, ValidationError, convert, to_builtins
from pydantic import JsonValue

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


class ThreadRecord(Struct, frozen=True, omit_defaults=True):
    """The conversation that a thread holds."""

    locator: str
    conversation: str
    made: bool = True  # False for a named session's thread that was there before us
    v: Literal[1] = 1


class KeyRecord(Struct, frozen=True, omit_defaults=True):
    """A key's job, and the locator of its conversation. The key is taken once that job is stored or has a run."""

    job: str
    locator: str
    fingerprints: tuple[str, ...]
    key: str | None = None
    store: str | None = None  # the id of the job store that wrote this
    v: Literal[1] = 1


def dump(record: Struct) -> Metadata:
    """Defaults are left out: DeerFlow repeats a run's metadata with each token."""
    return {"v": 1, **to_builtins(record)}


def read(shape: type[R], metadata: Mapping[str, object], key: str = MAIN) -> R | None:
    if metadata.get(key) is None:
        return None
    try:
        return convert(metadata[key], shape)
    except ValidationError as error:
        raise GatewayError(
            "DeerFlow holds metadata that this release cannot read: upgrade cosmo-deerflow on this host"
        ) from error
