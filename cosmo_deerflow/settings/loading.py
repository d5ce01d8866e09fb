"""Every setting, and where its value comes from: flags, then the environment, then the file."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field, SecretStr, ValidationError, field_validator

from cosmo_deerflow.errors import BadSetting, first_problem, nearest, quoted
from cosmo_deerflow.settings.agent import AgentSettings
from cosmo_deerflow.settings.common import NatsSettings, shown
from cosmo_deerflow.settings.runs import RunSettings

DEFAULT_CONFIG_FILE = Path("~/.config/synadia/deerflow-channel/config.toml")
CONFIG_VERSION = 1
MAX_CONFIG_BYTES = 1 << 20
ENV_PREFIX = "COSMO_DEERFLOW_"
# The names that Synadia's channels read. Ours comes first, then these in order.
OTHER_ENV_NAMES = {
    "agent": ("NATS_AGENT_TOKEN", "DEERFLOW_NATS_AGENT"),
    "owner": ("SYNADIA_DEERFLOW_OWNER", "SYNADIA_OWNER", "NATS_OWNER", "DEERFLOW_NATS_OWNER"),
    "session": ("SYNADIA_DEERFLOW_NAME", "SYNADIA_NAME", "NATS_AGENT_NAME", "NATS_SESSION"),
    "nats_context": ("NATS_CONTEXT",),
    "nats_url": ("NATS_URL",),
    "nats_creds": ("NATS_CREDS",),
    "deerflow_url": ("DEERFLOW_URL",),
    "deerflow_username": ("DEERFLOW_USERNAME",),
    "deerflow_password": ("DEERFLOW_PASSWORD",),
    "deerflow_cookie": ("DEERFLOW_COOKIE",),
    "deerflow_csrf_token": ("DEERFLOW_CSRF_TOKEN",),
    "deerflow_token": ("DEER_FLOW_INTERNAL_AUTH_TOKEN",),
    "deerflow_timeout_s": ("DEERFLOW_TIMEOUT_S",),
    "query_timeout_s": ("DEERFLOW_QUERY_TIMEOUT_S",),
    "max_payload": ("DEERFLOW_MAX_PAYLOAD",),
}
Layer = dict[str, tuple[Any, str]]
"""Each setting's value, and the place that gave it."""


class Settings(RunSettings, AgentSettings, NatsSettings):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)

    synapse: SecretStr | None = Field(None, description="A cosmonapse Synapse URL. Default: the NATS above.")
    namespace: str | None = Field(None, description="The cosmonapse namespace. Default, once in use: dev.")
    neuron_id: str = Field("deerflow", description="The Neuron's id.")
    metrics_port: int | None = Field(None, ge=1, le=65535, description="Serve Prometheus metrics on this port.")
    metrics_host: str = Field("127.0.0.1", description="The address that the metrics port listens on.")

    @field_validator("namespace", "neuron_id")
    @classmethod
    def _fits_a_subject(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[\w:-]+(\.[\w:-]+)*", name):
            raise ValueError("may hold only letters, digits, `_`, `-`, `:` and dots between them")
        return name

    @field_validator("synapse")
    @classmethod
    def _is_synapse_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url and not re.match(r"(?i)(cosmo|nats|tls|kafka)://", url.get_secret_value()):
            raise ValueError("must be a cosmo://, nats://, tls:// or kafka:// URL")
        return url

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: Any, info: Any) -> Any:
        if isinstance(value, bool) and cls.model_fields[info.field_name].annotation is not bool:
            raise ValueError("must not be true or false")
        return value

    @field_validator("nats_creds", "nats_ca_file", "deerflow_ca_file")
    @classmethod
    def _from_home(cls, path: Path | None) -> Path | None:
        return path and path.expanduser()

    def redacted(self) -> dict[str, Any]:
        shown_values = {
            name: "[REDACTED]" if isinstance(getattr(self, name), SecretStr) else value
            for name, value in self.model_dump(mode="json").items()
        }
        urls = {name: shown(url.get_secret_value()) for name in ("nats_url", "synapse") if (url := getattr(self, name))}
        return shown_values | urls | {"deerflow_url": self.deerflow_origin}


def config_path(config_file: str | Path | None = None) -> Path:
    return Path(config_file or DEFAULT_CONFIG_FILE).expanduser()


def load_settings(given: Mapping[str, Any] | None = None, config_file: str | Path | None = None) -> Settings:
    """`given` holds flags or keyword arguments. None and blank values count as unset."""
    check_keywords(given or {})
    merged: Layer = {}
    layers = [
        _from_file(config_path(config_file), must_exist=config_file is not None),
        _from_environment(),
        {name: (value, "") for name, value in (given or {}).items()},
    ]
    for layer in layers:
        stripped = {name: (v.strip() if isinstance(v, str) else v, source) for name, (v, source) in layer.items()}
        found = {name: entry for name, entry in stripped.items() if entry[0] not in (None, "")}
        if "nats_url" in found:  # a context beats a URL only from the same or a stronger source
            merged.pop("nats_context", None)
        merged |= found
    try:
        return Settings.model_validate({name: value for name, (value, _) in merged.items()})
    except ValidationError as error:
        _, source = merged[str(error.errors()[0]["loc"][0])]
        raise BadSetting(f"Bad setting {first_problem(error)}" + (f" (from {source})" if source else "")) from None


def check_keywords(given: Iterable[str], also: Iterable[str] = ()) -> None:
    """Refuses a keyword that is neither a setting nor one of `also`, and suggests the nearest."""
    known = [*Settings.model_fields, *also]
    for name in given:
        if name not in known:
            raise BadSetting(f"There is no setting {quoted(name)}{nearest(name, known)}")


def take_settings(keywords: dict[str, Any]) -> dict[str, Any]:
    """Removes the settings from an Axon's keyword arguments."""
    return {name: keywords.pop(name) for name in list(keywords) if name in Settings.model_fields}


def _from_environment() -> Layer:
    layer: Layer = {}
    for name in Settings.model_fields:
        for variable in (ENV_PREFIX + name.upper(), *OTHER_ENV_NAMES.get(name, ())):
            if os.environ.get(variable, "").strip():
                layer[name] = os.environ[variable], variable
                break
    return layer


def _from_file(path: Path, *, must_exist: bool) -> Layer:
    if not must_exist and not path.exists():
        return {}
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
        if len(text) > MAX_CONFIG_BYTES:
            raise BadSetting(f"The config file {path} is larger than 1 MiB")
        table = tomllib.loads(text)
    except OSError as error:
        raise BadSetting(f"The config file {path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadSetting(f"The config file {path} is not UTF-8: save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadSetting(f"The config file {path} is not valid TOML: {error}") from None
    layer: Layer = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name in layer:
            raise BadSetting(f"The config file {path} sets {name} twice")
        if name == "version":
            if value != CONFIG_VERSION:
                raise BadSetting(f"The config file {path} has a version other than {CONFIG_VERSION}: upgrade")
        elif name in Settings.model_fields:
            layer[name] = value, str(path)
        else:  # ignoring it could leave a misspelt `allowed_senders` open to all
            near = nearest(name, Settings.model_fields)
            raise BadSetting(f"The config file {path} has an unknown setting {quoted(key)}{near}")
    return layer
