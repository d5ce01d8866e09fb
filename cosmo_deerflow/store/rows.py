"""What the parts of the store share: whose rows a host serves, and values as JSON."""

import functools
import unicodedata
from collections.abc import Callable, Sequence
from typing import Protocol

import msgspec

from cosmo_deerflow import schemas
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.jobs import Job
from cosmo_deerflow.model.stored import Prompt
from cosmo_deerflow.store.database import Database, Row, T, query

SERVED = "scope = $1 AND realm IN ($2, $3)"
TOKEN_REALM = "token"
encode = msgspec.json.encode


@functools.cache
def _decoder(shape: type[T]) -> Callable[[bytes], T]:
    return msgspec.json.Decoder(shape).decode


def decode(shape: type[T], body: bytes) -> T:
    read: Callable[[bytes], T] = _decoder(shape)  # type: ignore[arg-type]
    return read(body)


def folded(*texts: str | None) -> str | None:
    """Texts as a search compares them, each on a line. None if all are blank."""
    lines = (
        " ".join(unicodedata.normalize("NFKC", text).casefold().replace("\0", " ").split()) for text in texts if text
    )
    return "\n".join(filter(None, lines)) or None


def words_of(prompt: Prompt | None, key: str | None = None) -> str | None:
    return folded(schemas.without_instruction(prompt.text) if prompt and not prompt.is_ours else None, key)


class Credentials(Protocol):
    """How a host reaches DeerFlow."""

    @property
    def login(self) -> str | None:
        """The name of its login, which is empty if DeerFlow needs none. None if it has only the token."""

    @property
    def uses_token(self) -> bool: ...


class Rows:
    """The rows of one scope that belong to this host's DeerFlow login, or to the token if it has that."""

    def __init__(self, database: Database, scope: str, credentials: Credentials) -> None:
        self.database = database
        self.scope = scope
        self._credentials = credentials

    @property
    def served(self) -> tuple[str, str, str]:
        """The arguments of SERVED."""
        login, token = self._credentials.login, TOKEN_REALM if self._credentials.uses_token else ""
        return self.scope, "" if login is None else self.realm(None), token

    def now(self) -> float:
        return self.database.now()

    def realm(self, user: str | None) -> str:
        return TOKEN_REALM if user else f"login:{self._credentials.login}"

    def key_id(self, sender: str, key: str) -> str:
        """A hash, since PostgreSQL cannot index the longest keys."""
        return ids.digest("key", self.scope, sender, ids.normal_key(key))

    def key_id_of(self, job: Job) -> str | None:
        return self.key_id(job.run.sender, job.key.text) if job.key else None

    async def select(self, statement: str, *arguments: object) -> Sequence[Row]:
        """For a statement that has SERVED, and so counts its own arguments from `$4`."""
        return await self.database.read(query(statement, *self.served, *arguments))

    async def look_up(self, statement: str, *arguments: object) -> Sequence[Row]:
        """A `select` of one row, by an index."""
        return await self.database.read(query(statement, *self.served, *arguments), "quick")

    async def change(self, statement: str, *arguments: object) -> Sequence[Row]:
        return await self.database.write(query(statement, *self.served, *arguments))
