"""Why a message is no whole answer, from the marks that its provider or DeerFlow left on it."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

import msgspec

from cosmo_deerflow.errors import one_line, quoted
from cosmo_deerflow.gateway.wire import Message

OUTPUT_LIMIT = "The answer was cut at the model's output limit (its max_tokens, or its context length)"
CONTENT_FILTER = "The answer was stopped by the content filter of the model's provider"
REFUSAL = "The model refused to answer, or its provider's content filter did"
PROVIDER_FAULT = "The answer was cut by a fault at the model's provider"
BROKEN_CALL = "The run ended with no answer, on a malformed tool call (its arguments were invalid or missing)"
OPEN_CALL = "The run ended with no answer, on a tool call"
NO_ANSWER = "The model gave no answer: its reply was empty"
LOOP_GUARD = "DeerFlow's loop guard stopped the run before its answer, since the model kept repeating tool calls"
TOKEN_BUDGET = "DeerFlow's own token budget stopped the run before its answer"
SUBAGENT_LIMIT = "DeerFlow's subagent limit stopped the run before its answer"
OTHER_GUARD = "DeerFlow stopped the run before its answer, and withdrew the model's tool calls"

# Chat Completions and Gemini, Anthropic, Bedrock, Ollama.
_REASON_FIELDS = ("finish_reason", "stop_reason", "stopReason", "done_reason")
# Providers keep adding reasons for a cut, so these are the ones that we know to be none. Some send `null` as text.
_WHOLE = ("stop", "end_turn", "stop_sequence", "eos", "eos_token", "complete", "completed", "null")
_CALLED = ("tool_calls", "tool_call", "tool_use", "function_call")
# Searched for, not compared: LangChain joins a reason that two chunks carry, as in `lengthlength`.
_REASONS = [
    (re.compile("length|max_tokens|max_output_tokens|context_window"), OUTPUT_LIMIT),
    (re.compile("content_filter|safety|blocklist|prohibited|spii|recitation|guardrail|sensitive"), CONTENT_FILTER),
    (re.compile("refusal"), REFUSAL),
    (re.compile("malformed|unexpected_tool_call|too_many_tool_calls"), BROKEN_CALL),
    (re.compile("error|abort|insufficient_system_resource|pause_turn|^other|^language"), PROVIDER_FAULT),
]
_NOTICES = {
    "[FORCED STOP] ": LOOP_GUARD,
    "[TOKEN BUDGET EXCEEDED] ": TOKEN_BUDGET,
    "[SUBAGENT LIMIT REACHED] ": SUBAGENT_LIMIT,
    "The model provider stopped this response ": CONTENT_FILTER,
}


def _reason(message: Message) -> str:
    """The first that it has: beside a `finish_reason`, vLLM's `stop_reason` is the text that the model stopped at."""
    metadata = message.response_metadata
    details = metadata.get("incomplete_details")  # the Responses API
    reasons = [details.get("reason") if isinstance(details, dict) else None, *map(metadata.get, _REASON_FIELDS)]
    return next((reason.strip().lower() for reason in reasons if isinstance(reason, str) and reason.strip()), "")


def _is_made_of(reason: str, words: Collection[str]) -> bool:
    return re.fullmatch(f"(?:{'|'.join(map(re.escape, words))})*", reason, re.IGNORECASE) is not None


def provider_cut(message: Message, accepted: Collection[str] = ()) -> str | None:
    """Why the provider did not let the model finish `message`. A missing reason proves nothing."""
    reason, metadata = _reason(message), message.response_metadata
    if reason not in _WHOLE and not _is_made_of(reason, {*_WHOLE, *_CALLED, *map(str.lower, accepted)}):
        named = f"finish reason {quoted(reason)}"
        if cause := next((cause for pattern, cause in _REASONS if pattern.search(reason)), None):
            return f"{cause}, with the {named}"
        how = "If that means a whole answer, the operator can add it to accepted_finish_reasons"
        return f"The model's provider ended the answer with the {named}, so it may be cut. {how}"
    if message.additional_kwargs.get("safety_termination"):
        return CONTENT_FILTER
    if metadata.get("incomplete_details") or metadata.get("status") in ("incomplete", "failed", "cancelled"):
        return PROVIDER_FAULT
    blocks = message.content if isinstance(message.content, list) else []
    refusals = (block.get("refusal") for block in blocks if isinstance(block, dict))
    if refusal := next(filter(None, refusals), message.additional_kwargs.get("refusal")):
        return f"The model refused to answer: {one_line(str(refusal), 200)}"
    return None


def lost_its_call(message: Message) -> bool:
    """The model meant to call a tool, and no call came of it."""
    meant = bool(message.invalid_tool_calls or any(word in _reason(message) for word in _CALLED))
    return meant and not message.tool_calls


def split_notice(text: str) -> tuple[str, str | None]:
    """`text` without a last paragraph that reads like a guard's notice, and what that notice would mean.

    A model may write the same words, so this alone proves nothing.
    """
    before, _, last = text.rpartition("\n\n")
    cause = next((cause for opening, cause in _NOTICES.items() if last.startswith(opening)), None)
    return (before, cause) if cause else (text, None)


def may_have_looped(messages: Sequence[Message]) -> bool:
    """Whether the loop guard could have acted on these messages, for a run that has no better record of it."""
    if any(m.is_lead and m.text.startswith("\n\n") and split_notice(m.text) == ("", LOOP_GUARD) for m in messages):
        return True  # appended to a message with no text
    calls = [call for message in messages for call in message.tool_calls]
    same = Counter((call.name, msgspec.json.encode(call.args, order="sorted")) for call in calls)
    return max(same.values(), default=0) > 1 or max(Counter(call.name for call in calls).values(), default=0) > 3


def is_skill_refusal(message: Message) -> bool:
    """DeerFlow answers a `/skill` that it cannot activate in the model's place, so with no model's metadata."""
    return not (message.response_metadata or message.usage_metadata) and message.text.startswith("Skill `/")
