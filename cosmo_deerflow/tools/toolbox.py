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
from cosmo_deerflow.model.requests import Schema
from cosmo_deerflow.schemas import misfit_of
from cosmo_deerflow.settings.tools import ANSWER_TOOL, ToolSettings
from cosmo_deerflow.tools.targets import Json, Target
from cosmo_deerflow.tools.text import output_text, question_text

log = logging.getLogger(__name__)

MAX_CALLS = 256  # of one tool at once
MAX_QUESTIONS = 1024  # open at once; the oldest gives way
QUESTION_S = 3600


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
    """What a call waits to be told."""

    payload: Mapping[str, JsonValue]
    answer: asyncio.Future[JsonValue]


class _Call:
    """One call of a tool. It outlives the MCP request that began it while its question is open."""

    def __init__(self, name: str, tool: ToolSettings) -> None:
        self.name = name
        self.tool = tool
        self.turns: asyncio.Queue[str | _Question | BridgeError] = asyncio.Queue()

    async def run(self, target: Target, arguments: Json) -> None:
        turn: str | BridgeError = BridgeError("It failed unexpectedly: see the log of the tools server")
        try:
            turn = output_text(await target.call(arguments, self._ask))
        except BridgeError as error:
            turn = error
        finally:
            self.turns.put_nowait(turn)

    async def _ask(self, payload: Mapping[str, JsonValue]) -> JsonValue:
        if not self.tool.questions:
            raise BridgeError(f"It asked a question, which this tool may not answer: {payload.get('question')}")
        question = _Question(payload, asyncio.get_running_loop().create_future())
        self.turns.put_nowait(question)
        try:
            return await asyncio.wait_for(question.answer, QUESTION_S)
        except TimeoutError:
            raise TimedOut("The question was not answered in time") from None


class Toolbox:
    """Runs the tools. Calls cannot be told apart by their callers, so only a question's secret id leads to one."""

    def __init__(self, tools: Mapping[str, ToolSettings], targets: Mapping[str, Target]) -> None:
        self.definitions = definitions(tools)
        self._tools = tools
        self._targets = targets
        self._running = dict.fromkeys(self.definitions, 0)
        self._open: dict[str, tuple[_Call, asyncio.Task[None], _Question]] = {}
        self._work = InFlight()
        self._tasks = BackgroundTasks()

    async def call(self, name: str, arguments: Json) -> str:
        """The result, or a question. Raises a BridgeError."""
        if name not in self.definitions:
            raise NotFound(f"There is no tool {quoted(name)}{nearest(name, self.definitions)}")
        if self._running[name] >= MAX_CALLS:
            raise Overloaded(f"It has {MAX_CALLS} calls already: try later")
        began, outcome = time.monotonic(), "cancelled"
        self._running[name] += 1
        try:
            async with self._work.limited(None):
                if misfit := await misfit_of(self.definitions[name].schema, arguments):
                    raise BadInput(f"Bad arguments: {misfit.problem}")
                text = await self._follow(
                    *(self._answer(arguments) if name == ANSWER_TOOL else self._begin(name, arguments))
                )
            outcome = "ok"
            return text
        except BridgeError as error:
            outcome = error.code
            raise
        finally:
            self._running[name] -= 1
            log.info("tool=%s duration_s=%.1f outcome=%s", name, time.monotonic() - began, outcome)

    async def aclose(self, grace_s: float) -> None:
        await self._work.drain(grace_s)
        for _, task, _ in self._open.values():
            task.cancel()
        await self._tasks.close(3)  # for their STOPs

    def _begin(self, name: str, arguments: Json) -> tuple[_Call, asyncio.Task[None]]:
        call = _Call(name, self._tools[name])
        return call, self._tasks.spawn(call.run(self._targets[name], arguments))

    def _answer(self, arguments: Json) -> tuple[_Call, asyncio.Task[None]]:
        question_id = str(arguments["question_id"]).strip()
        call, task, question = self._open.get(question_id, (None, None, None))
        if not (call and task and question) or question.answer.done():
            raise NotFound("No such question: it was answered, it expired, or the tools server was restarted").then(
                "Call the tool that asked again, with the answer in its arguments"
            )
        asked = questions.from_payload(dict(question.payload))
        # An agent reads the reply itself, and would take an option such as `2` for a number again.
        text = arguments["answer"]
        answer = questions.read_answer(asked, text, numbered=True)
        question.answer.set_result(text if call.tool.agent else answer)
        return call, task

    async def _follow(self, call: _Call, task: asyncio.Task[None]) -> str:
        tool = call.tool
        try:
            async with asyncio.timeout(tool.limit_s):
                turn = await call.turns.get()
        except TimeoutError:
            task.cancel()
            why = "it is absent, failed or is too slow" if tool.effector or tool.engram else "the call was stopped"
            raise TimedOut(f"No answer from the {tool.kind} {tool.target} in {tool.limit_s:g} s: {why}") from None
        except asyncio.CancelledError:
            task.cancel()
            raise
        if isinstance(turn, BridgeError):
            raise turn
        if isinstance(turn, str):
            return turn
        if len(self._open) >= MAX_QUESTIONS:
            self._open.pop(next(iter(self._open)))[1].cancel()
        question_id = f"q_{secrets.token_hex(12)}"
        self._open[question_id] = call, task, turn
        turn.answer.add_done_callback(lambda _: self._open.pop(question_id, None))
        return question_text(call.name, question_id, turn.payload)
