"""`delete_threads_after_days`."""

import asyncio
import time
from pathlib import Path

from tests.chaos.scripts import present
from tests.harness.callers import until
from tests.harness.gateways import GatewayAt
from tests.harness.proxy import Fault, Proxy, http
from tests.jobs.conftest import copy_of, play
from tests.standin.raw import run_body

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
    async with asyncio.timeout(10):  # the rows go after the thread
        while len(await host.jobs()) > 2:
            await asyncio.sleep(0.05)
    erased = await host("hi", key="idle")
    assert (erased.get("code"), len(standin.runs)) == ("NOT_FOUND", 3)


async def test_only_our_own_idle_threads_are_deleted_with_their_keys_and_their_text(
    standin, replica, job_store, request
):
    await asyncio.to_thread(GatewayAt(standin.url).call, "POST", "/api/threads", json={"thread_id": "theirs"})
    host = await replica(standin, delete_threads_after_days=A_SECOND)
    done = await host.ok(play(*present("a.md", "confidential"), {"text": "confidential"}), key="k", conversation="case")
    busy = await host.detach("@sleep 60")
    await until(lambda: set(standin.threads) == {"theirs", busy["thread_id"]})
    async with asyncio.timeout(10):
        while len(await host.jobs()) > 1:
            await asyncio.sleep(0.05)
    assert (await host(action="result", handle=done["meta"]["handle"]))["code"] == "NOT_FOUND"
    assert "erased" in (await host(action="result", key="k"))["message"]
    if job_store.startswith("sqlite"):
        assert b"confidential" not in Path(copy_of(request, job_store).removeprefix("sqlite:///")).read_bytes()
    assert "confidential" not in (await host.ok("@history", conversation="case"))["response"]


async def test_a_conversation_that_is_used_in_deerflows_ui_is_kept(gateway, replica):
    old = await replica(gateway)
    used, idle = [(await old.ok("hi"))["meta"]["thread_id"] for _ in range(2)]
    await asyncio.sleep(2)
    began = time.monotonic()
    await asyncio.to_thread(gateway.call, "POST", f"/api/threads/{used}/runs/stream", json=run_body("hi"))
    host = await replica(gateway, delete_threads_after_days=(time.monotonic() - began + 1.8) * A_SECOND)
    async with asyncio.timeout(10):
        while len(await host.jobs()) > 1:
            await asyncio.sleep(0.02)
    await host.neuron.aclose()
    statuses = [(await asyncio.to_thread(gateway.call, "GET", f"/api/threads/{id}")).status_code for id in (used, idle)]
    assert statuses == [200, 404]


async def test_a_conversation_that_is_used_while_retention_looks_at_it_is_kept(standin, replica):
    host = await replica(standin)
    thread_id = (await host.ok("first", conversation="case"))["meta"]["thread_id"]
    await asyncio.sleep(0.3)
    eraser, looked = host.neuron.service.eraser, []
    last_active = eraser._last_active

    async def used_just_after(conversation):
        looked.append(await last_active(conversation))
        if len(looked) == 1:
            await host.ok("second", conversation="case")
        return looked[-1]

    eraser._last_active = used_just_after
    await eraser.delete_idle(0.2)
    assert (list(standin.threads), len(await host.jobs()), len(looked)) == ([thread_id], 2, 1)


async def test_a_thread_that_cannot_be_read_does_not_shield_the_others(standin, replica):
    async with Proxy(standin.url) as proxy:
        host = await replica(standin, deerflow_url=proxy.url, delete_threads_after_days=A_SECOND)
        threads = [(await host.ok("hi"))["meta"]["thread_id"] for _ in range(3)]
        proxy.on(f"GET /api/threads/{threads[0]}".encode(), Fault(forward=False, reply=http(500)), times=100)
        await until(lambda: set(standin.threads) == {threads[0]})
