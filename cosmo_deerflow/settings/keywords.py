"""The settings as typed keywords, for `**settings: Unpack[...]`. None counts as unset."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Required, TypedDict

from cosmo_deerflow.model.requests import Mode


class NatsKeywords(TypedDict, total=False):
    """The keywords that say where NATS is."""

    nats_context: str | None
    nats_url: str | None
    nats_creds: str | Path | None
    nats_ca_file: str | Path | None


class CallerKeywords(TypedDict, total=False):
    """One entry of `callers`."""

    key: Required[str]
    deerflow_user: str | None
    max_runs: int | None
    daily_tokens: int | None
    operator: bool


class HostKeywords(TypedDict, total=False):
    """The keywords that say how much work to take, and from whom."""

    callers: Mapping[str, CallerKeywords] | None
    max_runs: int | None
    max_queue: int | None
    run_timeout_s: float | None
    query_timeout_s: float | None
    drain_s: float | None
    shared_memory: bool | None
    tool_outputs: bool | None


class AgentKeywords(HostKeywords, total=False):
    """The keywords of a Synadia agent."""

    agent: str | None
    owner: str | None
    session: str | None
    max_payload: str | None
    caller_grace_s: float | None
    allowed_senders: Sequence[str] | None


class GatewayKeywords(TypedDict, total=False):
    """The keywords that say where DeerFlow is and how to log in."""

    deerflow_url: str | None
    deerflow_username: str | None
    deerflow_password: str | None
    deerflow_cookie: str | None
    deerflow_csrf_token: str | None
    deerflow_token: str | None
    deerflow_timeout_s: float | None
    deerflow_ca_file: str | Path | None


class RunKeywords(GatewayKeywords, HostKeywords, total=False):
    """The keywords of DeerFlow's runs and jobs."""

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


class ToolKeywords(TypedDict, total=False):
    """The keywords of the MCP server."""

    tools: Mapping[str, Mapping[str, object]] | None
    tools_port: int | None
    tools_host: str | None
    tools_token: str | None


class SettingKeywords(ToolKeywords, RunKeywords, AgentKeywords, NatsKeywords, total=False):
    """Every setting but `neuron_id`, which most constructors take as a parameter of their own."""

    synapse: str | None
    namespace: str | None
    key_secret: str | None
    metrics_port: int | None
    metrics_host: str | None


class AllKeywords(SettingKeywords, total=False):
    """Every setting."""

    neuron_id: str | None
