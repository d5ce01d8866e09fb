import pytest

from tests.harness.callers import words
from tests.jobs.conftest import note, play, runs_in

CALL_TOKENS = 125  # at most, for one scripted model call
SPENDER = play(*(note(number, sleep=0.3) for number in range(12)), {"text": "Done."})


@pytest.mark.parametrize("action", ["run", "detach"])
async def test_a_job_past_its_budget_is_cancelled(gateway, replica, action):
    host = await replica(gateway)
    reply = await host(SPENDER, token_budget=200, action=action)
    handle = reply.get("handle") or reply["meta"]["handle"]
    error = await (await replica(gateway))(action="result", handle=handle)
    assert error["code"] == "BUDGET_EXCEEDED" == reply.get("code", "BUDGET_EXCEEDED")
    assert 200 < error["usage"]["total_tokens"] <= 200 + 3 * CALL_TOKENS
    stop = (await host.ok(action="stop", handle=handle))["meta"]
    assert stop["usage"] == error["usage"]
    assert [run["status"] for run in await runs_in(gateway, stop["thread_id"])] == ["interrupted"]


async def test_a_budget_covers_the_whole_job_and_each_result_has_its_total(gateway, replica):
    host = await replica(gateway)
    first = await host("@ask", token_budget=520)
    second = await (await replica(gateway)).answer(first, "@ask")
    totals = [asked["context"]["total_usage"]["total_tokens"] for asked in (first, second)]
    assert totals[1] >= totals[0] + 100 and second["context"]["usage"]["input_tokens"] == 200
    error = await host.answer(second, SPENDER)
    assert (error["code"], 520 < error["usage"]["total_tokens"] <= 520 + 3 * CALL_TOKENS) == ("BUDGET_EXCEEDED", True)


async def test_an_answer_that_is_paid_for_is_given(gateway, replica):
    assert (await (await replica(gateway)).ok("@tokens 3", token_budget=10))["response"] == words(3)


async def test_a_subagent_is_stopped_while_it_spends(either, replica):
    host = await replica(either, token_budget=300)
    error = await host(f"@sub {SPENDER[1:]}", mode="ultra")
    assert error["code"] == "BUDGET_EXCEEDED"
    assert either.runs[0].status == "interrupted"


async def test_usage_is_sent_as_a_run_goes(gateway, embed_host):
    async with (await embed_host(gateway)).caller() as caller:
        heard = await caller.ask("@loop 2")
        totals = [usage["total_tokens"] for usage in heard.details("usage")]
        assert len(totals) >= 3 and totals == sorted(totals)
        assert totals[-1] <= heard.details("summary")[0]["total_usage"]["total_tokens"]
        over = await caller.ask(f"/budget 150 {SPENDER}")
        assert (over.code, over.details("error")[0]["code"].upper()) == (500, "BUDGET_EXCEEDED")
