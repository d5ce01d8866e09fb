"""A run that DeerFlow has paused until someone approves its tool calls. It blocks its thread meanwhile."""

import asyncio
from contextlib import aclosing, suppress

from cosmo_deerflow.errors import StopFailed
from cosmo_deerflow.gateway import request, wire
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.gateway.http import HttpStatusError
from cosmo_deerflow.gateway.launch import cancel_run
from cosmo_deerflow.gateway.stream.sse import FrameReader
from cosmo_deerflow.model.jobs import Job

TAKEN_S = 30


async def reject(gateway: Gateway, job: Job) -> wire.RunInfo | None:
    """Rejects every call of the job's run, if that waits. Gives the run that did so, which the model would go on in."""
    thread_id = job.conversation.thread_id
    paused = await gateway.run(thread_id, str(job.run_id))
    if not (paused and paused.awaits_approval):
        return None
    try:
        stream = await gateway.start_run(thread_id, request.rejection_body(paused, job.run.choice))
    except HttpStatusError as error:
        raise StopFailed(f"The tool calls that wait for approval could not be rejected: {error.cause}") from error
    # A run that is cancelled before its first step leaves the pause in place.
    async with aclosing(stream):
        with suppress(TimeoutError):
            async with asyncio.timeout(TAKEN_S):
                reader = FrameReader()
                async for data in stream.body:
                    if any(event in (b"updates", b"end") for event, _, _ in reader.feed(data)):
                        break
    return await cancel_run(gateway, thread_id, stream.run_id)
