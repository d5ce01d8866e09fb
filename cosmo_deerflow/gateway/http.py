"""Requests to the Gateway: the login, safe retries, and HTTP failures as our errors."""

import asyncio
import copy
import time
from base64 import b64encode
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import IO, TypedDict, Unpack, cast

import httpx
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from cosmo_deerflow.errors import GatewayError, LoginFailed, Unreachable
from cosmo_deerflow.gateway.auth import Login, TokenUser, wants_login
from cosmo_deerflow.gateway.scrub import scrub
from cosmo_deerflow.gateway.transport import AiohttpTransport, environment_proxy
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
    """The Gateway, or a proxy, refused a request."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(f"DeerFlow answered HTTP {status}: {detail}", recoverable=status in (429, 500))
        self.status = status
        self.detail = detail


class _FieldProblem(BaseModel):
    """One of the reasons for a 422."""

    loc: list[str | int] = []
    msg: str = ""


class _Coded(BaseModel):
    """The reason for a 401."""

    message: str = ""
    code: str = ""


class _ErrorBody(BaseModel):
    """The body of the Gateway's refusals."""

    detail: str | list[_FieldProblem] | _Coded


async def close(response: httpx.Response) -> None:
    await response.aclose()
    response.stream = httpx.ByteStream(b"")  # httpx's refers back to it, which keeps both bodies until a collection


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


class Arguments(TypedDict, total=False):
    """What a request may have beside its method and path."""

    json: object
    data: Mapping[str, str]
    files: Sequence[tuple[str, tuple[str, IO[bytes]]]]
    headers: Mapping[str, str]
    timeout_s: float | None
    stream: bool  # a successful response's body is left unread, and the caller closes it


class _NoCookies(httpx.Cookies):
    """A jar that stays empty."""

    def extract_cookies(self, response: httpx.Response) -> None:
        pass


class _Client(httpx.AsyncClient):
    """A client that keeps no cookies. The login has its own, which must never go with another user's request."""

    cookies = _NoCookies()  # type: ignore[override]


class _Pool:
    """The one client, which every user shares. `reachable` is what the last request saw, None before the first."""

    def __init__(self, options: GatewaySettings, transport: httpx.AsyncBaseTransport | None) -> None:
        url = httpx.URL(options.deerflow_url.get_secret_value())
        proxy = environment_proxy(url)
        self.origin = httpx.URL(options.deerflow_origin)
        self.prefix = self.origin.raw_path.decode().rstrip("/")
        self.reachable: bool | None = None
        self.route = ""  # for errors
        if proxy:
            self.route = f", through the proxy {proxy.netloc.decode()} in {url.scheme.upper()}_PROXY (see NO_PROXY)"
        self.transport = transport or AiohttpTransport(options.deerflow_ca_file, proxy)
        self.headers = {"Accept-Encoding": "identity"}
        if url.userinfo:  # for a proxy that wants a login of its own
            self.headers["Authorization"] = "Basic " + b64encode(f"{url.username}:{url.password}".encode()).decode()
        self.client = _Client(transport=self.transport)


class Http:
    """Requests as the login, or as one user."""

    def __init__(self, options: GatewaySettings, transport: httpx.AsyncBaseTransport | None = None) -> None:
        self.origin = options.deerflow_origin
        self.timeout_s = options.deerflow_timeout_s
        self._options = options
        self._pool = _Pool(options, transport)
        self._auth: httpx.Auth = Login(options, self._post_login)

    @property
    def reachable(self) -> bool | None:
        return self._pool.reachable

    def as_user(self, user_id: str) -> "Http":
        other = copy.copy(self)
        other._auth = TokenUser(self._options, user_id)
        return other

    async def aclose(self) -> None:
        """Drops the connections. A later request opens new ones."""
        await self._pool.transport.aclose()

    async def request(self, method: str, path: str, **arguments: Unpack[Arguments]) -> httpx.Response:
        """As `once`, for a request that is safe to repeat."""
        give_up_at = time.monotonic() + 1.5 * self.timeout_s
        for delay_s in RETRY_DELAYS_S:
            try:
                return await self.once(method, path, **arguments)
            except TransportError:
                if time.monotonic() > give_up_at:
                    raise
            await asyncio.sleep(delay_s)
        return await self.once(method, path, **arguments)

    async def once(self, method: str, path: str, **arguments: Unpack[Arguments]) -> httpx.Response:
        """A successful response."""
        response = await self._send(method, path, self._auth, arguments)
        if wants_login(response):
            added = "DeerFlow 2.1.0 and later do so if a proxy adds an Authorization header"
            raise LoginFailed(f"DeerFlow refused a fresh login: {_detail(response)}").then(added)
        if not response.is_success:
            # A forward proxy's refusal is a page, where DeerFlow's is JSON.
            route = "" if "json" in response.headers.get("content-type", "") else self._pool.route
            raise HttpStatusError(response.status_code, _detail(response) + route)
        return response

    async def body(self, response: httpx.Response) -> AsyncIterator[bytes]:
        """The transport has decoded it, so `aiter_bytes` would only add two generators to each read."""
        try:
            async for data in cast(httpx.AsyncByteStream, response.stream):
                yield data
        except httpx.RequestError as error:
            raise self._no_answer(error) from error

    async def _post_login(self, form: dict[str, str]) -> httpx.Response:
        try:
            return await self._send("POST", "/api/v1/auth/login/local", None, {"data": form})
        except TransportError as error:
            error.sent = False  # the request that needed the login was refused, so nothing was done
            raise

    async def _send(self, method: str, path: str, auth: httpx.Auth | None, arguments: Arguments) -> httpx.Response:
        pool, json = self._pool, arguments.get("json")
        headers = {**pool.headers, **arguments.get("headers", {})}
        # httpx takes longer to parse a URL and to work out a body's headers than the Gateway does to answer.
        extensions = {"target": pool.prefix + path, "timeout": {"read": arguments.get("timeout_s") or self.timeout_s}}
        if "data" in arguments or "files" in arguments:
            form, files = arguments.get("data"), arguments.get("files")
            request = httpx.Request(method, pool.origin, data=form, files=files, headers=headers, extensions=extensions)
        else:
            headers |= {} if json is None else {"Content-Type": "application/json"}
            body = httpx.ByteStream(b"" if json is None else to_json(json))
            request = httpx.Request(method, pool.origin, stream=body, headers=headers, extensions=extensions)
        try:
            response = await pool.client.send(request, auth=auth, stream=arguments.get("stream", False))
            if not response.is_success:
                async with aclosing(response):
                    await response.aread()
        except httpx.RequestError as error:
            pool.reachable = False
            raise self._no_answer(error) from error
        if response.is_closed:
            await close(response)
        pool.reachable = response.status_code not in PROXY_FAILURES
        if not pool.reachable:
            cause = f"HTTP {response.status_code} from it or its proxy"
            raise TransportError(self._unreachable(cause), sent=True, timed_out=response.status_code == 504)
        return response

    def _no_answer(self, error: httpx.RequestError) -> TransportError:
        sent, timed_out = not isinstance(error, httpx.ConnectError), isinstance(error, httpx.TimeoutException)
        return TransportError(self._unreachable(str(error)), sent=sent, timed_out=timed_out)

    def _unreachable(self, cause: str) -> str:
        return f"DeerFlow's Gateway at {self.origin} is unreachable{self._pool.route}: {cause}"
