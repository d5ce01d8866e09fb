"""The secrets that an OS user keeps in the state folder: the one for keys, and the way into `start --local`'s NATS."""

import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from cosmo_deerflow.errors import BadSetting
from cosmo_deerflow.settings.loading import state_folder

KEY_SECRET, NATS_TOKEN = "key-secret", "nats-token"
NATS_PORT = 4222
_SECRET = re.compile(r"(?i)(?:v1:)?([0-9a-f]{64})")


def secret_path(name: str) -> Path:
    return state_folder() / name


def parse_secret(text: str) -> bytes | None:
    return bytes.fromhex(found[1]) if (found := _SECRET.fullmatch(text.strip())) else None


def read_secret(name: str) -> bytes | None:
    """The secret of that name, or None if there is none yet."""
    path = secret_path(name)
    with _explained(path):
        if not path.exists():
            return None
        secret = parse_secret(path.read_text("utf-8-sig", "replace"))
    if secret is None:  # with a new secret, every key would be a new job, to be paid for again
        raise BadSetting(f"{path} is damaged: it must hold `v1:` and 64 hex digits").then(
            "Restore it, or delete it to start afresh"
        )
    return secret


def ensure_secret(name: str) -> bytes:
    """The secret, made if there is none. A link never replaces a file, so racing processes all get the same one."""
    while (secret := read_secret(name)) is None:
        with _explained(path := secret_path(name)):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # mode 0600
                draft.write(f"v1:{secrets.token_hex(32)}\n")
                draft.flush()
                os.fsync(draft.fileno())
                with suppress(FileExistsError):
                    os.link(draft.name, path)
                    continue
                path.stat()  # raises for a link that leads nowhere
    return secret


@contextmanager
def published_url(url: str) -> Iterator[Path]:
    """Keeps the URL of our own NATS, with its token, where `with_local_token` and stock tools find it."""
    path = _url_path(urlsplit(url).port or NATS_PORT)
    with _explained(path), open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(f"{url}\n")
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def with_local_token(url: str) -> str:
    """`url`, with the token if it names this user's `start --local` and has no credentials of its own."""
    if named := re.fullmatch(r"(?i)(?:nats://)?(?:127\.0\.0\.1|localhost)(?::(\d{1,5}))?/?", url):
        with suppress(OSError):
            return _url_path(int(named[1] or NATS_PORT)).read_text().strip() or url
    return url


def _url_path(port: int) -> Path:
    return state_folder() / f"nats-{port}.url"


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadSetting(f"A secret cannot be kept in {path}: {error.strerror}").then(
            "Set XDG_STATE_HOME to a folder that you can write"
        ) from None
