"""Which DeerFlow user each caller is, and whether callers are kept apart."""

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

# DeerFlow reloads its config while it runs, and may be restarted with another, so what it said soon expires.
MEMORY_CHECK_S = 2
PROOF_S, REFUSAL_S = 60, 1
SERVICE_USER = "cosmo-deerflow"
TOKEN_PLACE = "DeerFlow 2.1's `make up` keeps it in $DEER_FLOW_HOME/.internal-auth-token"
WAYS_OUT = (
    f"Set deerflow_token (DEER_FLOW_INTERNAL_AUTH_TOKEN; {TOKEN_PLACE}), and each caller gets a memory of their own. "
    "Or set shared_memory (--shared-memory), name a session (--session), or turn memory off in DeerFlow"
)


class Accounts:
    """The login and, with DeerFlow's token, a user for each caller. A token that is set is used, or nothing is."""

    def __init__(self, gateway: Gateway, settings: RunSettings) -> None:
        self.has_login = bool(settings.deerflow_username or settings.deerflow_cookie)
        self.uses_token = settings.deerflow_token is not None
        self._login = (settings.deerflow_username or "").casefold()
        self._is_identified = not (settings.deerflow_token or settings.deerflow_cookie)
        self._gateway = gateway
        self._settings = settings
        self._named = {caller.identity: (name, caller) for name, caller in settings.callers.items()}
        self._locks = NamedLocks()
        self._refusal: BridgeError | None = None  # of the token, at its last proof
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
        """The `user` that a TASK named. Any other conversation that has no signed caller is a user of its own."""
        return self.named_user(scope, tag) if (tag := ids.tag_in(locator)) else _user(scope, "", locator)

    def named_user(self, scope: str, tag: str) -> str:
        return _user(scope, "user", tag)

    def homes(self, scope: str, caller: Caller, locator: str, *, is_key: bool = False) -> list[tuple[str | None, str]]:
        """The users under which a conversation may lie, with None for the login, and the sender that it was made for.

        New conversations go to the first. What was made unsigned still opens once its holder signs. A workflow's keys
        lie under its namespace's user, whatever memory their jobs have, so each has one thread, which a search finds.
        """
        login: list[str | None] = [None] if self.uses_login else []
        alone = [self.conversation_user(scope, locator)] if self.uses_token else []
        # A workflow's names can be guessed, so an unsigned caller of the same Neuron must not reach these.
        workflows = [(user, caller.label) for user in alone if caller.is_workflow and not is_key]
        if ids.tag_in(locator):
            return [*workflows, *((user, caller.label) for user in login if caller.is_workflow)]
        signed = [(user, caller.sender) for user in (*self.own_users(scope, caller), *(login if caller.sender else []))]
        first = [*signed, *workflows] if self._settings.shared_memory else [*workflows, *signed]
        return [*first, *((user, "") for user in (*alone, *login))]

    async def identify(self) -> None:
        """Learns `login`, which says whose rows of the store are ours. It asks DeerFlow only once."""
        if not self._is_identified:
            await self.prove()
            if self._settings.deerflow_cookie and not self._login:
                self._login = (await self._gateway.email()).casefold()
            self._is_identified = True

    async def prove(self) -> None:
        """Raises unless a token that is set keeps users apart. One that was refused is tried again, since the Gateway
        may be given it at any time."""
        if self.uses_token and time.monotonic() >= self._proof_until:
            async with self._locks["proof"]:
                if time.monotonic() >= self._proof_until:
                    self._refusal = await self._token_refusal()
                    self._proof_until = time.monotonic() + (REFUSAL_S if self._refusal else PROOF_S)
        if self._refusal:
            raise type(self._refusal)(self._refusal.cause).then(self._refusal.hint)

    async def check(self) -> None:
        """Raises unless DeerFlow takes our work now."""
        await self.identify()
        await self.prove()
        await self.service.models()

    async def require_private(self, *, even_if_shared: bool = False) -> None:
        """DeerFlow's long-term memory is per user, and would carry one caller's facts to the next."""
        await self.prove()
        is_shared = self._settings.shared_memory and not even_if_shared
        if self.uses_token or is_shared or time.monotonic() < self._memory_off_until:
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
                leak = Forbidden("DeerFlow's long-term memory is on, and would leak between callers")
                raise leak.then("A `user` needs deerflow_token" if even_if_shared else WAYS_OUT)
            self._memory_off_until = time.monotonic() + MEMORY_CHECK_S

    async def _takes_anyone(self) -> bool:
        no_login = dict.fromkeys(("deerflow_username", "deerflow_password", "deerflow_cookie", "deerflow_csrf_token"))
        async with aclosing(Gateway(self._settings.model_copy(update=no_login))) as stranger:
            with suppress(LoginFailed):
                await stranger.models()
                return True
        return False

    async def _token_refusal(self) -> BridgeError | None:
        try:
            problem = await self._isolation_problem()
        except LoginFailed as error:
            return error.then(TOKEN_PLACE)
        how = "Unset it (DEER_FLOW_INTERNAL_AUTH_TOKEN) to use a login, or use DeerFlow 2.1 with its auth on"
        return Forbidden(f"deerflow_token cannot keep callers apart: {problem}").then(how) if problem else None

    async def _isolation_problem(self) -> str | None:
        if await self._takes_anyone():
            return "DeerFlow's auth is off, so it takes requests from anyone"
        owner, other = self.client(f"{SERVICE_USER}-proof-a"), self.client(f"{SERVICE_USER}-proof-b")
        thread_id = f"cp-{secrets.token_hex(16)}"
        await owner.create_thread(thread_id, {})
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
