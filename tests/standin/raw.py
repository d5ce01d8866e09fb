"""A raw HTTP client for these tests. It shares no code with the product's, so neither can hide a fault."""

import asyncio
import json
import ssl
from contextlib import asynccontextmanager
from dataclasses import dataclass

import httpx

LOGIN = "/api/v1/auth/login/local"
NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading the usual certificates would take longer than most tests.


@dataclass
class Frame:
    event: str
    data: object
    id: str | None
    size: int

    @property
    def seq(self):
        return int(self.id.partition("-")[2])


def parse_frame(block):
    if block.startswith(b":"):
        return Frame("heartbeat", None, None, len(block))
    fields = dict(line.decode().split(": ", 1) for line in block.split(b"\n"))
    return Frame(fields["event"], json.loads(fields["data"]), fields.get("id"), len(block))


async def frames_of(response):
    pending = b""
    async for data in response.aiter_bytes():
        *blocks, pending = (pending + data).split(b"\n\n")
        for block in blocks:
            yield parse_frame(block)


@dataclass
class Stream:
    path: str
    frames: list[Frame]

    def data(self, event):
        return [frame.data for frame in self.frames if frame.event == event]

    def updates(self, node):
        return [update[node] for update in self.data("updates") if node in update]

    def chunks(self, node="model"):
        return [chunk for chunk, meta in self.data("messages") if meta["langgraph_node"] == node]

    @property
    def tokens(self):
        return [chunk["content"] for chunk in self.chunks() if chunk["content"]]

    @property
    def answer(self):
        return self.updates("model")[-1]["messages"][0]

    @property
    def results(self):
        return [update["messages"][0]["content"] for update in self.updates("tools")]

    @property
    def nodes(self):
        return [node for update in self.data("updates") for node in update]


async def until(check):
    """The first true result of `check`, for what a Gateway does in its own time and does not announce."""
    async with asyncio.timeout(30):
        while not (result := await check()):
            await asyncio.sleep(0.05)
    return result


def play(*replies):
    return "@play " + json.dumps(replies).replace("<", "\\u003c")


def call(tool, /, **args):
    return [tool, args]


def file_call(tool, /, **args):
    return call(tool, description="d", **args)


def run_body(prompt, *, context=None, **fields):
    messages = [{"type": "human", "content": prompt}] if isinstance(prompt, str) else prompt
    return {
        "assistant_id": "lead_agent",
        "input": {"messages": messages},
        "config": {"recursion_limit": 1000},
        "context": {"thinking_enabled": False, **(context or {})},
        "stream_mode": ["messages-tuple", "updates", "custom"],
        "on_disconnect": "continue",
        **fields,
    }


class Client(httpx.AsyncClient):
    version = None
    account = None
    token = None

    def __init__(self, url, **options):
        super().__init__(base_url=url, timeout=60, trust_env=False, **{"verify": NO_TLS, **options})

    async def login(self, email, password):
        response = await self.post(LOGIN, data={"username": email, "password": password})
        self.headers["X-CSRF-Token"] = self.cookies["csrf_token"]
        return response

    def as_owner(self, owner, token=None):
        """Another client, which sends the internal token and this owner."""
        headers = {"X-DeerFlow-Internal-Token": token or self.token, "X-DeerFlow-Owner-User-Id": owner}
        client = Client(self.base_url, headers={**headers, "X-CSRF-Token": "a"}, cookies={"csrf_token": "a"})
        client.version = self.version
        return client

    async def upload(self, thread, files):
        return await self.post(f"{thread}/uploads", files=[("files", file) for file in files.items()])

    async def json(self, path):
        return (await self.get(path)).raise_for_status().json()

    async def thread(self, **metadata):
        response = await self.post("/api/threads", json={"metadata": metadata})
        return f"/api/threads/{response.raise_for_status().json()['thread_id']}"

    async def messages(self, thread):
        return (await self.json(f"{thread}/state"))["values"].get("messages", [])

    async def search(self, **query):
        found = (await self.post("/api/threads/search", json=query)).json()
        return [f"/api/threads/{thread['thread_id']}" for thread in found]

    async def start(self, thread, prompt="hi", **fields):
        return await self.post(f"{thread}/runs/stream", json=run_body(prompt, **fields))

    async def run(self, prompt, thread=None, **fields):
        response = (await self.start(thread or await self.thread(), prompt, **fields)).raise_for_status()
        return Stream(response.headers["Content-Location"], [frame async for frame in frames_of(response)])

    async def join(self, run, last_id=None):
        response = await self.get(f"{run}/join", headers={"Last-Event-ID": last_id} if last_id else {})
        return Stream(run, [frame async for frame in frames_of(response.raise_for_status())])

    @asynccontextmanager
    async def running(self, thread, prompt="@tokens 600 0.1", **fields):
        """Yields a run's path and its remaining frames once the model has begun; cancels it after."""
        async with self.stream("POST", f"{thread}/runs/stream", json=run_body(prompt, **fields)) as response:
            run, frames = response.headers["Content-Location"], frames_of(response)
            async for frame in frames:
                if frame.event == "messages" and frame.data[1]["langgraph_node"] == "model":
                    break
            try:
                yield run, frames
            finally:
                await self.post(f"{run}/cancel?wait=true")
                await frames.aclose()
