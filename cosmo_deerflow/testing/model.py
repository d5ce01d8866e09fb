"""The model as an agent uses it: messages in, an AI message out."""

from collections.abc import Sequence

from .context import RunContext
from .directives import follow_directive
from .emitter import Emitter
from .messages import message
from .model_call import call_model
from .model_input import ChatMessage, ModelInput, chat_messages
from .records import JsonDict
from .replies import Failure, Reply
from .script_runner import ScriptRunner
from .skills import activate_skill

LOGGED_CHARS = 2000


class Model:
    """The model of one agent, lead or subagent, for one run."""

    def __init__(self, context: RunContext, out: Emitter, tools: Sequence[str], *, is_subagent: bool = False) -> None:
        self.reminders: list[str] = []
        """DeerFlow's notes for the next call. They pass for the user's, and are not stored."""
        self.reply: Reply | Failure = Reply()
        """The latest."""
        self._context = context
        self._out = out
        self._tools = tools
        self._is_subagent = is_subagent
        self._script = context.script and ScriptRunner(
            context.script, context.thread.files, context.store.script_errors
        )
        # The provider is asked to stream only if somebody takes the tokens, as 2.1's subagents always do.
        self._streamed = context.version == "2.1" if is_subagent else out.streams_tokens
        self._params: JsonDict = {"model": "scripted"}
        if not is_subagent and (effort := context.request.option("reasoning_effort")):
            self._params["reasoning_effort"] = effort
        self._params["stream"] = self._streamed
        if self._streamed:
            self._params["stream_options"] = {"include_usage": True}

    async def call(self, stored: Sequence[JsonDict]) -> JsonDict:
        context = self._context
        messages = chat_messages(stored, context.version) + [ChatMessage("user", text) for text in self.reminders]
        self.reminders.clear()
        if not self._is_subagent and (refusal := activate_skill(messages, context.store.options.skills)):
            answer = message("ai", refusal)
            self._out.message(answer)
            return answer
        sent = ModelInput(messages, self._tools, self._params, self._is_subagent)
        context.store.model_calls.append(said := " ".join(text[:LOGGED_CHARS] for text in sent.user_texts))
        if status := max((status for text, status in context.store.outages.items() if text in said), default=0):
            self.reply = Failure(status)
        else:
            self.reply = (await self._script.reply(sent) if self._script else None) or follow_directive(sent)
        return await call_model(self._out, self.reply, streamed=self._streamed)

    def written(self, answer: JsonDict) -> dict[str, bytes]:
        """By call id, the files that the latest reply writes but does not spell out."""
        calls = self.reply.calls if isinstance(self.reply, Reply) else ()
        pairs = zip(answer["tool_calls"], calls, strict=False)
        return {made["id"]: call.written for made, call in pairs if call.written is not None}
