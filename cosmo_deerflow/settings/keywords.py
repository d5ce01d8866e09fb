# Generated from the settings' fields by scripts/write_keywords.py. Do not edit.
"""The settings as typed keywords, for `**settings: Unpack[...]`. None counts as unset."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Required, TypedDict

from cosmo_deerflow.model.requests import Mode


class CallerKeywords(TypedDict, total=False):
    """One entry of `callers`."""

    key: Required[str]
    first_key: str | None
    deerflow_user: str | None
    max_runs: int | None
    daily_tokens: int | None
    operator: bool


class NatsKeywords(TypedDict, total=False):
    """The settings that say where NATS is, and how to log in."""

    nats_context: str | None
    nats_url: str | None
    nats_creds: str | Path | None
    nats_nkey: str | Path | None
    nats_ca_file: str | Path | None


class HostKeywords(TypedDict, total=False):
    """The settings that say how much work to take, and from whom."""

    callers: Mapping[str, CallerKeywords] | None
    max_runs: int | None
    max_queue: int | None
    run_timeout_s: float | None
    query_timeout_s: float | None
    drain_s: float | None
    shared_memory: bool | None
    tool_outputs: bool | None


class AgentKeywords(HostKeywords, total=False):
    """The settings of a Synadia agent: its address, and who may call it."""

    agent: str | None
    owner: str | None
    session: str | None
    max_payload: str | None
    caller_grace_s: float | None
    allowed_senders: Sequence[str] | None


class GatewayKeywords(TypedDict, total=False):
    """The settings that say where DeerFlow's Gateway is, and how to log in."""

    deerflow_url: str | None
    deerflow_username: str | None
    deerflow_password: str | None
    deerflow_cookie: str | None
    deerflow_csrf_token: str | None
    deerflow_token: str | None
    deerflow_timeout_s: float | None
    deerflow_ca_file: str | Path | None


class RunKeywords(GatewayKeywords, HostKeywords, total=False):
    """The settings of DeerFlow's runs and jobs."""

    mode: Mode | None
    model: str | None
    assistant: str | None
    allowed_modes: Sequence[Mode] | None
    allowed_models: Sequence[str] | None
    allowed_assistants: Sequence[str] | None
    delete_threads_after_days: float | None
    object_store: str | None
    job_store: str | None
    job_queue: str | None
    max_resumes: int | None
    accepted_finish_reasons: Sequence[str] | None
    token_budget: int | None


class ToolServerKeywords(TypedDict, total=False):
    """Where the MCP server listens, and what it offers."""

    tools: Mapping[str, Mapping[str, object]] | None
    tools_port: int | None
    tools_host: str | None
    tools_token: str | None


class SettingKeywords(ToolServerKeywords, RunKeywords, AgentKeywords, NatsKeywords, total=False):
    """Every setting but `neuron_id`, which most constructors take as a parameter of their own."""

    synapse: str | None
    namespace: str | None
    key_secret: str | None
    metrics_port: int | None
    metrics_host: str | None


class AllKeywords(SettingKeywords, total=False):
    """Every setting."""

    neuron_id: str | None


class ConnectKeywords(NatsKeywords, total=False):
    """The settings of a Client."""

    agent: str | None
    owner: str | None
    session: str | None
    caller_grace_s: float | None
    key_secret: str | None
