"""Follows a run whose connections, state and status are given, with no server."""

import json

import httpx

from cosmo_deerflow.errors import BridgeError
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.gateway.follow import Follower
from cosmo_deerflow.model.events import Text
from cosmo_deerflow.runs.recall import recall
from cosmo_deerflow.runs.records import RunRecord
from cosmo_deerflow.runs.request import RunOptions
from cosmo_deerflow.settings.gateway import GatewaySettings

RECORD = RunRecord(tag="t", deadline=0, choice=RunOptions("flash", None, "lead_agent"))


async def follow(connections, run=None, state=None):
    """The events, and the outcome or the error. A connection is a list of reads."""
    run = {"run_id": "r", "status": "success"} | (run or {})
    connections = list(connections)

    async def reads(connection):
        for data in connection:
            yield data

    def answer(request):
        path = request.url.path
        if path.endswith(("/stream", "/join")) and connections:
            headers = {"content-type": "text/event-stream"}
            return httpx.Response(200, headers=headers, content=reads(connections.pop(0)))
        if path.endswith(run["run_id"]):
            return httpx.Response(200, json=run | ({"status": "running"} if connections else {}))
        if path.endswith("/state") and state:
            return httpx.Response(200, json=state)
        return httpx.Response(404, json={"detail": "not found"})

    gateway, events = Gateway(GatewaySettings(), httpx.MockTransport(answer)), []

    async def emit(more):
        events.extend(more)

    follower = Follower(gateway, "t", run["run_id"], lambda: recall(gateway, "t", run["run_id"], RECORD), emit)
    try:
        return events, await follower.follow(await gateway.start_run("t", {}))
    except BridgeError as error:
        return events, error


def text_of(events):
    return "".join(event.delta for event in events if isinstance(event, Text))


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


def update(*messages, node="model", **values):
    return "updates", {node: {"messages": list(messages), **values}}


def state_of(*messages, **values):
    prompt = {"type": "human", "id": "h", "content": "go", "additional_kwargs": {"run_id": "r"}}
    return {"values": {"messages": [prompt, *messages], **values}}
