"""The settings of DeerFlow as a Neuron."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field, SecretStr, field_validator

from cosmo_deerflow.model.requests import ASSISTANT_PATTERN, Mode
from cosmo_deerflow.settings.common import CommaSeparated, HostSettings, Names
from cosmo_deerflow.settings.gateway import GatewaySettings

SQLITE = "sqlite:///"
# This is strict, since a password with an unescaped `@`, `/`, `?` or `#` would be misread, and an error would show it.
_POSTGRES = r"postgres(ql)?://([^@/?#]*@)?((\[[0-9A-Fa-f:.]+\]|[\w.%-]+)(:\d{1,5})?,?)*+([/?][^@#]*)?"
AnyCaseMode = Annotated[Mode, BeforeValidator(lambda mode: mode.lower() if isinstance(mode, str) else mode)]


class RunSettings(GatewaySettings, HostSettings):
    """The settings of DeerFlow's runs and jobs."""

    mode: AnyCaseMode = Field("flash", description="flash, thinking, pro (plans) or ultra (subagents too).")
    model: str | None = Field(None, description="A model of DeerFlow's config. Default: its first.")
    assistant: str = Field("lead_agent", pattern=ASSISTANT_PATTERN, description="The DeerFlow agent to run.")
    allowed_modes: Annotated[tuple[AnyCaseMode, ...], CommaSeparated, Field(min_length=1)] | None = Field(
        None, description="Modes that callers may choose. Default: any."
    )
    allowed_models: Names | None = Field(None, description="Models that callers may choose. Default: any.")
    allowed_assistants: Names | None = Field(
        None, description="Assistants that callers may choose. Default: only the configured one."
    )
    delete_threads_after_days: float | None = Field(
        None, gt=0, description="Delete our own idle threads at this age. Default: never."
    )
    object_store: str | None = Field(
        None, pattern=r"^[A-Za-z0-9_-]+$", description="A NATS Object Store bucket for large uploads."
    )
    job_store: SecretStr | None = Field(
        None, description="sqlite:///PATH, sqlite:///:memory: or postgresql://... Default: a file in the state folder."
    )
    job_queue: str | None = Field(
        None, pattern=r"^[A-Za-z0-9_-]{1,64}$", description="Lets detached jobs wait, and names their events' stream."
    )
    max_resumes: int = Field(2, ge=0, le=100, description="How often a job goes on after a Gateway crash.")
    accepted_finish_reasons: Names | None = Field(
        None, description="Finish reasons of your model's provider that mean a whole answer, beside the usual ones."
    )
    token_budget: int | None = Field(None, ge=1, description="The default and the ceiling for a job's tokens.")

    @field_validator("job_store")
    @classmethod
    def _is_store_url(cls, value: SecretStr | None) -> SecretStr | None:
        if value is None:
            return None
        scheme, _, rest = value.get_secret_value().partition("://")
        url = f"{scheme.lower()}://{rest}"
        if not re.fullmatch(f"{SQLITE}[^\0?]*[^\0?/]|{_POSTGRES}", url):
            raise ValueError(
                "must be sqlite:///PATH (an absolute path makes four slashes) or postgresql://USER:PASSWORD@HOST:PORT/NAME"
            )
        return SecretStr(url)
