"""The tools that an agent is offered, and the way from a call to its result."""

from collections.abc import Awaitable, Callable

from . import clarification
from .context import RunContext
from .file_tools import FileTools, present
from .messages import message
from .store import Json
from .tool_output import ToolOutput

Delegate = Callable[[Json, str], Awaitable[ToolOutput]]

FILE_TOOLS = ("ls", "read_file", "glob", "grep", "write_file", "str_replace")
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

    async def use(self, call: Json, written: bytes | None = None) -> Json:
        """Returns the `tools` node's update."""
        output = self._refusal(call["name"], call["args"]) or await self._run(call, written)
        status = "error" if output.is_error else "success"
        made = message("tool", output.content, name=call["name"], tool_call_id=call["id"], artifact=None, status=status)
        thread, state = self._context.thread, output.state
        if call["name"] in FILE_TOOLS and not output.is_error and "sandbox" not in thread.values:
            state = {"sandbox": {"sandbox_id": f"local:{thread.thread_id}"}}
        return state | {"messages": [made | output.fields]}

    def _refusal(self, name: str, args: Json) -> ToolOutput | None:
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

    async def _run(self, call: Json, written: bytes | None) -> ToolOutput:
        args = call["args"]
        match call["name"]:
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


def _is_todo(todo: object) -> bool:
    return isinstance(todo, dict) and isinstance(todo.get("content"), str) and todo.get("status") in TODO_STATES
