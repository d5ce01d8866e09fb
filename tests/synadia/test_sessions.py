"""A named session: one conversation for all callers."""

import asyncio
import secrets
import uuid

import pytest

from tests.harness.callers import calling, until, unwrapped, words


@pytest.fixture
def name():
    return f"team-{secrets.token_hex(4)}"


async def test_callers_share_the_thread_of_that_name_one_at_a_time(gateway, start_host, nats_server, name):
    await start_host(gateway, "--session", name)
    async with calling(nats_server.url) as caller:
        first, second = await asyncio.gather(caller.ask("@tokens 5 0.05"), caller.ask("@history"))
        assert (await caller.ask("/continue elsewhere hi")).code == 404
    assert first.answer == words(5) and second.statuses[0] == "queued" and "@tokens 5" in second.answer
    assert len(gateway.call("GET", f"/api/threads/{name}/runs").json()) == 2


async def test_an_open_question_holds_the_session(gateway, start_host, nats_server, name):
    await start_host(gateway, "--session", name, "--max-runs", 1)
    async with calling(nats_server.url) as caller:
        asking, asked = caller.begin("@ask")
        await until(lambda: asking.questions)
        waiting, waited = caller.begin("@history")
        await until(lambda: waiting.statuses)
        await asking.questions[0].reply("Paris")
        assert unwrapped((await asked).answer).endswith("echo: Paris")
        assert "Paris" in (await waited).answer


async def test_an_abandoned_question_frees_the_session(standin, start_host, nats_server, name):
    await start_host(standin, "--session", name, "--query-timeout-s", 0.3)
    async with calling(nats_server.url) as caller:
        abandoned, after = await asyncio.gather(caller.ask("@options"), caller.ask("2"))
    assert abandoned.code == 500 and unwrapped(after.answer) == "echo: 2"


async def test_new_moves_on_for_good_and_keeps_the_old_thread(gateway, start_host, nats_server, name):
    host = await start_host(gateway, "--session", name)
    async with calling(nats_server.url) as caller:
        old = await caller.ask("old news")
        assert "fresh thread" in (await caller.ask("/new")).answer
        await caller.ask("new news")
        host.kill()
        await start_host(gateway, "--session", name)
        history = (await caller.ask("@history")).answer
        assert "new news" in history and "old news" not in history
        assert (await caller.ask(f"/result {old.handle}")).answer == old.answer


async def test_a_deleted_thread_is_made_again(gateway, start_host, nats_server, name):
    await start_host(gateway, "--session", name)
    async with calling(nats_server.url) as caller:
        await caller.ask("forget me")
        assert gateway.call("DELETE", f"/api/threads/{name}").status_code == 200
        assert "forget me" not in (await caller.ask("@history")).answer


async def test_the_thread_of_synadias_channel_is_taken_over_but_no_other_subjects(
    gateway, start_host, nats_server, name
):
    gateway.call("POST", "/api/threads", json={"thread_id": name, "metadata": {"source": "synadia-nats-channel"}})
    await asyncio.gather(start_host(gateway, "--session", name), start_host(gateway, "--session", name, "--agent", "x"))
    async with calling(nats_server.url) as ours, calling(nats_server.url, "x") as other:
        assert (await ours.ask("@tokens 1")).answer == "w0 "
        refused = await other.ask("@history")
    assert refused.code == 403 and "another subject" in refused.error
    assert gateway.call("GET", f"/api/threads/{name}").json()["metadata"]["cosmo_deerflow"]["made"] is False


@pytest.mark.slow
async def test_a_second_host_stands_by_then_waits_for_the_run_that_the_first_left(standin, start_host, nats_server):
    first = await start_host(standin, "--session", "team")
    second = await start_host(standin, "--session", "team")
    async with calling(nats_server.url) as caller:
        await caller.ask("/detach @sleep 4")
        assert "serving" not in second.log
        first.kill()
        await until(lambda: "serving" in second.log)
        assert "@sleep 4" in (await caller.ask("@history")).answer
    assert [run.status for run in standin.runs] == ["success"] * 2


async def test_of_hosts_that_start_together_one_serves(standin, start_host, nats_server):
    hosts = await asyncio.gather(*(start_host(standin, "--session", "team") for _ in range(3)))
    await until(lambda: sum("standing by" in host.log for host in hosts) == 2)
    async with calling(nats_server.url) as caller:
        answers = await asyncio.gather(*(caller.ask("@tokens 2 0.01") for _ in range(10)))
    assert [heard.answer for heard in answers] == [words(2)] * 10
    assert sorted(host.log.count("outcome=") for host in hosts) == [0, 0, 10]


async def test_a_jobs_public_id_gives_no_handle(gateway, embed_host, name, tmp_path):
    host = await embed_host(gateway, session=name)
    async with host.caller() as caller:
        for command in "/detach", f"/detach /key {uuid.uuid4()}":
            started = await caller.ask(f"{command} @tokens 600 0.1")
            made_up = f"h1_{'0' * 24}_{started.details('run')[0]['job_id']}"
            tries = f"/stop {made_up}", f"/result {made_up}", f"/file {made_up} 0"
            assert [(await caller.ask(text)).code for text in tries] == [404] * 3
            assert (await caller.ask(f"/stop {started.handle}")).answer == "The run is stopped."
        keyed = await caller.ask(f"/key {uuid.uuid4()} @tokens 2")
    await host.stop()
    async with (await embed_host(gateway, session=name, job_store=f"sqlite:///{tmp_path}/empty.db")).caller() as caller:
        again = await caller.ask(f"/result {keyed.handle}")
        assert (again.answer, again.handle) == (words(2), keyed.handle)
