"""Waiting jobs outlive every process but the Gateway, and a shutdown orphans no run."""

import asyncio
import secrets

import pytest

from tests.chaos.gateways import ONE_STAND_IN
from tests.chaos.rig import START_S, eventually
from tests.chaos.routes import ROUTES, AskRoute, Ending
from tests.chaos.scripts import order
from tests.harness.processes import Command

pytestmark = [pytest.mark.slow, ONE_STAND_IN, pytest.mark.timeout(600)]


async def test_the_queue_outlives_every_host_and_nats(new_fleet, servers, inspector, job_store):
    fleet = new_fleet("--max-runs", 1, queue=True, token=job_store.startswith("postgres"), store=job_store)
    await fleet.start()
    blocker, removed = order(sleep=500), order()
    orders = [order(sleep=2, **({"key": None} if at % 2 else {})) for at in range(8)]
    routes = [route for route in ROUTES for _ in range(2)]
    async with fleet.routes() as ways:
        await ways["text"].detach(blocker)
        handles = [await ways[route].detach(made) for route, made in zip(routes, orders, strict=True)]
        assert await ways["client"].client.job(await ways["text"].detach(removed)).stop()
        assert [await inspector.model_calls(made.mark) for made in orders] == [0] * 8
    fleet.hosts[0].kill()
    servers[0].stop()
    await asyncio.to_thread(servers[0].start)
    await asyncio.gather(fleet.start("--max-runs", 2), fleet.start("--max-runs", 2))
    async with fleet.routes() as ways:
        endings = await asyncio.gather(*map(lambda route, handle: ways[route].result(handle), routes, handles))
        assert [ending.outcome for ending in endings] == [made.answer for made in orders]
        assert (await ways["text"].send(removed)).code == "RUN_CANCELLED"
        await ways["client"].client.job(key=blocker.key).stop()
    await fleet.at_rest()
    threads = await fleet.stored(*orders)
    assert [thread.steps for thread in threads] == [["prompt"]] * 8
    assert [await inspector.model_calls(made.mark) for made in [*orders, removed]] == [1] * 8 + [0]

    async def published():
        events = await fleet.events()
        return all(events[thread.jobs[0].id][-1]["state"] == "completed" for thread in threads) and events

    events = await eventually(published)
    for thread, ending in zip(threads, endings, strict=True):
        own = events[thread.jobs[0].id]
        assert list(dict.fromkeys(event["state"] for event in own)) == ["queued", "running", "completed"]
        assert own[-1]["tokens"] == ending.tokens
        assert set(own[-1]) == {"job_id", "state", "time", "tokens", "v"}


async def test_start_local_keeps_its_queue_through_a_kill(deerflow, inspector, tmp_path, monkeypatch):
    monkeypatch.delenv("COSMO_DEERFLOW_JOB_STORE")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))  # where `ask` finds the token of its NATS
    owner, env = f"t{secrets.token_hex(4)}", deerflow.at.env | {"XDG_STATE_HOME": str(tmp_path)}
    blocker, waiting = order(sleep=60), order()

    async def route_to(host):
        await asyncio.to_thread(host.wait_for, "serving", START_S)
        return AskRoute(host.wait_for(r"NATS is at (\S+)")[1], owner)

    with Command("start", "--local", "--owner", owner, "--max-runs", 1, env=env) as host:
        ask = await route_to(host)
        await ask.detach(blocker)
        handle = await ask.detach(waiting)
        assert await inspector.model_calls(waiting.mark) == 0
    assert list(tmp_path.rglob("*.db"))
    with Command("start", "--local", "--owner", owner, "--max-runs", 2, env=env) as host:
        ask = await route_to(host)
        await inspector.has_calls(1, waiting)
        assert (await ask.result(handle)).outcome == waiting.answer
        assert (await ask.run("/stop " + blocker.key))[0] == 0


@pytest.mark.parametrize("queue", [False, True])
async def test_detached_prompts_cut_by_sigterm_get_a_handle_or_429_and_no_run(new_fleet, inspector, queue):
    fleet = new_fleet("--max-runs", 4 if queue else 8, queue=queue)
    host, orders = await fleet.start(), [order(sleep=1, key=None, detach=True) for _ in range(8)]
    endings, sent = [Ending() for _ in orders], []
    async with fleet.routes() as ways:
        for made, ending in zip(orders, endings, strict=True):
            sent.append(asyncio.create_task(ways["text"].start(made, ending)))
            await asyncio.sleep(0.03)
        host.terminate()
        await asyncio.gather(*sent)
        await asyncio.to_thread(host.process.wait, 40)
        await fleet.start()
        for made, ending in zip(orders, endings, strict=True):
            assert ending.code in (None, "OVERLOADED"), endings
            if ending.code is None:
                assert (await ways["text"].result(ending.text)).outcome == made.answer
    await fleet.at_rest()
    assert [await inspector.model_calls(made.mark) for made in orders] == [it.code is None for it in endings]
