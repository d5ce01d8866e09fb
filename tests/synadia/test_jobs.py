"""Keys, budgets, schemas and limits, for a caller who sends only text; and our own envelope."""

import asyncio
import gc
import json
import tracemalloc
from uuid import uuid4

import nats
import pytest
from synadia_ai.agents import Envelope

from cosmo_deerflow.errors import RunCancelled
from cosmo_deerflow.model.events import Queued
from cosmo_deerflow.model.files import Attachment
from cosmo_deerflow.model.requests import Reply, RunRequest
from cosmo_deerflow.synadia.commands import write_envelope
from cosmo_deerflow.synadia.remote import RemoteAgent
from cosmo_deerflow.synapse.driver import read_ending
from tests.harness.callers import attached, calling, until, unwrapped, words
from tests.harness.processes import NatsServer


def play(*steps):
    return "@play " + json.dumps(steps)


async def call(agent, request):
    async with agent.prompt(write_envelope(request)) as stream:
        return read_ending(request, await stream.follow())


@pytest.mark.parametrize("fields", [{}, {"raw": True}, {"cosmo_input": True}, {"cosmo_input": True, "raw": True}])
async def test_a_piece_is_raw_only_for_a_client_that_asks_for_it_with_the_neurons_input(standin, embed_host, fields):
    host = await embed_host(standin)
    async with host.caller() as caller, await nats.connect(host.nats_url) as nc:
        handle = (await caller.ask("@artifact 1")).details("run")[0]["handle"]
        input = {"action": "file", "handle": handle, "filename": "report.md"}
        envelope = {"prompt": "piece"} | fields | ({"cosmo_input": input} if "cosmo_input" in fields else input)
        replies = await nc.subscribe(inbox := nc.new_inbox())
        await nc.publish(f"agents.prompt.df.{host.owner}.default", json.dumps(envelope).encode(), inbox)
        messages = []
        while data := (await replies.next_msg(10)).data:
            messages.append(data)
    [piece] = [data for data in messages if not data.startswith(b'{"type":"status"')]
    is_raw = len(fields) == 2
    assert piece.startswith(b"\0report.md\0# Report" if is_raw else b'{"type":"response","data":{"text":"","attach')


async def test_a_key_starts_a_job_once_and_names_it_afterwards(caller):
    key = uuid4()
    first = await caller.ask(f"/key {key} @tokens 2")
    for text in f"/key {key} @tokens 2", f"/result {key}", f"/key {key} /result":
        again = await caller.ask(text)
        assert (again.answer, again.details("run")) == (words(2), first.details("run"))
    for job in key, first.details("run")[0]["job_id"]:
        assert (await caller.ask(f"/stop {job}")).code in ((None,) if job is key else (403, 404))
    conflict = await caller.ask(f"/key {key} something else")
    assert (conflict.code, conflict.details("error")[0]["code"]) == (409, "KEY_CONFLICT")
    assert [(await caller.ask(text)).code for text in ("/key mine hi", "/list")] == [400, 403]


async def test_a_budget_ends_a_job_with_its_handle_and_cost_in_a_status(caller):
    heard = await caller.ask("/budget 150 @loop 20")
    [error] = heard.details("error")
    assert (heard.code, error["code"], error["handle"]) == (500, "BUDGET_EXCEEDED", heard.handle)
    assert error["usage"]["total_tokens"] > 150 and heard.statuses[-1].startswith("error:")


async def test_with_a_schema_the_response_is_the_json_alone(caller):
    schema = json.dumps({"type": "object", "required": ["name"]})
    heard = await caller.ask(f"/schema {schema} " + play({"text": 'Here:\n```json\n{"name": "Acme"}\n```'}))
    assert json.loads(heard.answer) == {"name": "Acme"}
    assert json.loads((await caller.ask(f"/result {heard.handle}")).answer) == {"name": "Acme"}


async def test_a_cut_answer_comes_with_its_files_before_the_error(caller):
    path = "/mnt/user-data/outputs/a.md"
    write = {"calls": [["write_file", {"description": "x", "path": path, "content": "so far"}]]}
    present = {"calls": [["present_files", {"filepaths": [path]}]]}
    heard = await caller.ask(play(write, present, {"text": "The causes", "finish": "length"}), stream=False)
    assert (heard.details("error")[0]["code"], heard.text, heard.files) == (
        "INCOMPLETE",
        "The causes",
        {"a.md": b"so far"},
    )
    assert (await caller.ask(f"/file {heard.handle} 4")).answer == "causes"


async def test_the_summary_has_the_sources_and_says_where_the_answer_is(caller):
    look = {"text": "Let me look.", "calls": [["ls", {"description": "x", "path": "/mnt/user-data/workspace"}]]}
    answer = "It is so [citation:Docs](https://example.com/a)."
    heard = await caller.ask(play(look, {"text": answer}))
    [summary] = heard.details("summary")
    assert summary["sources"] == [{"title": "Docs", "url": "https://example.com/a", "seen": False}]
    assert heard.answer != "".join(heard.answer[start:end] for start, end in summary["answer"]) == answer


async def test_skills_are_listed(caller):
    assert "deep-research" in (await caller.ask("/skills")).answer


async def test_a_question_ends_our_own_request_and_a_later_one_answers_it_with_a_file(served, caller):
    agent = await RemoteAgent.find(caller.nc, f"df.{served.name}", 30)
    asked = await call(agent, RunRequest("@options"))
    assert (asked.text, asked.question.options) == ("One question. ", ("PostgreSQL", "SQLite"))
    reply = Reply("@read n.txt", handle=asked.ids.handle, run_id=asked.ids.run_id)
    answer = await call(agent, RunRequest(reply=reply, attachments=(Attachment("n.txt", b"noted"),)))
    assert (answer.text, answer.ids.job_id) == ("FILE: noted", asked.ids.job_id)
    assert unwrapped((await call(agent, RunRequest("/help me"))).text) != (await caller.ask("/help")).answer


async def test_unanswered_questions_leave_room_for_everything_else(standin, embed_host):
    async with (await embed_host(standin, max_runs=4, max_queue=4)).caller() as caller:
        waiting = []
        for _ in range(20):
            waiting.extend(caller.begin("@ask") for _ in range(4))
            await until(lambda: all(heard.questions for heard, _ in waiting))
        assert (await caller.ask("@tokens 1")).answer == "w0 "
        assert (await caller.ask(f"/stop {waiting[0][0].handle}")).answer == "The run is stopped."
        assert (await caller.ask(f"/result {waiting[1][0].handle}", replies=["@tokens 1"])).answer.endswith("w0 ")
        for _, listening in waiting:
            listening.cancel()


@pytest.mark.parametrize("way", ["leaves", "withdraws"])
async def test_a_queued_prompt_never_runs_once_its_caller_gives_up(standin, embed_host, way):
    host = await embed_host(standin, max_runs=1)
    async with host.caller() as caller:
        blocker = await caller.ask("/detach @sleep 60")
        agent = await RemoteAgent.find(caller.nc, f"df.{host.owner}", 30)
        async with agent.prompt(write_envelope(RunRequest("never"))) as stream:
            assert await stream.next() == Queued()
            if way == "withdraws":
                await stream.withdraw()
                with pytest.raises(RunCancelled):
                    await stream.follow()
        await caller.ask(f"/stop {blocker.handle}")
        assert (await caller.ask("@tokens 1")).answer == "w0 "
    assert [run.prompt for run in standin.runs] == ["@sleep 60", "@tokens 1"]


@pytest.mark.parametrize("as_file", [False, True])
async def test_a_queued_prompt_is_held_once(standin, embed_host, as_file):
    size, count = 700_000, 10
    big = {"prompt": "hi", "attachments": [one.model_dump() for one in attached(("a", b"x" * size))]}
    payload = json.dumps(big if as_file else {"prompt": "/mode pro " + "x" * size}).encode()
    async with (await embed_host(standin, max_runs=1)).caller() as caller:
        await caller.ask("/detach @sleep 60")
        inbox = await caller.nc.subscribe(caller.nc.new_inbox())
        tracemalloc.start()
        for _ in range(count):
            await caller.nc.publish(caller.agent.prompt_subject, payload, reply=inbox.subject)
            while b"queued" not in (await inbox.next_msg(30)).data:
                pass
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert size * count < held < size * count * 1.6


async def test_a_caller_with_its_own_inbox_prefix_needs_no_other(standin, embed_host):
    mine = '{publish: ["agents.prompt.>", "$SRV.>", "_INBOX.agents.>"], subscribe: ["_ADA.>"]}'
    users = f"{{user: ada, password: pw, permissions: {mine}}}, {{user: anyone, password: pw}}"
    with NatsServer(config=f"authorization {{users: [{users}]}}\nno_auth_user: anyone") as server:
        host = await embed_host(standin, nats_url=server.url)
        nc = await nats.connect(server.url, user="ada", password="pw", inbox_prefix="_ADA")
        agent = await RemoteAgent.find(nc, "df", 30)
        async with agent.prompt(Envelope(prompt="@ask")) as stream:
            await stream.follow()
            await stream.reply(Envelope(prompt="@tokens 1"))
            assert (await stream.follow()).value["response"] == "w0 " and nc.last_error is None
        await nc.close()
        await host.stop()


async def test_a_small_max_payload_loses_no_answer_and_no_handle(standin, embed_host):
    with NatsServer(config="max_payload: 1024") as server:
        host = await embed_host(standin, nats_url=server.url, query_timeout_s=0.1)
        async with calling(server.url) as caller:
            assert (await caller.ask("@tokens 500")).answer == words(500)
            heard = await caller.ask("@ask")
            assert f"/result {heard.handle}" in heard.error and heard.details("error")[0]["handle"] == heard.handle
        await host.stop()


async def test_a_signed_sender_on_an_open_host_has_jobs_of_its_own(standin, embed_host, signing_nats):
    host = await embed_host(standin, nats_url=signing_nats.url)
    async with signing_nats.users["alice"].calling(owner=host.owner) as alice:
        heard = await alice.ask("/key q3 @tokens 1")
        assert heard.details("run")[0]["job_id"] in (await alice.ask("/list 0 1")).answer
        assert (await alice.ask("/result q3")).answer == "w0 "
        async with signing_nats.users["bob"].calling(owner=host.owner) as bob:
            replies = await asyncio.gather(*map(bob.ask, ["/result q3", f"/result {heard.handle}", "/list"]))
    assert [replies[0].code, replies[1].code, replies[2].answer] == [404, 404, "No jobs."]
