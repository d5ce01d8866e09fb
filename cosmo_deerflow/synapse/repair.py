"""What to do when an Axon's repair loop, or Glia's `reask`, sends an answer back."""

from collections.abc import Mapping
from dataclasses import replace
from uuid import UUID

from cosmo_deerflow.model import ids
from cosmo_deerflow.model.json_object import Json
from cosmo_deerflow.model.requests import RunRequest
from cosmo_deerflow.model.results import Answer

IS_QUESTION = "is_question"
"""The field of `meta` that marks a question which a chat is shown as text."""


def is_repairable(input: Mapping[str, object], reply: Json) -> bool:
    """Whether `reply` is an answer, which can be put right. A question, error or action would only be repeated."""
    meta = known if isinstance(known := reply.get("meta"), dict) else {}
    is_answer = "response" in reply and not meta.get(IS_QUESTION) and reply["response"] != meta.get("handle")
    return is_answer and input.get("action") in (None, "run")


def repair_prompt(repair: object) -> str:
    """What to tell a model whose answer the Axon's repair loop sent back, from the input's `repair`."""
    problem = repair.get("problem") if isinstance(repair, dict) else repair
    return f"Your answer was not accepted: {problem}\n\nGive the whole answer again, with that put right."


def repair_request(request: RunRequest, before: Answer, reason: object, budget: int | None) -> RunRequest | None:
    """The next turn of the conversation whose answer the Axon sent back, if there can be one.

    With no `reason`, the Axon's own `repairs` hook has written the prompt.
    """
    prompt = repair_prompt(reason) if reason else request.prompt
    left = budget and budget - before.total_usage.total_tokens
    # The answer to a question does not hold the schema that its job was started with.
    if not prompt or (left is not None and left <= 0) or (before.data and request.output_schema is None):
        return None
    # A keyed TASK that is sent again joins its repairs too.
    key = request.key and str(UUID(ids.digest("repair", before.ids.handle, prompt)))
    afresh = replace(request, reply=None, history=(), attachments=(), objects=())
    return replace(afresh, prompt=prompt, conversation=before.ids.conversation, key=key, token_budget=left)


def repaired(answer: Answer, before: Answer) -> Answer:
    """`answer` with the cost and files of the answer `before` it, which the caller never saw."""
    names = {file.filename for file in answer.files}
    files = (*(file for file in before.files if file.filename not in names and file.data is not None), *answer.files)
    usage, total_usage = before.usage + answer.usage, before.total_usage + answer.total_usage
    answer = replace(answer, tool_errors=tuple(dict.fromkeys(before.tool_errors + answer.tool_errors)))
    return replace(
        answer, stop_reason=answer.stop_reason or before.stop_reason, files=files, usage=usage, total_usage=total_usage
    )
