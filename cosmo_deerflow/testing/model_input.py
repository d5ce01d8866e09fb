"""What DeerFlow sends to its model, which is not quite what the thread holds."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .messages import text_of
from .records import JsonDict, Version
from .script import ToolResult

BEGIN, END = "--- BEGIN USER INPUT ---", "--- END USER INPUT ---"
INTERRUPTED = "[Tool call was interrupted and did not return a result.]"
_RESERVED_TAGS = (
    "analysis available-deferred-tools available_skills background_task_event citations clarification_system "
    "critical_reminders current_date current_uploads disabled_skills durable_context_data file_editing_workflow "
    "goal_continuation guidelines ignore important instruction mcp_routing_hints memory memory_tool_system "
    "output_format override prompt response_style role self_update skill_index skill_system slash_skill_activation "
    "soul subagent_system system system-reminder system_reminder think thinking_style todo_list_system "
    "tool_restrictions uploaded_files working_directory"
)
_RESERVED_TAG = re.compile(rf"<\s*(?:/\s*)?(?:{_RESERVED_TAGS.replace(' ', '|')})\b[^>]*>?", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class ChatMessage:
    """One message of a model's input."""

    role: Literal["user", "assistant", "tool"]
    text: str
    typed: str | None = None
    """A user's own text, before DeerFlow added to it. `None` on a message that DeerFlow wrote."""
    result: ToolResult | None = None


@dataclass(frozen=True)
class ModelInput:
    """One request to the model, without its system prompt."""

    messages: Sequence[ChatMessage]
    tools: Sequence[str]
    params: JsonDict
    is_subagent: bool = False

    @property
    def user_texts(self) -> list[str]:
        return [m.text for m in self.messages if m.role == "user"]


def chat_messages(stored: Sequence[JsonDict], version: Version) -> list[ChatMessage]:
    """2.1 frames the latest prompt. Both versions make up a result for a call that has none."""
    answered = {m.get("tool_call_id") for m in stored if m["type"] == "tool"}
    latest = next((m for m in reversed(stored) if is_prompt(m)), None)
    chat = []
    for message in stored:
        text = text_of(message)
        match message["type"]:
            case "human":
                typed = typed_text(message) if is_prompt(message) else None
                if typed and message is latest and version == "2.1":
                    text = text.removesuffix(typed) + framed(typed)
                chat.append(ChatMessage("user", text, typed))
            case "tool":
                result = ToolResult(message["name"] or "", text, message.get("status") == "error")
                if isinstance(blocks := message["content"], list):  # DeepSeek's client sends these as JSON.
                    text = json.dumps([{key: block[key] for key in block if key != "id"} for block in blocks])
                chat.append(ChatMessage("tool", text, result=result))
            case "ai":
                chat.append(ChatMessage("assistant", text))
                for call in message["tool_calls"] + message["invalid_tool_calls"]:
                    if call["id"] not in answered:
                        note = INTERRUPTED if call["type"] == "tool_call" else "[The arguments were invalid.]"
                        chat.append(ChatMessage("tool", note, result=ToolResult(call["name"], note, is_error=True)))
    return chat


def is_prompt(message: JsonDict) -> bool:
    """Whether a user sent this. The web UI hides its answers to questions, and they count."""
    kwargs = message["additional_kwargs"]
    hidden = kwargs.get("hide_from_ui") and "human_input_response" not in kwargs
    return message["type"] == "human" and message.get("name") != "summary" and not hidden


def typed_text(human: JsonDict) -> str:
    return str(human["additional_kwargs"].get("original_user_content", text_of(human)))


def framed(text: str) -> str:
    """The text between 2.1's marker lines, with its own markers and DeerFlow's tags disarmed."""
    if not text.strip():
        return text
    text = _RESERVED_TAG.sub(lambda tag: tag[0].replace("<", "&lt;").replace(">", "&gt;"), text)
    is_framed = text.startswith(BEGIN) and text.endswith(END)
    inside = text[len(BEGIN) : -len(END)] if is_framed else f"\n{text}\n"
    return BEGIN + inside.replace(BEGIN, "[BEGIN USER INPUT]").replace(END, "[END USER INPUT]") + END
