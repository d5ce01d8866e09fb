"""The request that starts a job's planned run, made from where its thread stands."""

import json
from collections.abc import Sequence
from itertools import takewhile

from msgspec.structs import replace
from pydantic import JsonValue

from cosmo_deerflow import schemas
from cosmo_deerflow.gateway import request
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.gateway.launch import thread_gone
from cosmo_deerflow.gateway.wire import Message, Values
from cosmo_deerflow.model import steering
from cosmo_deerflow.model.jobs import MOVED_ON, Job, Run
from cosmo_deerflow.model.stored import Prompt
from cosmo_deerflow.model.tool_calls import BUS_PREFIX, is_unanswered
from cosmo_deerflow.threads import history, records
from cosmo_deerflow.threads.runs import ListedRun


async def start_request(
    gateway: Gateway, job: Job, prompt: Prompt, listed: list[ListedRun], streamed: Sequence[Message]
) -> tuple[dict[str, object], Run]:
    """Its body, and the run with its place in the thread. Raises if the thread has moved on from the job.

    `streamed` are the tool results that this host saw of the last step of the job's previous run.
    """
    run, thread_id, checkpoint = job.run, job.conversation.thread_id, None
    if run.step != "prompt" and not (listed and listed[0].run.job in (job.id, job.predecessor)):
        raise (job.error or MOVED_ON).error() if listed else thread_gone()
    if run.step == "resume":
        run = replace(run, removed=())  # the request of an earlier try may never have arrived
        stored = await history.recall(gateway, thread_id, run.lost[-1], run)
        removed = _to_redo(stored.messages, job.error.tool if job.error else None) if stored else []
        results = request.as_input(request.beside_a_cut_call(stored.messages if stored else [], streamed))
        run = replace(run, removed=tuple(removed))
        input: JsonValue = request.without(*removed) if removed else {"messages": results} if results else None
        # A run that was lost before it stored its prompt is sent again.
        if not (stored or (input := await gateway.run_input(thread_id, run.lost[0]))):
            raise (job.error or MOVED_ON).error()
        return request.resume_body(input, run.choice, _metadata(run)), run
    unstored: list[JsonValue] = []
    if run.step == "steer" and (stored := await history.recall(gateway, thread_id, listed[0].id, listed[0].run)):
        unstored = request.as_input(request.beside_a_cut_call(stored.messages, streamed))
    elif run.step == "steer":
        unstored = await _unstored_input(gateway, thread_id, listed[0])
    text = prompt.text
    if job.untold:
        text = steering.message(job.untold, finishes=job.stop_reason is not None, prompt=text)
        if prompt.schema and run.step == "steer":
            text += f"\n\n{schemas.instruction(json.loads(prompt.schema), with_evidence=bool(run.evidence))}"
        run = replace(run, told=len(job.steers), stop_reason=job.stop_reason)
    if listed or job.predecessor:
        if not (checkpoint := await gateway.checkpoint(thread_id)):
            raise thread_gone()
        # The checkpoint keeps the way to the answer before, which this run may summarize away.
        run = replace(run, after_run=listed[0].id if listed else None, after_checkpoint=checkpoint.checkpoint_id)
        run = replace(
            run, after_message=checkpoint.values.last_message_id, after_files=len(checkpoint.values.artifacts or ())
        )
    body = request.run_body(
        text,
        unstored=unstored,
        history=() if listed else prompt.history,
        uploads=prompt.uploads,
        options=run.choice,
        metadata=_metadata(run),
        checkpoint=checkpoint if listed else None,
        notes={records.MAIN: {"v": 1, "schema": prompt.schema}} if prompt.schema else None,
    )
    return body, run


async def _unstored_input(gateway: Gateway, thread_id: str, cut: ListedRun) -> list[JsonValue]:
    """Of a run that was interrupted at its start. It may have stored its messages, and not yet marked them as its."""
    state = await gateway.state(thread_id) or Values()
    stored = {message.text for message in takewhile(lambda message: not message.is_lead, reversed(state.messages))}
    match await gateway.run_input(thread_id, next(iter(cut.run.lost), cut.id)):
        case {"messages": list(sent)}:
            return [one for one in sent if not (isinstance(one, dict) and str(one.get("content")) in stored)]
    return []


def _metadata(run: Run) -> dict[str, records.Metadata]:
    dumped = records.dump(run)
    dumped.pop("chain", None)
    return {records.MAIN: dumped}


def _to_redo(messages: list[Message], tool: str | None) -> list[str]:
    """The ids of the messages that a resumption takes back, so that the model is asked for them again: its failure,
    or all from its call of the required `tool` that gave no answer. If a subagent made that, any `task` may be it."""
    results = {message.tool_call_id: message for message in messages if message.type == "tool"}
    latest = next((message for message in reversed(messages) if message.is_lead), None)
    calls = [(at, call, results.get(call.id)) for at, message in enumerate(messages) for call in message.tool_calls]
    its = [(at, result) for at, call, result in calls if result and call.name == f"{BUS_PREFIX}{tool}"]
    failed = [at for at, result in its if result.is_tool_error and is_unanswered(str(tool), result.text)]
    still_open = [at for at, _, result in calls if not result and messages[at] is latest]
    if tool and (places := failed or still_open or [at for at, call, _ in calls if call.name == "task"]):
        return [message.id for message in messages[places[0] :] if message.id]
    return [str(message.id) for message in messages[-1:] if message.is_failure]
