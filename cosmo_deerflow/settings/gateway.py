"""The settings that say where DeerFlow is and how to log in."""

import re
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import AnyHttpUrl, BaseModel, Field, SecretStr, field_validator


class GatewaySettings(BaseModel):
    """The settings that say where DeerFlow's Gateway is, and how to log in."""

    deerflow_url: SecretStr = Field(
        SecretStr("http://localhost:2026"), description="DeerFlow's Gateway, or the proxy in front of it."
    )
    deerflow_username: str | None = Field(None, description="Email of the DeerFlow login.")
    deerflow_password: SecretStr | None = Field(None, description="Password of the DeerFlow login.")
    deerflow_cookie: SecretStr | None = Field(None, description="A Cookie header to use in place of a login.")
    deerflow_csrf_token: SecretStr | None = Field(None, description="The CSRF token, if the cookie does not hold it.")
    deerflow_token: SecretStr | None = Field(
        None, description="DeerFlow's internal token, which gives each caller a DeerFlow user."
    )
    deerflow_timeout_s: float = Field(60, gt=0, description="Longest silence on a request to DeerFlow.")
    deerflow_ca_file: Path | None = Field(None, description="PEM file of the CA that signed DeerFlow's https.")

    @field_validator("deerflow_url")
    @classmethod
    def _is_http(cls, value: SecretStr) -> SecretStr:
        url = value.get_secret_value()
        try:
            # An `@` after the host is a password with an unescaped `/`, `?` or `#`, misread as a path.
            well_formed = url.isprintable() and re.fullmatch(r"(?i)https?://[^/?#\\]+([/?#][^@]*)?", url)
            host = well_formed and AnyHttpUrl(url).host and urlsplit(url).hostname
        except ValueError:
            host = None
        if not host:
            raise ValueError("must be an http:// or https:// URL, such as http://localhost:2026")
        return value

    @field_validator("deerflow_cookie", "deerflow_csrf_token", "deerflow_token")
    @classmethod
    def _is_one_line(cls, value: SecretStr | None) -> SecretStr | None:
        if value and not (value.get_secret_value().isascii() and value.get_secret_value().isprintable()):
            raise ValueError("must be one line of ASCII")
        return value

    @property
    def deerflow_origin(self) -> str:
        """The Gateway's URL without credentials or query: safe to show."""
        url = urlsplit(self.deerflow_url.get_secret_value())
        return f"{url.scheme}://{url.netloc.rpartition('@')[2].lower()}{url.path}".rstrip("/")
