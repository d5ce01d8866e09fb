"""Three ways to send a prompt, each giving the time to the first token and the text."""

import asyncio
import json
import re
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Protocol

import aiohttp
import nats
from cosmonapse import Dendrite, Signal, SignalType, connect_synapse
from nats.aio.msg import Msg

from cosmo_deerflow.gateway.request import run_body
from cosmo_deerflow.model.requests import RunOptions


@dataclass
class Answer:
    """What has come of one prompt, and when."""

    sent_at: float = field(default_factory=time.perf_counter)
    begun: asyncio.Event = field(default_factory=asyncio.Event)
    arrivals: list[float] = field(default_factory=list)
    tokens: int = 0
    parts: list[str] = field(default_factory=list)
    conversation: str | None = None

    @property
    def first_token_s(self) -> float:
        return self.arrivals[0] - self.sent_at

    def add(self, text: str) -> None:
        if text:
            self.parts.append(text)
            self.count(text.count(" "))

    def count(self, tokens: int) -> None:
        self.arrivals.append(time.perf_counter())
        self.tokens += tokens
        self.begun.set()


class Caller(Protocol):
    """A way to send a prompt."""

    async def ask(self, prompt: str, answer: Answer) -> None:
        """Fills `answer` as the text comes, and returns at its end."""


class SynadiaCaller:
    """Plain nats-py. The stock client spends more on a chunk than either host, and would hide both."""

    def __init__(self, nc: nats.NATS, address: str) -> None:
        self._nc, self._subject = nc, f"agents.prompt.{address}"
        self._inbox = nc.new_inbox()
        self._open: dict[str, tuple[Answer, asyncio.Future[None]]] = {}

    @classmethod
    @asynccontextmanager
    async def open(cls, nats_url: str, address: str) -> AsyncIterator["SynadiaCaller"]:
        caller = cls(await nats.connect(nats_url), address)
        await caller._nc.subscribe(f"{caller._inbox}.*", cb=caller._on_chunk)
        async with asyncio.timeout(30):
            while True:
                with suppress(nats.errors.NoRespondersError):
                    await caller._nc.request(f"agents.status.{address}", timeout=5)
                    break
                await asyncio.sleep(0.05)
        try:
            yield caller
        finally:
            await caller._nc.close()

    async def ask(self, prompt: str, answer: Answer) -> None:
        reply, done = f"{self._inbox}.{secrets.token_hex(8)}", asyncio.get_running_loop().create_future()
        self._open[reply] = answer, done
        await self._nc.publish(self._subject, prompt.encode(), reply=reply)
        await asyncio.wait_for(done, 300)

    async def _on_chunk(self, message: Msg) -> None:
        answer, done = self._open[message.subject]
        if message.headers:
            answer.add(f"[{message.headers}]")  # which makes the answer inexact
        elif not message.data:
            del self._open[message.subject]
            done.set_result(None)
        elif (chunk := json.loads(message.data))["type"] == "response":
            answer.add(chunk["data"])
        elif chunk["data"].startswith("run:"):
            answer.conversation = json.loads(chunk["data"][4:])["conversation"]


class WorkflowCaller:
    """A stock orchestrator Dendrite on NATS."""

    def __init__(self, dendrite: Dendrite) -> None:
        self.dendrite = dendrite

    @classmethod
    @asynccontextmanager
    async def open(cls, nats_url: str, namespace: str) -> AsyncIterator["WorkflowCaller"]:
        synapse = await connect_synapse(nats_url)
        async with Dendrite(synapse=synapse, namespace=namespace, heartbeat_s=0) as dendrite, asyncio.timeout(600):
            while True:
                with suppress(TimeoutError):
                    await dendrite.dispatch_and_wait(neuron="deerflow", input={"action": "models"}, timeout_s=0.5)
                    break
            yield cls(dendrite)
        await synapse.close()

    async def ask(self, prompt: str, answer: Answer) -> None:
        def on_progress(signal: Signal) -> None:
            answer.add(signal.payload["snapshot"].get("delta", ""))

        async with await self.dendrite.dispatch(neuron="deerflow", input={"prompt": prompt, "stream": True}) as path:
            path.on(SignalType.CONTEXT_SYNC)(on_progress)
            output = (await path.wait(300)).payload.get("output", {})
        answer.add(" ")  # the output may overtake every delta
        answer.parts = [output.get("response", "")]


@asynccontextmanager
async def logged_in(gateway: dict[str, str]) -> AsyncIterator[aiohttp.ClientSession]:
    jar, connector = aiohttp.CookieJar(unsafe=True), aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(gateway["DEERFLOW_URL"], cookie_jar=jar, connector=connector) as session:
        if "DEERFLOW_USERNAME" in gateway:
            form = {"username": gateway["DEERFLOW_USERNAME"], "password": gateway["DEERFLOW_PASSWORD"]}
            async with session.post("/api/v1/auth/login/local", data=form, raise_for_status=True) as login:
                session.headers["X-CSRF-Token"] = login.cookies["csrf_token"].value
        yield session


class Floor:
    """A bare client on the Gateway, which reads the stream that we read. Its clock starts once the
    thread exists, so making one counts against the hosts."""

    _MODEL_TOKEN = re.compile(rb'^data: \[\{"content": ("[^"]*").*"langgraph_node": "model"', re.MULTILINE)

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    @classmethod
    @asynccontextmanager
    async def open(cls, gateway: dict[str, str]) -> AsyncIterator["Floor"]:
        async with logged_in(gateway) as session:
            yield cls(session)

    @asynccontextmanager
    async def _run(self, prompt: str, answer: Answer) -> AsyncIterator[aiohttp.StreamReader]:
        async with self._session.post("/api/threads", json={}, raise_for_status=True) as made:
            thread_id = (await made.json())["thread_id"]
        body = run_body(prompt, history=[], uploads=[], options=RunOptions("flash", None, "lead_agent"), metadata={})
        answer.sent_at = time.perf_counter()
        async with self._session.post(f"/api/threads/{thread_id}/runs/stream", json=body) as stream:
            yield stream.content

    async def ask(self, prompt: str, answer: Answer) -> None:
        rest = b""
        async with self._run(prompt, answer) as stream:
            async for data in stream.iter_any():
                lines, _, rest = (rest + data).rpartition(b"\n")
                answer.add("".join(map(json.loads, self._MODEL_TOKEN.findall(lines))))

    async def drain(self, prompt: str, answer: Answer) -> None:
        """Only empties the socket, and counts the tokens' frames."""
        async with self._run(prompt, answer) as stream:
            async for data in stream.iter_any():
                if tokens := data.count(b"event: messages"):
                    answer.count(tokens)
