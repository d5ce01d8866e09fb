"""A host with an empty store, or an old copy of one, gives what DeerFlow has and pays for nothing twice."""

import asyncio

import pytest

from cosmo_deerflow.testing import StandInGateway
from tests.chaos.scripts import present
from tests.harness.callers import until, unwrapped, words
from tests.harness.gateways import LOGIN, TOKEN, GatewayAt
from tests.harness.proxy import START, Fault, Proxy
from tests.jobs.conftest import contents, copy_of, note, play, question, runs_in

pytestmark = pytest.mark.usefixtures("short_leases")
SCHEMA = {"type": "object", "required": ["n"]}


async def test_keys_handles_and_conversations_open_with_an_empty_store(gateway, replica, new_store):
    old = await replica(gateway)
    requests = [
        {"prompt": "@tokens 2", "key": "own"},
        {"prompt": play(*present("a.md", "A"), {"text": "Done."}), "key": "first", "conversation": "case"},
        {"prompt": play({"text": '{"n": 1}'}), "key": "second", "conversation": "case", "output_schema": SCHEMA},
        {"prompt": "@fail 401", "key": "fails"},
    ]
    replies = [await old(**request) for request in requests]
    unkeyed = await old.ok(play({"text": '{"n": 2}'}), output_schema=SCHEMA)
    await old.neuron.aclose()
    by_key, by_result = [await replica(gateway, job_store=new_store()) for _ in range(2)]
    assert [await by_key(**request) for request in requests[::-1]] == replies[::-1]
    assert [await by_result(action="result", key=request["key"]) for request in requests] == replies
    assert await by_key.ok(action="result", handle=unkeyed["meta"]["handle"]) == unkeyed
    assert (await (await replica(gateway, job_store=new_store()))("other", key="own"))["code"] == "KEY_CONFLICT"
    assert len(await runs_in(gateway, replies[1]["meta"]["thread_id"])) == 2
    assert "a.md" in (await by_key.ok("@history", conversation="case"))["response"]


@pytest.mark.parametrize("key", [None, "k"])
async def test_an_open_question_is_answered_under_its_terms_with_an_empty_store(gateway, replica, new_store, key):
    asked = await (await replica(gateway))("@options", key=key, token_budget=300)
    new = await replica(gateway, job_store=new_store())
    spender = play(*(note(number, sleep=0.3) for number in range(6)), {"text": "Done."})
    assert (await new.answer(asked, spender))["code"] == "BUDGET_EXCEEDED"


async def test_a_running_job_is_found_and_held_to_its_deadline_with_no_callers_help(gateway, replica, new_store):
    old = await replica(gateway, run_timeout_s=2)
    started = await old.detach("@sleep 60")
    await old.neuron.aclose()
    await (await replica(gateway, job_store=new_store())).until_state(started["job_id"], "expired")
    assert [run["status"] for run in await runs_in(gateway, started["thread_id"])] == ["interrupted"]


async def test_a_file_that_was_written_over_before_the_import_is_an_error_and_never_other_bytes(
    gateway, replica, new_store
):
    old = await replica(gateway)
    both = [*present("memo.md", "BUY"), *present("kept.md", "KEPT"), {"text": "Done."}]
    handle = (await old.ok(play(*both), conversation="case"))["meta"]["handle"]
    await old.ok(play(*present("memo.md", "SELL"), {"text": "Done."}), conversation="case")
    new = await replica(gateway, job_store=new_store())
    await new.ok(play(*present("kept.md", "LATER"), {"text": "Done."}), conversation="case")
    first = await new.ok(action="result", handle=handle)
    assert (contents(first), first["meta"]["missing_files"]) == ({"kept.md": "KEPT"}, ["memo.md"])
    assert "was changed" in (await new(action="file", handle=handle, filename="memo.md"))["message"]


async def test_an_answer_that_a_later_run_summarized_away_is_imported(either, replica, new_store):
    old = await replica(either)
    first = await old.ok("@tokens 3", key="k", conversation="case")
    await old.ok("later", conversation="case")
    either.summarize(first["meta"]["thread_id"])
    assert (await (await replica(either, job_store=new_store())).ok(action="result", key="k"))["response"] == words(3)


async def test_an_imported_interruption_is_cancelled(standin, replica, new_store):
    old = await replica(standin)
    await old.detach("@sleep 60", key="k")
    await old.ok(action="stop", key="k")
    new = await replica(standin, job_store=new_store())
    assert ((await new("@sleep 60", key="k"))["code"], len(standin.runs)) == ("RUN_CANCELLED", 1)
    assert [job["state"] for job in await new.jobs()] == ["cancelled"]


async def test_a_start_request_of_a_host_with_another_store_is_awaited(standin, replica, new_store):
    async with Proxy(standin.url) as proxy:
        proxy.on(START, Fault(hold_s=1))
        first = asyncio.create_task((await replica(standin, deerflow_url=proxy.url)).ok("@tokens 2", key="k"))
        await until(lambda: proxy.faults)
        second = await (await replica(standin, job_store=new_store())).ok("@tokens 2", key="k")
        assert (await first == second, len(standin.runs)) == (True, 1)


async def test_a_key_that_was_freed_and_used_for_another_request_is_that_requests(standin, replica, new_store):
    old = await replica(standin)
    assert (await old("hi", key="k", model="none-such"))["code"] == "BAD_INPUT"
    answer = await old.ok("@tokens 2", key="k", conversation="case")
    new = await replica(standin, job_store=new_store())
    assert (await new.ok("@tokens 2", key="k", conversation="case") == answer, len(standin.runs)) == (True, 1)


async def test_runs_of_a_deleted_thread_are_not_those_of_the_next_with_its_id(gateway, replica, new_store):
    first = await (await replica(gateway)).ok("first", key="k")
    await asyncio.to_thread(gateway.call, "DELETE", f"/api/threads/{first['meta']['thread_id']}")
    await (await replica(gateway, job_store=new_store())).ok("second", key="k")
    new = await replica(gateway, job_store=new_store())
    assert unwrapped((await new.ok(action="result", key="k"))["response"]) == "echo: second"
    assert len(await new.jobs()) == 1


async def test_a_key_whose_runs_deerflow_no_longer_lists_pays_nothing(standin, replica, new_store, monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.testing.run_routes.MAX_LISTED", 2)
    monkeypatch.setattr("cosmo_deerflow.jobs.importer.MAX_LISTED", 2)
    old = await replica(standin)
    await old.ok("@tokens 1", key="k", conversation="case")
    unkeyed, *_ = [await old.ok(f"@tokens {count}", conversation="case") for count in (2, 3, 4)]
    new = await replica(standin, job_store=new_store())
    assert "no longer lists" in (await new("@tokens 1", key="k", conversation="case"))["message"]
    assert (await new.ok(action="result", handle=unkeyed["meta"]["handle"]))["response"] == words(2)
    assert ((await new.ok("@tokens 5", conversation="case"))["response"], len(standin.runs)) == (words(5), 5)


@pytest.mark.parametrize("copied", ["before", "queued", "running", "asking", "failed"])
async def test_an_old_copy_of_the_store_gives_the_answer(
    standin, replica, shared_nats, scope, job_store, request, copied
):
    old, copies = await replica(standin, job_queue=scope, nats_url=shared_nats.url, max_runs=1), {}
    prompt = play(question("Which?", sleep=0.3))

    async def copy(moment):
        if moment == copied:
            copies[moment] = await asyncio.to_thread(copy_of, request, job_store)

    await copy("before")
    blocking = await old.detach("@sleep 60")
    job = await old.detach(prompt, key="k", conversation="case")
    await copy("queued")
    await old.ok(action="stop", handle=blocking["handle"])
    await until(lambda: len(standin.runs) == 2)
    await copy("running")
    asked = await old(action="result", key="k")
    await copy("asking")
    standin.outage("@tokens 2")
    assert (await old.answer(asked, "@tokens 2"))["code"] == "MODEL_FAILED"
    await copy("failed")
    standin.outage("@tokens 2", 0)
    answer, later = (
        await old.ok(prompt, key="k", conversation="case"),
        await old.ok("@tokens 3", key="next", conversation="case"),
    )
    await old.neuron.aclose()
    runs, new = len(standin.runs), await replica(standin, job_store=copies[copied])
    assert await new.ok("@tokens 3", key="next", conversation="case") == later
    assert await new.ok(prompt, key="k", conversation="case") == answer
    assert (answer["response"], answer["meta"]["job_id"], len(standin.runs)) == (words(2), job["job_id"], runs)


async def test_import_takes_all_the_rest_and_can_be_run_again(replica, new_store):
    async with StandInGateway(login=LOGIN, internal_token=TOKEN) as standin:
        gateway = GatewayAt(standin.url, LOGIN)
        await (await replica(gateway)).ok("under the login", key="a")
        old = await replica(gateway, deerflow_token=TOKEN)
        await old.ok("under the token", key="b", conversation="case")
        await old("@ask", conversation="case")
        new = await replica(gateway, deerflow_token=TOKEN, job_store=new_store())
        for found in 2, 1:
            assert [error async for error in new.neuron.service.importer.take_all()] == [None] * found
            lists = [
                [(job["id"], job["state"], job["key"], job["tokens"]) for job in await host.jobs()]
                for host in (old, new)
            ]
            assert lists[0] == lists[1] and len(lists[0]) == 3
