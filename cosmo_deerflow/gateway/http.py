"""Requests to the Gateway: the login, safe retries, and HTTP failures as our errors."""

import asyncio
import copy
import time
from base64 import b64encode
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import httpx
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from cosmo_deerflow.errors import GatewayError, LoginFailed, Unreachable
from cosmo_deerflow.gateway.auth import Login, TokenUser, wants_login
from cosmo_deerflow.gateway.scrub import scrub
from cosmo_deerflow.gateway.transport import AiohttpTransport
from cosmo_deerflow.settings.gateway import GatewaySettings

RETRY_DELAYS_S = (0.1, 0.5, 1.5)
PROXY_FAILURES = (502, 503, 504)


class TransportError(Unreachable):
    """The request failed on its way. If it was `sent`, the Gateway may have acted on it; if it also
    `timed_out`, it may yet."""

    def __init__(self, message: str, *, sent: bool, timed_out: bool = False) -> None:
        super().__init__(message)
        self.sent = sent
        self.timed_out = timed_out


class HttpStatusError(GatewayError):
    def __init__(self, status: int, detail: str) -> None:
        super().__init__(f"DeerFlow answered HTTP {status}: {detail}", recoverable=status in (429, 500))
        self.status = status
        self.detail = detail


class _FieldProblem(BaseModel):
    loc: list[str | int] = []
    msg: str = ""


class _Coded(BaseModel):
    message: str = ""
    code: str = ""


class _ErrorBody(BaseModel):
    detail: str | list[_FieldProblem] | _Coded


def _detail(response: httpx.Response) -> str:
    with suppress(ValidationError):
        match _ErrorBody.model_validate_json(response.content).detail:
            case str(text):
                return scrub(text)
            case _Coded(message=message, code=code):
                return scrub(message or code)
            case problems:
                return scrub("; ".join(f"field {'.'.join(map(str, p.loc))}: {p.msg}" for p in problems))
    if response.status_code == 413:
        return "the request is too large for the proxy in front of it"
    if "html" in response.headers.get("content-type", ""):
        return "an HTML page, from a proxy or from something that is not DeerFlow; check deerflow_url"
    return response.reason_phrase


class Http:
    """The one pooled client. `reachable` is what the last request saw, None before the first."""

    def __init__(self, options: GatewaySettings, transport: httpx.AsyncBaseTransport | None = None) -> None:
        url = httpx.URL(options.deerflow_url.get_secret_value())
        self.origin = options.deerflow_origin
        self.timeout_s = options.deerflow_timeout_s
        self._options = options
        self._root = self
        self._reachable: bool | None = None
        self._transport = transport or AiohttpTransport(url, options.deerflow_ca_file)
        self._headers = {"Accept-Encoding": "identity"}
        if url.userinfo:  # for a proxy that wants a login of its own
            self._headers["Authorization"] = "Basic " + b64encode(f"{url.username}:{url.password}".encode()).decode()
        self._login: Login | TokenUser = Login(options, self._post_login)

    @property
    def reachable(self) -> bool | None:
        return self._root._reachable

    def as_user(self, user_id: str) -> "Http":
        other = copy.copy(self)
        other._login = TokenUser(self._options, user_id)
        return other

    async def aclose(self) -> None:
        """Drops the connections. A later request opens new ones."""
        await self._transport.aclose()

    async def request(self, method: str, path: str, **request: Any) -> httpx.Response:
        """For a request that is safe to repeat. Takes what `once` takes."""
        give_up_at = time.monotonic() + 1.5 * self.timeout_s
        for delay_s in RETRY_DELAYS_S:
            try:
                return await self.once(method, path, **request)
            except TransportError:
                if time.monotonic() > give_up_at:
                    raise
            await asyncio.sleep(delay_s)
        return await self.once(method, path, **request)

    async def once(
        self,
        method: str,
        path: str,
        *,
        json: object = None,
        headers: dict[str, str] | None = None,
        **request: Any,
    ) -> httpx.Response:
        """A successful response. With `stream=True` its body is unread, and the caller closes it."""
        headers = headers or {}
        if json is not None:
            headers = headers | {"Content-Type": "application/json"}
            request["content"] = to_json(json)
        session = self._login.headers
        response = await self._send(method, path, headers=headers | session, **request)
        if wants_login(response):
            await self._login.renew(session)
            response = await self._send(method, path, headers=headers | self._login.headers, **request)
            if wants_login(response):
                raise LoginFailed(f"DeerFlow refused a fresh login: {_detail(response)}")
        if not response.is_success:
            raise HttpStatusError(response.status_code, _detail(response))
        return response

    async def body(self, response: httpx.Response) -> AsyncIterator[bytes]:
        try:
            assert isinstance(response.stream, httpx.AsyncByteStream)
            async for data in response.stream:
                yield data
        except httpx.RequestError as error:
            raise self._no_answer(error) from error

    async def _post_login(self, form: dict[str, str]) -> httpx.Response:
        try:
            return await self._send("POST", "/api/v1/auth/login/local", data=form)
        except TransportError as error:
            error.sent = False  # the request that needed the login was refused, so nothing was done
            raise

    async def _send(
        self, method: str, path: str, *, stream: bool = False, timeout_s: float | None = None, **request: Any
    ) -> httpx.Response:
        timeout = {"timeout": dict.fromkeys(("connect", "read", "write", "pool"), timeout_s or self.timeout_s)}
        try:
            request["headers"] = self._headers | request.get("headers", {})
            built = httpx.Request(method, self.origin + path, extensions=timeout, **request)
            # Straight to the transport: httpx's client adds cookies and redirects, which we do not want.
            response = await self._transport.handle_async_request(built)
            if not (stream and response.is_success):
                try:
                    await response.aread()
                finally:
                    await response.aclose()
        except httpx.RequestError as error:
            self._root._reachable = False
            raise self._no_answer(error) from error
        self._root._reachable = response.status_code not in PROXY_FAILURES
        if not self.reachable:
            raise TransportError(
                f"DeerFlow's Gateway at {self.origin} is unreachable: HTTP {response.status_code} from it or its proxy",
                sent=True,
                timed_out=response.status_code == 504,
            )
        return response

    def _no_answer(self, error: httpx.RequestError) -> TransportError:
        return TransportError(
            f"DeerFlow's Gateway at {self.origin} is unreachable: {error}",
            sent=not isinstance(error, httpx.ConnectError),
            timed_out=isinstance(error, httpx.TimeoutException),
        )
