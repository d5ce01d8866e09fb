"""The HTTP server: what every request passes through, and the listening socket."""

from collections import Counter

from aiohttp import web
from aiohttp.typedefs import Handler

from . import artifact_routes, info_routes, mcp_routes, memory_routes, run_routes, thread_routes, upload_routes
from .auth import Auth
from .store import Store
from .wire import STORE, USER, Refusal, check_thread_id, reply

BACKLOG = 4096  # A thousand clients may connect at once, and a dropped SYN costs a second.
MAX_BODY_BYTES = 256 << 20  # Above the upload limits, so that those answer first.
ROUTES = (info_routes, thread_routes, run_routes, upload_routes, artifact_routes, memory_routes, mcp_routes)


class Server:
    """The Gateway's routes on a port of 127.0.0.1. It can listen again after it has closed."""

    def __init__(self, store: Store, auth: Auth) -> None:
        self.requests: Counter[tuple[str, str]] = Counter()
        self._store = store
        self._auth = auth
        self._runner: web.AppRunner | None = None

    async def listen(self) -> None:
        options = self._store.options
        app = web.Application(middlewares=[self._front], client_max_size=MAX_BODY_BYTES)
        app[STORE] = self._store
        app.add_routes(self._auth.routes())
        for module in ROUTES:
            app.add_routes(module.routes)
        # Handlers must be cancelled when a client leaves, or `on_disconnect` could not act.
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", options.port, ssl_context=options.ssl, backlog=BACKLOG).start()
        except BaseException:
            await runner.cleanup()
            raise
        self._runner = runner
        options.port = runner.addresses[0][1]

    async def close(self) -> None:
        """Cuts every connection before anything else can be written to it."""
        runner, self._runner = self._runner, None
        if runner and runner.server:
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()

    @web.middleware
    async def _front(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        self.requests[request.method, resource.canonical if resource else request.path] += 1
        try:
            if user := self._auth.identify(request):
                USER.set(user)
            if user and (thread_id := request.match_info.get("thread_id")):
                if self._store.version == "2.1":
                    check_thread_id(thread_id, "path")
                thread = self._store.threads.get(thread_id)
                if thread and thread.user_id not in (user.user_id, user.owner):
                    raise Refusal(404, f"Thread {thread_id} not found")
            return await handler(request)
        except Refusal as refusal:
            return refusal.response()
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as exc:
            return reply({"detail": exc.reason}, exc.status)
