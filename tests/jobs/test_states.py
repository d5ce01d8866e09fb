"""A job's state stays true when its conversation moves on, or fails to."""

import asyncio

import pytest

from cosmo_deerflow.errors import AlreadyAnswered
from cosmo_deerflow.gateway.launch import Launch
from cosmo_deerflow.model.requests import JobRef, QuestionLink, Reply, RequestContext, ResultRequest, RunRequest
from tests.harness.callers import until, unwrapped
from tests.jobs.conftest import note, play
from tests.standin.raw import run_body

SPENDER = play(*(note(number, sleep=0.05) for number in range(6)), {"text": "Done."})


@pytest.mark.parametrize("session", [None, "shared"])
async def test_a_prompt_that_starts_no_run_leaves_the_open_question_with_its_job(standin, replica, session):
    host = await replica(standin, session=session, query_timeout_s=0.01)
    where = {} if session else {"conversation": "case"}
    asked = await host("@ask", token_budget=300, **where)
    assert (await host("blue", key="k", model="none-such", **where))["code"] == "BAD_INPUT"
    assert [job["state"] for job in await host.jobs()] == ["input_required"]
    assert (await host.answer(asked, SPENDER))["code"] == "BUDGET_EXCEEDED"
    assert [(job["id"], job["state"]) for job in await host.jobs()] == [(asked["context"]["job_id"], "failed")]


async def test_a_prompt_that_starts_no_run_does_not_reopen_a_stopped_question(standin, replica):
    host = await replica(standin)
    asked = await host("@risk", conversation="case")
    await host.ok(action="stop", handle=asked["context"]["job_id"])
    assert (await host("hi", conversation="case", model="none-such"))["code"] == "BAD_INPUT"
    assert (await host.answer(asked, "yes"))["code"] == "ALREADY_ANSWERED"


async def test_a_questions_handle_stops_the_keyed_job_that_answered_it(standin, replica):
    host = await replica(standin)
    asked = (await host("@ask", conversation="case"))["context"]
    await host.detach("@sleep 30", key="answer", conversation="case")
    assert (await host.ok(action="stop", handle=asked["handle"]))["meta"]["stopped"] is True
    assert [run.status for run in standin.runs] == ["success", "interrupted"]


async def test_a_questions_handle_leads_to_its_answer_after_more_runs_than_deerflow_lists(
    standin, replica, monkeypatch
):
    host = await replica(standin)
    asked = (await host("@ask", conversation="case"))["context"]
    await host.ok("blue", key="answer", conversation="case")
    await host.ok("later", conversation="case")
    gateway = host.neuron.service.runtime.gateway
    listing = gateway.runs

    async def latest_only(thread_id):
        return (await listing(thread_id))[:1]

    monkeypatch.setattr(gateway, "runs", latest_only)
    assert unwrapped((await host.ok(action="result", handle=asked["handle"]))["response"]) == "echo: blue"


async def test_a_new_session_thread_expires_the_open_question(standin, replica):
    host = await replica(standin, session="shared", query_timeout_s=0.01)
    await host("@ask")
    await host.ok(action="new")
    assert [job["state"] for job in await host.jobs()] == ["expired"]


async def test_a_job_is_stopped_while_its_run_is_starting(standin, replica, monkeypatch):
    host, other = await replica(standin), await replica(standin)
    start, is_starting = Launch.start, asyncio.Event()

    async def slowly(self, *args):
        is_starting.set()
        await asyncio.sleep(0.3)
        return await start(self, *args)

    monkeypatch.setattr(Launch, "start", slowly)
    reply = asyncio.create_task(host("@sleep 2"))
    await is_starting.wait()
    [job] = await other.jobs()
    assert (await other.ok(action="stop", handle=job["id"]))["meta"]["stopped"] is True
    assert (await reply).get("code") == "RUN_CANCELLED"


@pytest.mark.parametrize("by", ["result", "answer", "prompt"])
async def test_a_question_that_is_answered_in_deerflows_ui_leads_to_that_answer(gateway, replica, by):
    host = await replica(gateway)
    asked = await host("@ask", conversation="case")
    body = run_body("@tokens 2")
    await asyncio.to_thread(
        gateway.call, "POST", f"/api/threads/{asked['context']['thread_id']}/runs/stream", json=body
    )
    if by == "answer":
        assert (await host.answer(asked, "late"))["code"] == "ALREADY_ANSWERED"
    elif by == "prompt":
        assert unwrapped((await host.ok("2", conversation="case"))["response"]) == "echo: 2"
    assert (await host.ok(action="result", handle=asked["context"]["handle"]))["response"] == "w0 w1 "
    assert {job["state"] for job in await host.jobs()} == {"completed"}


async def test_a_keyed_prompt_that_waits_for_a_slot_is_stopped_by_its_key(standin, replica):
    full, other = await replica(standin, max_runs=1), await replica(standin)
    await full.detach("@sleep 30")
    waiting = asyncio.create_task(full("never", key="k"))
    async with asyncio.timeout(10):
        while "code" in (stop := await other(action="stop", key="k")):
            await asyncio.sleep(0.02)
    assert (stop["meta"]["stopped"], (await waiting)["code"], len(standin.runs)) == (True, "RUN_CANCELLED", 1)


async def test_a_keyed_prompt_whose_caller_leaves_while_it_waits_leaves_its_key_free(standin, replica):
    host = await replica(standin, max_runs=1)
    blocking = await host.detach("@sleep 30")
    leaving = asyncio.create_task(host("first", key="k"))
    await until(lambda: host.neuron.service.runtime.limiter.waiting and len(standin.threads) == 2)
    staying = asyncio.create_task(host.ok("first", key="k"))
    await asyncio.sleep(0.1)
    leaving.cancel()
    await host.ok(action="stop", handle=blocking["handle"])
    assert (unwrapped((await staying)["response"]), len(standin.runs)) == ("echo: first", 2)


async def test_an_answer_may_hold_a_new_budget(standin, replica):
    host = await replica(standin)
    asked = await host("@ask", token_budget=300)
    reply = await host(clarification=asked["context"] | {"answer": SPENDER, "token_budget": 100_000})
    assert reply.get("response") == "Done."


@pytest.mark.parametrize(
    "input",
    [
        {"action": "result", "key": "k", "token_budget": 5},
        {"action": "result", "key": "k", "output_schema": {}},
        {"action": "result", "key": "k", "clarification": {"answer": "yes"}},
        {"action": "list", "key": "k"},
        {"prompt": "hi", "limit": 5},
        {"prompt": "hi", "filename": "f.txt"},
        {"clarification": {"answer": "yes", "key": "k"}},
    ],
)
async def test_a_field_that_the_action_would_drop_is_refused(standin, replica, input):
    assert (await (await replica(standin))(**input)).get("code") == "BAD_INPUT"
    assert not standin.threads


async def test_a_named_session_has_keys_budgets_detach_and_stop(standin, replica):
    host = await replica(standin, session="shared")
    asked, again = [await host("@risk", key="k", token_budget=300) for _ in range(2)]
    assert asked["context"]["handle"] == again["context"]["handle"]
    await host.answer(again, SPENDER, action="detach")
    assert (await host(action="result", key="k"))["code"] == "BUDGET_EXCEEDED"
    await host("@ask", key="next")
    assert (await host.ok(action="stop", key="next"))["meta"]["stopped"] is True
    await asyncio.wait_for(host.ok("hi"), 10)  # the stopped question keeps the turn no longer
    assert [job["state"] for job in await host.jobs()] == ["completed", "cancelled", "failed"]


async def test_a_late_answer_to_a_question_that_result_sent_is_already_answered(standin, replica):
    host = await replica(standin)
    handle = (await host("@ask"))["context"]["handle"]

    async def send(request, asks=None, answers=None):
        context = RequestContext(trace_id="t", link=QuestionLink(asks, answers, finalize=False))
        return await host.neuron.service.handle(request, context)

    await asyncio.gather(*(send(ResultRequest(JobRef(handle)), asks=signal) for signal in ("first", "second")))
    assert unwrapped((await send(RunRequest(reply=Reply("blue")), "next", "first")).text) == "echo: blue"
    with pytest.raises(AlreadyAnswered):
        await send(RunRequest(reply=Reply("red")), "next", "second")
