"""Puts a run's output on its event log, in the stream modes that the request asked for."""

import copy
from collections.abc import Callable
from typing import Self

from .eventlog import EventLog, encode
from .records import MODELS, JsonDict, Run, Version, new_id
from .run_request import RunRequest

_MESSAGES = b"event: messages\ndata: "


class Emitter:
    """The writing end of one run's stream."""

    def __init__(self, version: Version, run: Run, request: RunRequest, log: EventLog) -> None:
        modes = set(request.modes)
        self.streams_tokens = bool(modes & {"messages", "messages-tuple"})
        self.step = 0
        """How many graph nodes have started."""
        self._node = ""
        self._modes = modes
        self._version = version
        self._log = log
        self._run_meta = {
            "agent_name": "default",
            "model_name": request.option("model_name") or MODELS[0],
            "thinking_enabled": request.option("thinking_enabled", True),
            "reasoning_effort": request.option("reasoning_effort"),
            "is_plan_mode": request.option("is_plan_mode", False),
            "subagent_enabled": request.option("subagent_enabled", False),
            "tool_groups": None,
            "available_skills": None,
            "thread_id": run.thread_id,
        }

    def muted(self) -> Self:
        """One that sends nothing, for a subagent."""
        muted = copy.copy(self)
        muted.streams_tokens, muted._modes = False, set()
        return muted

    def enter(self, node: str) -> None:
        self._node = node
        self.step += 1

    def update(self, update: JsonDict | None) -> None:
        if "updates" not in self._modes:
            return
        if update is None:  # Most nodes have nothing to say, and this skips the JSON encoder.
            self._log.append(b'event: updates\ndata: {"', self._node.encode(), b'": null}')
        else:
            self._log.publish("updates", {self._node: update})

    def values(self, values: JsonDict) -> None:
        if "values" in self._modes:
            self._log.publish("values", values)

    def custom(self, kind: str, **data: object) -> None:
        if "custom" in self._modes:
            self._log.publish("custom", {"type": kind, **data})

    def message(self, message: JsonDict) -> None:
        """A whole message that a node made without streaming it."""
        if self.streams_tokens:
            integration = "langchain_create_agent" if self._version == "2.1" else "langgraph"
            self._log.publish("messages", [message, self._meta(integration)])

    def chunks(self, blank: JsonDict) -> tuple[Callable[[str], None], Callable[[JsonDict], None]]:
        """Two senders for one model call: one for a token, one for any other change to the `blank` chunk."""
        if not self.streams_tokens:
            return lambda _: None, lambda _: None
        meta = self._meta("langchain_chat_model")
        meta |= {
            "checkpoint_ns": meta["langgraph_checkpoint_ns"],
            "ls_provider": "deepseek",
            "ls_model_name": "scripted",
            "ls_model_type": "chat",
            "ls_temperature": None,
        }
        if self._version == "2.1":
            meta["lc_versions"] = {"langchain-core": "1.4.9", "langchain": "1.3.14"}
        if self._node != "model":
            meta["tags"] = ["middleware:title"]
        head, tail = _MESSAGES + b"[", b", %b]" % encode(meta)
        before, _, after = encode(blank).partition(b'""')  # `content` is a chunk's first field.
        token_head, token_tail = head + before, after + tail
        append = self._log.append

        def token(text: str) -> None:
            append(token_head, encode(text), token_tail)

        def chunk(changes: JsonDict) -> None:
            append(head, encode(blank | changes), tail)

        return token, chunk

    def _meta(self, integration: str) -> JsonDict:
        node = self._node
        return {
            "ls_integration": integration,
            **self._run_meta,
            "langgraph_step": self.step + 1,
            "langgraph_node": node,
            "langgraph_triggers": [f"branch:to:{node}"],
            "langgraph_path": ["__pregel_pull", node],
            "langgraph_checkpoint_ns": f"{node}:{new_id()}",
        }
