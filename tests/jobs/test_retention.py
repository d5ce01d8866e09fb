"""`delete_threads_after_days`."""

import asyncio

from tests.harness.callers import until
from tests.harness.gateways import GatewayAt

A_SECOND = 1 / 86400


async def test_pinned_threads_and_open_questions_are_kept_and_an_erased_key_pays_nothing(standin, replica):
    host = await replica(standin, delete_threads_after_days=A_SECOND)
    asked, pinned = await host("@ask", key="asks"), await host.ok("hi", key="pinned")
    pin = {"metadata": {"deerflow_pinned": True}}
    await asyncio.to_thread(
        GatewayAt(standin.url).call, "PATCH", f"/api/threads/{pinned['meta']['thread_id']}", json=pin
    )
    idle = await host.ok("hi", key="idle")
    await until(lambda: idle["meta"]["thread_id"] not in standin.threads)
    assert set(standin.threads) == {asked["context"]["thread_id"], pinned["meta"]["thread_id"]}
    assert await host.ok("hi", key="pinned") == pinned
    erased = await host("hi", key="idle")
    assert (erased.get("code"), len(standin.runs)) == ("NOT_FOUND", 3)
