"""Which DeerFlow user each caller is, and whether callers are kept apart."""

import logging
import secrets
import time
from contextlib import aclosing, suppress

from cosmo_deerflow.concurrency import NamedLocks
from cosmo_deerflow.errors import BridgeError, Forbidden, LoginFailed
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.gateway.http import HttpStatusError
from cosmo_deerflow.model import ids
from cosmo_deerflow.model.requests import Caller
from cosmo_deerflow.settings.common import NamedCaller
from cosmo_deerflow.settings.runs import RunSettings

log = logging.getLogger(__name__)

# DeerFlow reloads its config while it runs, and may be restarted with another, so what it said soon expires.
MEMORY_CHECK_S = 2
PROOF_S = 60
SERVICE_USER = "cosmo-deerflow"
WAYS_OUT = (
    "Set deerflow_token (DEER_FLOW_INTERNAL_AUTH_TOKEN; DeerFlow 2.1's `make up` keeps it in "
    "$DEER_FLOW_HOME/.internal-auth-token), and each caller gets a memory of their own. "
    "Or pass --shared-memory, name a session (--session), or turn memory off in DeerFlow"
)


class Accounts:
    """The login and, where DeerFlow's token is proven to keep them apart, a user for each caller."""

    def __init__(self, gateway: Gateway, settings: RunSettings) -> None:
        self.has_login = bool(settings.deerflow_username or settings.deerflow_cookie)
        self.uses_token = False
        self._login = (settings.deerflow_username or "").casefold()
        self._is_identified = not (settings.deerflow_token or settings.deerflow_cookie)
        self._gateway = gateway
        self._settings = settings
        self._named = {caller.key: (name, caller) for name, caller in settings.callers.items()}
        self._locks = NamedLocks()
        self._token_problem: str | None = None
        self._proof_until = 0.0
        self._memory_off_until = 0.0

    def client(self, user: str | None) -> Gateway:
        return self._gateway.as_user(user) if user else self._gateway

    @property
    def service(self) -> Gateway:
        """The user for what is no caller's: checks, and what 0.2.0 kept for its own use."""
        return self.client(SERVICE_USER if self.uses_token else None)

    @property
    def uses_login(self) -> bool:
        return self.has_login or not self.uses_token

    @property
    def login(self) -> str | None:
        return self._login if self.uses_login else None

    def named(self, sender: str) -> NamedCaller | None:
        return self._named[sender][1] if sender in self._named else None

    def name(self, caller: Caller) -> str:
        """One of a bounded set, so it may label a metric."""
        if caller.sender in self._named:
            return self._named[caller.sender][0]
        return "signed" if caller.sender else caller.label

    def own_users(self, scope: str, caller: Caller) -> list[str]:
        """The caller's user, then the one that it had before it was given an account."""
        if caller.anonymous or not self.uses_token:
            return []
        named = self.named(caller.sender)
        return [*([named.deerflow_user] if named and named.deerflow_user else []), _user(scope, caller.sender)]

    def conversation_user(self, scope: str, locator: str) -> str:
        """An unsigned conversation is a user of its own."""
        return _user(scope, "", locator)

    def homes(self, scope: str, caller: Caller, locator: str) -> list[tuple[str | None, str]]:
        """The users under which a conversation may lie, with None for the login, and the sender that it was made for.

        New conversations go to the first. What was made unsigned still opens once its holder signs.
        """
        login: list[str | None] = [None] if self.uses_login else []
        signed = [*self.own_users(scope, caller), *(login if caller.sender else [])]
        unsigned = [*([self.conversation_user(scope, locator)] if self.uses_token else []), *login]
        return [*((user, caller.sender) for user in signed), *((user, "") for user in unsigned)]

    async def identify(self) -> None:
        """Learns `login` and `uses_token`, which say whose rows of the store are ours. It asks DeerFlow only once."""
        if not self._is_identified:
            await self.prove()
            if self._settings.deerflow_cookie and not self._login:
                self._login = (await self._gateway.email()).casefold()
            self._is_identified = True

    async def prove(self) -> str | None:
        """Why the token is not used, if one is set. Raises while the Gateway cannot tell."""
        if self._settings.deerflow_token and time.monotonic() >= self._proof_until:
            async with self._locks["proof"]:
                if time.monotonic() >= self._proof_until:
                    problem = await self._isolation_problem()
                    if problem and self.uses_token:  # to fall back on the login now would start keyed jobs again
                        raise LoginFailed(f"deerflow_token no longer works: {problem}")
                    if problem and problem != self._token_problem:
                        log.warning("deerflow_token is not used: %s", problem)
                    self._token_problem, self.uses_token = problem, problem is None
                    self._proof_until = float("inf") if problem else time.monotonic() + PROOF_S
        return self._token_problem

    async def check(self) -> None:
        """Raises unless DeerFlow takes our work now."""
        await self.identify()
        await self.prove()
        await self.service.models()

    async def require_private(self) -> None:
        """DeerFlow's long-term memory is per user, and would carry one caller's facts to the next."""
        problem = await self.prove()
        if self.uses_token or self._settings.shared_memory or time.monotonic() < self._memory_off_until:
            return
        asked_at = time.monotonic()
        async with self._locks["memory"]:
            if asked_at < self._memory_off_until:
                return
            try:
                memory = await self._gateway.memory_config()
            except HttpStatusError as error:
                error.then("Its memory setting could not be read. If this is DeerFlow, pass --shared-memory")
                raise
            if memory.enabled and (memory.injection_enabled or memory.mode == "tool"):
                unused = f", and deerflow_token is not used: {problem}" if problem else ""
                raise Forbidden(f"DeerFlow's long-term memory is on, and would leak between callers{unused}").then(
                    WAYS_OUT
                )
            self._memory_off_until = time.monotonic() + MEMORY_CHECK_S

    async def _takes_anyone(self) -> bool:
        no_login = dict.fromkeys(("deerflow_username", "deerflow_password", "deerflow_cookie", "deerflow_csrf_token"))
        async with aclosing(Gateway(self._settings.model_copy(update=no_login))) as stranger:
            with suppress(LoginFailed):
                await stranger.models()
                return True
        return False

    async def _isolation_problem(self) -> str | None:
        if await self._takes_anyone():
            return "DeerFlow's auth is off, so it takes requests from anyone"
        owner, other = self.client(f"{SERVICE_USER}-proof-a"), self.client(f"{SERVICE_USER}-proof-b")
        thread_id = f"cp-{secrets.token_hex(16)}"
        try:
            await owner.create_thread(thread_id, {})
        except LoginFailed:
            return "DeerFlow rejects it"
        try:
            if await other.touch(thread_id):
                return "one user can reach another's thread, as on DeerFlow 2.0"
            if not await owner.touch(thread_id):
                return "a user cannot change their own thread with it, as on DeerFlow 2.0"
            return None
        finally:
            with suppress(BridgeError):
                await owner.delete_thread(thread_id)


def _user(*parts: str) -> str:
    return "cd-" + ids.digest("user", *parts)
