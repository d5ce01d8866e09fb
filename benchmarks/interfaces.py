"""The same work through the Gateway alone, through `Client`, and through `ask`."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import aiohttp

from cosmo_deerflow import Client
from cosmo_deerflow.gateway.request import run_body
from cosmo_deerflow.model.requests import EvidenceMode, RunOptions, Schema

REPORT = "/mnt/user-data/outputs/report.md"


@dataclass(frozen=True)
class Work:
    """A prompt, which goes on from the job `after` if that is given. `answer` is for its question."""

    prompt: str
    answer: str | None = None
    file: Path | None = None
    schema: Schema | None = None
    evidence: EvidenceMode | None = None
    after: str | None = None
    saves: bool = False  # the file that it presents is fetched


class Interface(Protocol):
    """A way to have DeerFlow work. A job is named by its handle or, at the Gateway, by its thread."""

    async def run(self, work: Work) -> tuple[str, str]:
        """The job's name, and its answer or all of its stream."""

    async def result(self, job: str, *, saves: bool) -> str:
        """The answer of a job that has ended."""

    async def list(self, limit: int) -> int:
        """How many jobs a page has."""


class GatewayAlone:
    """The fewest requests that do the work. It decodes no stream, and checks no schema or quote."""

    def __init__(self, session: aiohttp.ClientSession, folder: Path) -> None:
        self._session, self._folder = session, folder

    async def call(self, method: str, path: str, **request: Any) -> bytes:
        async with self._session.request(method, f"/api/{path}", raise_for_status=True, **request) as response:
            return await response.read()

    async def run(self, work: Work) -> tuple[str, str]:
        thread = work.after or json.loads(await self.call("POST", "threads", json={}))["thread_id"]
        if work.file:
            with work.file.open("rb") as file:
                await self.call("POST", f"threads/{thread}/uploads", data={"files": file})
        options = RunOptions("flash", None, "lead_agent")
        for text in filter(None, (work.prompt.replace("bus_echo", "bare_echo"), work.answer)):
            body = run_body(text, history=[], uploads=[], options=options, metadata={})
            stream = await self.call("POST", f"threads/{thread}/runs/stream", json=body)
            if b"\nevent: end" not in stream[-100:]:  # a burst has overrun its buffer
                run = json.loads(await self.call("GET", f"threads/{thread}/runs"))[0]["run_id"]
                while b"event: end" not in (await self.call("GET", f"threads/{thread}/runs/{run}/join"))[-100:]:
                    pass
                stream = await self.call("GET", f"threads/{thread}/state")
        if work.saves:
            await self.result(thread, saves=True)
        return thread, stream.decode()

    async def result(self, job: str, *, saves: bool) -> str:
        if not saves:
            return (await self.call("GET", f"threads/{job}/state")).decode()
        async with self._session.get(f"/api/threads/{job}/artifacts{REPORT}?download=true") as response:
            with (self._folder / "report.md").open("wb") as file:
                async for data in response.content.iter_any():
                    file.write(data)
        return ""

    async def list(self, limit: int) -> int:
        return len(json.loads(await self.call("POST", "threads/search", json={"limit": limit})))


class ThroughClient:
    """`Client`, over NATS or on a Dendrite."""

    def __init__(self, client: Client, folder: Path) -> None:
        self._client, self._folder = client, folder

    async def run(self, work: Work) -> tuple[str, str]:
        result = await self._client.run(
            work.prompt,
            files=[work.file] if work.file else [],
            output_schema=work.schema,
            evidence=work.evidence,
            conversation=work.after,
            on_question=lambda _: work.answer,
        )
        if work.saves:
            await result.files["report.md"].save(self._folder)
        return result.handle, result.text

    async def result(self, job: str, *, saves: bool) -> str:
        result = await self._client.job(job).result()
        if saves:
            await result.files["report.md"].save(self._folder)
        return result.text

    async def list(self, limit: int) -> int:
        return len(await self._client.jobs(limit=limit))


class ThroughAsk:
    """`cosmo-deerflow ask` and `jobs`, piped, from the start of their process to its end."""

    def __init__(self, flags: list[str], home: Path, folder: Path) -> None:
        self._flags, self._folder = flags, folder
        self._env = {"PATH": os.environ["PATH"], "HOME": str(home)}

    async def command(self, *arguments: str, stdin: str = "") -> str:
        with tempfile.TemporaryFile("w+") as given:
            given.write(stdin)
            given.seek(0)
            pipes: dict[str, Any] = {"stdin": given, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            command = sys.executable, "-m", "cosmo_deerflow", *arguments, *self._flags
            process = await asyncio.create_subprocess_exec(*command, env=self._env, cwd=self._folder, **pipes)
            return (await process.communicate())[0].decode()

    async def _ask(self, *flags: str, stdin: str = "") -> tuple[str, str]:
        end = json.loads((await self.command("ask", "--json", *flags, stdin=stdin)).rstrip().rpartition("\n")[2])
        return end["handle"], end["answer"] or end["reason"] or ""

    async def run(self, work: Work) -> tuple[str, str]:
        named = {"--file": work.file, "--schema": work.schema and json.dumps(work.schema), "--continue": work.after}
        flags = (f"{flag}={value}" for flag, value in (named | {"--evidence": work.evidence}).items() if value)
        handle, text = await self._ask(*flags, "-", stdin=work.prompt)
        return await self._ask(f"--result={handle}", "-", stdin=work.answer) if work.answer else (handle, text)

    async def result(self, job: str, *, saves: bool) -> str:
        return (await self._ask(f"--result={job}"))[1]

    async def list(self, limit: int) -> int:
        return (await self.command("jobs", "--json", f"--limit={limit}")).count('"updated_at"')
