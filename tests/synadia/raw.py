"""Requests that a stock client would refuse to send."""

import json


async def refusal(caller, payload):
    """The `error` status and the error's headers, from a reply that must be those, an ack and the end."""
    inbox = await caller.nc.subscribe(caller.nc.new_inbox())
    await caller.nc.publish(caller.agent.prompt_subject, payload, reply=inbox.subject)
    ack, status, error, end = [await inbox.next_msg(30) for _ in range(4)]
    assert (json.loads(ack.data)["data"], end.data, end.headers) == ("ack", b"", None)
    return json.loads(json.loads(status.data)["data"].removeprefix("error:")), error.headers
