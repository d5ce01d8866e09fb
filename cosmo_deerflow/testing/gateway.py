"""The stand-in's life cycle, and the controls that tests use."""

import asyncio
from collections import Counter
from collections.abc import Coroutine
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Self, TypeVar

from .auth import Auth
from .launch import launch
from .messages import summarized
from .options import Options
from .records import JsonDict, Run, Thread, new_id
from .run_request import RunRequest
from .server import Server
from .store import Stage, Store

T = TypeVar("T")


class StandInGateway(Options):
    """A server on 127.0.0.1 that answers as DeerFlow's Gateway does, with a scripted model.

    `async with` serves on the running event loop, and `with` on a thread of its own. Leaving either raises the
    first exception that `script` raised. The keyword arguments are the fields of `Options`, and stay as attributes.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store = Store(self)
        self._auth = Auth(self)
        self._server = Server(self._store, self._auth)

    @property
    def url(self) -> str:
        if not self.port:
            raise RuntimeError("the stand-in has no port yet; enter it with `async with`")
        return f"{'https' if self.ssl else 'http'}://127.0.0.1:{self.port}"

    @property
    def threads(self) -> dict[str, Thread]:
        return self._store.threads

    @property
    def runs(self) -> list[Run]:
        """Every run so far, oldest first."""
        return list(self._store.runs.values())

    @property
    def requests(self) -> Counter[tuple[str, str]]:
        """Requests so far, refused ones too, by method and route: `("GET", "/api/threads/{thread_id}")`."""
        return self._server.requests

    @property
    def logins(self) -> int:
        """Login attempts so far, good and bad."""
        return self._auth.attempts

    def model_calls(self, containing: str = "") -> int:
        """How many calls the lead agent and subagents made to the model with that text in a user message."""
        return self._store.count_model_calls(containing)

    def outage(self, containing: str = "", status: int = 503) -> None:
        """Make the provider fail the model calls with that text in a user message, until `status` is 0."""
        self._store.outages[containing] = status

    def user_id(self, email: str) -> str:
        """The id of an account, as `Thread.user_id` and the owner header have it."""
        return self._auth.user_id(email)

    def facts(self, user_id: str = "default") -> list[str]:
        """What long-term memory holds of a user."""
        return [fact["content"] for fact in self._store.memories.by_user[user_id].facts]

    def expire_logins(self) -> None:
        """Make every cookie issued so far get 401 `token_expired`."""
        self._auth.expire()

    def summarize(self, thread_id: str) -> None:
        """Write a checkpoint without the earlier runs, as summarization does. Older ones stay in history."""
        thread = self.threads[thread_id]
        thread.save(summarized(thread.values, self.version))

    def stall_next_run(self, at: Stage) -> None:
        """Make the next run wait for a cancel or a crash: before it stores its prompt (`"start"`), or just after."""
        self._store.stall = at

    async def add_background_run(
        self, thread_id: str, answer: str = "The background task finished.", *, origin: str | None = None
    ) -> Run:
        """Play to its end a run such as 2.1 starts by itself, to report on a background MCP task.

        With `origin` it is marked as later releases mark such runs, by `deerflow_origin`.
        """
        notice = {"role": "user", "content": "A task has an update.", "additional_kwargs": {"hide_from_ui": True}}
        task = {"task_id": new_id(), "dispatch_version": 1, "dispatch_attempt": 1}
        metadata = {"deerflow_origin": {"kind": origin}} if origin else {"mcp_task_notification": task}
        body: JsonDict = {"input": {"messages": [notice]}, "metadata": metadata}

        async def play() -> Run:
            run = await launch(self._store, self.threads[thread_id], RunRequest(**body), body, lambda _: answer)
            await asyncio.wait([run.task] if run.task else [])
            return run

        return await self._on_own_loop(play())

    async def crash(self) -> None:
        """Die as from `kill -9`: cut every connection, refuse new ones, and leave the active runs as they are."""
        await self._on_own_loop(self._stop(crash=True))

    async def shutdown(self) -> None:
        """Stop as on SIGTERM, which marks the active runs `interrupted`."""
        await self._on_own_loop(self._stop(crash=False))

    async def restart(self) -> None:
        """Listen again on the same port, with what was stored. A stand-in that still serves crashes first.

        Runs that a crash cut become errors, and no earlier run can be joined. A run with `input: null` goes on from
        the stored messages.
        """

        async def restart() -> None:
            await self._stop(crash=True)
            self._store.recover()
            await self._server.listen()

        await self._on_own_loop(restart())

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        await self._server.listen()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.shutdown()
        if self._store.script_errors:
            raise self._store.script_errors[0]

    def __enter__(self) -> Self:
        ready: Future[None] = Future()
        self._leave: Future[None] = Future()

        async def serve() -> None:
            async with self:
                ready.set_result(None)
                await asyncio.wrap_future(self._leave)

        executor = ThreadPoolExecutor(1, "stand-in-gateway")
        self._served = executor.submit(asyncio.run, serve())
        executor.shutdown(wait=False)
        wait([ready, self._served], return_when=FIRST_COMPLETED)
        if not ready.done():
            self._served.result()  # Raises why it could not listen.
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._leave.set_result(None)
        self._served.result()

    async def _on_own_loop(self, work: Coroutine[object, None, T]) -> T:
        if asyncio.get_running_loop() is self._loop:
            return await work
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def _stop(self, *, crash: bool) -> None:
        tasks = {run: run.task for run in self._store.runs.values() if run.task}
        for run, task in tasks.items():
            if crash:
                run.task = None
                task.cancel()
            else:
                run.cancel()
        self._store.memories.drop_queue()
        await self._server.close()
        await asyncio.gather(*tasks.values(), return_exceptions=True)
