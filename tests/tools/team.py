"""Stock Neurons, a stock Synadia agent, an Effector and an Engram, for the tools to call."""

import asyncio
import secrets
from contextlib import AsyncExitStack

import nats
from cosmonapse import Axon, Dendrite, Effector, InMemoryEngram, connect_synapse
from synadia_ai.agent_service import AgentService
from synadia_ai.agents import ResponseChunk

from tests.harness.callers import attached, inline

FILES = [("notes.md", "# Größe\n".encode()), ("wide.txt", "wide".encode("utf-16")), ("logo.png", b"\x89PNG\0\xff")]
PRICE = {"type": "object", "properties": {"company": {"type": "string"}}, "required": ["company"]}


class Team:
    """`inputs` is what its Neurons were sent, and `stops` the STOPs on its namespace."""

    def __init__(self, nats_url):
        self.nats_url, self.name = nats_url, f"t{secrets.token_hex(4)}"
        self.inputs, self.cancelled, self.stops, self.gathered = [], [], [], []
        self.all_here = asyncio.Event()
        self.tools = {
            "pricing": {"neuron": "pricing", "description": "Prices a company.", "input_schema": PRICE},
            "helper": {"neuron": "helper"},
            "hasty": {"neuron": "helper", "timeout_s": 0.3},
            "legal": {"agent": f"legal.{self.name}.default"},
            "add": {"effector": "maths", "tool": "add"},
            "divide": {"effector": "maths", "tool": "divide"},
            "notes": {"engram": "notes"},
            "no_neuron": {"neuron": "nobody"},
            "no_agent": {"agent": f"nobody.{self.name}"},
            "no_effector": {"effector": "nothing", "tool": "add", "timeout_s": 0.2},
            "no_engram": {"engram": "nothing", "timeout_s": 0.2},
        }

    async def pricing(self, input, context):
        self.inputs.append(input)
        return {"company": input["company"], "price": 42}

    async def helper(self, input, context):
        self.inputs.append(input)
        if "clarification" in input:
            return {"response": f"using {input['clarification']['answer']}"}
        match input.get("prompt", "").split():
            case ["sleep", seconds]:
                try:
                    await asyncio.sleep(float(seconds))
                except asyncio.CancelledError:
                    self.cancelled.append(input)
                    raise
            case ["ask"]:
                return {
                    "__clarification__": True,
                    "question": "Which currency?",
                    "context": {"options": ["USD", "EUR"]},
                }
            case ["risk"]:
                context = {"clarification_type": "risk_confirmation"}
                return {"__clarification__": True, "question": "Wire the money?", "context": context}
            case ["permit"]:
                return {"__permission__": True, "action": "wire the money"}
            case ["files"]:
                return {"response": "see files", "meta": {"artifacts": [inline(*file) for file in FILES]}}
            case ["fail"]:
                raise ValueError("out of coffee")
        return {"response": f"helped with {input.get('prompt')}"}

    async def legal(self, envelope, stream):
        match envelope.prompt.split():
            case ["ask"]:
                await stream.send(f"law of {(await stream.ask('Which country?', timeout=60)).prompt}")
            case ["files"]:
                await stream.send(ResponseChunk(text="see files", attachments=attached(*FILES)))
            case ["gather", count, tag]:
                self.gathered.append(tag)
                if len(self.gathered) == int(count):
                    self.all_here.set()
                await self.all_here.wait()
                await stream.send(f"gathered {tag}")
            case _:
                await stream.send(f"cleared {envelope.prompt}")

    @staticmethod
    def maths(tool, args):
        return {"sum": args["a"] + args["b"]} if tool == "add" else args["a"] / args["b"]

    async def join(self, axon=None, *, effector=None, engram=None):
        node = Dendrite(synapse=self.synapse, namespace=self.name, role="worker")
        for attach, part in (node.attach_axon, axon), (node.attach_effector, effector), (node.attach_engram, engram):
            if part is not None:
                attach(part)
        await self.stack.enter_async_context(node)

    async def _note_stop(self, signal):
        self.stops.append(signal)

    async def __aenter__(self):
        self.stack = stack = AsyncExitStack()
        self.synapse = await connect_synapse(self.nats_url)
        stack.push_async_callback(self.synapse.close)
        await self.synapse.subscribe(f"cosmonapse.{self.name}.STOP", self._note_stop)
        await self.join(Axon(neuron_id="pricing", neuron_fn=self.pricing))
        await self.join(Axon(neuron_id="helper", neuron_fn=self.helper))
        effector, engram = Effector.serve(effector_id="maths"), InMemoryEngram(engram_id="notes")
        effector.on_tool_call(self.maths)
        await self.join(effector=effector, engram=engram)
        for note in ("Acme sells anvils", "Globex sells rockets"):
            await engram.imprint("add", {"content": note})
        self.nc = await stack.enter_async_context(await nats.connect(self.nats_url))
        agent = AgentService(
            agent="legal", owner=self.name, session_name="default", nc=self.nc, max_concurrent_prompts=200
        )
        agent.on_prompt(self.legal)
        await agent.start()
        stack.push_async_callback(agent.stop)
        await self.nc.flush()
        return self

    async def __aexit__(self, *_):
        await self.stack.aclose()
