"""Every setting, and where its value comes from: flags, then the environment, then the file.

A setting is declared once, as a field. After changing one, run scripts/write_keywords.py for the type checkers.
"""

import hashlib
import os
import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Self, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from cosmo_deerflow.errors import BadSetting, first_problem, nearest, one_line, quoted
from cosmo_deerflow.model.requests import Caller
from cosmo_deerflow.settings.agent import AgentSettings
from cosmo_deerflow.settings.common import USER_KEY, NatsSettings, refuse_bool, shown
from cosmo_deerflow.settings.runs import SQLITE, RunSettings
from cosmo_deerflow.settings.tools import ToolServerSettings

DEFAULT_CONFIG_FILE = Path("~/.config/synadia/deerflow-channel/config.toml")
CONFIG_VERSION = 1
MAX_CONFIG_BYTES = 1 << 20
CALLER_NAMES = "give a name under [callers], a public NKey, `workflow` or `unsigned`"
ENV_PREFIX = "COSMO_DEERFLOW_"
CONFIG_VARIABLE = f"{ENV_PREFIX}CONFIG_FILE"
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
Layer = dict[str, tuple[object, str]]
"""Each setting's value, and the place that gave it."""


class Settings(ToolServerSettings, RunSettings, AgentSettings, NatsSettings):
    """Every setting."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)

    synapse: SecretStr | None = Field(None, description="A cosmonapse Synapse URL. Default: the NATS above.")
    namespace: str | None = Field(None, description="The cosmonapse namespace. Default, once in use: dev.")
    neuron_id: str = Field("deerflow", description="The Neuron's id.")
    key_secret: SecretStr | None = Field(
        None, min_length=16, description="What an unsigned client derives its keys from. Default: the secret's file."
    )
    metrics_port: int | None = Field(
        None, ge=1, le=65535, description="Serve metrics, /healthz and /readyz on this port."
    )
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
    def _true_is_no_number(cls, value: object, info: ValidationInfo) -> object:
        return value if cls.model_fields[str(info.field_name)].annotation is bool else refuse_bool(value)

    @field_validator("nats_creds", "nats_nkey", "nats_ca_file", "deerflow_ca_file")
    @classmethod
    def _from_home(cls, path: Path | None) -> Path | None:
        return path and path.expanduser()

    @model_validator(mode="after")
    def _tools_name_known_callers(self) -> Self:
        for name, tool in self.tools.items():
            for caller in tool.callers or ():
                if not self.caller_named(caller):
                    raise ValueError(f"tools.{name}.callers: there is {self.no_such_caller(caller)}")
        return self

    def no_such_caller(self, name: str) -> str:
        return f"no caller {quoted(name)}{nearest(name, self.callers) or f': {CALLER_NAMES}'}"

    def caller_named(self, name: str) -> Caller | None:
        """The caller with that name or NKey, in any letter case. CALLER_NAMES says which names there are."""
        if re.fullmatch(USER_KEY, key := name.upper()):
            return Caller(self.identities.get(key, key))
        known = {name.casefold(): Caller(caller.identity) for name, caller in self.callers.items()}
        known |= {caller.label: caller for caller in (Caller(), Caller(anonymous=True))}
        return known.get(name.casefold())

    def redacted(self) -> dict[str, JsonValue]:
        shown_values = {
            name: "[REDACTED]" if isinstance(getattr(self, name), SecretStr) else value
            for name, value in self.model_dump(mode="json").items()
        }
        given = {name: getattr(self, name) for name in ("nats_url", "synapse", "job_store")}
        urls = {name: shown(url.get_secret_value()) for name, url in given.items() if url}
        return shown_values | urls | {"deerflow_url": self.deerflow_origin}


TABLES: dict[str, type[BaseModel]] = {
    name: get_args(field.annotation)[1]
    for name, field in Settings.model_fields.items()
    if get_origin(field.annotation) is dict
}
"""The settings that are `[setting.NAME]` tables, and so have no flag or variable; and what one table holds."""


def state_folder() -> Path:
    """Where this OS user's data stays between runs."""
    named = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (named if named.is_absolute() else Path.home() / ".local/state") / "cosmo-deerflow"


def default_job_store(settings: RunSettings) -> str:
    """The URL of an SQLite file in the state folder, which differs for each DeerFlow."""
    name = hashlib.sha256(settings.deerflow_origin.encode()).hexdigest()[:16]
    return f"{SQLITE}{state_folder()}/jobs/{name}.db"


def config_path(config_file: str | Path | None = None) -> Path:
    return Path(config_file or _named_config() or DEFAULT_CONFIG_FILE).expanduser()


def _named_config() -> str:
    return os.environ.get(CONFIG_VARIABLE, "").strip()


def load_settings(given: Mapping[str, object] | None = None, config_file: str | Path | None = None) -> Settings:
    """Reads the settings from `given` (flags or keywords), the environment and the file. None and blanks are unset."""
    check_keywords(given or {})
    merged: Layer = {}
    layers = [
        _from_file(config_path(config_file), must_exist=config_file is not None or bool(_named_config())),
        _from_environment(),
        {name: (value, "") for name, value in (given or {}).items()},
    ]
    for layer in layers:
        stripped = {name: (_stripped(value), source) for name, (value, source) in layer.items()}
        found = {name: entry for name, entry in stripped.items() if entry[0] not in (None, "")}
        if "nats_url" in found:  # a context beats a URL only from the same or a stronger source
            merged.pop("nats_context", None)
        merged |= found
    try:
        return Settings.model_validate({name: value for name, (value, _) in merged.items()})
    except ValidationError as error:
        _, source = merged.get(str(next(iter(error.errors()[0]["loc"]), "")), (None, ""))
        raise BadSetting(f"Bad setting {first_problem(error)}" + (f" (from {source})" if source else "")) from None


def check_keywords(given: Iterable[str], known: Collection[str] = Settings.model_fields) -> None:
    """Refuses a keyword that is not `known`, and suggests the nearest that is."""
    for name in given:
        if name not in known:
            raise BadSetting(f"There is no setting {quoted(name)}{nearest(name, known)}")


def _from_environment() -> Layer:
    layer: Layer = {}
    for name in Settings.model_fields:
        for variable in (ENV_PREFIX + name.upper(), *OTHER_ENV_NAMES.get(name, ())):
            if os.environ.get(variable, "").strip():
                if name in TABLES:
                    raise BadSetting(f"{variable} cannot be used: write [{name}.NAME] tables in the config file")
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
    where = f"The config file {path}"
    values = _known(table, [*Settings.model_fields, "version"], where)
    version = values.pop("version", CONFIG_VERSION)
    if type(version) is not int:
        raise BadSetting(
            f"{where} has a version that is not a whole number: write version = {CONFIG_VERSION}, unquoted"
        )
    if version != CONFIG_VERSION:
        advice = "upgrade cosmo-deerflow" if version > CONFIG_VERSION else "correct it"
        raise BadSetting(f"{where} has a version other than {CONFIG_VERSION}: {advice}")
    tables = {name: _tables(name, values[name], where) for name in TABLES if name in values}
    return {name: (value, str(path)) for name, value in (values | tables).items()}


def _known(table: Mapping[str, object], known: Collection[str], where: str) -> dict[str, object]:
    """`table` with its keys as we spell them. An unknown key is refused: it may be a misspelt `allowed_senders`."""
    values = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name in values:
            raise BadSetting(f"{where} sets {name} twice")
        if name not in known:
            misplaced = name in Settings.model_fields or name == "version"
            advice = "; move it above the first table" if misplaced else nearest(name, known)
            raise BadSetting(f"{where} has an unknown setting {quoted(key)}{advice}")
        values[name] = value
    return values


def _tables(setting: str, tables: object, where: str) -> dict[str, dict[str, object]]:
    """The `[setting.NAME]` tables, read by the same rules as the top of the file."""
    if not (isinstance(tables, dict) and all(isinstance(table, dict) for table in tables.values())):
        raise BadSetting(f"{where} must give {setting} as tables, each headed [{setting}.NAME]")
    found = {}
    for name, table in tables.items():
        values = _known(table, TABLES[setting].model_fields, f"{where}, in [{setting}.{one_line(name, 64)}],")
        found[name] = {key: _stripped(value) for key, value in values.items() if _stripped(value) != ""}
    return found


def _stripped(value: object) -> object:
    return value.strip() if isinstance(value, str) else value
