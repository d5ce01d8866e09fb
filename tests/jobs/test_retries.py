"""Sending a key again moves its job toward the answer."""

import asyncio

import pytest

from cosmo_deerflow.testing import Failure, ToolCall
from tests.harness.callers import words
from tests.harness.gateways import GatewayAt
from tests.jobs.conftest import note, play
from tests.standin.raw import run_body


async def test_a_key_that_met_an_outage_gets_its_answer_later(gateway, replica, scope):
    host, prompt = await replica(gateway), f"{scope} @tokens 3"
    await asyncio.to_thread(gateway.outage, scope, 503)
    failed = await host(prompt, key="week 1")
    assert (failed["code"], failed["recoverable"]) == ("MODEL_FAILED", True)
    await asyncio.to_thread(gateway.outage, scope, 0)
    assert (await host(action="result", key="week 1"))["code"] == "MODEL_FAILED"
    answer = await (await replica(gateway)).ok(prompt, key="week 1")
    assert (answer["response"], answer["meta"]["handle"]) == (words(3), failed["handle"])
    assert [job["state"] for job in await host.jobs()] == ["completed"]


async def test_a_retry_goes_on_from_the_tools_that_had_finished(either, replica):
    lookups, failures = [], [Failure(503)]

    def script(turn):
        if not turn.results:
            return ToolCall("look_up", {})
        return failures.pop() if failures else f"It is {turn.results[0].text}."

    either.script, either.tools = script, {"look_up": lambda _: lookups.append(1) or "42"}
    host = await replica(either)
    failed = await host("Study", key="k")
    assert "send its key again" in failed["message"]
    answer = await host.ok("Study", key="k")
    assert (answer["response"], lookups) == ("It is 42.", [1])
    assert answer["meta"]["total_usage"]["total_tokens"] == sum(run.totals["total_tokens"] for run in either.runs)


async def test_a_job_is_retried_five_times_at_most(standin, replica):
    host = await replica(standin)
    errors = [await host("@fail 503", key="k") for _ in range(8)]
    assert ({error["code"] for error in errors}, len(standin.runs)) == ({"MODEL_FAILED"}, 6)
    assert "send its key again" not in errors[-1]["message"] and "new key" in errors[-1]["message"]


async def test_those_who_were_waiting_get_the_error_and_of_those_who_come_later_one_retries(standin, replica):
    hosts, fails = [await replica(standin) for _ in range(3)], [True]

    async def script(turn):
        await asyncio.sleep(0.3)
        return Failure(503) if fails and fails.pop() else "Done."

    standin.script = script
    first, second = [await asyncio.gather(*(host("Study", key="k") for host in hosts * 3)) for _ in range(2)]
    assert ({reply.get("code") for reply in first}, {reply.get("response") for reply in second}) == (
        {"MODEL_FAILED"},
        {"Done."},
    )
    assert len(standin.runs) == 2


async def test_an_interruption_that_was_not_our_stop_is_a_failure_and_its_key_goes_on(gateway, replica):
    host, prompt = await replica(gateway), play(note(1), {"text": "Done.", "sleep": 2})
    started = await host.detach(prompt, key="k")
    await asyncio.sleep(1)
    path = f"/api/threads/{started['thread_id']}/runs/{started['run_id']}/cancel"
    await asyncio.to_thread(gateway.call, "POST", path)
    assert (await host(action="result", key="k"))["code"] == "RUN_CANCELLED"
    assert [job["state"] for job in await host.jobs()] == ["failed"]
    assert (await host.ok(prompt, key="k"))["response"] == "Done."


@pytest.mark.parametrize("action", ["run", "detach"])
async def test_a_job_past_its_budget_goes_on_only_with_a_larger_one(gateway, replica, action):
    host, prompt = await replica(gateway), play(*(note(number, sleep=0.3) for number in range(4)), {"text": "Done."})
    over = await host(prompt, key="k", token_budget=150)
    assert (over["code"], "larger token_budget" in over["message"]) == ("BUDGET_EXCEEDED", True)
    for budget in (None, 150, 160):
        assert await host(prompt, key="k", token_budget=budget) == over
    await host.ok(prompt, key="k", token_budget=5000, action=action)
    assert (await host.ok(action="result", key="k"))["response"] == "Done."


async def test_a_question_that_passed_the_budget_is_asked_with_a_larger_one(either, replica):
    host = await replica(either)
    assert (await host("@ask", key="k", token_budget=50))["code"] == "BUDGET_EXCEEDED"
    assert (await host("@ask", key="k", token_budget=5000)).get("question") == "Which city?"


@pytest.mark.parametrize("through", ["us", "the UI"])
async def test_a_job_is_not_retried_once_its_conversation_has_moved_on(standin, replica, through):
    host = await replica(standin)
    failed = await host("@fail 503", key="k", conversation="case")
    if through == "us":
        await host.ok("hi", conversation="case")
    else:
        path = f"/api/threads/{standin.runs[0].thread_id}/runs/stream"
        await asyncio.to_thread(GatewayAt(standin.url).call, "POST", path, json=run_body("hi"))
    again = await host("@fail 503", key="k", conversation="case")
    assert (again["code"], again["handle"], len(standin.runs)) == ("MODEL_FAILED", failed["handle"], 2)


@pytest.mark.parametrize("prompt", ["@fail 401", play({"text": "It began", "finish": "length"})])
async def test_any_other_ending_is_given_again(standin, replica, prompt):
    host = await replica(standin)
    assert (await host(prompt, key="k") == await host(prompt, key="k"), len(standin.runs)) == (True, 1)
