"""Follows a run whose connections, state and status are given, with no server."""

import json

import httpx

from cosmo_deerflow.errors import BridgeError
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.gateway.follow import Follower
from cosmo_deerflow.model.events import Retry, Text
from cosmo_deerflow.model.jobs import Run
from cosmo_deerflow.model.requests import RunOptions
from cosmo_deerflow.settings.gateway import GatewaySettings
from cosmo_deerflow.threads.history import recall


class Replay:
    """A Gateway with one run. A connection is a list of reads, and the run is active while any are left.

    `run` has no `stop_reason`, as on 2.0, unless one is given. After a restart a join is 409.
    """

    def __init__(self, connections=(), run=None, state=None, journal=(), restarted=False):
        self.connections, self.state, self.journal, self.restarted = list(connections), state, journal, restarted
        self.run = {"run_id": "r", "status": "success"} | (run or {})
        self.events = []
        self.gateway = Gateway(GatewaySettings(deerflow_timeout_s=0.01), httpx.MockTransport(self.answer))
        self.follower = Follower(self.gateway, "t", self.run["run_id"], self._recall, self._emit)

    def answer(self, request):
        path = request.extensions["target"].partition("?")[0]
        if path.endswith(("/stream", "/join")) and self.connections:
            headers = {"content-type": "text/event-stream"}
            return httpx.Response(200, headers=headers, content=_reads(self.connections.pop(0)))
        if path.endswith("/join") and self.restarted:
            return httpx.Response(409, json={"detail": "not active on this worker"})
        if path.endswith(self.run["run_id"]):
            return httpx.Response(200, json=self.run | ({"status": "running"} if self.connections else {}))
        if path.endswith("/state") and self.state:
            return httpx.Response(200, json=self.state)
        if path.endswith("/events"):
            return httpx.Response(200, json=list(self.journal))
        return httpx.Response(404, json={"detail": "not found"})

    async def _recall(self):
        lost = ("r",) if self.run["run_id"] == "r2" else ()  # `r2` resumes `r`
        record = Run(tag="t", deadline=0, choice=RunOptions("flash", None, "lead_agent"), lost=lost)
        return await recall(self.gateway, "t", self.run["run_id"], record)

    async def _emit(self, events):
        self.events.extend(events)

    async def result(self):
        """The outcome or the error: followed if there is a connection, and otherwise collected."""
        try:
            if self.connections:
                return await self.follower.follow(await self.gateway.start_run("t", {}))
            return await self.follower.collect()
        except BridgeError as error:
            return error


async def _reads(connection):
    for data in connection:
        yield data


async def follow(*args, **keywords):
    """The events, and the outcome or the error."""
    replay = Replay(*args, **keywords)
    return replay.events, await replay.result()


def text_of(events):
    return "".join(event.delta for event in events if isinstance(event, Text))


def texts_and_retries(events):
    return [event for event in events if isinstance(event, Text | Retry)]


def frames(*events, lost=()):
    """A stream of these (event, data) pairs after `metadata`, without those at the `lost` indexes."""
    numbered = [(0, ("metadata", {"run_id": "r"})), *((i + 1, e) for i, e in enumerate(events) if i not in lost)]
    lines = (f"event: {e}\ndata: {json.dumps(d, ensure_ascii=False)}\nid: 1-{seq}\n\n" for seq, (e, d) in numbered)
    return [line.encode() for line in lines]


END = b"event: end\ndata: null\n\n"


def token(text, id="a", **fields):
    return "messages", [{"type": "AIMessageChunk", "id": id, "content": text, **fields}, {"langgraph_node": "model"}]


def ai(text, id="a", **fields):
    return {"type": "ai", "id": id, "content": text, **fields}


def call(name, id="c", /, **args):
    return {"id": id, "name": name, "args": args}


def result(of, content="ok", **fields):
    return {"type": "tool", "name": of["name"], "tool_call_id": of["id"], "content": content, **fields}


def used(total):
    return {"input_tokens": total - 1, "output_tokens": 1, "total_tokens": total}


def update(*messages, node="model", **values):
    return "updates", {node: {"messages": list(messages), **values}}


def stream_of(*messages):
    """The frames of a run that wrote these messages and ended."""
    return [*frames(*(update(m, node="tools" if m["type"] == "tool" else "model") for m in messages)), END]


def state_of(*messages, **values):
    prompt = {"type": "human", "id": "h", "content": "go", "additional_kwargs": {"run_id": "r"}}
    return {"values": {"messages": [prompt, *messages], **values}}
