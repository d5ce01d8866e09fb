"""A stock Synadia caller and a stock cosmonapse orchestrator, which gather what they are sent."""

import asyncio
import base64
import hashlib
import json
import re
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import nats
from cosmonapse import Dendrite, connect_synapse
from synadia_ai.agents import (
    Agents,
    Attachment,
    DiscoverFilter,
    Envelope,
    Identity,
    ProtocolError,
    Query,
    ResponseChunk,
)


@dataclass
class Heard:
    chunks: list = field(default_factory=list)
    statuses: list = field(default_factory=list)
    questions: list = field(default_factory=list)
    files: dict = field(default_factory=dict)
    code: int | None = None
    error: str | None = None

    @property
    def text(self):
        return "".join(self.chunks)

    @property
    def answer(self):
        """The text of a prompt that succeeded, checked against its summary."""
        assert self.error is None, f"{self.code}: {self.error}"
        assert self.statuses[-1].startswith("summary:")
        assert self.details("summary")[0]["sha256"] == hashlib.sha256(self.text.encode()).hexdigest()
        return self.text

    @property
    def handle(self):
        return self.details("run")[-1]["handle"]

    @property
    def conversation(self):
        return self.details("run")[-1]["conversation"]

    def details(self, kind):
        return [json.loads(s.partition(":")[2]) for s in self.statuses if s.startswith(f"{kind}:")]


def attached(*files):
    return [Attachment.from_bytes(name, data) for name, data in files]


def inline(name, data):
    return {"filename": name, "content": base64.b64encode(data).decode()}


async def until(condition, timeout_s=30):
    """Waits for something that gives no event of its own, and returns it."""
    async with asyncio.timeout(timeout_s):
        while not (found := condition()):
            await asyncio.sleep(0.02)
    return found


class Caller:
    def __init__(self, nc, agent):
        self.nc, self.agent = nc, agent

    async def ask(self, text, *, replies=(), heard=None, **fields):
        """Answers questions with `replies` in order, and leaves any further ones unanswered."""
        heard, replies = heard or Heard(), list(replies)
        try:
            async for message in self.agent.prompt(Envelope(prompt=text, **fields), max_wait_s=3600):
                if isinstance(message, Query):
                    heard.questions.append(message)
                    if replies:
                        await message.reply(replies.pop(0))
                elif isinstance(message, ResponseChunk):
                    heard.chunks.append(message.text)
                    heard.files |= {file.filename: file.to_bytes() for file in message.attachments or []}
                elif message.status != "ack":
                    heard.statuses.append(message.status)
        except ProtocolError as error:
            refusal = re.fullmatch(r"service error (\d+): (.*)", str(error))
            heard.code, heard.error = (int(refusal[1]), refusal[2]) if refusal else (None, str(error))
        return heard

    def begin(self, text, **options):
        """What has been heard so far, and the task that goes on listening."""
        heard = Heard()
        return heard, asyncio.create_task(self.ask(text, heard=heard, **options))


@asynccontextmanager
async def calling(url, agent="df", owner=None, signer=None, **connect):
    nc = await nats.connect(url, max_reconnect_attempts=-1, reconnect_time_wait=0.2, **connect)
    agents = Agents(nc=nc, identity=signer and Identity(signer=signer))
    try:
        async with asyncio.timeout(30):
            while not (found := await agents.discover(timeout=0.1, filter=DiscoverFilter(agent=agent, owner=owner))):
                await asyncio.sleep(0.05)
        yield Caller(nc, found[0])
    finally:
        if not nc.is_closed:
            await agents.close()
            await nc.close()


@asynccontextmanager
async def orchestrating(url, namespace="dev", connect=connect_synapse):
    synapse = await connect(url)
    try:
        async with Dendrite(synapse=synapse, namespace=namespace, heartbeat_s=0) as dendrite:
            yield dendrite
    finally:
        await synapse.close()


async def dispatch(dendrite, neuron="deerflow", **input):
    return await dendrite.dispatch_and_wait(neuron=neuron, input=input, timeout_s=90)


def output_of(signal):
    assert signal.type.value in ("AGENT_OUTPUT", "FINAL"), signal.payload
    return signal.payload.get("output") or signal.payload["result"]


def code_of(signal):
    assert signal.type.value == "ERROR", signal.payload
    return signal.payload["code"]


def unwrapped(text):
    """Without the marker lines that DeerFlow 2.1 puts round a user's text, which show in an echo."""
    return text.replace("--- BEGIN USER INPUT ---\n", "").replace("\n--- END USER INPUT ---", "")


def words(count):
    """What `@tokens` says."""
    return "".join(f"w{number} " for number in range(count))
