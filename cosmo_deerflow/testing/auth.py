"""Who a request is from: cookie logins with DeerFlow's CSRF check and lockout, and the internal token."""

import hashlib
import re
import secrets
import time
import uuid

from aiohttp import web

from .options import Options
from .records import DEFAULT_USER, JsonDict, User
from .wire import USER, Refusal, reply

LOGIN = "/api/v1/auth/login/local"
SETUP_STATUS = "/api/v1/auth/setup-status"
PUBLIC = ("/health", "/calls", "/outage", LOGIN, SETUP_STATUS)
SESSION_S = 7 * 24 * 3600
LOCKOUT_FAILURES = 5
LOCKOUT_S = 300


def _unauthorized(code: str, message: str) -> Refusal:
    return Refusal(401, {"code": code, "message": message})


def _safe(user_id: str) -> str:
    safe = re.sub(r"[^A-Za-z0-9_-]", "-", user_id)
    return safe if safe == user_id else f"{safe}-{hashlib.sha256(user_id.encode(errors='replace')).hexdigest()[:16]}"


class Auth:
    """The Gateway's accounts and sessions. Sessions outlive a restart, as signed cookies do."""

    def __init__(self, options: Options) -> None:
        self.attempts = 0
        self._options = options
        self._version = options.version
        self._sessions: dict[str, User] = {}
        self._expired: set[str] = set()
        self._failures = 0
        self._locked_until = 0.0

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post(LOGIN, self._login),
            web.get(SETUP_STATUS, self._setup_status),
            web.get("/api/v1/auth/me", self._me),
        ]

    def expire(self) -> None:
        self._expired.update(self._sessions)

    def user_id(self, email: str) -> str:
        return str(uuid.uuid5(uuid.NAMESPACE_URL, f"mailto:{email}"))

    @property
    def _is_on(self) -> bool:
        return bool(self._options.login or self._options.accounts)

    def identify(self, request: web.Request) -> User | None:
        """With authentication off, a wrong internal token is ignored and the right one still counts."""
        if request.path in PUBLIC:
            return None
        if not self._is_on:
            return self._internal_user(request) or User(DEFAULT_USER, "admin", "default@test.local")
        # CSRF comes first, so a write with no cookies at all is 403 and not 401.
        if request.method in ("POST", "PUT", "PATCH", "DELETE"):
            cookie, header = request.cookies.get("csrf_token"), request.headers.get("X-CSRF-Token")
            if not cookie or not header:
                raise Refusal(403, "CSRF token missing. Include X-CSRF-Token header.")
            if cookie != header:
                raise Refusal(403, "CSRF token mismatch.")
        return self._internal_user(request) or self._session_user(request)

    def _internal_user(self, request: web.Request) -> User | None:
        token = self._options.internal_token
        if not token or request.headers.get("X-DeerFlow-Internal-Token") != token:
            return None
        owner = request.headers.get("X-DeerFlow-Owner-User-Id", "").strip() or None
        return User(_safe(owner) if owner and self._version == "2.1" else DEFAULT_USER, "internal", owner=owner)

    def _session_user(self, request: web.Request) -> User:
        if self._options.refuses_basic and "Authorization" in request.headers:
            raise Refusal(401, "Invalid token")
        token = request.cookies.get("access_token")
        if not token:
            raise _unauthorized("not_authenticated", "Authentication required")
        if token not in self._sessions:
            raise _unauthorized("token_invalid", "Token error: malformed")
        if token in self._expired:
            raise _unauthorized("token_expired", "Token error: expired")
        return self._sessions[token]

    async def _login(self, request: web.Request) -> web.Response:
        self.attempts += 1
        secure = request.secure or request.headers.get("X-Forwarded-Proto") == "https"
        try:
            user = await self._verify(request)
        except Refusal as refusal:
            response = refusal.response()
        else:
            token = secrets.token_urlsafe(32)
            self._sessions[token] = user
            response = reply({"expires_in": SESSION_S, "needs_setup": False})
            max_age = SESSION_S if secure or self._version == "2.1" else None
            response.set_cookie("access_token", token, httponly=True, max_age=max_age, samesite="lax", secure=secure)
        # A failed login replaces this cookie too.
        response.set_cookie("csrf_token", secrets.token_urlsafe(32), samesite="strict", secure=secure)
        return response

    async def _verify(self, request: web.Request) -> User:
        form = await request.post()
        if missing := [name for name in ("username", "password") if not form.get(name)]:
            error = {"type": "missing", "msg": "Field required", "input": None}
            raise Refusal(422, [{**error, "loc": ["body", name]} for name in missing])
        if time.monotonic() < self._locked_until:
            raise Refusal(429, "Too many login attempts. Try again later.")
        email, password = str(form["username"]), form["password"]
        is_admin = (email, password) == self._options.login
        if is_admin or self._options.accounts.get(email) == password:
            self._failures = 0
            return User(self.user_id(email), "admin" if is_admin else "user", email)
        self._failures += 1
        if self._failures == LOCKOUT_FAILURES:
            self._failures, self._locked_until = 0, time.monotonic() + LOCKOUT_S
        raise _unauthorized("invalid_credentials", "Incorrect email or password")

    async def _setup_status(self, request: web.Request) -> web.Response:
        # With authentication off nobody has made the first admin, and DeerFlow says so.
        status = {"needs_setup": not self._is_on}
        return reply(status | {"registration_enabled": True} if self._version == "2.1" else status)

    async def _me(self, request: web.Request) -> web.Response:
        sender = USER.get()
        if sender.role == "internal":
            raise web.HTTPInternalServerError(text="Internal Server Error")
        user: JsonDict = {"id": sender.user_id, "email": sender.email, "system_role": sender.role, "needs_setup": False}
        return reply(user | {"oauth_provider": None} if self._version == "2.1" else user)
