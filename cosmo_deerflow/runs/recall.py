"""Finds one run's messages and files in a thread that may have moved on and been summarized."""

import logging
from collections.abc import Sequence

from cosmo_deerflow.errors import BridgeError
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.gateway.wire import Message, RunInfo, Values
from cosmo_deerflow.runs import records
from cosmo_deerflow.runs.conversations import Place
from cosmo_deerflow.runs.records import EndRecord, FilesRecord, RunRecord

log = logging.getLogger(__name__)


async def note_end(gateway: Gateway, place: Place, previous: RunInfo, record: RunRecord) -> None:
    """Notes where the previous run ended, before the one of `record` can summarize its answer away."""
    checkpoint = await gateway.checkpoint(place.thread_id)
    if checkpoint is None:
        return
    files = checkpoint.values.artifacts or []
    record.after_message, record.after_files = checkpoint.values.last_message_id, len(files)
    earlier, key = records.read(RunRecord, previous.metadata), records.end_key(previous.run_id)
    if earlier and checkpoint.checkpoint_id and key not in place.metadata:
        end = EndRecord(checkpoint_id=checkpoint.checkpoint_id, files=files[earlier.after_files :])
        await gateway.annotate(place.thread_id, {key: end.model_dump()})


async def note_files(gateway: Gateway, thread_id: str, run_id: str, record: RunRecord, files: Sequence[str]) -> None:
    """The thread lists a path once, so only a tool call, which may be summarized, shows it presented again."""
    if not (files and record.after_files):
        return
    try:
        await gateway.annotate(thread_id, {records.files_key(run_id): FilesRecord(files=list(files)).model_dump()})
    except BridgeError as error:  # the answer in hand is whole all the same
        log.warning("thread %s: the run's files could not be noted: %s", thread_id, error)


def _opens(message: Message) -> object:
    """The id of the run that this message started, if it started one."""
    return message.additional_kwargs.get("run_id") if message.type == "human" else None


def _own_messages(messages: list[Message], run_id: str) -> tuple[list[Message], bool]:
    """The run's messages from its prompt on, and whether they end the thread. Empty without the prompt."""
    start = next((at for at, message in enumerate(messages) if _opens(message) == run_id), None)
    if start is None:
        return [], False
    end = next((at for at in range(start, len(messages)) if _opens(messages[at]) not in (None, run_id)), None)
    return messages[start:end], end is None


def _left_by(messages: list[Message], run_id: str, record: RunRecord) -> list[Message]:
    """The run's messages in a state that no later run has touched.

    If its prompt is missing, then either 2.0 summarized it away with all before it, and the rest is the
    run's, or the run failed before it wrote anything, and the last answer is an earlier run's.
    """
    if own := _own_messages(messages, run_id)[0]:
        return own
    earlier = any(_opens(m) or (m.id is not None and m.id == record.after_message) for m in messages)
    return [] if earlier else messages


async def recall(gateway: Gateway, thread_id: str, run_id: str, record: RunRecord) -> Values | None:
    state = await gateway.state(thread_id)
    if state is None:
        return None
    messages, is_last = _own_messages(state.messages, run_id)
    files = (state.artifacts or [])[record.after_files :]
    thread = None if is_last and not record.after_files else await gateway.thread(thread_id)
    metadata = thread.metadata if thread else {}
    if not is_last:
        if end := records.read(EndRecord, metadata, records.end_key(run_id)):
            then = await gateway.state_at(thread_id, end.checkpoint_id)
            messages, files = _left_by(then.messages if then else [], run_id, record) or messages, end.files
        elif messages:  # the next run was not ours, and left no record
            files = []
        elif (latest := await gateway.latest_run(thread_id)) and latest.run_id == run_id:
            messages = _left_by(state.messages, run_id, record)
    if noted := records.read(FilesRecord, metadata, records.files_key(run_id)):
        files = [*noted.files, *files]
    return Values(messages=messages, artifacts=files, title=state.title) if messages else None
