"""The Gateways that the end-to-end tests run on: the stand-in, and any real ones that are named."""

import os
from dataclasses import dataclass

import httpx
import pytest

LOGIN = ("admin@example.com", "stand-in-password")
TOKEN = "stand-in-token"
REAL_URLS = [url.strip() for url in os.environ.get("TEST_DEERFLOW_URLS", "").split(",") if url.strip()]
REAL_LOGIN = (os.environ.get("TEST_DEERFLOW_USERNAME", ""), os.environ.get("TEST_DEERFLOW_PASSWORD", ""))
REAL_TOKEN = os.environ.get("TEST_DEERFLOW_TOKEN", "")
REAL_MODEL_URL = os.environ.get("TEST_DEERFLOW_MODEL_URL", "")
NO_REAL_GATEWAY = pytest.param("real", marks=pytest.mark.skip(reason="TEST_DEERFLOW_URLS is not set"))


@dataclass(frozen=True)
class GatewayAt:
    url: str
    login: tuple[str, str] = ("", "")
    is_real: bool = False
    token: str = ""  # DeerFlow's internal token; a test that wants a host to use it passes it as `deerflow_token`

    @property
    def settings(self):
        return {"deerflow_url": self.url, "deerflow_username": self.login[0], "deerflow_password": self.login[1]}

    @property
    def env(self):
        return {name.upper(): value for name, value in self.settings.items()}

    def call(self, method, path, **request):
        """A request of our own, as someone who uses DeerFlow directly."""
        with httpx.Client(base_url=self.url, timeout=30) as client:
            if client.get("/api/models").status_code == 401:
                client.post("/api/v1/auth/login/local", data={"username": self.login[0], "password": self.login[1]})
            headers = {"X-CSRF-Token": client.cookies.get("csrf_token", "")}
            return client.request(method, path, headers=headers, **request)

    @property
    def model_url(self):
        return (REAL_MODEL_URL or pytest.skip("needs TEST_DEERFLOW_MODEL_URL")) if self.is_real else self.url

    def model_calls(self, text):
        return httpx.get(f"{self.model_url}/calls", params={"with": text}, verify=False).json()

    def outage(self, text, status):
        httpx.post(f"{self.model_url}/outage", params={"with": text, "status": status}, verify=False).raise_for_status()
