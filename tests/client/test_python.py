"""Steering from `Client`, and Python as scripts, threads and web apps use it."""

import asyncio
import copy
import json
import os
import pickle
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import httpx
import pytest
from fastapi import FastAPI
from pydantic import BaseModel

from cosmo_deerflow import BridgeError, Client, InputRequired, SyncClient, events
from cosmo_deerflow.client import Job, SyncJob
from cosmo_deerflow.testing import ToolCall
from tests.chaos.scripts import present
from tests.client.conftest import asks, on_gateways, play
from tests.harness.callers import until, words
from tests.jobs.conftest import ENDLESS, STALLED, note
from tests.team.asking import eventually

REPORT = play(*present("a.md", "A"), {"text": '{"name": "Acme"}'})


class Company(BaseModel):
    name: str


async def after_a_call(job):
    async def has_one():
        return [call for call in (await job.status()).tool_calls if call.is_error is not None]

    await eventually(has_one)
    return job


@on_gateways
async def test_a_job_is_steered_finished_exported_and_deleted(gateway, serve, tmp_path):
    client, heard = await serve(gateway), []
    first = await client.run(play(*present("a.md", "A"), {"text": "First."}))
    prompt = play(note(1, text="Looking."), STALLED)
    job = await after_a_call(await client.start(prompt, conversation=first.handle, key="k", on_event=heard.append))
    waiting = asyncio.create_task(job.result())
    await until(lambda: any(isinstance(event, events.ToolResult) for event in heard))
    await client.job(key="k").steer("only Europe")
    assert ((await waiting).text, (await waiting).stop_reason) == ("The report.", None)
    assert "".join(event.delta for event in heard if isinstance(event, events.Text)) == "Looking.\n\nThe report."
    with pytest.raises(BridgeError, match="has ended") as refusal:
        await job.steer("late")
    assert refusal.value.code == "NOT_RUNNING"

    await (long := await after_a_call(await client.start(ENDLESS))).finish()
    assert (await long.result()).stop_reason == "asked"
    assert (await client.run(ENDLESS, token_budget=700, wrap_up=True)).stop_reason == "budget"

    markdown, file = await job.export(tmp_path)
    assert (markdown.name, file.read_text()) == ("conversation.md", "A")
    assert markdown.read_text() == await job.transcript() and "only Europe" in markdown.read_text()
    assert "erased" in await job.delete()
    for gone in job, client.job(first.handle), client.job(key="k"):
        with pytest.raises(BridgeError, match="No such"):
            await gone.result()


async def test_a_workflow_filters_its_list(standin, embed_host, connect):
    client = await connect(await embed_host(standin, namespace="filters"), "dendrite")
    results = [await client.run(prompt) for prompt in ("Acme", "Globex")]
    found = await client.jobs(search="acme", state="completed", since=timedelta(minutes=5))
    assert [job.handle for job in found] == [results[0].handle]


async def test_a_long_transcript_and_a_status_with_many_calls_both_arrive(standin, serve):
    client = await serve(standin)
    standin.tools = {f"tool{number}": lambda args: "" for number in range(1500)}
    calls = [[name, {"about": "é" * 450, "more": "é" * 450}] for name in standin.tools]
    standin.script = lambda turn: "市" * 900_000 if turn.results else [ToolCall(*call) for call in calls]
    job = await client.start("go")
    await job.result()
    status = await job.status()
    assert len(status.tool_calls) + status.omitted_calls == 1500 and status.tool_calls[-1].name == "tool1499"
    assert (await job.transcript()).count("市") == 900_000


async def test_a_result_with_a_file_is_pickled_copied_and_returned_from_fastapi(standin, serve):
    result, app = await (await serve(standin)).run(REPORT, output=Company), FastAPI()
    for again in pickle.loads(pickle.dumps(result)), copy.deepcopy(result):
        assert (again, await again.files["a.md"].read()) == (result, b"A")
    app.get("/")(lambda: result)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as http:
        served = (await http.get("/")).json()
    assert served == json.loads(result.to_json())
    assert (served["data"], served["files"]) == ({"name": "Acme"}, {"a.md": {"name": "a.md", "size": 1}})


async def test_a_pickled_file_that_was_never_fetched_says_so(standin, serve):
    result = await (await serve(standin)).run("@artifact 9000")
    with pytest.raises(BridgeError, match="Get the result again"):
        await pickle.loads(pickle.dumps(result)).files["report.md"].read()


async def test_a_client_works_in_a_later_event_loop_and_says_why_not_in_one_beside_its_own(standin, serve, wire):
    shared = await serve(standin)
    with pytest.raises(BridgeError, match="another event loop"):
        await asyncio.to_thread(asyncio.run, shared.run("hi"))
    assert (await shared.run("@tokens 1")).text == words(1)
    client = Client.connect(nats_url=serve.host.nats_url, owner=serve.host.owner)

    async def last():
        async with client:
            return await client.run("@tokens 1")

    for call in client.run("@tokens 1"), client.run("@tokens 1"), last():
        assert (await asyncio.to_thread(asyncio.run, call)).text == words(1)


@pytest.fixture
def plain(served):
    with SyncClient.connect(nats_url=served.nats_url, owner=served.name) as client:
        yield client


@on_gateways
def test_a_sync_client_serves_many_threads_and_waits_for_a_person_on_none_of_them(plain):
    with ThreadPoolExecutor(8) as pool:
        others = []

        def person(question):
            others.extend(pool.map(lambda count: plain.run(f"@tokens {count}").text, range(1, 9)))
            return "Oslo"

        assert plain.run(play(asks("Where?"), {"text": "Done."}), on_question=person).text == "Done."
    assert others == [words(count) for count in range(1, 9)]


@on_gateways
async def test_a_sync_client_does_all_that_a_client_does_even_inside_a_notebooks_loop(plain, tmp_path):
    result = plain.run(REPORT, output=Company)
    assert (result.data, result.files["a.md"].save(tmp_path).read_text()) == (Company(name="Acme"), "A")
    assert pickle.loads(pickle.dumps(result)).files["a.md"].read() == b"A"
    assert json.loads(result.to_json())["files"] == {"a.md": {"name": "a.md", "size": 1}}
    with pytest.raises(InputRequired) as asking:
        plain.run(play(asks("Where?"), {"text": "Done."}))
    assert asking.value.job.status().question.question == "Where?" and asking.value.answer("Oslo").text == "Done."
    job = plain.start(play(note(1, sleep=0.3), STALLED))
    for event in job.events():
        if isinstance(event, events.ToolResult):
            job.steer("only Europe")
    assert [ended.result().text for ended in plain.as_completed([job])] == ["The report."]
    assert "only Europe" in job.transcript() and "erased" in job.delete()
    with pytest.raises(BridgeError, match="No such"):
        plain.job(job.handle).status()


def test_a_sync_client_has_every_method_of_a_client():
    def public(kind):
        return {name for name in vars(kind) if not name.startswith("_")}

    assert public(Client) - public(SyncClient) == {"on", "aclose", "prepare", "request"}
    assert public(Job) - public(SyncJob) == {"submit", "wait"}


SCRIPT = """
import os, signal, sys
from cosmo_deerflow import SyncClient

signal.signal(signal.SIGINT, signal.default_int_handler)  # a suite that a shell runs in the background ignores it
client = SyncClient.connect(nats_url=sys.argv[1], owner=sys.argv[2])
client.run("before")
if not (child := os.fork()):
    print(client.run("@tokens 2").text, flush=True)
    os._exit(0)
os.waitpid(child, 0)
client.run("@tokens 600 0.1")
"""


async def test_a_script_forks_and_its_ctrl_c_stops_the_run(standin, embed_host):
    host, pipe = await embed_host(standin), asyncio.subprocess.PIPE
    command = sys.executable, "-c", SCRIPT, host.nats_url, host.owner
    script = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)
    await until(lambda: standin.model_calls("@tokens 600"))
    await asyncio.sleep(0.3)
    os.kill(script.pid, signal.SIGINT)
    out, err = await asyncio.wait_for(script.communicate(), 30)
    assert (out.decode(), err.decode().splitlines()[-1]) == (words(2) + "\n", "KeyboardInterrupt")
    assert [run.status for run in standin.runs] == ["success", "success", "interrupted"]
