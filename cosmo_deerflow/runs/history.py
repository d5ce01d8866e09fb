"""Finds one run's messages and files in a thread that may have moved on and been summarized."""

from collections.abc import Sequence

from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.gateway.wire import Checkpoint, Message, RunInfo, Values
from cosmo_deerflow.runs import records
from cosmo_deerflow.runs.records import EndRecord, FilesRecord, Metadata, RunRecord
from cosmo_deerflow.runs.store import Conversation


def note_end(
    conversation: Conversation, checkpoint: Checkpoint | None, previous: RunInfo, record: RunRecord
) -> Metadata:
    """Where the previous run ended, to be stored before the one of `record` can summarize its answer away."""
    if checkpoint is None:
        return {}
    files = checkpoint.values.artifacts or []
    record.after_message, record.after_files = checkpoint.values.last_message_id, len(files)
    earlier, key = records.read(RunRecord, previous.metadata), records.end_key(previous.run_id)
    if not (earlier and checkpoint.checkpoint_id) or key in conversation.metadata:
        return {}
    return {key: EndRecord(checkpoint_id=checkpoint.checkpoint_id, files=files[earlier.after_files :]).dump()}


def note_files(run_id: str, record: RunRecord, files: Sequence[str]) -> Metadata:
    """The thread lists a path once, so only a tool call, which may be summarized, shows it presented again."""
    return {records.files_key(run_id): FilesRecord(files=list(files)).dump()} if files and record.after_files else {}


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


def _left_by(messages: list[Message], run_ids: Sequence[str], record: RunRecord) -> list[Message]:
    """The run's messages in a state that no later run has touched.

    If its prompt is missing, then either 2.0 summarized it away with all before it, and the rest is the
    run's, or the run failed before it wrote anything, and the last answer is an earlier run's.
    """
    if own := _own_messages(messages, run_ids)[0]:
        return own
    earlier = any(_opens(m) or (m.id is not None and m.id == record.after_message) for m in messages)
    return [] if earlier else messages


async def recall(gateway: Gateway, thread_id: str, run_id: str, record: RunRecord) -> Values | None:
    """The run's part of the state. That of a resumption begins with the prompt, which any of the turn's runs
    may have marked as its own."""
    state, turn = await gateway.state(thread_id), [*record.lost, run_id]
    if state is None:
        return None
    messages, is_last = _own_messages(state.messages, turn)
    files = (state.artifacts or [])[record.after_files :]
    thread = None if is_last and not record.after_files else await gateway.thread(thread_id)
    metadata = thread.metadata if thread else {}
    if not is_last:
        if end := records.read(EndRecord, metadata, records.end_key(run_id)):
            then = await gateway.state_at(thread_id, end.checkpoint_id)
            messages, files = _left_by(then.messages if then else [], turn, record) or messages, end.files
        elif messages:  # the next run was not ours, and left no record
            files = []
        elif (latest := await gateway.latest_run(thread_id)) and latest.run_id == run_id:
            messages = _left_by(state.messages, turn, record)
    if noted := records.read(FilesRecord, metadata, records.files_key(run_id)):
        files = [*noted.files, *files]
    todos = state.todos if messages and messages[-1].id == state.messages[-1].id else None
    return Values(messages=messages, artifacts=files, title=state.title, todos=todos) if messages else None
