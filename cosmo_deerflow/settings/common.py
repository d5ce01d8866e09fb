"""The settings that every host shares: where NATS is, and how much work to take."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, field_validator

from cosmo_deerflow.errors import quoted

USER_KEY = r"U[A-Z2-7]{55}"
# Logs and metrics give these names to callers who have none.
RESERVED_NAMES = ("signed", "unsigned", "workflow")


def _split(value: object) -> object:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


CommaSeparated = BeforeValidator(_split)
Names = Annotated[tuple[str, ...], CommaSeparated, Field(min_length=1)]


def refuse_bool(value: object) -> object:
    """Raises ValueError for true and false, which pydantic would take for the numbers 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("must not be true or false")
    return value


def shown(url: str) -> str:
    """Server URLs without their credentials."""
    if url.startswith("sqlite:"):
        return url
    if url.startswith("postgres"):  # its hosts share one login
        return re.sub(r"(?<=://).*@|\?.*", "", url)
    if "@" in url and not all("@" in part for part in url.split(",")):  # a password may hold a comma
        url = url.rpartition("@")[2]
    return ",".join(re.sub(r"(?s)^(\s*\w+://)?(?:.*@)?([^?#]*).*", r"\1\2", part) for part in url.split(","))


class NatsSettings(BaseModel):
    """The settings that say where NATS is, and how to log in."""

    nats_context: str | None = Field(None, description="A NATS CLI context. Default: the selected one.")
    nats_url: SecretStr | None = Field(
        None, description="NATS server, or several with commas; may hold a token or user:password."
    )
    nats_creds: Path | None = Field(None, description="NATS credentials file.")
    nats_nkey: Path | None = Field(None, description="File with the seed of a NATS user NKey.")
    nats_ca_file: Path | None = Field(None, description="PEM file of the CA that signed the NATS server.")


class NamedCaller(BaseModel):
    """One `[callers.NAME]` table: a verified sender, and its limits."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    key: str
    first_key: str | None = None
    deerflow_user: str | None = None
    max_runs: int | None = Field(None, ge=1)
    daily_tokens: int | None = Field(None, ge=1)
    operator: bool = False

    @property
    def identity(self) -> str:
        """The NKey that the caller's jobs, limits and memory are kept under. It outlasts a change of `key`."""
        return self.first_key or self.key

    @field_validator("key", "first_key")
    @classmethod
    def _is_user_key(cls, key: str | None) -> str | None:
        if key is None:
            return None
        if not re.fullmatch(USER_KEY, key.upper()):
            seed = "; this is a seed, which only the caller may know" if key.upper().startswith("SU") else ""
            raise ValueError(f"must be a public user NKey: 56 characters that begin with U{seed}")
        return key.upper()

    @field_validator("deerflow_user")
    @classmethod
    def _is_user_id(cls, user: str | None) -> str | None:
        if user is not None and not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", user):
            raise ValueError(
                "must be the account's id, not its email: /api/v1/auth/me shows it to whoever is logged in"
            )
        return user

    _true_is_no_number = field_validator("max_runs", "daily_tokens", mode="before")(refuse_bool)


class HostSettings(BaseModel):
    """The settings that say how much work to take, and from whom."""

    callers: dict[str, NamedCaller] = Field({}, description="Named senders. With any, only listed senders may call.")
    max_runs: int = Field(256, ge=1, description="Runs at once, detached ones included.")
    max_queue: int = Field(1024, ge=0, description="Prompts that may wait for a free run.")
    run_timeout_s: float = Field(3600, gt=0, description="A run is cancelled this long after its prompt came.")
    query_timeout_s: float = Field(300, gt=0, description="How long a Synadia caller has to answer a question.")
    drain_s: float = Field(25, ge=0, description="How long runs get to finish at shutdown.")
    shared_memory: bool = Field(
        False, description="Serve callers although they would share DeerFlow's long-term memory."
    )
    tool_outputs: bool = Field(False, description="Show callers what tools return.")

    @field_validator("callers")
    @classmethod
    def _are_distinct(cls, callers: dict[str, NamedCaller]) -> dict[str, NamedCaller]:
        by_name: dict[str, str] = {}
        by_key: dict[str, str] = {}
        for name, caller in callers.items():
            if not re.fullmatch(r"\w[\w.@-]{0,63}", name):
                raise ValueError(f"the name {quoted(name)} must be 1 to 64 letters, digits, `_`, `-`, `.` or `@`")
            if name.casefold() in RESERVED_NAMES:
                raise ValueError(f"the name {name} stands for callers who have none: choose another")
            if (other := by_name.setdefault(name.casefold(), name)) != name:
                raise ValueError(f"{other} and {name} differ only in letter case")
            for key in (caller.key, caller.identity):
                if (other := by_key.setdefault(key, name)) != name:
                    was_replaced = key in (caller.first_key, callers[other].first_key)
                    raise ValueError(f"{other} and {name} have the same key" + ", or had it first" * was_replaced)
        return callers
