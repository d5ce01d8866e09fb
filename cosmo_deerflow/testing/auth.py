"""Cookie login for one account, with DeerFlow's CSRF check and lockout."""

import secrets
import time

from aiohttp import web

from .store import Json, Version, new_id
from .wire import Refusal, reply

LOGIN = "/api/v1/auth/login/local"
SETUP_STATUS = "/api/v1/auth/setup-status"
PUBLIC = ("/health", "/calls", LOGIN, SETUP_STATUS)
SESSION_S = 7 * 24 * 3600
LOCKOUT_FAILURES = 5
LOCKOUT_S = 300


def _unauthorized(code: str, message: str) -> Refusal:
    return Refusal(401, {"code": code, "message": message})


class Auth:
    def __init__(self, version: Version, login: tuple[str, str] | None) -> None:
        self.attempts = 0
        self._version = version
        self._account = login
        self._user_id = new_id()
        self._fresh: dict[str, bool] = {}
        self._failures = 0
        self._locked_until = 0.0

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post(LOGIN, self._login),
            web.get(SETUP_STATUS, self._setup_status),
            web.get("/api/v1/auth/me", self._me),
        ]

    def expire(self) -> None:
        self._fresh = dict.fromkeys(self._fresh, False)

    def check(self, request: web.Request) -> None:
        if self._account is None or request.path in PUBLIC:
            return
        # CSRF comes first, so a write with no cookies at all is 403 and not 401.
        if request.method in ("POST", "PUT", "PATCH", "DELETE"):
            cookie, header = request.cookies.get("csrf_token"), request.headers.get("X-CSRF-Token")
            if not cookie or not header:
                raise Refusal(403, "CSRF token missing. Include X-CSRF-Token header.")
            if cookie != header:
                raise Refusal(403, "CSRF token mismatch.")
        token = request.cookies.get("access_token")
        if not token:
            raise _unauthorized("not_authenticated", "Authentication required")
        if token not in self._fresh:
            raise _unauthorized("token_invalid", "Token error: malformed")
        if not self._fresh[token]:
            raise _unauthorized("token_expired", "Token error: expired")

    async def _login(self, request: web.Request) -> web.Response:
        self.attempts += 1
        secure = request.secure or request.headers.get("X-Forwarded-Proto") == "https"
        try:
            await self._verify(request)
        except Refusal as refusal:
            response = refusal.response()
        else:
            token = secrets.token_urlsafe(32)
            self._fresh[token] = True
            response = reply({"expires_in": SESSION_S, "needs_setup": False})
            max_age = SESSION_S if secure or self._version == "2.1" else None
            response.set_cookie("access_token", token, httponly=True, max_age=max_age, samesite="lax", secure=secure)
        # A failed login replaces this cookie too.
        response.set_cookie("csrf_token", secrets.token_urlsafe(32), samesite="strict", secure=secure)
        return response

    async def _verify(self, request: web.Request) -> None:
        form = await request.post()
        if missing := [name for name in ("username", "password") if not form.get(name)]:
            error = {"type": "missing", "msg": "Field required", "input": None}
            raise Refusal(422, [{**error, "loc": ["body", name]} for name in missing])
        if time.monotonic() < self._locked_until:
            raise Refusal(429, "Too many login attempts. Try again later.")
        if (form["username"], form["password"]) == self._account:
            self._failures = 0
            return
        self._failures += 1
        if self._failures == LOCKOUT_FAILURES:
            self._failures, self._locked_until = 0, time.monotonic() + LOCKOUT_S
        raise _unauthorized("invalid_credentials", "Incorrect email or password")

    async def _setup_status(self, request: web.Request) -> web.Response:
        # With authentication off nobody has made the first admin, and DeerFlow says so.
        status = {"needs_setup": self._account is None}
        return reply(status | {"registration_enabled": True} if self._version == "2.1" else status)

    async def _me(self, request: web.Request) -> web.Response:
        user: Json = {"id": "default", "email": "default@test.local"}
        if self._account:
            user = {"id": self._user_id, "email": self._account[0]}
        user |= {"system_role": "admin", "needs_setup": False}
        return reply(user | {"oauth_provider": None} if self._version == "2.1" else user)
