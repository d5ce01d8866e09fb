"""The ways in which a caller sends an order or collects a job. Each try gives an Ending."""

import asyncio
import json
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from cosmonapse import SignalType
from cosmonapse.synapse.nats import NatsSynapse
from nats import errors as nats_errors

from cosmo_deerflow import Client
from cosmo_deerflow.errors import BridgeError
from tests.chaos.scripts import SCHEMA
from tests.harness.callers import Heard, calling, orchestrating

ROUTES = "client", "task", "text", "ask"
NO_REPLY = "NO_REPLY"
ASKED = "INPUT_REQUIRED"
WAY_BROKE = {NO_REPLY, "UNREACHABLE", "SHUTTING_DOWN", "PART_LOST", "OVERLOADED", "GATEWAY_ERROR", "STOP_FAILED"}
# An answer to a question may have got through before the way broke.
SEND_AGAIN = WAY_BROKE | {"ALREADY_ANSWERED", "BUSY"}


@dataclass
class Ending:
    """The answer in `text`, or an error's code and message. `handles` has every handle that the caller was given."""

    code: str | None = None
    text: str = ""
    tokens: int | None = None
    recoverable: bool | None = None
    handles: list[str] = field(default_factory=list)
    questions: int = 0
    breaks: list[str] = field(default_factory=list)

    @property
    def outcome(self):
        return self.code or self.text

    def saw(self, handle):
        if handle and handle not in self.handles:
            self.handles.append(handle)

    def fail(self, code, text="", recoverable=None, usage=None):
        self.code, self.text, self.recoverable = code, text, recoverable
        self.tokens = usage and usage["total_tokens"]


class Route:
    """One kind of caller."""

    async def send(self, order, ending=None):
        """One try. A detached order is collected too."""
        ending = ending or Ending()
        ending.code = None
        await self.start(order, ending)
        if order.detach and ending.code is None:
            await self.collect(ending.handles[-1], ending, order.reply)
        return ending

    async def detach(self, order):
        order.detach, ending = True, Ending()
        await self.start(order, ending)
        assert ending.code is None, ending
        return ending.handles[-1]

    async def result(self, handle, reply=None):
        await self.collect(handle, ending := Ending(), reply)
        return ending

    async def insist(self, order, patience_s):
        """Sends the order again for as long as the way breaks, or nothing ends it within `patience_s`."""
        ending = Ending()
        while True:
            try:
                await asyncio.wait_for(self.send(order, ending), patience_s)
            except (TimeoutError, nats_errors.Error):
                ending.fail(NO_REPLY)
            if ending.code not in SEND_AGAIN:
                return ending
            ending.breaks.append(ending.code)
            await asyncio.sleep(1)


class ClientRoute(Route):
    def __init__(self, client):
        self.client = client

    async def start(self, order, ending):
        options = {"key": order.key, "mode": order.mode, "token_budget": order.budget, "detach": order.detach}
        options |= {"output_schema": SCHEMA} if order.typed else {}
        job = self.client.prepare(order.prompt, on_question=self._replier(ending, order.reply), **options)
        await self._end(job, job.submit() if order.detach else job.result(), ending)

    async def collect(self, handle, ending, reply):
        job = self.client.job(handle, on_question=self._replier(ending, reply))
        await self._end(job, job.result(), ending)

    def _replier(self, ending, reply):
        def on_question(_):
            ending.questions += 1
            return reply

        return on_question

    async def _end(self, job, work, ending):
        try:
            if result := await work:
                ending.text, ending.tokens = result.text, result.usage.total_tokens
        except BridgeError as error:
            usage = error.usage and {"total_tokens": error.usage.total_tokens}
            ending.fail(error.code, error.message, error.recoverable, usage)
        finally:
            ending.saw(job.handle)


class TaskRoute(Route):
    """Plain TASKs from a stock orchestrator."""

    def __init__(self, dendrite):
        self.dendrite = dendrite

    async def start(self, order, ending):
        input = {"prompt": order.prompt, "key": order.key, "mode": order.mode, "token_budget": order.budget}
        input |= {"conversation": order.conversation, "output_schema": SCHEMA if order.typed else None}
        await self._task(input | {"action": "detach" if order.detach else "run"}, ending, order.reply)

    async def collect(self, handle, ending, reply):
        await self._task({"action": "result", "handle": handle}, ending, reply)

    async def _task(self, input, ending, reply):
        async with await self.dendrite.dispatch(neuron="deerflow", input=input) as path:
            while (signal := await path.wait(3600)).type is SignalType.CLARIFICATION:
                ending.questions += 1
                ending.saw(signal.payload["context"]["handle"])
                if reply is None:
                    return ending.fail(ASKED, signal.payload["question"])
                await self.dendrite.respond_to_clarification(signal, answer=reply)
        payload = signal.payload
        if signal.type is SignalType.ERROR:
            ending.saw(payload["code"] != "BUSY" and payload.get("handle"))  # BUSY names another job
            return ending.fail(payload["code"], payload["message"], payload["recoverable"], payload.get("usage"))
        output = payload.get("output") or payload["result"]
        ending.saw(output["meta"]["handle"])
        ending.text, ending.tokens = output["response"], output["meta"].get("total_usage", {}).get("total_tokens")


class TextRoute(Route):
    """A stock Synadia caller that sends only text."""

    def __init__(self, caller):
        self.caller = caller

    async def start(self, order, ending):
        named = {
            "key": order.key,
            "mode": order.mode,
            "budget": order.budget,
            "schema": order.typed and json.dumps(SCHEMA),
        }
        commands = [f"/{name} {value}" for name, value in named.items() if value] + ["/detach"] * order.detach
        await self._ask(" ".join([*commands, order.prompt]), ending, order.reply)

    async def collect(self, handle, ending, reply):
        await self._ask(f"/result {handle}", ending, reply)

    async def _ask(self, text, ending, reply):
        heard = Heard()
        try:
            await self.caller.ask(text, heard=heard, replies=[reply] * 3 if reply else [])
        finally:
            ending.questions += len(heard.questions)
            for run in heard.details("run"):
                ending.saw(run["handle"])
        if errors := heard.details("error"):
            ending.saw(errors[0].get("handle"))
            ending.fail(errors[0]["code"], heard.error, errors[0]["recoverable"], errors[0].get("usage"))
        elif heard.error or not heard.details("summary"):
            ending.fail(NO_REPLY, heard.error)
        else:
            summary = heard.details("summary")[0]
            try:
                whole = heard.answer
            except AssertionError:  # only the hash shows a stock caller that NATS lost a chunk
                return ending.fail("PART_LOST")
            ending.saw(summary.get("meta", {}).get("handle"))  # NATS may have lost the `run` status
            spans = summary.get("answer")
            ending.text = "".join(whole[start:end] for start, end in spans) if spans else whole
            ending.tokens = summary.get("total_usage", {}).get("total_tokens")


class AskRoute(Route):
    """`cosmo-deerflow ask`, piped."""

    def __init__(self, nats_url, owner, env=None):
        self._flags = ["--nats-url", nats_url, "--owner", owner]
        self._env = env

    async def run(self, *args):
        command = [sys.executable, "-P", "-m", "cosmo_deerflow", "ask", *self._flags, *map(str, args)]
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.DEVNULL, env=self._env, **pipes
        )
        try:
            out, err = await process.communicate()
        except asyncio.CancelledError:
            process.kill()
            await process.wait()
            raise
        return process.returncode, out.decode().strip(), err.decode()

    async def start(self, order, ending):
        named = {"--key": order.key, "--mode": order.mode, "--budget": order.budget}
        flags = [part for flag in named.items() if flag[1] for part in flag] + ["--detach"] * order.detach
        await self._ask([*flags, order.prompt], ending, order.reply)

    async def collect(self, handle, ending, reply):
        await self._ask(["--result", handle], ending, reply)

    async def _ask(self, args, ending, reply):
        _, out, err = await self.run("--json", *args)
        assert out, err
        end = json.loads(out.splitlines()[-1])
        ending.saw(end["handle"])
        ending.questions += end["outcome"] == "question"
        if end["outcome"] == "question" and reply:
            await self._ask(["--result", end["handle"], reply], ending, reply)
        elif end["outcome"] in ("answer", "detached"):
            ending.text, ending.tokens = end["answer"], end["usage"] and end["usage"]["total_tokens"]
        else:
            ending.fail(ASKED if end["outcome"] == "question" else end["code"], end["reason"], usage=end["usage"])


def send_each(ways, orders, names=ROUTES):
    """A future of the Endings of `orders`, which are sent at once, each by the route of that name."""
    return asyncio.gather(*(ways[name].send(order) for name, order in zip(names, orders, strict=True)))


class LastingSynapse(NatsSynapse):
    """As docs/operations.md advises for orchestrators that outlive a restart of NATS."""

    async def subscribe(self, subject, handler, *, queue_group=None):
        return await super().subscribe(subject, handler, queue_group=queue_group or "")

    @classmethod
    async def connected(cls, url):
        await (synapse := cls(url=url)).connect()
        return synapse


@asynccontextmanager
async def routes(nats_url, owner):
    """Each route by name, to the hosts of `owner`, which is their namespace too."""
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        dendrite = await enter(orchestrating(nats_url.partition(",")[0], owner, LastingSynapse.connected))
        yield {
            "text": TextRoute(await enter(calling(nats_url.split(","), owner=owner))),
            "client": ClientRoute(await enter(Client.connect(nats_url=nats_url, owner=owner))),
            "task": TaskRoute(dendrite),
            "ask": AskRoute(nats_url, owner),
        }
