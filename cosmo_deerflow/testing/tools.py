"""The tools that the scripted model calls. Each returns the `tools` node's update."""

from .emitter import Emitter
from .messages import message, usage
from .script import Call
from .store import USER_DATA, Json, Run, Thread, Version

ICONS = {"missing_info": "❓", "approach_choice": "🔀", "risk_confirmation": "⚠️"}
MAX_READ_CHARS = 50_000
SUBAGENT_TOKENS = 5


class Tools:
    def __init__(self, version: Version, thread: Thread, run: Run, out: Emitter, absent: set[str]) -> None:
        self._version = version
        self._thread = thread
        self._run = run
        self._out = out
        self._absent = absent

    def use(self, call: Call, call_id: str) -> Json:
        def result(text: str, **fields: object) -> Json:
            made = message("tool", text, name=call.name, tool_call_id=call_id, artifact=None, status="success")
            return {"messages": [made | fields]}

        sandbox: Json = {}
        if "sandbox" not in self._thread.values:
            sandbox["sandbox"] = {"sandbox_id": f"local:{self._thread.thread_id}"}
        args = call.args
        match call.name:
            case name if name in self._absent:
                return result(f"Error: {name} is not a valid tool in this mode.", status="error")
            case "write_file":
                name = args["path"].removeprefix(f"{USER_DATA}/outputs/")
                if name != args["path"]:
                    self._thread.outputs[name] = call.written or args["content"].encode()
                return sandbox | result("OK")
            case "read_file":
                return sandbox | result(self._read(args["path"]))
            case "present_files":
                return {"artifacts": args["filepaths"]} | result("Successfully presented files")
            case "write_todos":
                return {"todos": args["todos"]} | result(f"Updated todo list to {args['todos']}")
            case "task":
                text = f"Task Succeeded. Result: {self._delegate(args, call_id)}"
                return result(text, additional_kwargs={"subagent_status": "completed"})
            case _:
                artifact = {"human_input": _human_input(args, call_id)} if self._version == "2.1" else None
                return result(_readable(args, self._version), id=f"clarification:{call_id}", artifact=artifact)

    def _read(self, path: str) -> str:
        content = self._thread.uploads.get(path.removeprefix(f"{USER_DATA}/uploads/"))
        if content is None:
            return f"Error: File not found: {path}"
        try:
            return content.decode()[:MAX_READ_CHARS] or "(empty)"
        except UnicodeDecodeError:
            return f"Error: cannot read {path} as text"

    def _delegate(self, args: Json, task_id: str) -> str:
        text, spent = "".join(f"w{n} " for n in range(SUBAGENT_TOKENS)), usage(SUBAGENT_TOKENS)
        task: Json = {"task_id": task_id} | ({"model_name": "scripted"} if self._version == "2.1" else {})
        self._out.custom("task_started", **task, description=args["description"])
        self._out.custom("task_running", **task, message=message("ai", text), message_index=1, total_messages=1)
        self._out.custom("task_completed", **task, result=text, usage=spent)
        self._run.count_call("subagent", spent)
        return text


def _readable(question: Json, version: Version) -> str:
    items = list(question.get("options", ()))
    fields = question.get("fields", ()) if version == "2.1" else ()  # 2.0 knows nothing of forms.
    for field in fields:
        required = " (required)" if field.get("required") else ""
        choices = f" — options: {' / '.join(field['options'])}" if "options" in field else ""
        items.append(field["label"] + required + choices)
    paragraphs = [
        question.get("context"),
        question["question"],
        "\n".join(f"  {number}. {item}" for number, item in enumerate(items, 1)),
        "Please reply with a value for each field." if fields else None,
    ]
    return f"{ICONS[question['clarification_type']]} " + "\n\n".join(filter(None, paragraphs))


def _human_input(question: Json, call_id: str) -> Json:
    request = {
        "version": 1,
        "kind": "human_input_request",
        "source": "ask_clarification",
        "request_id": f"clarification:{call_id}",
        "tool_call_id": call_id,
        "input_mode": "free_text",
        **question,
    }
    if "options" in question:
        request |= {"input_mode": "choice_with_other", "options": _options(question["options"], "option")}
    if "fields" in question:
        fields = [{"required": False, **field} for field in question["fields"]]
        for field in fields:
            if "options" in field:
                field["options"] = _options(field["options"], f"{field['name']}-option")
        request |= {"version": 2, "input_mode": "form", "fields": fields}
    return request


def _options(labels: list[str], prefix: str) -> list[Json]:
    return [{"id": f"{prefix}-{n}", "label": label, "value": label} for n, label in enumerate(labels, 1)]
