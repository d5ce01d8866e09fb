"""`delete`."""

import asyncio
from pathlib import Path
from random import Random

import pytest

from tests.chaos.scripts import present
from tests.harness.callers import inline, until
from tests.jobs.conftest import contents, note, play
from tests.team.asking import new_word


def store_bytes(url):
    path = Path(url.removeprefix("sqlite:///"))
    return b"".join(file.read_bytes() for file in path.parent.glob(f"{path.name}*"))


async def test_delete_stops_and_erases_a_conversation_and_frees_its_key(gateway, replica, job_store):
    host, other, secret = await replica(gateway), await replica(gateway), new_word()
    kept = await host.ok(play(*present("kept.md", "kept"), {"text": "Kept."}))
    prompt = f"{secret} " + play(*present(f"{secret}.md", secret), {"text": secret})
    first = await host.ok(prompt, key=f"key {secret}", conversation=secret, attachments=[inline("a.txt", b"x")])
    waiting = asyncio.create_task(host(play(note(secret), {"sleep": 30}), conversation=secret))
    async with asyncio.timeout(30):
        while not (running := await other.jobs(state="running")):
            await asyncio.sleep(0.05)
    await other.until_calls(running[0], 1)
    await other.ok(f"more {secret}", action="steer", handle=running[0]["handle"])
    if is_file := job_store.startswith("sqlite"):
        assert secret.encode() in store_bytes(job_store)

    said = await other.ok(action="delete", key=f"key {secret}")
    assert "`runs` table" in said["response"] and "memory" in said["response"]
    assert (await waiting)["code"] in ("RUN_CANCELLED", "NOT_FOUND")
    assert not is_file or secret.encode() not in store_bytes(job_store)
    thread = f"/api/threads/{first['meta']['thread_id']}"
    for path in thread, f"{thread}/artifacts/mnt/user-data/outputs/{secret}.md":
        assert (await asyncio.to_thread(gateway.call, "GET", path)).status_code == 404
    for action in "result", "status", "transcript", "delete", "stop":
        assert (await host(action=action, handle=first["meta"]["handle"]))["code"] == "NOT_FOUND"
    assert [job["id"] for job in await host.jobs()] == [kept["meta"]["job_id"]]
    assert contents(await host.ok(action="result", handle=kept["meta"]["handle"])) == {"kept.md": "kept"}
    again = await host.ok("@history", key=f"key {secret}", conversation=secret)
    assert secret not in again["response"]


async def test_no_page_of_a_busy_store_keeps_the_text(standin, replica, tmp_path):
    """SQLite moves rows between pages as its trees grow."""
    host, random = await replica(standin, job_store=(url := f"sqlite:///{tmp_path}/busy.db")), Random(1)
    secrets = [f"secret{number:04}x" for number in range(150)]
    prompts = (" ".join([secret] * random.choice([1, 10, 60, 900])) for secret in secrets)
    for secret, prompt in zip(secrets, prompts, strict=True):
        await host.ok(prompt, key=secret)
    for secret in (erased := random.sample(secrets, 100)):
        await host.ok(action="delete", key=secret)
    stored = store_bytes(url)
    assert {secret for secret in secrets if secret.encode() in stored} == set(secrets) - set(erased)


async def test_a_delete_that_deerflow_misses_erases_nothing_and_can_be_sent_again(either, replica, monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.gateway.http.RETRY_DELAYS_S", (0.01,))
    host = await replica(either)
    handle = (await host.ok("@tokens 1"))["meta"]["handle"]
    await either.crash()
    assert (await host(action="delete", handle=handle))["code"] == "UNREACHABLE"
    await either.restart()
    assert (await host.ok("@tokens 1", conversation=handle))["response"] == "w0 "
    await host.ok(action="delete", handle=handle)
    assert (either.threads, await host.jobs()) == ({}, [])


async def test_a_queued_job_that_is_deleted_never_runs(standin, replica, shared_nats, scope):
    host = await replica(standin, max_runs=1, job_queue=scope, nats_url=shared_nats.url)
    first, queued = await host.detach("@sleep 0.5"), await host.detach("secret")
    await host.ok(action="delete", handle=queued["handle"])
    await host.ok(action="result", handle=first["handle"])
    await host.ok("last")
    assert (await until(lambda: standin.runs))[1].prompt == "last" and len(standin.threads) == 2


@pytest.mark.parametrize("input", [{}, {"handle": "h1_nothing"}, {"key": "unknown"}, {"conversation": "case"}])
async def test_a_delete_that_names_no_job_erases_nothing(standin, replica, input):
    host = await replica(standin)
    await host.ok("hi", conversation="case")
    assert (await host(action="delete", **input))["code"] in ("BAD_INPUT", "NOT_FOUND")
    assert len(standin.threads) == len(await host.jobs()) == 1


async def test_nobody_deletes_a_named_sessions_conversation(standin, replica):
    host = await replica(standin, session="desk")
    error = await host(action="delete", handle=(await host.ok("hi"))["meta"]["handle"])
    assert (error["code"], len(standin.threads)) == ("FORBIDDEN", 1)
