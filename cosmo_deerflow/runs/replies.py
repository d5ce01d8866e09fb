"""What the caller of a run is told: its progress, its answer or question, and the way back to it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cosmo_deerflow.errors import BridgeError, GatewayError, LoginFailed, ShuttingDown, TooLarge, Unreachable
from cosmo_deerflow.model import questions
from cosmo_deerflow.model.events import MESSAGE_SEPARATOR, Event, Reasoning, Retry, Text, ToolResult, UsageUpdate
from cosmo_deerflow.runs import asks
from cosmo_deerflow.runs.conversations import Conversations
from cosmo_deerflow.runs.request import Request, RunOptions
from cosmo_deerflow.runs.results import Finished
from cosmo_deerflow.settings.runs import RunSettings
from cosmo_deerflow.synapse.context import TaskContext

Output = dict[str, Any]


def add_way_back(error: BridgeError, handle: str) -> None:
    """After these errors the run itself may be whole, or still going."""
    is_ours = isinstance(error, ShuttingDown | Unreachable | GatewayError | LoginFailed | TooLarge)
    if is_ours and handle not in error.message:
        error.then(f'The run may go on in DeerFlow. Get its answer with /result {handle} (action "result")')


def shown(events: Sequence[Event], request: Request, options: RunSettings) -> list[Event]:
    """The events that this caller asked for, and may see."""
    return [
        replace(event, output=None) if isinstance(event, ToolResult) and not options.tool_outputs else event
        for event in events
        if request.stream or not isinstance(event, Text | Reasoning | Retry)
        if not isinstance(event, UsageUpdate)  # no signal carries it yet
    ]


async def reply(
    conversations: Conversations,
    job: TaskContext,
    request: Request,
    finished: Finished,
    choice: RunOptions,
    is_open: bool = True,
) -> Output:
    """`is_open` is False for a run whose question, if it asked one, was answered since."""
    gateway, answer, question = conversations.gateway, finished.outcome.answer, finished.outcome.question
    if question is None:
        return await finished.output(gateway, job, answer)
    if is_open:
        await asks.store(conversations, job, finished.place, finished.run_id, question, choice, bool(request.stream))
    if request.is_chat or not is_open:  # a ChatReceptor would show a CLARIFICATION as raw JSON
        addition = (MESSAGE_SEPARATOR if answer else "") + questions.render(question)
        if request.stream:
            await job.emit([Text(addition)])
        return await finished.output(gateway, job, answer + addition)
    marker: Output = {
        "__clarification__": True,
        "question": question.question,
        "context": questions.structure(question) | finished.meta(),
    }
    await finished.add_files(gateway, job, marker, marker["context"])
    return marker
