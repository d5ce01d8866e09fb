"""The keys of an unsigned caller, which are derived from a secret of its OS user."""

import hmac
import os
import re
import secrets
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

from cosmo_deerflow.errors import BadSetting
from cosmo_deerflow.model.ids import is_uuid
from cosmo_deerflow.settings.loading import state_folder

_SECRET = re.compile(r"(?i)v1:([0-9a-f]{64})")


def has_secret() -> bool:
    return os.path.exists(_secret_path())


def unsigned_key(key: str) -> str:
    """The UUID that stands for `key`, which nobody without this user's secret can guess."""
    if is_uuid(key) and uuid.UUID(key).version == 4:  # random already, and other clients may know it
        return key
    return str(uuid.UUID(bytes=hmac.digest(_secret(), key.encode(), "sha256")[:16], version=4))


def _secret_path() -> Path:
    return state_folder() / "key-secret"


def _secret() -> bytes:
    path = _secret_path()
    try:
        if not path.exists():
            _create(path)
        found = _SECRET.fullmatch(path.read_text("utf-8-sig", "replace").strip())
    except OSError as error:
        raise BadSetting(f"The secret for keys cannot be kept in {path}: {error.strerror}").then(
            "Set XDG_STATE_HOME to a folder that you can write"
        ) from None
    if found is None:  # a new one would make every key a new job, to be paid for again
        raise BadSetting(f"{path} is damaged: it must hold `v1:` and 64 hex digits").then(
            "Restore it, or delete it to start all keys afresh"
        )
    return bytes.fromhex(found[1])


def _create(path: Path) -> None:
    """A link never replaces a file, so processes that race here all end up with the first one's whole secret."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):  # mode 0600
        draft.write(f"v1:{secrets.token_hex(32)}\n")
        draft.flush()
        os.fsync(draft.fileno())
        os.link(draft.name, path)
