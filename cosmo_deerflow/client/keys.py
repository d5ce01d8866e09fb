"""The keys of an unsigned caller, which are derived from a secret that only the caller has."""

import hashlib
import hmac
import uuid

from cosmo_deerflow.errors import BadSetting
from cosmo_deerflow.model.ids import is_uuid
from cosmo_deerflow.settings.loading import Settings
from cosmo_deerflow.settings.secret_files import KEY_SECRET, parse_secret, read_secret


def secret_of(settings: Settings) -> bytes | None:
    """The secret for keys. A `key_secret` that holds the text of the secret's file gives that file's keys."""
    if settings.key_secret is None:
        return read_secret(KEY_SECRET)
    text = settings.key_secret.get_secret_value()
    return parse_secret(text) or hashlib.sha256(text.encode()).digest()


def is_random(key: str) -> bool:
    """Whether `key` is a random UUID. Such a key is sent as it is, since other clients may know it."""
    return is_uuid(key) and uuid.UUID(key).version == 4


def unsigned_key(key: str, secret: bytes | None) -> str:
    """The UUID that stands for `key`, which nobody without the secret can guess."""
    if secret is None:  # a secret made here might not outlive this container, and the key would then pay again
        raise BadSetting("An unsigned text key needs a secret, and there is none here").then(
            "Run `cosmo-deerflow secret` once; in a container, set COSMO_DEERFLOW_KEY_SECRET to what its --show prints"
        )
    return str(uuid.UUID(bytes=hmac.digest(secret, key.encode(), "sha256")[:16], version=4))
