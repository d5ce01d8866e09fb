"""The body of a request to start a run, checked as each version checks it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from .messages import message
from .records import MODELS, JsonDict, Version, new_id
from .wire import Refusal, invalid, parse

MODES = {"values", "messages-tuple", "updates", "debug", "tasks", "checkpoints", "custom"}
ROLES = {"human": "human", "user": "human", "ai": "ai", "assistant": "ai", "system": "system", "tool": "tool"}
DEFAULT_RECURSION_LIMIT = 100
MAX_RECURSION_LIMIT = 1000

# LangGraph options that 2.1 accepts only with these values.
PLACEHOLDERS: dict[str, tuple[object, ...]] = {
    "webhook": (None,),
    "on_completion": (None,),
    "after_seconds": (None,),
    "feedback_keys": (None,),
    "stream_resumable": (None, False),
    "if_not_exists": ("create",),
    "multitask_strategy": ("reject", "rollback", "interrupt"),
}
IGNORED = {"command", "checkpoint_id", "checkpoint", "interrupt_before", "interrupt_after"}


class RunRequest(BaseModel):
    """The body of a request to start a run."""

    model_config = ConfigDict(extra="allow")

    assistant_id: str | None = None
    input: JsonDict | None = None
    metadata: JsonDict | None = None
    config: JsonDict | None = None
    context: JsonDict | None = None
    stream_mode: list[str] | str | None = None
    stream_subgraphs: bool = False
    on_disconnect: Literal["cancel", "continue"] = "cancel"
    multitask_strategy: Literal["reject", "rollback", "interrupt", "enqueue"] = "reject"

    @property
    def modes(self) -> list[str]:
        return [self.stream_mode] if isinstance(self.stream_mode, str) else self.stream_mode or ["values"]

    def option(self, name: str, default: object = None) -> object:
        configurable = (self.config or {}).get("configurable") or {}
        return configurable.get(name, (self.context or {}).get(name, default))

    def recursion_limit(self, version: Version) -> int:
        limit = (self.config or {}).get("recursion_limit")
        if not isinstance(limit, int) or limit < 1:
            return DEFAULT_RECURSION_LIMIT
        return min(limit, MAX_RECURSION_LIMIT) if version == "2.1" else limit

    def messages(self) -> list[JsonDict]:
        messages = []
        for index, given in enumerate((self.input or {}).get("messages") or ()):
            raw: JsonDict = {"type": "human", "content": given} if isinstance(given, str) else given
            if isinstance(raw, dict) and raw.get("type") == "remove":
                messages.append(message("remove", "", id=raw.get("id")))
                continue
            if isinstance(raw, dict) and raw.get("type") == "tool" and raw.get("tool_call_id"):
                fields = {name: raw.get(name) for name in ("id", "name", "tool_call_id", "status")}
                messages.append(message("tool", raw.get("content", ""), artifact=None, **fields))
                continue
            kind = ROLES.get(str(raw.get("role", raw.get("type")))) if isinstance(raw, dict) else None
            if kind is None or not isinstance(raw.get("content"), str | list):
                raise Refusal(400, f"Invalid message at input.messages[{index}]: needs a role and content")
            made = message(kind, raw["content"], raw.get("additional_kwargs"), name=raw.get("name"))
            messages.append(made | {"id": raw.get("id") or new_id()})
        return messages


def parse_run_request(body: object, version: Version) -> RunRequest:
    request = parse(RunRequest, body)
    if version == "2.1":
        _refuse_unsupported(request)
    model = request.option("model_name")
    if model and model not in MODELS:
        raise Refusal(400, f"Model {model!r} is not in the configured model allowlist")
    if request.multitask_strategy == "enqueue":
        raise Refusal(501, "Multitask strategy 'enqueue' is not yet supported.")
    return request


def _refuse_unsupported(request: RunRequest) -> None:
    extra = request.model_extra or {}
    for name, value in (extra | {"multitask_strategy": request.multitask_strategy}).items():
        if name in PLACEHOLDERS and value not in PLACEHOLDERS[name]:
            text = f"Run option '{name}' is not supported by DeerFlow"
            raise invalid("unsupported_run_option", ["body", name], text, value)
    if modes := ", ".join(mode for mode in request.modes if mode not in MODES):
        text = f"Unsupported stream mode(s): {modes}"
        raise invalid("unsupported_stream_mode", ["body", "stream_mode"], text, request.stream_mode)
    if unknown := [name for name in extra if name not in PLACEHOLDERS and name not in IGNORED]:
        error = {"type": "extra_forbidden", "msg": "Extra inputs are not permitted"}
        raise Refusal(422, [{**error, "loc": ["body", name], "input": extra[name]} for name in unknown])
