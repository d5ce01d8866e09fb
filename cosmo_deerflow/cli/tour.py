"""The demo's steps, taken with the stock cosmonapse and Synadia clients.

Each prompt is a plain request for a real model, with a last line that a scripted one follows.
"""

import asyncio
import hashlib
import json
import re
import sys
from collections import Counter
from dataclasses import dataclass, field

import click
from cosmonapse import Dendrite, SignalType
from synadia_ai.agents import Agent, Agents, NatsAgentError, Query, ResponseChunk

from cosmo_deerflow.cli.terminal.escape import escape_controls
from cosmo_deerflow.cli.terminal.keyboard import typed_line
from cosmo_deerflow.errors import BridgeError, one_line
from cosmo_deerflow.settings.loading import Settings

PLAN = "Make a to-do list of two steps for learning NATS, then mark both as done.\n@todos"
STREAM = "Explain in two sentences what a message broker does.\n@tokens 20 0.04"
QUESTION = "I need a database. Ask me whether I prefer PostgreSQL or SQLite, then repeat my choice.\n@options"
FILE = "Write a short note on NATS to report.md, and present that file to me.\n@artifact"
ANY_ANSWER = "Use your own judgement."
MAX_QUESTIONS = 3
STEP_TIMEOUT_S = 600


class Declined(BridgeError):
    """The run succeeded, but the model did not do what the step is there to show."""


@dataclass
class Heard:
    chunks: list[str] = field(default_factory=list)
    statuses: dict[str, str] = field(default_factory=dict)
    questions: int = 0
    files: int = 0


class Page:
    """Indented output, made harmless to a terminal: most of it is a model's."""

    def __init__(self) -> None:
        self._in_line = False

    def text(self, text: str, colour: str | None = None) -> None:
        for part in re.findall(r"[^\n]*\n|[^\n]+", escape_controls(text)):
            click.secho(part if self._in_line else f"   {part}", fg=colour, nl=False)
            self._in_line = not part.endswith("\n")

    def line(self, text: str, colour: str | None = None) -> None:
        if self._in_line:
            self.text("\n")
        self.text(f"{text}\n", colour)

    def prompt(self, text: str) -> None:
        self.line("> " + text.replace("\n", "\n> "), "cyan")

    async def answer(self, default: str) -> str:
        """What the person types, or `default` if there is nobody."""
        if not (sys.stdin and sys.stdin.isatty()):
            self.prompt(default)
            return default
        self.text(f"Your answer [{default}]: ", "cyan")
        line = await typed_line()
        self._in_line = not line.endswith("\n")
        return line.strip() or default


class Tour:
    """A step that a scripted model leaves out has failed; a real model is free to."""

    def __init__(self, orchestrator: Dendrite, agents: Agents, settings: Settings, *, is_scripted: bool) -> None:
        self._orchestrator = orchestrator
        self._agents = agents
        self._settings = settings
        self._is_scripted = is_scripted
        self._agent: Agent | None = None
        self._page = Page()

    async def run(self) -> bool:
        """Whether no step failed."""
        steps = {
            f"A cosmonapse dispatch to the Neuron {self._settings.neuron_id}": self._dispatch,
            f"A Synadia prompt to agents.prompt.{self._settings.address}, streamed": self._stream,
            "A question from DeerFlow, and its answer": self._question,
            "A returned file": self._file,
        }
        outcomes: Counter[str] = Counter()
        for number, (title, step) in enumerate(steps.items(), 1):
            click.secho(f"\n{number}. {title}", bold=True)
            try:
                async with asyncio.timeout(STEP_TIMEOUT_S):
                    outcome, colour, detail = "ok", "green", await step()
            except (BridgeError, NatsAgentError, TimeoutError) as error:
                excused = isinstance(error, Declined) and not self._is_scripted
                outcome, colour = ("not shown", "yellow") if excused else ("failed", "red")
                detail = str(error) or f"no result in {STEP_TIMEOUT_S} s"
            self._page.line(f"{outcome}: {one_line(detail)}", colour)
            outcomes[outcome] += 1
        click.echo(f"\n{len(steps)} steps: " + ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
        return not outcomes["failed"]

    async def _dispatch(self) -> str:
        page, questions = self._page, 0
        page.prompt(PLAN)
        task = {"prompt": PLAN, "mode": "pro"}
        async with await self._orchestrator.dispatch(neuron=self._settings.neuron_id, input=task) as pathway:
            async for signal in pathway:
                match signal.type, signal.payload:
                    case SignalType.PLAN, {"steps": steps}:
                        page.line("PLAN " + ", ".join(f"{s.get('content')} ({s.get('status')})" for s in steps))
                    case SignalType.TOOL_CALL, {"tool": tool}:
                        page.line(f"TOOL_CALL {tool}")
                    case SignalType.CLARIFICATION, {"question": question}:
                        questions += 1
                        answer = await self._answer(question, questions)
                        await self._orchestrator.respond_to_clarification(signal, answer=answer)
                    case SignalType.AGENT_OUTPUT, {"output": output}:
                        page.line(f"AGENT_OUTPUT {output['response']}")
                        return "the Neuron answered"
                    case SignalType.ERROR, {"message": message}:
                        raise BridgeError(message)
        raise BridgeError("the trace ended with no answer")

    async def _stream(self) -> str:
        heard = await self._prompt(STREAM)
        if len(heard.chunks) < 2:
            raise Declined("the model's answer did not come in pieces")
        return f"{len(heard.chunks)} chunks, which match the summary's hash"

    async def _question(self) -> str:
        if not (await self._prompt(QUESTION)).questions:
            raise Declined("the model chose not to ask")
        return "the run went on with the answer"

    async def _file(self) -> str:
        heard = await self._prompt(FILE)
        if heard.files:
            return "it came as an attachment; the demo does not save it"
        if "file" in heard.statuses:
            raise Declined("the model's file is too large for one message")
        if heard.statuses.get("tool_use") and json.loads(heard.statuses["tool_use"])["name"] == "present_files":
            raise BridgeError("the model presented a file, which did not arrive")
        raise Declined("the model chose not to present a file")

    async def _prompt(self, text: str) -> Heard:
        page, heard = self._page, Heard()
        page.prompt(text)
        async for message in (await self._discovered()).prompt(text):
            if isinstance(message, Query):
                heard.questions += 1
                await message.reply(await self._answer(message.prompt, heard.questions))
            elif isinstance(message, ResponseChunk):
                heard.chunks += filter(None, [message.text])
                page.text(message.text)
                for file in message.attachments or []:
                    heard.files += 1
                    page.line(f"[{file.filename}, {len(file.to_bytes()):,} bytes]")
            else:
                kind, _, detail = message.status.partition(":")
                heard.statuses[kind] = detail
        received = hashlib.sha256("".join(heard.chunks).encode()).hexdigest()
        if json.loads(heard.statuses.get("summary", "{}")).get("sha256") != received:
            raise BridgeError("the text that arrived is not the text that was sent")
        return heard

    async def _discovered(self) -> Agent:
        self._agent = self._agent or next(iter(await self._agents.discover(stall=0.1)), None)
        if self._agent is None:
            raise BridgeError("discovery found no agent")
        return self._agent

    async def _answer(self, question: str, count: int) -> str:
        self._page.line(question, "yellow")
        if count > MAX_QUESTIONS:
            raise Declined(f"the model asked more than {MAX_QUESTIONS} questions")
        return await self._page.answer("2" if "\n2. " in question else ANY_ANSWER)
