"""An agent on the stock SDK that sends what a test tells it to, for what a sound host never sends."""

import hashlib
import json
import secrets
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import nats
from synadia_ai.agent_service import AgentService
from synadia_ai.agents import Attachment, ResponseChunk, StatusChunk


def status(kind, **detail):
    return StatusChunk(status=f"{kind}:{json.dumps(detail)}")


def run(handle="h1"):
    return status("run", handle=handle, conversation="c1")


def summary(text, *artifacts, attached=()):
    ids = {"handle": "h1", "conversation": "c1", "thread_id": "t1", "run_id": "r1"}
    meta = ids | {"artifacts": artifacts}
    counts = {"usage": {"total_tokens": 1}, "total_usage": {"total_tokens": 5}}  # the second counts subagents
    sha256 = hashlib.sha256(text.encode()).hexdigest()
    return status("summary", sha256=sha256, answer=[[0, len(text)]], meta=meta, attached=attached, **counts)


def attachment(name, data):
    return ResponseChunk(text="", attachments=[Attachment.from_bytes(name, data)])


async def send(stream, *chunks):
    for chunk in chunks:
        await stream.send(chunk)


@dataclass
class Scripted:
    flags: list
    inputs: list = field(default_factory=list)

    @property
    def actions(self):
        return [input.get("action", "run") for input in self.inputs]


@asynccontextmanager
async def scripted(url, script, *, is_deerflow=True, agent="df", **options):
    """`script(input, stream)` serves each request."""
    owner = f"t{secrets.token_hex(4)}"
    seen = Scripted(["--nats-url", url, "--agent", agent, "--owner", owner])

    async def serve(envelope, stream):
        seen.inputs.append(envelope.extras["cosmo_input"] if is_deerflow else {"prompt": envelope.prompt})
        await script(seen.inputs[-1], stream)

    nc = await nats.connect(url)
    service = AgentService(
        agent=agent,
        owner=owner,
        session_name="default",
        nc=nc,
        extra_metadata={"commands": "cosmo-deerflow", "input": "cosmo_input"} if is_deerflow else {},
        max_concurrent_prompts=8,
        **options,
    )
    service.on_prompt(serve)
    await service.start()
    try:
        yield seen
    finally:
        await service.stop()
        await nc.close()
