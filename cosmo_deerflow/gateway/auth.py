"""The two ways in: one login that every request shares, or the internal token on behalf of a user."""

import asyncio
import re
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable

import httpx

from cosmo_deerflow.errors import BadSetting, LoginFailed, quoted
from cosmo_deerflow.settings.gateway import GatewaySettings

Flow = AsyncGenerator[httpx.Request, httpx.Response]
LOCKOUT_PAUSE_S = 30
BASIC_REFUSED = (
    "DeerFlow 2.1.0 and later refuse any login that comes with a Basic Authorization header, which the user and "
    "password in deerflow_url make: have the proxy remove that header, or set deerflow_token"
)
_CSRF = secrets.token_hex(16)  # the Gateway only compares the header with the cookie, so any pair will do


def _cookies(pairs: list[str]) -> dict[str, str]:
    split = (pair.strip().partition("=") for pair in pairs)
    return {name: value for name, _, value in split if name}


def wants_login(response: httpx.Response) -> bool:
    """CSRF is checked before the login, so a write with no cookies gets 403, not 401."""
    return response.status_code == 401 or (response.status_code == 403 and b"CSRF" in response.content)


class TokenUser(httpx.Auth):
    """A DeerFlow user, for whom the internal token speaks."""

    def __init__(self, options: GatewaySettings, user_id: str) -> None:
        if options.deerflow_token is None:
            raise BadSetting("Acting as a DeerFlow user needs deerflow_token")
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", user_id):  # any other fails in the run
            raise BadSetting(f"{quoted(user_id)} is not the id of a DeerFlow user: give the id, not the email")
        self._headers = {
            "X-DeerFlow-Internal-Token": options.deerflow_token.get_secret_value(),
            "X-DeerFlow-Owner-User-Id": user_id,
            "Cookie": f"csrf_token={_CSRF}",
            "X-CSRF-Token": _CSRF,
        }

    async def async_auth_flow(self, request: httpx.Request) -> Flow:
        request.headers.update(self._headers)
        if (yield request).status_code == 401:
            raise LoginFailed("DeerFlow rejected deerflow_token: it must be its DEER_FLOW_INTERNAL_AUTH_TOKEN")


class Login(httpx.Auth):
    """The service's own login. It logs in when the Gateway asks, once however many requests were refused.

    A rejected password is never sent again: DeerFlow counts bad logins per address without decay,
    and the fifth locks out everyone behind the same proxy.
    """

    def __init__(
        self, options: GatewaySettings, post_form: Callable[[dict[str, str]], Awaitable[httpx.Response]]
    ) -> None:
        self._options = options
        self._post_form = post_form
        self._lock = asyncio.Lock()
        self._refusal: tuple[str, float] | None = None  # why, and until when it stands
        self._headers: dict[str, str] = {}
        cookie, csrf = options.deerflow_cookie, options.deerflow_csrf_token
        if cookie or csrf:
            cookies = _cookies(cookie.get_secret_value().split(";") if cookie else [])
            self._use(cookies | ({"csrf_token": csrf.get_secret_value()} if csrf else {}))

    async def async_auth_flow(self, request: httpx.Request) -> Flow:
        if sent := self._headers:
            request.headers.update(sent)
        response = yield request
        if response.status_code in (401, 403):
            await response.aread()
        if wants_login(response):
            try:
                await self._renew(sent)
            except LoginFailed as error:
                is_suspect = "Authorization" in request.headers and not self._options.deerflow_password
                raise error.then(BASIC_REFUSED if is_suspect and self._options.deerflow_cookie else "") from None
            request.headers.update(self._headers)
            if (yield request).status_code == 401 and "Authorization" in request.headers:
                raise LoginFailed("DeerFlow refused a fresh login").then(BASIC_REFUSED)

    def _use(self, cookies: dict[str, str]) -> None:
        csrf = cookies.setdefault("csrf_token", _CSRF)
        self._headers = {"Cookie": "; ".join(f"{k}={v}" for k, v in cookies.items()), "X-CSRF-Token": csrf}

    async def _renew(self, refused: dict[str, str]) -> None:
        """Replace the `refused` headers, unless another request already has."""
        async with self._lock:
            if self._headers is not refused:
                return
            if self._refusal and time.monotonic() < self._refusal[1]:
                raise LoginFailed(self._refusal[0])
            response = await self._post_form(self._credentials())
            if response.is_success:
                self._use(_cookies([line.split(";")[0] for line in response.headers.get_list("set-cookie")]))
                return
            if response.status_code in (400, 401, 422):
                self._refusal = (
                    "DeerFlow rejected the login: correct deerflow_username and deerflow_password, then restart",
                    float("inf"),
                )
            elif response.status_code == 429:
                self._refusal = (
                    "DeerFlow has locked logins from this address after bad passwords: wait 5 minutes",
                    time.monotonic() + LOCKOUT_PAUSE_S,
                )
            else:
                raise LoginFailed(f"DeerFlow's login answered HTTP {response.status_code}: check deerflow_url")
            raise LoginFailed(self._refusal[0])

    def _credentials(self) -> dict[str, str]:
        username, password = self._options.deerflow_username, self._options.deerflow_password
        if username and password:
            return {"username": username, "password": password.get_secret_value()}
        if self._options.deerflow_cookie:
            raise LoginFailed(
                "DeerFlow refused the login in deerflow_cookie: renew it, "
                "or set deerflow_username and deerflow_password"
            )
        raise LoginFailed("DeerFlow wants a login: set deerflow_username and deerflow_password")
