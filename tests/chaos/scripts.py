"""What the model is told to do, and an MCP server that counts its tool calls."""

import asyncio
import json
import secrets
import uuid
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web

from tests.harness.callers import until

QUESTION = "Delete 200 files?"
ASK = {"calls": [["ask_clarification", {"question": QUESTION, "clarification_type": "missing_info"}]]}
SCHEMA = {"type": "object", "properties": {"verdict": {"type": "string"}}, "required": ["verdict"]}


def new_mark():
    return f"m{secrets.token_hex(6)}"


@dataclass
class Order:
    """A prompt as its caller sends it. `mark` finds its runs and model calls, and `reply` answers its questions."""

    mark: str
    prompt: str
    key: str | None = field(default_factory=lambda: str(uuid.uuid4()))
    detach: bool = False
    mode: str | None = None
    budget: int | None = None
    reply: str | None = "Keep them"
    typed: bool = False  # it is sent with SCHEMA
    conversation: str | None = None  # only a TASK can name one
    stop_after_s: float | None = None

    @property
    def answer(self):
        text = f"The whole answer for {self.mark}, from its first word to its last."
        return json.dumps({"verdict": text}) if self.typed else text


def order(*steps, sleep=0, **options):
    """The model takes `steps`, where MARK stands for the order's mark, then is silent for `sleep`, and answers."""
    made = Order(new_mark(), "", **options)
    script = json.dumps([*steps, {"text": made.answer, "sleep": sleep}]).replace("MARK", made.mark)
    made.prompt = f"{made.mark} @play {script}"
    return made


def spender(**options):
    """About 115 tokens a second, for 45 s."""
    notes = [{"description": "x", "path": f"/mnt/user-data/workspace/{n}", "content": "x"} for n in range(45)]
    return order(*({"calls": [["write_file", note]], "sleep": 1} for note in notes), **options)


def work(name="a", seconds=0, sleep=0):
    """A step that calls the counted tool, which takes `seconds`."""
    return {"calls": [["bench_work", {"word": f"MARK {name}", "seconds": seconds}]], "sleep": sleep}


def present(name, content):
    """The replies that write a file and present it."""
    path = f"/mnt/user-data/outputs/{name}"
    # DeerFlow 2.1 lets a model overwrite only a file that it has read.
    calls = [
        ["read_file", {"description": "read", "path": path}],
        ["write_file", {"description": "write", "path": path, "content": content}],
        ["present_files", {"filepaths": [path]}],
    ]
    return [{"calls": [call]} for call in calls]


def todo(status):
    return {"calls": [["write_todos", {"todos": [{"content": "Survey", "status": status}]}]]}


class CountedTool:
    """An MCP server with the one tool `work`. `calls` counts by its argument `word`. None ends unless `open`."""

    def __init__(self):
        self.calls = Counter()
        self.entry = None
        self.open = asyncio.Event()
        self.open.set()

    async def has_calls(self, name, *orders):
        await until(lambda: all(self.calls[f"{order.mark} {name}"] for order in orders), 120)

    @asynccontextmanager
    async def serving(self):
        app = web.Application()
        app.add_routes([web.post("/mcp", self._post)])
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.entry = {"type": "http", "url": f"http://127.0.0.1:{runner.addresses[0][1]}/mcp"}
        try:
            yield self
        finally:
            await runner.cleanup()

    async def _post(self, request):
        asked = await request.json()
        if "id" not in asked:
            return web.Response(status=202)
        params, result = asked.get("params", {}), {}
        if asked["method"] == "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "bench", "version": "1"}}
            result = {"protocolVersion": params["protocolVersion"], **about}
        elif asked["method"] == "tools/list":
            schema = {"type": "object", "properties": {"word": {"type": "string"}, "seconds": {"type": "number"}}}
            result = {"tools": [{"name": "work", "description": "Works.", "inputSchema": schema}]}
        elif asked["method"] == "tools/call":
            self.calls[params["arguments"]["word"]] += 1
            await self.open.wait()
            await asyncio.sleep(params["arguments"]["seconds"])
            result = {"content": [{"type": "text", "text": "done"}]}
        return web.json_response({"jsonrpc": "2.0", "id": asked["id"], "result": result})
