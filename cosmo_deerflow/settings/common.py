"""The settings that every host shares: where NATS is, and how much work to take."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SecretStr


def _split(value: Any) -> Any:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


CommaSeparated = BeforeValidator(_split)
Names = Annotated[tuple[str, ...], CommaSeparated, Field(min_length=1)]


def shown(url: str) -> str:
    """Server URLs without their credentials."""
    if "@" in url and not all("@" in part for part in url.split(",")):  # a password may hold a comma
        url = url.rpartition("@")[2]
    return ",".join(re.sub(r"(?s)^(\s*\w+://)?(?:.*@)?([^?#]*).*", r"\1\2", part) for part in url.split(","))


class NatsSettings(BaseModel):
    nats_context: str | None = Field(None, description="A NATS CLI context. Default: the selected one.")
    nats_url: SecretStr | None = Field(
        None, description="NATS server, or several with commas; may hold a token or user:password."
    )
    nats_creds: Path | None = Field(None, description="NATS credentials file.")
    nats_ca_file: Path | None = Field(None, description="PEM file of the CA that signed the NATS server.")


class NamedCaller(BaseModel):
    """One `[callers.NAME]` table: a verified sender, and its limits."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    key: str = Field(pattern=r"^U[A-Z2-7]{55}$")
    deerflow_user: str | None = Field(None, pattern=r"^[A-Za-z0-9_-]{1,64}$")
    max_runs: int | None = Field(None, ge=1)
    daily_tokens: int | None = Field(None, ge=1)
    operator: bool = False


class HostSettings(BaseModel):
    callers: dict[str, NamedCaller] = Field({}, description="Named senders. With any, only listed senders may call.")
    max_runs: int = Field(256, ge=1, description="Runs at once, detached ones included.")
    max_queue: int = Field(1024, ge=0, description="Prompts that may wait for a free run.")
    run_timeout_s: float = Field(3600, gt=0, description="A run is cancelled this long after its prompt came.")
    query_timeout_s: float = Field(300, gt=0, description="How long a Synadia caller has to answer a question.")
    drain_s: float = Field(25, ge=0, description="How long runs get to finish at shutdown.")
    shared_memory: bool = Field(
        False, description="Serve private conversations although DeerFlow's long-term memory is on."
    )
    tool_outputs: bool = Field(False, description="Show callers what tools return.")
