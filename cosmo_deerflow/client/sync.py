"""`Client` without `await`. Each call is the asyncio one, run on an event loop that has a thread of its own."""

import asyncio
import inspect
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, Unpack, cast

from pydantic import JsonValue

from cosmo_deerflow.client.client import Client, JobFilters, PromptOptions
from cosmo_deerflow.client.files import ResultFile
from cosmo_deerflow.client.follower import JobProgress, OnProgress
from cosmo_deerflow.client.job import InputRequired, Job, OnQuestion, ReplyValue
from cosmo_deerflow.client.results import JobResult, StopResult, T
from cosmo_deerflow.client.uploads import FileInput
from cosmo_deerflow.errors import BadInput
from cosmo_deerflow.model.questions import Question
from cosmo_deerflow.model.results import JobInfo, JobStatus
from cosmo_deerflow.settings.keywords import ConnectKeywords

R = TypeVar("R")


class _Portal:
    """An event loop for other threads to call into. A forked process, such as a web server's worker, gets its own."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None

    def call(self, work: Coroutine[Any, Any, R]) -> R:
        """Runs `work` on the loop, and waits for it. At Ctrl-C it cancels the work, and waits for that to tidy up."""
        if threading.current_thread() is self._thread:
            work.close()
            raise BadInput("on_event runs on the SyncClient's own thread, so it cannot call it: iterate job.events()")
        loop, done = self._running_loop(), Future[R]()

        async def run() -> None:
            try:
                done.set_result(await work)
            except BaseException as error:  # the calling thread gets every error, a cancellation too
                done.set_exception(error)

        running = asyncio.run_coroutine_threadsafe(run(), loop)
        try:
            return done.result()
        except KeyboardInterrupt:
            running.cancel()
            done.exception()
            raise

    def each(self, items: AsyncGenerator[R]) -> Iterator[R]:
        async def following() -> list[R]:
            with suppress(StopAsyncIteration):
                return [await anext(items)]
            return []

        try:
            while found := self.call(following()):
                yield found[0]
        finally:
            self.call(items.aclose())

    def close(self) -> None:
        with self._lock:
            loop, thread, self._loop, self._thread = self._loop, self._thread, None, None
        if loop and thread and thread.is_alive():
            loop.call_soon_threadsafe(self._stopping.set)
            thread.join()

    def _running_loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if not (self._loop and self._thread and self._thread.is_alive()):  # no thread outlives a fork
                ready, self._stopping = Future[asyncio.AbstractEventLoop](), asyncio.Event()

                async def serve(stopping: asyncio.Event) -> None:
                    ready.set_result(asyncio.get_running_loop())
                    await stopping.wait()

                self._thread = threading.Thread(target=asyncio.run, args=[serve(self._stopping)], daemon=True)
                self._thread.start()
                self._loop = ready.result()
            return self._loop


@dataclass
class SyncFile:
    """A file that a job presented; see ResultFile."""

    name: str
    size: int

    def __post_init__(self) -> None:
        self._file = ResultFile(self.name, self.size)
        self._portal: _Portal | None = None

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_portal": None}

    def read(self) -> bytes:
        return self._call(self._file.read())

    def save(self, folder: str | os.PathLike[str] = ".") -> Path:
        return self._call(self._file.save(folder))

    def _call(self, work: Coroutine[Any, Any, R]) -> R:
        portal = self._portal or _Portal()
        try:
            return portal.call(work)
        finally:
            if not self._portal:
                portal.close()


def _synced(portal: _Portal, result: JobResult[T]) -> JobResult[T, SyncFile]:
    files = {name: SyncFile(name, file.size) for name, file in result.files.items()}
    for name, file in files.items():
        file._file, file._portal = result.files[name], portal
    return cast(JobResult[T, SyncFile], replace(cast(JobResult[T, Any], result), files=files))


def _waited(portal: _Portal, work: Coroutine[Any, Any, JobResult[T]]) -> JobResult[T, SyncFile]:
    try:
        return _synced(portal, portal.call(work))
    except InputRequired as asking:
        raise SyncInputRequired(portal, asking) from None


def _off_the_loop(on_question: OnQuestion | None) -> OnQuestion | None:
    """Moves a plain `on_question` to a thread, so that other calls go on while it waits for a person."""
    if on_question is None or inspect.iscoroutinefunction(on_question):
        return on_question
    ask = cast(Callable[[Question], ReplyValue | None], on_question)

    def on_a_thread(question: Question) -> Awaitable[ReplyValue | None]:
        return asyncio.to_thread(ask, question)

    return on_a_thread


class SyncInputRequired(InputRequired):
    """The InputRequired of a SyncClient, whose `job`, `so_far` and `answer` need no `await`."""

    job: "SyncJob[object]"  # type: ignore[assignment]
    so_far: JobResult[None, SyncFile]  # type: ignore[assignment]

    def __init__(self, portal: _Portal, asking: InputRequired) -> None:
        super().__init__(asking.job, asking.question, asking.so_far, asking.run_id)
        self.job, self.so_far = SyncJob(portal, asking.job), _synced(portal, asking.so_far)

    def answer(self, answer: ReplyValue, *, files: Iterable[FileInput] = ()) -> JobResult[object, SyncFile]:  # type: ignore[override]
        return self.job.answer(answer, files=files, run_id=self.run_id)


class SyncJob(Generic[T]):
    """One job; see Job."""

    def __init__(self, portal: _Portal, job: Job[T]) -> None:
        self._portal = portal
        self._job = job

    def __repr__(self) -> str:
        return f"Sync{self._job!r}"

    @property
    def handle(self) -> str:
        return self._job.handle

    @property
    def key(self) -> str | None:
        return self._job.key

    @property
    def id(self) -> str | None:
        return self._job.id

    @property
    def conversation(self) -> str | None:
        return self._job.conversation

    def result(self, *, on_question: OnQuestion | None = None) -> JobResult[T, SyncFile]:
        return _waited(self._portal, self._job.result(on_question=_off_the_loop(on_question)))

    def answer(
        self, answer: ReplyValue, *, files: Iterable[FileInput] = (), run_id: str | None = None
    ) -> JobResult[T, SyncFile]:
        return _waited(self._portal, self._job.answer(answer, files=files, run_id=run_id))

    def partial(self) -> JobResult[None, SyncFile]:
        return _waited(self._portal, self._job.partial())

    def events(self) -> Iterator[JobProgress]:
        try:
            yield from self._portal.each(self._job.events())
        except InputRequired as asking:
            raise SyncInputRequired(self._portal, asking) from None

    def stop(self) -> StopResult:
        return self._portal.call(self._job.stop())

    def status(self) -> JobStatus:
        return self._portal.call(self._job.status())

    def is_under_way(self) -> bool:
        return self._portal.call(self._job.is_under_way())

    def steer(self, text: str) -> None:
        self._portal.call(self._job.steer(text))

    def finish(self) -> None:
        self._portal.call(self._job.finish())

    def transcript(self) -> str:
        return self._portal.call(self._job.transcript())

    def export(self, folder: str | os.PathLike[str]) -> list[Path]:
        return self._portal.call(self._job.export(folder))

    def delete(self) -> str:
        return self._portal.call(self._job.delete())


class SyncClient:
    """`Client` for scripts, web apps and notebooks: one connection, which any thread may use. `with` is optional."""

    def __init__(self, make_client: Callable[[], Client]) -> None:
        self._make_client = make_client
        self._made, self._pid, self._portal = make_client(), os.getpid(), _Portal()

    @classmethod
    def connect(cls, *, config_file: str | Path | None = None, **options: Unpack[ConnectKeywords]) -> Self:
        """As `Client.connect`. It connects at its first use."""
        return cls(lambda: Client.connect(config_file=config_file, **options))

    @property
    def _client(self) -> Client:
        if self._pid != os.getpid():  # the connection is the parent's
            self._made, self._pid = self._make_client(), os.getpid()
        return self._made

    def __enter__(self) -> Self:
        try:
            self._portal.call(self._client.__aenter__())
        except BaseException:
            self._portal.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._portal.call(self._client.aclose())
        self._portal.close()

    def run(
        self, prompt: str, *, output: type[T] | None = None, **options: Unpack[PromptOptions]
    ) -> JobResult[T, SyncFile]:
        """As `Client.run`. Ctrl-C stops the job, unless it has a `key`."""
        options["on_question"] = _off_the_loop(options.get("on_question"))
        return _waited(self._portal, self._client.run(prompt, output=output, **options))

    def start(self, prompt: str, *, output: type[T] | None = None, **options: Unpack[PromptOptions]) -> SyncJob[T]:
        options["on_question"] = _off_the_loop(options.get("on_question"))
        return SyncJob(self._portal, self._portal.call(self._client.start(prompt, output=output, **options)))

    def job(
        self,
        handle: str | None = None,
        *,
        key: str | None = None,
        output: type[T] | None = None,
        on_question: OnQuestion | None = None,
        on_event: OnProgress | None = None,
    ) -> SyncJob[T]:
        job = self._client.job(
            handle, key=key, output=output, on_question=_off_the_loop(on_question), on_event=on_event
        )
        return SyncJob(self._portal, job)

    def jobs(self, **filters: Unpack[JobFilters]) -> list[JobInfo]:
        return self._portal.call(self._client.jobs(**filters))

    def as_completed(self, jobs: Iterable[SyncJob[T]]) -> Iterator[SyncJob[T]]:
        by_job = {job._job: job for job in jobs}
        return (by_job[job] for job in self._portal.each(self._client.as_completed(by_job)))

    def skills(self) -> dict[str, str]:
        return self._portal.call(self._client.skills())

    def memory(self, *, conversation: str | None = None) -> JsonValue:
        return self._portal.call(self._client.memory(conversation=conversation))

    def forget(self, *, conversation: str | None = None) -> None:
        self._portal.call(self._client.forget(conversation=conversation))
