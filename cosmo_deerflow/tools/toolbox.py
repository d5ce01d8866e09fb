"""The configured tools: what they take, and the calls that are under way or wait for an answer."""

import asyncio
import logging
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import JsonValue

from cosmo_deerflow.concurrency import BackgroundTasks, InFlight
from cosmo_deerflow.errors import BadInput, BridgeError, NotFound, Overloaded, TimedOut, nearest, quoted
from cosmo_deerflow.model import questions
from cosmo_deerflow.model.json_object import Json
from cosmo_deerflow.model.requests import Schema
from cosmo_deerflow.model.results import Misfit
from cosmo_deerflow.model.tool_calls import UNANSWERED
from cosmo_deerflow.schemas import read_arguments
from cosmo_deerflow.settings.tools import ANSWER_TOOL, ToolSettings
from cosmo_deerflow.synapse.context import Origin
from cosmo_deerflow.synapse.open_questions import OpenQuestions
from cosmo_deerflow.tools.askers import Asker, Askers
from cosmo_deerflow.tools.targets import Target
from cosmo_deerflow.tools.text import output_text, question_text

log = logging.getLogger(__name__)

MAX_CALLS = 256  # how many calls one tool may have at once
QUESTION_S = 3600
# How long a required tool's error is held back, so that its job can cancel the run even if it must first be adopted.
# It is short, since DeerFlow cancels a subagent only once its call has returned.
HOLD_S = 15


@dataclass(frozen=True, slots=True)
class Definition:
    """A tool as the model is told of it."""

    description: str
    schema: Schema


def _taking(**properties: JsonValue) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _text(description: str) -> Json:
    return {"type": "string", "minLength": 1, "description": description}


def _definition(tool: ToolSettings) -> Definition:
    schema: Schema
    if tool.effector:
        description, schema = f"Run {tool.tool} of {tool.effector}.", {"type": "object", "properties": {}}
    elif tool.engram:
        description = f"Search the memory {tool.engram}."
        schema = _taking(query={"anyOf": [_text("The words to look for."), {"type": "object"}]})
    else:
        description = f"Consult the agent {tool.target}."
        schema = _taking(prompt=_text("What to ask. It sees nothing else of this conversation."))
    return Definition(tool.description or description, tool.input_schema or schema)


def definitions(tools: Mapping[str, ToolSettings]) -> dict[str, Definition]:
    found = {name: _definition(tool) for name, tool in tools.items()}
    if any(tool.questions and (tool.neuron or tool.agent) for tool in tools.values()):
        found[ANSWER_TOOL] = Definition(
            "Answer a question that another of these tools returned, and get that tool's result.",
            _taking(question_id=_text("The id that came with the question."), answer=_text("The answer.")),
        )
    return found


@dataclass(frozen=True, slots=True)
class _Question:
    """What a call asks the model, and the future on which it waits for the answer."""

    call: "_Call"
    payload: Mapping[str, JsonValue]
    answer: asyncio.Future[JsonValue]


class _Call:
    """One call of a tool. It outlives the MCP request that began it while its question is open."""

    task: asyncio.Task[None]  # the task that awaits `run`

    def __init__(self, name: str, tool: ToolSettings, thread_id: str | None) -> None:
        self.name = name
        self.thread_id = thread_id
        self.tool = tool
        self.outcomes: asyncio.Queue[str | _Question | BridgeError] = asyncio.Queue()

    async def run(self, target: Target, arguments: Json, origin: Origin) -> None:
        outcome: str | BridgeError = BridgeError("It failed unexpectedly: see the log of the tools server")
        try:
            outcome = output_text(await target.call(arguments, origin, self._ask))
        except BridgeError as error:
            outcome = error
        finally:
            self.outcomes.put_nowait(outcome)

    async def _ask(self, payload: Mapping[str, JsonValue]) -> JsonValue:
        if not self.tool.questions:
            raise BridgeError(f"It asked a question, which this tool may not answer: {payload.get('question')}")
        question = _Question(self, payload, asyncio.get_running_loop().create_future())
        self.outcomes.put_nowait(question)
        return await question.answer


def _no_question() -> NotFound:
    return NotFound("No such question: it was answered, it expired, or the tools server was restarted").then(
        "Call the tool that asked again, with the answer in its arguments"
    )


class Toolbox:
    """Runs the tools. `last_call` has the time of the latest call, and whether that named its thread."""

    def __init__(self, tools: Mapping[str, ToolSettings], targets: Mapping[str, Target], askers: Askers) -> None:
        self.definitions = definitions(tools)
        self.last_call: tuple[float, bool] | None = None
        self._tools = tools
        self._targets = targets
        self._askers = askers
        self._running = dict.fromkeys(self.definitions, 0)
        self._questions = OpenQuestions[str, _Question](lambda question: question.call.task.cancel())
        self._work = InFlight()
        self._tasks = BackgroundTasks()

    async def call(self, name: str, arguments: Json, thread_id: str | None) -> str:
        """Calls a tool, and gives its result or its question as text. Raises a BridgeError."""
        self.last_call = time.time(), thread_id is not None
        if name not in self.definitions:
            raise NotFound(f"There is no tool {quoted(name)}{nearest(name, self.definitions)}")
        began, outcome, asker = time.monotonic(), "cancelled", Asker(Origin())
        try:
            source = self._source(name, arguments, thread_id)
            asker = await self._askers.admit(self._tools.get(source), thread_id)
            if (text := await asker.lost_result(name, arguments)) is not None:
                outcome = "repeated"
                return text
            text, outcome = await self._recorded(name, arguments, source, asker, thread_id), "ok"
            return text
        except BridgeError as error:
            outcome = error.code
            raise
        finally:
            who = asker.origin.caller or "-", asker.origin.job_id or "-"
            log.info(
                "tool=%s caller=%s job=%s duration_s=%.1f outcome=%s", name, *who, time.monotonic() - began, outcome
            )

    def _source(self, name: str, arguments: Json, thread_id: str | None) -> str:
        """The tool whose result a call gives. A question is answered only from the thread that it was put to."""
        asked = self._questions.get(str(arguments.get("question_id")).strip()) if name == ANSWER_TOOL else None
        if asked and asked.call.thread_id != thread_id:
            raise _no_question()
        return asked.call.name if asked else name

    async def _recorded(self, name: str, arguments: Json, source: str, asker: Asker, thread_id: str | None) -> str:
        try:
            text = await self._made(name, arguments, asker.origin, thread_id)
        except BridgeError as error:
            await asker.record(name, arguments, source, None)
            is_needed = source in self._tools and self._tools[source].required and error.wire_code in UNANSWERED
            if is_needed and await asker.fail_job(source, error) and not self._work.draining:
                async with self._work.limited(None):
                    await asyncio.sleep(HOLD_S)  # a model that read the error would be paid to go on without it
            raise
        await asyncio.shield(self._tasks.spawn(asker.record(name, arguments, source, text)))
        return text

    async def _made(self, name: str, arguments: Json, origin: Origin, thread_id: str | None) -> str:
        if self._running[name] >= MAX_CALLS:
            raise Overloaded(f"It has {MAX_CALLS} calls already: try later")
        self._running[name] += 1
        try:
            async with self._work.limited(None):
                if isinstance(meant := await read_arguments(self.definitions[name].schema, arguments), Misfit):
                    raise BadInput(f"Bad arguments: {meant.problem}")
                assert isinstance(meant.value, dict)
                if name == ANSWER_TOOL:
                    return await self._follow(self._answer(meant.value))
                call = _Call(name, self._tools[name], thread_id)
                call.task = self._tasks.spawn(call.run(self._targets[name], meant.value, origin))
                return await self._follow(call)
        finally:
            self._running[name] -= 1

    async def aclose(self, grace_s: float) -> None:
        await self._work.drain(grace_s)
        self._questions.abandon_all()
        await self._tasks.close(3)  # the cancelled calls still send their STOPs

    def _answer(self, arguments: Json) -> _Call:
        question = self._questions.get(str(arguments["question_id"]).strip())
        if question is None or question.answer.done():
            raise _no_question()
        asked = questions.from_payload(dict(question.payload))
        # An agent reads the reply itself, and would take an option such as `2` for a number again.
        text = arguments["answer"]
        answer = questions.read_answer(asked, text, numbered=True)
        question.answer.set_result(text if question.call.tool.agent else answer)
        return question.call

    async def _follow(self, call: _Call) -> str:
        """Waits for the call's result, or for its next question."""
        tool = call.tool
        try:
            async with asyncio.timeout(tool.limit_s):
                outcome = await call.outcomes.get()
        except TimeoutError:
            call.task.cancel()
            why = "it is absent, failed or is too slow" if tool.effector or tool.engram else "the call was stopped"
            raise TimedOut(f"No answer from the {tool.kind} {tool.target} in {tool.limit_s:g} s: {why}") from None
        except asyncio.CancelledError:
            call.task.cancel()
            raise
        if isinstance(outcome, BridgeError):
            raise outcome
        if isinstance(outcome, str):
            return outcome
        question_id = f"q_{secrets.token_hex(12)}"
        self._questions.add(question_id, outcome, timeout_s=QUESTION_S)
        outcome.answer.add_done_callback(lambda _: self._questions.remove(question_id))
        return question_text(call.name, question_id, outcome.payload)
