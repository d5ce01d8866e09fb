"""How to log in to NATS: from the settings, or from a NATS CLI context."""

import base64
import re
import ssl
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError
from synadia_ai.agents import (
    NatsAgentError,
    SenderSigner,
    read_context_file,
    resolve_nats_connection_bundle,
    signer_from_seed,
)

from cosmo_deerflow.errors import BadSetting, first_problem, quoted
from cosmo_deerflow.settings.common import NatsSettings
from cosmo_deerflow.settings.secret_files import with_local_token

MAX_SEED_FILE_CHARS = 4096
# These say nothing of how to connect, or concern only the advisories that the NATS CLI watches.
_COSMETIC_FIELDS = frozenset({"name", "description", "color_scheme", "jetstream_event_prefix"})


class _Context(BaseModel):
    """The fields of a NATS CLI context that we honour. The SDK refuses some of them, and drops others."""

    model_config = ConfigDict(extra="allow", strict=True)

    url: str
    creds: str = ""
    nkey: str = ""
    user_jwt: str = ""
    user_seed: str = ""
    user: str = ""
    password: str = ""
    token: str = ""
    ca: str = ""
    cert: str = ""
    key: str = ""
    tls_first: bool = False
    inbox_prefix: str = ""
    jetstream_domain: str = ""
    jetstream_api_prefix: str = ""


@dataclass(frozen=True)
class Credentials:
    """Where NATS is and who we are there. `connect` and `jetstream` are keywords for nats-py."""

    connect: dict[str, Any] = field(repr=False)
    signer: SenderSigner | None = None
    jetstream: dict[str, str] = field(default_factory=dict)

    @property
    def login(self) -> object:
        """A secret value that is equal for two logins as one user, and None for no login."""
        basic = [self.connect[name] for name in ("token", "user", "user_jwt_cb") if name in self.connect]
        return self.signer.public_key if self.signer else next(iter(basic), None)


def credentials_for(settings: NatsSettings) -> Credentials:
    """`nats_creds`, `nats_nkey` and `nats_ca_file` replace only their own part of a context."""
    if settings.nats_nkey:
        if settings.nats_creds:
            raise BadSetting("Set nats_creds or nats_nkey, and not both")
        public_key_in(settings.nats_nkey)  # its error names the file, where the one below would blame the URL
    url = None if settings.nats_context else settings.nats_url
    try:
        context = _Context(url=url.get_secret_value()) if url else _read_context(settings.nats_context or "current")
        if settings.nats_nkey:
            context = context.model_copy(update={"nkey": str(settings.nats_nkey), "creds": "", "user_seed": ""})
        found = _login(context, settings.nats_creds)
    except (NatsAgentError, OSError, ValueError) as error:
        if url and not (settings.nats_creds and "creds" in str(error)):  # the SDK's text may quote the URL
            raise BadSetting("nats_url: must be a URL such as nats://localhost:4222") from None
        cause = re.sub(r"\S*@\S*", "[URL]", str(error))
        raise BadSetting(f"No usable NATS settings: {cause}").then(
            "Set --nats-url or --nats-context, or use --local"
        ) from None
    ca = settings.nats_ca_file or context.ca
    extras = {
        "tls": _tls(ca, context.cert, context.key) if ca or context.cert else None,
        "tls_handshake_first": context.tls_first,
        "inbox_prefix": context.inbox_prefix,
    }
    jetstream = {"domain": context.jetstream_domain, "prefix": context.jetstream_api_prefix.rstrip(".")}
    return replace(
        found,
        connect=found.connect | {name: value for name, value in extras.items() if value},
        jetstream={name: value for name, value in jetstream.items() if value},
    )


def public_key_in(seed_file: Path) -> str:
    """The public key of the user NKey whose seed is in that file."""
    try:
        with seed_file.open(encoding="utf-8") as file:
            return signer_from_seed(file.read(MAX_SEED_FILE_CHARS).strip()).public_key
    except OSError as error:
        # The name may be the seed itself, given in place of its file.
        name = re.sub(r"S[A-Z2-7]{57}", "[SEED]", str(seed_file))
        raise BadSetting(f"The NKey file {name} cannot be read: {error.strerror}") from None
    except (NatsAgentError, ValueError):
        raise BadSetting(f"{seed_file} must hold the seed of a user NKey: 58 characters that begin with SU") from None


def _read_context(selector: str) -> _Context:
    file = read_context_file(selector)
    named = f"The NATS context {quoted(file.name)}"
    try:
        context = _Context.model_validate(
            {name: value for name, value in file.fields.items() if value and name not in _COSMETIC_FIELDS}
        )
    except ValidationError as error:
        raise BadSetting(f"{named} has a bad field: {first_problem(error)}") from None
    if context.model_extra:
        unknown = quoted(next(iter(context.model_extra)))
        raise BadSetting(f"{named} sets {unknown}, which cosmo-deerflow cannot honour: use a context without it")
    if context.jetstream_domain and context.jetstream_api_prefix:
        raise BadSetting(f"{named} sets both jetstream_domain and jetstream_api_prefix: keep one")
    for part, whole in (("key", "cert"), ("user_seed", "user_jwt")):
        if getattr(context, part) and not getattr(context, whole):
            raise BadSetting(f"{named} sets {part} without {whole}")
    return context


def _login(context: _Context, creds_file: Path | None) -> Credentials:
    """In the SDK's order: a credentials file, an NKey, a JWT, then a password or a token."""
    creds = creds_file or context.creds or None
    if creds or (context.nkey and not context.user_jwt):
        nkey = None if creds else context.nkey
        bundle = resolve_nats_connection_bundle(url=context.url, creds=creds, nkey=nkey, identity="signed")
        return Credentials(bundle.connection_options, bundle.signer)
    options = resolve_nats_connection_bundle(url=with_local_token(context.url)).connection_options
    servers = {"servers": options["servers"]}
    if context.user_jwt:
        seed = context.user_seed or (context.nkey and Path(context.nkey).expanduser().read_text().strip())
        signer = signer_from_seed(seed, context.user_jwt) if seed else None
        callbacks = {
            "user_jwt_cb": context.user_jwt.encode,
            # A bearer JWT signs nothing.
            "signature_cb": lambda nonce: base64.b64encode(signer.sign(nonce.encode())) if signer else b"",
            "password": "unused",  # nats-py calls the two only if it has some other credential
        }
        return Credentials(servers | callbacks, signer)
    if context.user or context.password:
        return Credentials(servers | {"user": context.user, "password": context.password})
    return Credentials(servers | {"token": context.token} if context.token else options)


def _tls(ca: str | Path, cert: str, key: str) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=Path(ca).expanduser() if ca else None)
        if cert:
            context.load_cert_chain(Path(cert).expanduser(), Path(key).expanduser() if key else None, password="")
    except OSError as error:
        raise BadSetting("A TLS file for NATS (ca, cert or key) is not a readable, unencrypted PEM file") from error
    return context
