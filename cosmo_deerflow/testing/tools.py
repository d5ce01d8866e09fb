"""The tools that an agent is offered, and the way from a call to its result."""

import inspect
import json
from collections.abc import Awaitable, Callable
from dataclasses import replace

from . import clarification, mcp
from .context import RunContext
from .file_tools import FileTools, present
from .messages import message, text_of
from .records import USER_DATA, JsonDict, new_id
from .tool_output import ToolOutput, raised

Delegate = Callable[[JsonDict, str], Awaitable[ToolOutput]]

FILE_TOOLS = ("ls", "read_file", "glob", "grep", "write_file", "str_replace")
MAX_RESULT_CHARS, HEAD_CHARS, TAIL_CHARS = 12_000, 2000, 1000
TODO_STATES = ("pending", "in_progress", "completed")
_PATH: dict[str, type] = {"description": str, "path": str}
REQUIRED: dict[str, dict[str, type]] = {
    "ls": _PATH,
    "read_file": _PATH,
    "glob": _PATH | {"pattern": str},
    "grep": _PATH | {"pattern": str},
    "write_file": _PATH | {"content": str},
    "str_replace": _PATH | {"old_str": str, "new_str": str},
    "present_files": {"filepaths": list},
    "write_todos": {"todos": list},
    "task": {"description": str, "prompt": str, "subagent_type": str},
}


class Tools:
    """The tools of one agent. A subagent's are those with no `delegate`."""

    def __init__(self, context: RunContext, delegate: Delegate | None = None) -> None:
        self._context = context
        self._delegate = delegate
        self._files = FileTools(context.version, context.thread.files)
        self.names = list(FILE_TOOLS)
        if delegate:
            before = ["write_todos"] if context.request.option("is_plan_mode") else []
            after = ["task"] if context.request.option("subagent_enabled") else []
            self.names = [*before, *FILE_TOOLS, "present_files", "ask_clarification", *after]
        self._scripted = dict(context.store.options.tools)
        self._mcp = context.store.mcp.listed
        self.names += [*self._scripted, *self._mcp, *(["browser_navigate"] if context.store.options.browser else [])]

    async def use(self, call: JsonDict, written: bytes | None = None) -> JsonDict:
        """Returns the `tools` node's update."""
        output = self._refusal(call["name"], call["args"]) or await self._run(call, written)
        status = "error" if output.is_error else "success"
        made = message("tool", output.content, name=call["name"], tool_call_id=call["id"], artifact=None, status=status)
        thread, state = self._context.thread, output.state
        if call["name"] in FILE_TOOLS and not output.is_error and "sandbox" not in thread.values:
            state = {"sandbox": {"sandbox_id": f"local:{thread.thread_id}"}}
        return state | {"messages": [made | output.fields]}

    def _refusal(self, name: str, args: JsonDict) -> ToolOutput | None:
        if name not in self.names:
            return ToolOutput(f"Error: {name} is not a valid tool, try one of [{', '.join(self.names)}].", True)
        faults = [
            f"{argument}: {'Input has the wrong type' if argument in args else 'Field required'}"
            for argument, kind in REQUIRED.get(name, {}).items()
            if not isinstance(args.get(argument), kind)
        ]
        if name == "write_todos" and not faults and not all(map(_is_todo, args["todos"])):
            faults = ["todos: Each needs a content and a known status"]
        if not faults:
            return None
        listed = "\n".join(faults)
        text = f"Error invoking tool {name!r} with kwargs {args} with error:\n {listed}"
        return ToolOutput(f"{text}\n Please fix the error and try again.", is_error=True)

    async def _run(self, call: JsonDict, written: bytes | None) -> ToolOutput:
        args = call["args"]
        match call["name"]:
            case name if name in self._scripted:
                return self._shortened(name, await self._use_scripted(name, args))
            case name if name in self._mcp:
                server, tool = self._mcp[name]
                if self._context.store.options.interceptor and name == f"bus_{tool}":
                    headers = server.headers | {"Cosmo-Thread": self._context.thread.thread_id}
                    server = server.model_copy(update={"headers": headers})
                return self._shortened(name, await mcp.call(name, server, tool, args))
            case "browser_navigate":
                frame = f".browser-frames/browser-navigate-{new_id()[:8]}.jpg"
                self._context.thread.outputs[frame] = b"\xff\xd8\xff\xd9"
                return ToolOutput("Navigated.", state={"artifacts": [f"{USER_DATA}/outputs/{frame}"]})
            case "present_files":
                return present(args["filepaths"])
            case "write_todos":
                return ToolOutput(f"Updated todo list to {args['todos']}", state={"todos": args["todos"]})
            case "ask_clarification":
                return clarification.ask(args, call["id"], self._context.version)
            case "task" if self._delegate:
                return await self._delegate(args, call["id"])
            case name:
                return self._files.use(name, args, written)

    async def _use_scripted(self, name: str, args: JsonDict) -> ToolOutput:
        try:
            result = self._scripted[name](args)
            value = await result if inspect.isawaitable(result) else result
            return ToolOutput(value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False))
        except Exception as error:
            return raised(name, type(error).__name__, str(error))

    def _shortened(self, name: str, output: ToolOutput) -> ToolOutput:
        """A long result goes to a file, and the model gets its two ends."""
        text = text_of({"content": output.content})
        if len(text) <= MAX_RESULT_CHARS:
            return output
        saved = f".tool-results/{name}-{new_id()[-12:]}.txt"
        self._context.thread.outputs[saved] = text.encode(errors="replace")
        note = f"[Full {name} output saved to {USER_DATA}/outputs/{saved} ({len(text)} chars).]"
        head, tail = text[:HEAD_CHARS], text[-TAIL_CHARS:]
        parts = (note, head, tail) if self._context.version == "2.1" else (head, note, tail)
        return replace(output, content="\n\n".join(parts))


def _is_todo(todo: object) -> bool:
    return isinstance(todo, dict) and isinstance(todo.get("content"), str) and todo.get("status") in TODO_STATES
