"""The demo's steps, taken with `Client` on a Dendrite and over NATS.

Each prompt is a plain request for a real model, with a last line that a scripted one follows.
"""

import asyncio
import re
import sys
from collections import Counter

import click

from cosmo_deerflow.cli.terminal.escape import escape_controls
from cosmo_deerflow.cli.terminal.keyboard import discard_typed, typed_line
from cosmo_deerflow.client import Client, JobProgress, JobResult
from cosmo_deerflow.errors import BridgeError, one_line
from cosmo_deerflow.model import events, questions
from cosmo_deerflow.model.questions import Question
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

    async def ask(self, question: str, default: str) -> str:
        """What the person types, or `default` if there is nobody."""
        if has_person := bool(sys.stdin and sys.stdin.isatty()):
            discard_typed()
        self.line(question, "yellow")
        if not has_person:
            self.prompt(default)
            return default
        self.text(f"Your answer [{default}]: ", "cyan")
        line = await typed_line()
        self._in_line = not line.endswith("\n")
        return line.strip() or default


class Tour:
    """The demo's steps. A step that the model leaves out has failed only if that model is scripted."""

    def __init__(self, on_dendrite: Client, over_nats: Client, settings: Settings, *, is_scripted: bool) -> None:
        self._on_dendrite = on_dendrite
        self._over_nats = over_nats
        self._settings = settings
        self._is_scripted = is_scripted
        self._page = Page()
        self._chunks = self._questions = 0  # counted anew for each step

    async def run(self) -> bool:
        """Takes every step, and gives whether none failed."""
        steps = {
            f"A cosmonapse dispatch to the Neuron {self._settings.neuron_id}": self._dispatch,
            f"A Synadia prompt to agents.prompt.{self._settings.address}, streamed": self._stream,
            "A question from DeerFlow, and its answer": self._question,
            "A returned file": self._file,
        }
        outcomes: Counter[str] = Counter()
        for number, (title, step) in enumerate(steps.items(), 1):
            click.secho(f"\n{number}. {title}", bold=True)
            self._chunks = self._questions = 0
            try:
                async with asyncio.timeout(STEP_TIMEOUT_S):
                    outcome, colour, detail = "ok", "green", await step()
            except (BridgeError, TimeoutError) as error:
                excused = isinstance(error, Declined) and not self._is_scripted
                outcome, colour = ("not shown", "yellow") if excused else ("failed", "red")
                detail = str(error) or f"no result in {STEP_TIMEOUT_S} s"
            self._page.line(f"{outcome}: {one_line(detail)}", colour)
            outcomes[outcome] += 1
        click.echo(f"\n{len(steps)} steps: " + ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
        return not outcomes["failed"]

    async def _dispatch(self) -> str:
        def show_signal(event: JobProgress) -> None:
            if isinstance(event, events.Plan):
                self._page.line("PLAN " + ", ".join(f"{s.get('content')} ({s.get('status')})" for s in event.steps))
            elif isinstance(event, events.ToolCall):
                self._page.line(f"TOOL_CALL {event.name}")

        self._page.prompt(PLAN)
        result = await self._on_dendrite.run(PLAN, mode="pro", on_event=show_signal, on_question=self._answer)
        self._page.line(f"AGENT_OUTPUT {result.text}")
        return "the Neuron answered"

    async def _stream(self) -> str:
        await self._prompt(STREAM)
        if self._chunks < 2:
            raise Declined("the model's answer did not come in pieces")
        return f"{self._chunks} chunks, which match the summary's hash"

    async def _question(self) -> str:
        await self._prompt(QUESTION)
        if not self._questions:
            raise Declined("the model chose not to ask")
        return "the run went on with the answer"

    async def _file(self) -> str:
        result = await self._prompt(FILE)
        if not result.files:
            raise Declined("the model chose not to present a file")
        for file in result.files.values():
            self._page.line(f"[{file.name}, {len(await file.read()):,} bytes]")
        return "it arrived whole; the demo does not save it"

    async def _prompt(self, text: str) -> JobResult:
        def show_text(event: JobProgress) -> None:
            if isinstance(event, events.Text):
                self._chunks += 1
                self._page.text(event.delta)

        self._page.prompt(text)
        return await self._over_nats.run(text, on_event=show_text, on_question=self._answer)

    async def _answer(self, question: Question) -> str:
        self._questions += 1
        if self._questions > MAX_QUESTIONS:
            raise Declined(f"the model asked more than {MAX_QUESTIONS} questions")
        return await self._page.ask(questions.render(question), "2" if len(question.options) > 1 else ANY_ANSWER)
