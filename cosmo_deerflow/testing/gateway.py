"""The server's life cycle, and the controls that tests use."""

import asyncio
from collections import Counter
from ssl import SSLContext
from typing import Self

from aiohttp import web
from aiohttp.typedefs import Handler

from . import file_routes, info_routes, run_routes, thread_routes
from .auth import Auth
from .messages import summarized
from .store import Run, Store, Thread, Version
from .wire import STORE, Refusal, check_thread_id, reply

BACKLOG = 4096  # A thousand clients may connect at once, and a dropped SYN costs a second.
MAX_BODY_BYTES = 256 << 20  # Above the upload limits, so that those answer first.


class StandInGateway:
    """Answers as DeerFlow's Gateway does, on 127.0.0.1, with a model that follows `@word` directives.

    Args:
        version: The DeerFlow version to act as.
        login: The one `(email, password)` that may log in. `None` turns authentication off.
        memory: What `/api/memory/config` reports. Nothing is remembered either way.
        buffer_events: How many events of a run are kept for slow readers and joins.
        port: 0 picks a free one.
        heartbeat_s: Silence after which a stream gets a heartbeat.
        retain_s: How long a run's events can be joined after it ends.
        ssl: Serve https with this context.
    """

    def __init__(
        self,
        *,
        version: Version = "2.1",
        login: tuple[str, str] | None = None,
        memory: bool = False,
        buffer_events: int = 256,
        port: int = 0,
        heartbeat_s: float = 15,
        retain_s: float = 60,
        ssl: SSLContext | None = None,
    ) -> None:
        if version not in ("2.0", "2.1"):
            raise ValueError(f"version must be '2.0' or '2.1', not {version!r}")
        if buffer_events < 1:
            raise ValueError("buffer_events must be at least 1")
        self.version: Version = version
        self.requests: Counter[tuple[str, str]] = Counter()
        """Requests so far, refused ones too, by method and route: `("GET", "/api/threads/{thread_id}")`."""
        self._store = Store(version, buffer_events, heartbeat_s, retain_s, memory)
        self._auth = Auth(version, login)
        self._port = port
        self._ssl = ssl
        self._runner: web.AppRunner | None = None

    @property
    def url(self) -> str:
        if not self._port:
            raise RuntimeError("the stand-in has no port yet; enter it with `async with`")
        return f"{'https' if self._ssl else 'http'}://127.0.0.1:{self._port}"

    @property
    def threads(self) -> dict[str, Thread]:
        return self._store.threads

    @property
    def runs(self) -> list[Run]:
        """Every run so far, oldest first."""
        return list(self._store.runs.values())

    @property
    def logins(self) -> int:
        """Login attempts so far, good and bad."""
        return self._auth.attempts

    @property
    def memory(self) -> bool:
        return self._store.memory

    @memory.setter
    def memory(self, enabled: bool) -> None:
        self._store.memory = enabled

    @property
    def foreign_worker(self) -> bool:
        """While set, join and cancel get 409, as from a worker that does not own the run."""
        return self._store.foreign_worker

    @foreign_worker.setter
    def foreign_worker(self, foreign: bool) -> None:
        self._store.foreign_worker = foreign

    def model_calls(self, containing: str = "") -> int:
        """How many calls the lead agent and subagents made to the model with that text in a user message."""
        return self._store.count_model_calls(containing)

    def expire_logins(self) -> None:
        """Make every cookie issued so far get 401 `token_expired`."""
        self._auth.expire()

    def summarize(self, thread_id: str) -> None:
        """Write a checkpoint without the earlier runs, as summarization does. Older ones stay in history."""
        thread = self.threads[thread_id]
        thread.save(summarized(thread.values, self.version))

    async def __aenter__(self) -> Self:
        app = web.Application(middlewares=[self._front], client_max_size=MAX_BODY_BYTES)
        app[STORE] = self._store
        app.add_routes(self._auth.routes())
        for module in (info_routes, thread_routes, run_routes, file_routes):
            app.add_routes(module.routes)
        # Handlers must be cancelled when a client leaves, or `on_disconnect` could not act.
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", self._port, ssl_context=self._ssl, backlog=BACKLOG).start()
        except BaseException:
            await runner.cleanup()
            raise
        self._runner = runner
        self._port = runner.addresses[0][1]
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        # Connections go first, so that an open stream is cut short as by a Gateway that died.
        if self._runner is not None:
            await self._runner.cleanup()
            self._runner = None
        unfinished = [run for run in self._store.runs.values() if run.task]
        tasks = [run.task for run in unfinished if run.task]
        for run in unfinished:
            run.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    @web.middleware
    async def _front(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        self.requests[request.method, resource.canonical if resource else request.path] += 1
        try:
            self._auth.check(request)
            if self.version == "2.1" and "thread_id" in request.match_info:
                check_thread_id(request.match_info["thread_id"], "path")
            return await handler(request)
        except Refusal as refusal:
            return refusal.response()
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as exc:
            return reply({"detail": exc.reason}, exc.status)
