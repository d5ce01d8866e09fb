"""The settings of the MCP server through which DeerFlow calls the bus."""

import re
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, SecretStr, field_validator, model_validator

from cosmo_deerflow.errors import quoted
from cosmo_deerflow.settings.agent import is_address
from cosmo_deerflow.settings.common import refuse_bool

Kind = Literal["neuron", "agent", "effector", "engram"]
ANSWER_TOOL = "answer_question"
DEFAULT_TOOLS_PORT = 8770
# A subagent has 1,800 s in all. A missing Effector or Engram shows only as silence, so they get less.
DEFAULT_TIMEOUT_S: dict[Kind, float] = {"neuron": 1500, "agent": 1500, "effector": 120, "engram": 30}
_SWALLOWED = {"config", "runtime", "run_manager", "self"}  # LangChain keeps arguments of these names for itself


def _argument_names(node: object, root: object, seen: set[int]) -> set[str]:
    """The properties that a schema gives to the object itself."""
    if not isinstance(node, dict) or id(node) in seen:
        return set()
    seen.add(id(node))
    declared = (part for key in ("properties", "required") if isinstance(part := node.get(key), dict | list))
    inner = [one for key in ("allOf", "anyOf", "oneOf") if isinstance(part := node.get(key), list) for one in part]
    referred = root
    for step in str(node.get("$ref")).removeprefix("#/").split("/"):
        referred = referred.get(step) if isinstance(referred, dict) else None
    names = {str(name) for part in declared for name in part}
    return names.union(*(_argument_names(one, root, seen) for one in (*inner, referred)))


class ToolSettings(BaseModel):
    """One `[tools.NAME]` table: something on the bus that DeerFlow may call."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    neuron: str | None = Field(None, min_length=1)
    agent: str | None = None
    effector: str | None = Field(None, min_length=1)
    tool: str | None = Field(None, min_length=1)
    engram: str | None = Field(None, min_length=1)
    description: str | None = None
    input_schema: dict[str, JsonValue] | None = None
    timeout_s: float | None = Field(None, gt=0, le=86400)
    questions: bool = True
    callers: tuple[str, ...] | None = Field(None, min_length=1)
    open: bool = False
    required: bool = False
    origin_as: str | None = Field(None, min_length=1)

    _true_is_no_number = field_validator("timeout_s", mode="before")(refuse_bool)

    @field_validator("agent")
    @classmethod
    def _is_address(cls, address: str | None) -> str | None:
        if address is not None and not is_address(address):
            raise ValueError("must be an address: AGENT.OWNER.NAME")
        return address

    @field_validator("input_schema")
    @classmethod
    def _describes_an_object(cls, schema: dict[str, JsonValue] | None) -> dict[str, JsonValue] | None:
        if schema is not None and schema.get("type", "object") != "object":
            raise ValueError('must have the type "object"')
        for name in sorted(_argument_names(schema, schema, set()) & _SWALLOWED):
            raise ValueError(f"DeerFlow would never send an argument named {name}: give it another name")
        return None if schema is None else {"type": "object", "properties": {}, **schema}

    @model_validator(mode="after")
    def _names_one_target(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in DEFAULT_TIMEOUT_S) != 1:
            raise ValueError("must have exactly one of neuron, agent, effector and engram")
        if (self.effector is None) != (self.tool is None):
            raise ValueError("effector and tool go together: tool names the Effector's tool")
        if self.open and self.callers:
            raise ValueError("open lets in every user of DeerFlow, so it cannot go with callers")
        if self.origin_as and not (self.neuron or self.effector):
            raise ValueError("origin_as is for a neuron or an effector")
        return self

    @property
    def kind(self) -> Kind:
        return next(kind for kind in DEFAULT_TIMEOUT_S if getattr(self, kind))

    @property
    def target(self) -> str:
        """The id or the address of what is called."""
        return str(getattr(self, self.kind))

    @property
    def needs_job(self) -> bool:
        """Whether the server must know the job that calls this tool: to admit the call, or to fail that job."""
        return not self.open or self.required

    @property
    def limit_s(self) -> float:
        return self.timeout_s or DEFAULT_TIMEOUT_S[self.kind]


class ToolServerSettings(BaseModel):
    """Where the MCP server listens, and what it offers."""

    tools: dict[str, ToolSettings] = Field({}, description="What DeerFlow may call on the bus.")
    tools_port: int | None = Field(
        None, ge=1, le=65535, description=f"The MCP server's port. Unset: `tools` uses {DEFAULT_TOOLS_PORT}."
    )
    tools_host: str = Field("127.0.0.1", description="The address that the MCP server listens on.")
    tools_token: SecretStr | None = Field(None, description="The bearer token that the MCP server wants.")

    @field_validator("tools")
    @classmethod
    def _are_tool_names(cls, tools: dict[str, ToolSettings]) -> dict[str, ToolSettings]:
        for name in tools:
            # Providers take 64 such characters, and DeerFlow puts the server's name in front.
            if not re.fullmatch(r"[A-Za-z0-9_-]{1,48}", name):
                raise ValueError(f"the name {quoted(name)} must be 1 to 48 ASCII letters, digits, `_` and `-`")
            if name == ANSWER_TOOL:
                raise ValueError(f"the name {ANSWER_TOOL} is taken by the tool that answers questions")
        return tools

    @field_validator("tools_token")
    @classmethod
    def _is_one_word(cls, token: SecretStr | None) -> SecretStr | None:
        if token and not re.fullmatch(r"[!-~]+", token.get_secret_value()):
            raise ValueError("must be ASCII with no spaces")
        return token

    @property
    def tools_url(self) -> str:
        """The MCP server, as seen from its own machine."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.tools_host, self.tools_host)
        return f"http://{f'[{host}]' if ':' in host else host}:{self.tools_port_or_default}/mcp"

    @property
    def tools_port_or_default(self) -> int:
        return self.tools_port or DEFAULT_TOOLS_PORT
