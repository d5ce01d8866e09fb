"""Finds one run's messages and files in a thread that may have moved on and been summarized."""

import posixpath
from collections.abc import Sequence

from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.gateway.wire import Message, Values
from cosmo_deerflow.model.jobs import Run
from cosmo_deerflow.threads.runs import ListedRun


def _opens(message: Message) -> object:
    """The id of the run that this message started, if it started one."""
    return message.additional_kwargs.get("run_id") if message.type == "human" else None


def _own_messages(messages: list[Message], run_ids: Sequence[str]) -> tuple[list[Message], bool]:
    """The run's messages from its prompt on, and whether they end the thread. Empty without the prompt."""
    start = next((at for at, message in enumerate(messages) if _opens(message) in run_ids), None)
    if start is None:
        return [], False
    end = next((at for at in range(start, len(messages)) if _opens(messages[at]) not in (None, *run_ids)), None)
    return messages[start:end], end is None


def _left_by(messages: list[Message], run_ids: Sequence[str], record: Run) -> list[Message]:
    """The run's messages in a state that no later run has touched.

    If its prompt is missing, then either 2.0 summarized it away with all before it, and the rest is the
    run's, or the run failed before it wrote anything, and the last answer is an earlier run's.
    """
    if own := _own_messages(messages, run_ids)[0]:
        return own
    earlier = any(_opens(m) or (m.id is not None and m.id == record.after_message) for m in messages)
    return [] if earlier else messages


async def recall(gateway: Gateway, thread_id: str, run_id: str, record: Run) -> Values | None:
    """The run's part of the state. That of a resumption begins with the prompt, which any of the turn's runs
    may have marked as its own."""
    state, turn = await gateway.state(thread_id), [*record.lost, run_id]
    if state is None:
        return None
    state.messages = [message for message in state.messages if message.id not in record.removed]
    messages, is_last = _own_messages(state.messages, turn)
    files = (state.artifacts or [])[record.after_files :]
    if not is_last:
        listed, end = [ListedRun.of(info) for info in await gateway.runs(thread_id)], record.end_checkpoint
        for after in (one.run for one in listed if one.run.after_run == run_id and not end):
            end, files = after.after_checkpoint, files[: after.after_files - record.after_files]
        if end:
            then = await gateway.state_at(thread_id, end)
            messages = _left_by(then.messages if then else [], turn, record) or messages
            files = [] if record.end_checkpoint else files
        elif messages:  # the next run was not ours, and left no record
            files = []
        elif listed and listed[0].id == run_id:
            messages = _left_by(state.messages, turn, record)
    todos = state.todos if messages and messages[-1].id == state.messages[-1].id else None
    return Values(messages=messages, artifacts=files, title=state.title, todos=todos) if messages else None


async def written_since(gateway: Gateway, thread_id: str, run_id: str, record: Run) -> set[str]:
    """The paths that later runs wrote with the file tools, as far as the state still shows them."""
    state = await gateway.state(thread_id) or Values()
    own, _ = _own_messages(state.messages, [*record.lost, run_id])
    later = state.messages[state.messages.index(own[-1]) + 1 :] if own else state.messages
    if not own and (latest := await gateway.latest_run(thread_id)) and latest.run_id == run_id:
        later = []
    calls = (call for message in later for call in message.tool_calls if call.name in ("write_file", "str_replace"))
    return {posixpath.normpath(str(call.args.get("path"))) for call in calls}
