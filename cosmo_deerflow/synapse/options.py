"""The settings that every host shares: where NATS is, and how much work to take."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, SecretStr


def _split(value: Any) -> Any:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


CommaSeparated = BeforeValidator(_split)
Names = Annotated[tuple[str, ...], CommaSeparated, Field(min_length=1)]


class NatsOptions(BaseModel):
    nats_context: str | None = Field(None, description="A NATS CLI context. Default: the selected one.")
    nats_url: SecretStr | None = Field(
        None, description="NATS server, or several with commas; may hold a token or user:password."
    )
    nats_creds: Path | None = Field(None, description="NATS credentials file.")
    nats_ca_file: Path | None = Field(None, description="PEM file of the CA that signed the NATS server.")


class HostOptions(BaseModel):
    max_runs: int = Field(256, ge=1, description="Runs at once, detached ones included.")
    max_queue: int = Field(1024, ge=0, description="Prompts that may wait for a free run.")
    run_timeout_s: float = Field(3600, gt=0, description="A run is cancelled this long after its prompt came.")
    query_timeout_s: float = Field(300, gt=0, description="How long a Synadia caller has to answer a question.")
    drain_s: float = Field(25, ge=0, description="How long runs get to finish at shutdown.")
    shared_memory: bool = Field(
        False, description="Serve private conversations although DeerFlow's long-term memory is on."
    )
    tool_outputs: bool = Field(False, description="Show callers what tools return.")
