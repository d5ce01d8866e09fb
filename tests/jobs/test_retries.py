"""Sending a key again moves its job toward the answer."""

import asyncio

from tests.harness.callers import words


async def test_a_key_that_met_an_outage_gets_its_answer_later(gateway, replica, scope):
    host, prompt = await replica(gateway), f"{scope} @tokens 3"
    await asyncio.to_thread(gateway.outage, scope, 503)
    failed = await host(prompt, key="week 1")
    assert (failed["code"], failed["recoverable"]) == ("MODEL_FAILED", True)
    await asyncio.to_thread(gateway.outage, scope, 0)
    assert (await host(action="result", key="week 1"))["code"] == "MODEL_FAILED"
    answer = await (await replica(gateway)).ok(prompt, key="week 1")
    assert (answer["response"], answer["meta"]["handle"]) == (words(3), failed["handle"])
    assert [job["state"] for job in await host.jobs()] == ["completed"]
