"""The request that starts a job's planned run, made from where its thread stands."""

import json

from msgspec.structs import replace
from pydantic import JsonValue

from cosmo_deerflow import schemas
from cosmo_deerflow.gateway import request
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.gateway.launch import thread_gone
from cosmo_deerflow.model import steering
from cosmo_deerflow.model.jobs import MOVED_ON, Job, Run
from cosmo_deerflow.model.stored import Prompt
from cosmo_deerflow.threads import history, records
from cosmo_deerflow.threads.runs import ListedRun


async def start_request(
    gateway: Gateway, job: Job, prompt: Prompt, listed: list[ListedRun]
) -> tuple[dict[str, object], Run]:
    """Its body, and the run with its place in the thread. Raises if the thread has moved on from the job."""
    run, thread_id, checkpoint = job.run, job.conversation.thread_id, None
    if run.step != "prompt" and not (listed and listed[0].run.job in (job.id, job.predecessor)):
        raise (job.error or MOVED_ON).error() if listed else thread_gone()
    if run.step == "resume":
        stored = await history.recall(gateway, thread_id, run.lost[-1], run)
        last = stored.messages[-1] if stored else None
        input = request.without(str(last.id)) if last and last.is_failure else None
        # A run that was lost before it stored its prompt is sent again.
        if not (stored or (input := await gateway.run_input(thread_id, run.lost[0]))):
            raise (job.error or MOVED_ON).error()
        return request.resume_body(input, run.choice, {records.MAIN: records.dump(run)}), run
    unstored: list[JsonValue] = []
    if run.step == "steer" and not await history.recall(gateway, thread_id, listed[0].id, listed[0].run):
        match await gateway.run_input(thread_id, next(iter(listed[0].run.lost), listed[0].id)):
            case {"messages": list(messages)}:  # that run was interrupted before it stored them
                unstored = messages
    text = prompt.text
    if job.untold:
        text = steering.message(job.untold, finishes=job.stop_reason is not None, prompt=text)
        if prompt.schema and run.step == "steer":
            text += f"\n\n{schemas.instruction(json.loads(prompt.schema))}"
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
        metadata={records.MAIN: records.dump(run)},
        checkpoint=checkpoint if listed else None,
        notes={records.MAIN: {"v": 1, "schema": prompt.schema}} if prompt.schema else None,
    )
    return body, run
