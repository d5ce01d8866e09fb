import asyncio
import uuid

import pytest
from cosmonapse import RetryStrategy

from tests.harness.callers import inline, output_of, until, unwrapped, words
from tests.jobs.conftest import runs_in


async def test_twenty_at_once_through_three_replicas_make_one_run(gateway, replica):
    hosts = [await replica(gateway) for _ in range(3)]
    actions = ["run", "detach"] * 10
    replies = await asyncio.gather(*(hosts[n % 3].ok("@tokens 5", key="q3", action=a) for n, a in enumerate(actions)))
    [handle] = {reply["meta"]["handle"] for reply in replies}
    assert [reply["response"] for reply in replies] == [words(5), handle] * 10
    assert len(await runs_in(gateway, replies[0]["meta"]["thread_id"])) == 1
    assert (await hosts[1].ok(action="result", key="q3"))["meta"]["handle"] == handle


async def test_a_key_sent_again_gets_its_question_and_does_not_answer_it(gateway, replica):
    host = await replica(gateway)
    first, again = [await host("@risk", key="k", conversation="case") for _ in range(2)]
    assert first["question"] == again["question"] == "Delete 200 files?"
    assert len(await runs_in(gateway, first["context"]["thread_id"])) == 1
    answered = await host.answer(again, "no")
    assert (await host.answer(first, "yes"))["code"] == "ALREADY_ANSWERED"
    later = await host.ok("@risk", key="k", conversation="case")
    assert unwrapped(later["response"]) == unwrapped(answered["response"]) == "echo: no"
    assert later["meta"]["handle"] == answered["meta"]["handle"] == first["context"]["handle"]


async def test_a_late_answer_to_a_keyed_job_does_not_answer_its_next_question(standin, replica):
    host = await replica(standin)
    first = await host("@ask", key="k")
    assert (await host.answer(first, "@risk"))["question"] == "Delete 200 files?"
    assert (await host.answer(first, "yes"))["code"] == "ALREADY_ANSWERED"
    assert len(standin.runs) == 2


@pytest.mark.parametrize(
    "change",
    [
        {"prompt": "other"},
        {"attachments": [inline("f.txt", b"other")]},
        {"conversation": "other"},
        {"mode": "pro"},
        {"model": "scripted"},
        {"assistant": "critic"},
        {"output_schema": {"type": "object"}},
    ],
    ids=lambda change: next(iter(change)),
)
async def test_a_key_with_another_request_is_a_conflict(standin, replica, change):
    host = await replica(standin, allowed_assistants=["critic"])
    request = {"prompt": "hi", "key": "k", "attachments": [inline("f.txt", b"one")]}
    first = await host.ok(**request)
    assert (await host(**request | change))["code"] == "KEY_CONFLICT"
    assert (await host.ok(**request, mode="flash", token_budget=500))["response"] == first["response"]
    assert len(standin.runs) == 1


async def test_a_failed_job_gives_its_error_again_with_the_ways_on(gateway, replica):
    first, again = [await (await replica(gateway))("@fail 401", key="k") for _ in range(2)]
    assert first["code"] == "MODEL_FAILED" and first == again
    assert f"/continue {first['conversation']}" in first["message"] and "new key" in first["message"]


async def test_a_key_whose_run_never_started_is_free_again(standin, replica):
    host = await replica(standin)
    assert (await host("hi", key="k", model="none-such"))["code"] == "BAD_INPUT"
    assert (await host(action="result", key="k"))["code"] == "NOT_FOUND"
    assert await host.jobs() == []
    assert (await host.ok("@tokens 2", key="k"))["response"] == words(2)


async def test_a_job_is_stopped_by_its_key_and_busy_names_it(gateway, replica):
    host = await replica(gateway)
    started = await host.detach("@sleep 30", key="k", conversation="case")
    busy = await host("hello", conversation="case")
    assert (busy["code"], busy["handle"]) == ("BUSY", started["handle"])
    assert (await (await replica(gateway)).ok(action="stop", key="k"))["meta"]["stopped"] is True
    assert (await host("@sleep 30", key="k", conversation="case"))["code"] == "RUN_CANCELLED"


async def test_keys_are_private_to_their_scope(standin, replica):
    await (await replica(standin)).ok("hi", key="k")
    other = await replica(standin, scope="other")
    assert (await other(action="result", key="k"))["code"] == "NOT_FOUND"
    await other.ok("something else", key="k")


async def test_an_answer_with_a_key_of_its_own_is_given_once(standin, replica):
    host = await replica(standin)
    asked = (await host("@options", key="first", conversation="case"))["context"]
    answers = [await host.ok("2", key="second", conversation="case") for _ in range(2)]
    collected = await host.ok(action="result", handle=asked["handle"])
    assert {unwrapped(reply["response"]) for reply in [*answers, collected]} == {"echo: SQLite"}
    assert len(standin.runs) == 2


@pytest.mark.parametrize(
    "bad",
    [
        {"key": ""},
        {"key": "a\nb"},
        {"key": 7},
        {"key": "k" * 1025},
        {"token_budget": 0},
        {"token_budget": True},
        {"token_budget": 1001},
        {"action": "list", "limit": 0},
        {"action": "list", "limit": 201},
        {"action": "list", "offset": -1},
    ],
)
async def test_a_bad_key_budget_or_page_starts_nothing(standin, replica, bad):
    refusal = await (await replica(standin, token_budget=1000))("hi", **bad)
    assert refusal["code"] == "BAD_INPUT" and "\n" not in refusal["message"]
    assert not standin.threads


async def test_a_text_only_caller_uses_a_uuid_as_its_key(gateway, embed_host):
    key = uuid.uuid4()
    async with (await embed_host(gateway)).caller() as caller:
        guessable = await caller.ask("/key q3 hello")
        assert (guessable.code, "UUID" in guessable.error) == (400, True)
        handle = (await caller.ask(f"/key {key} /detach @tokens 3")).answer
        for text in (f"/key {key} @tokens 3", f"/key {str(key).upper()} @tokens 3", f"/result {key}"):
            heard = await caller.ask(text)
            assert (heard.answer, heard.handle) == (words(3), handle)
        assert (await caller.ask(f"/key {key} other")).code == 409
        refused = await caller.ask("/list")
        assert (refused.code, "told apart" in refused.error) == (403, True)


async def test_a_retry_strategy_with_a_key_pays_once(standin, embed_host, scope):
    release = asyncio.Event()

    async def slow(turn):
        await release.wait()
        return "Done."

    standin.script, stops = slow, []
    host = await embed_host(standin, synadia=False, namespace=scope)
    async with host.orchestrator() as orchestrator:

        async def note(signal):
            stops.append(signal)

        await orchestrator.synapse.subscribe(f"cosmonapse.{scope}.STOP", note)
        retry = RetryStrategy(max_attempts=50, timeout_s=0.4)
        task = {"prompt": "Study", "key": "k"}
        reply = asyncio.create_task(orchestrator.dispatch_and_wait(neuron="deerflow", input=task, retry=retry))
        await until(lambda: len(stops) >= 2 and standin.runs)
        release.set()
        assert output_of(await reply)["response"] == "Done."
    assert [run.status for run in standin.runs] == ["success"]
