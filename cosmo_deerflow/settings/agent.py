"""The settings of a Synadia agent."""

import re
from typing import Self

from pydantic import Field, field_validator, model_validator

from cosmo_deerflow.errors import BadSetting
from cosmo_deerflow.settings.common import USER_KEY, HostSettings, Names

_UNITS = {"B": 1, "KB": 1 << 10, "MB": 1 << 20, "GB": 1 << 30}  # base 1024, as Synadia's SDKs read them


def slug(name: str) -> str:
    """`name` as a subject token. The SDK would encode any other name in base64, which discovery filters miss."""
    return re.sub(r"[^a-z0-9_-]+", "-", name.lower()).strip("-")


def is_address(address: str) -> bool:
    """Whether it is `AGENT.OWNER.NAME`. Later parts may be left out, and any may be `*`."""
    return re.fullmatch(r"(\*|[\w-]+)(\.(\*|[\w-]+)){0,2}", address, re.ASCII) is not None


def size_in_bytes(size: str) -> int:
    match = re.fullmatch(r"(\d{1,12})\s*([KMG]?B)", size.strip().upper())
    if not (match and int(match[1])):
        raise ValueError("must be a size such as 256KB or 1MB")
    return int(match[1]) * _UNITS[match[2]]


def size_as_text(size: int) -> str:
    unit = next(unit for unit, factor in reversed(_UNITS.items()) if size % factor == 0)
    return f"{size // _UNITS[unit]}{unit}"


class AgentSettings(HostSettings):
    """The settings of a Synadia agent: its address, and who may call it."""

    agent: str = Field("df", description="The agent token in the subject.")
    owner: str | None = Field(None, description="The owner token in the subject. `start --local` takes the OS user.")
    session: str | None = Field(
        None, description="Names one conversation that all callers share. Default: each prompt is private."
    )
    max_payload: str | None = Field(None, description="The largest request, such as 256KB. Default: the server's.")
    caller_grace_s: float = Field(120, gt=0, description="How long a run outlives its caller's connection.")
    allowed_senders: Names | None = Field(
        None, description="The user NKeys that may call, signed. Default: anyone whom NATS lets publish."
    )

    @field_validator("agent")
    @classmethod
    def _is_token(cls, agent: str) -> str:
        if not re.fullmatch(r"[a-z0-9-]{1,63}", agent):
            raise ValueError("must be 1 to 63 lower-case letters, digits and hyphens")
        return agent

    @field_validator("owner", "session")
    @classmethod
    def _has_token(cls, name: str | None) -> str | None:
        if name is not None and not 0 < len(slug(name)) < 64:
            raise ValueError("must hold 1 to 63 ASCII letters, digits, hyphens or underscores")
        return name

    @field_validator("max_payload")
    @classmethod
    def _is_size(cls, size: str | None) -> str | None:
        return size and size_as_text(size_in_bytes(size))

    @field_validator("allowed_senders")
    @classmethod
    def _are_user_keys(cls, senders: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if senders and not all(re.fullmatch(USER_KEY, sender) for sender in senders):
            raise ValueError("must be public user NKeys: 56 characters that begin with U")
        return senders

    @model_validator(mode="after")
    def _no_replaced_key_may_call(self) -> Self:
        for name, caller in self.callers.items():
            if caller.identity != caller.key and caller.identity in (self.allowed_senders or ()):
                raise ValueError(f"allowed_senders: it has the replaced key of {name}, so take that out")
        return self

    @property
    def identities(self) -> dict[str, str]:
        """For each NKey that may call, the sender that it counts as. If there is none, anyone may call."""
        unnamed = {key: key for key in self.allowed_senders or ()}
        return unnamed | {caller.key: caller.identity for caller in self.callers.values()}

    @property
    def caller_names(self) -> dict[str, str]:
        """The name of each named caller, by the sender that their jobs have."""
        return {caller.identity: name for name, caller in self.callers.items()}

    @property
    def listed_senders(self) -> set[str]:
        """The senders that may call, as their jobs name them."""
        return set(self.identities.values())

    @property
    def address(self) -> str:
        """`agent.owner.name`, as it stands in the subjects."""
        return f"{self.agent}.{slug(self.owner or '')}.{slug(self.session or 'default')}"


def require_owner(options: AgentSettings) -> None:
    if not options.owner:
        raise BadSetting("owner is not set, and a Synadia agent needs one: pass --owner, or set SYNADIA_OWNER")
