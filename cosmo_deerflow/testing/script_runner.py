"""Turns the steps of a Python script into the model's replies."""

import inspect
import re

from .model_input import ModelInput
from .records import USER_DATA, Files, RunError
from .replies import Call, Failure, Reply
from .script import Answer, Question, Script, Step, ToolCall, ToolResult, Turn

MAX_TOKENS = 50  # More would overrun the event buffer, since they come all at once.


class ScriptRunner:
    """A script at work for one agent. A step can take several model calls."""

    def __init__(self, script: Script, files: Files, errors: list[BaseException]) -> None:
        self._script = script
        self._files = files
        self._errors = errors
        self._queued: list[Reply | Failure] = []

    async def reply(self, sent: ModelInput) -> Reply | Failure | None:
        if not self._queued:
            try:
                step = self._script(self._turn(sent))
                self._queued = _replies(await step if inspect.isawaitable(step) else step)
            except Exception as error:
                self._errors.append(error)
                raise RunError(type(error).__name__, f"The stand-in's script failed: {error!r}") from error
        return self._queued.pop(0) if self._queued else None

    def _turn(self, sent: ModelInput) -> Turn:
        prompts, results = [], list[ToolResult]()
        for message in sent.messages:
            if message.typed is not None:
                prompts.append(message.typed)
                results.clear()
            elif message.result:
                results.append(message.result)
        *history, prompt = prompts or [""]
        return Turn(prompt, history, results, dict(self._files.uploads), list(sent.tools), sent.is_subagent)


def _replies(step: Step) -> list[Reply | Failure]:
    match step:
        case None:
            return []
        case Failure():
            return [step]
        case str():
            return _replies(Answer(step))
        case Answer(text, files, finish_reason):
            final = Reply(_tokens(text), finish=finish_reason)
            if not files:
                return [final]
            paths = {f"{USER_DATA}/outputs/{name}": content for name, content in files.items()}
            present = Reply(calls=[Call("present_files", {"filepaths": list(paths)})])
            return [Reply(calls=[_write(*file) for file in paths.items()], may_loop=True), present, final]
        case Question(text, options):
            args = {"question": text, "clarification_type": "approach_choice" if options else "missing_info"}
            return [Reply(calls=[Call("ask_clarification", args | {"options": list(options)} if options else args)])]
        case ToolCall():
            return _replies([step])
        case [*calls] if all(isinstance(call, ToolCall) for call in calls):
            return [Reply(calls=[Call(call.name, dict(call.args)) for call in calls])]
    raise TypeError(f"a script returns a str, Answer, Question, ToolCall, Failure or None, not {step!r}")


def _tokens(text: str) -> list[str]:
    words = re.findall(r"\S+\s*|\s+", text)
    size = len(words) // MAX_TOKENS + 1
    return ["".join(words[at : at + size]) for at in range(0, len(words), size)]


def _write(path: str, content: str | bytes) -> Call:
    args = {"description": "write", "path": path, "content": content if isinstance(content, str) else ""}
    return Call("write_file", args, content.encode() if isinstance(content, str) else content)
