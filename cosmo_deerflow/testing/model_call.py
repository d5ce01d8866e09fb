"""One call to the scripted model: its chunks, retries and failures, and the AI message that results."""

import asyncio
import json
from collections.abc import Callable

from .emitter import Emitter
from .messages import message, usage
from .records import JsonDict, new_id
from .replies import Call, Failure, Reply
from .tool_arguments import parse_arguments

BURST_TOKENS = 1024
"""Undelayed tokens go out this many at a time. As on DeerFlow, that overruns even a fast reader."""
MAX_ATTEMPTS = 3
TRANSIENT = {408, 409, 425, 429, 500, 502, 503, 504}
ERROR_TYPES = {400: "BadRequestError", 401: "AuthenticationError", 429: "RateLimitError"}
PROVIDER = {"model_provider": "deepseek"}


async def call_model(out: Emitter, reply: Reply | Failure, *, streamed: bool = True) -> JsonDict:
    if isinstance(reply, Failure):
        return _fail(out, reply.status)
    if reply.false_start:
        _, token, _ = _open(out)
        for text in reply.false_start:
            token(text)
        _announce_retry(out, 1)
    await asyncio.sleep(reply.silence_s)  # Even at 0, readers get what came before a burst.

    message_id, token, chunk = _open(out)
    for text in reply.reasoning:
        chunk({"additional_kwargs": {"reasoning_content": text}})
    for count, text in enumerate(reply.tokens, 1):
        token(text)
        if reply.token_delay_s or count % BURST_TOKENS == 0:
            await asyncio.sleep(reply.token_delay_s)
    calls = [_tool_call(call, streamed) for call in reply.calls]
    pieces = [piece for n, call in enumerate(reply.calls) for piece in _call_chunks(call, calls[n]["id"], n)]
    for piece in pieces:
        chunk(piece)

    spent = usage(len(reply.reasoning) + len(reply.tokens) + len(pieces))
    finish = {"finish_reason": reply.finish or ("tool_calls" if calls else "stop"), "model_name": "scripted"}
    closing: JsonDict = {
        "response_metadata": finish | PROVIDER,
        "usage_metadata": spent | {"input_token_details": {}, "output_token_details": {}} if reply.has_usage else None,
    }
    chunk(closing)
    chunk({"response_metadata": {}, "chunk_position": "last"})
    kwargs = {"reasoning_content": "".join(reply.reasoning)} if reply.reasoning else {}
    by_kind = {f"{kind}s": [c for c in calls if c["type"] == kind] for kind in ("tool_call", "invalid_tool_call")}
    return message("ai", "".join(reply.tokens), kwargs, id=message_id) | by_kind | closing


def _tool_call(call: Call, streamed: bool) -> JsonDict:
    args = parse_arguments(call.args, streamed=streamed) if isinstance(call.args, str) else call.args
    made = {"name": call.name, "args": args, "id": f"call_{new_id()[-12:]}", "type": "tool_call"}
    if isinstance(args, dict):
        return made
    error = None if streamed else f"Function {call.name} arguments are not valid JSON."
    return made | {"args": call.args, "error": error, "type": "invalid_tool_call"}


def _open(out: Emitter) -> tuple[str, Callable[[str], None], Callable[[JsonDict], None]]:
    blank = message("AIMessageChunk", "", response_metadata=PROVIDER, tool_call_chunks=[], chunk_position=None)
    blank["id"] = f"lc_run--{blank['id']}"
    token, chunk = out.chunks(blank)
    token("")
    return blank["id"], token, chunk


def _call_chunks(call: Call, call_id: str, index: int) -> list[JsonDict]:
    """The name, then the arguments in pieces, which LangChain reports as invalid calls."""
    part = {"index": index, "type": "tool_call_chunk"}
    chunks: list[JsonDict] = [
        {
            "tool_calls": [{"name": call.name, "args": {}, "id": call_id, "type": "tool_call"}],
            "tool_call_chunks": [{"name": call.name, "args": "", "id": call_id, **part}],
        }
    ]
    arguments = call.args if isinstance(call.args, str) else json.dumps(call.args)
    size = max(16, len(arguments) // 8)
    for start in range(0, len(arguments), size):
        piece = {"name": None, "args": arguments[start : start + size], "id": None}
        invalid = piece | {"error": None, "type": "invalid_tool_call"}
        chunks.append({"invalid_tool_calls": [invalid], "tool_call_chunks": [piece | part]})
    return chunks


def _announce_retry(out: Emitter, attempt: int) -> None:
    # The wait is only announced; nobody's tests should sit through it.
    out.custom(
        "llm_retry",
        attempt=attempt,
        max_attempts=MAX_ATTEMPTS,
        wait_ms=1000 * attempt,
        reason="transient",
        message=f"LLM request retry {attempt}/{MAX_ATTEMPTS}: trying again in {attempt}s.",
    )


def _fail(out: Emitter, status: int) -> JsonDict:
    """DeerFlow turns a provider's failure into an AI message, with no `error` event."""
    detail = f"Error code: {status} - {{'error': {{'message': 'scripted failure'}}}}"
    text, reason = f"LLM request failed: {detail}", "generic"
    if status in TRANSIENT:
        text, reason = "The LLM provider is temporarily unavailable. Try again shortly.", "transient"
        for attempt in range(1, MAX_ATTEMPTS):
            _announce_retry(out, attempt)
    kwargs = {
        "deerflow_error_fallback": True,
        "error_type": ERROR_TYPES.get(status, "InternalServerError" if status >= 500 else "APIStatusError"),
        "error_reason": reason,
        "error_detail": detail,
    }
    fallback = message("ai", text, kwargs)
    out.message(fallback)
    return fallback
