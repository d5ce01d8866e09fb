"""Conversation keys, handles, and the threads that they stand for.

key --hash--> locator --hash with the scope and the sender--> thread id

A handle holds the locator and the id of a run or a job. So nothing that a caller sends names a thread,
and in another scope, or from another sender, the same key or handle leads to no thread at all.

Where a TASK names a `user`, the locator and an issued key end in a tag of that name. So they lead to that user's
memory by themselves.
"""

import hashlib
import json
import re
import secrets
from dataclasses import dataclass

from cosmo_deerflow.errors import NotFound

LOCATOR_CHARS = TAG_CHARS = 24
_ISSUED_KEY = re.compile(rf"c1_[0-9a-f]{{32}}([0-9a-f]{{{TAG_CHARS}}})?")
_HANDLE = re.compile(rf"h1_([0-9a-f]{{{LOCATOR_CHARS}}}(?:[0-9a-f]{{{TAG_CHARS}}})?)_([A-Za-z0-9_-]{{1,64}})")
_JOB_ID = re.compile(r"j1_[0-9a-f]{24}")
_UUID = re.compile(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_SAMPLES = ("550e8400", "123e4567", "f47ac10b", "3fa85f64", "9b1deb4d", "1b9d6bcd", "7c9e6679", "a1b2c3d4", "12345678")


def digest(*parts: str, chars: int = 32) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:chars]


def new_key() -> str:
    return f"c1_{secrets.token_hex(16)}"


def looks_issued(key: str) -> bool:
    return _ISSUED_KEY.fullmatch(key) is not None


def job_id_of(*parts: str) -> str:
    """A job's id is no secret: neither a key nor a handle follows from it."""
    return "j1_" + digest("job", *parts, chars=24)


def is_job_id(text: str) -> bool:
    return _JOB_ID.fullmatch(text) is not None


def is_handle(text: str) -> bool:
    return _HANDLE.fullmatch(text) is not None


def is_uuid(text: str) -> bool:
    return _UUID.fullmatch(text) is not None


def looks_random(uuid: str) -> bool:
    """Whether it is of version 4, and none of those that manuals print and models repeat, or a pattern."""
    digits = uuid.lower().replace("-", "")
    return digits[12] == "4" and not digits.startswith(_SAMPLES) and len(set(digits)) > 7


def normal_key(key: str) -> str:
    return key.lower() if is_uuid(key) else key


def tag_of_user(user: str | None) -> str:
    return "" if user is None else digest("tag", user, chars=TAG_CHARS)


def locator_of(key: str, user: str | None = None) -> str:
    """A key that a caller chose is another for each `user`. An issued one has its own."""
    issued = _ISSUED_KEY.fullmatch(key)
    return digest("locator", key, chars=LOCATOR_CHARS) + ((issued[1] or "") if issued else tag_of_user(user))


def tag_in(locator: str) -> str:
    return locator[LOCATOR_CHARS:]


def thread_of(scope: str, sender: str, locator: str, user: str | None = None) -> str:
    """With DeerFlow's token, making a thread takes it from its owner: so there the id holds the `user`."""
    return "cd-" + digest("thread", scope, sender, locator, *([user] if user else []))


def unknown_handle() -> NotFound:
    return NotFound("No such run: the handle was not handed out here, or its thread was deleted")


def unknown_conversation() -> NotFound:
    return NotFound("No such conversation: the key was not handed out here, or its thread was deleted")


@dataclass(frozen=True, slots=True)
class Handle:
    """The way back to a job. `target` is one of its runs, or the job's own id."""

    locator: str
    target: str

    @classmethod
    def read(cls, value: object) -> "Handle":
        match = _HANDLE.fullmatch(value) if isinstance(value, str) else None
        if match is None:
            raise unknown_handle()
        return cls(match[1], match[2])

    def __str__(self) -> str:
        return f"h1_{self.locator}_{self.target}"
