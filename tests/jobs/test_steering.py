"""Steers, `finish` and `wrap_up`."""

import asyncio
import json

import pytest

from tests.chaos.scripts import present
from tests.harness.callers import until
from tests.harness.proxy import START, Fault
from tests.jobs.conftest import ENDLESS, STALLED, contents, note, play, runs_in
from tests.team.asking import new_word


async def test_a_steered_job_goes_on_with_its_results_and_the_words_and_all_who_wait_get_one_answer(gateway, replica):
    host, other, words = await replica(gateway), await replica(gateway), new_word()
    waiting = asyncio.create_task(host.ok(play(*present("a.md", "A"), STALLED), token_budget=5000))
    [started] = await until_listed(other)
    await other.until_calls(started, 3)
    following = asyncio.create_task(other.ok(action="result", handle=started["handle"]))
    before = await other.status(started)
    assert (await other.ok(words, action="steer", handle=before["handle"]))["meta"]["job_id"] == started["id"]
    for answer in await waiting, await following, await other.ok(action="result", handle=before["handle"]):
        assert (answer["response"], contents(answer)) == ("The report.", {"a.md": "A"})
        assert (answer["meta"]["handle"], answer["meta"]["stop_reason"]) == (before["handle"], None)
    runs = await runs_in(gateway, answer["meta"]["thread_id"])
    assert ([run["status"] for run in runs], gateway.model_calls(words)) == (["interrupted", "success"], 1)
    after = await other.status(started)
    assert (after["tool_calls"], len(await other.jobs())) == (before["tool_calls"], 1)
    assert after["tokens"] == answer["meta"]["total_usage"]["total_tokens"] >= before["tokens"] + 100 >= 400
    assert [report.outcome for report in host.reports] == ["steered", "answer"]


async def until_listed(host):
    async with asyncio.timeout(30):
        while not (found := await host.jobs()):
            await asyncio.sleep(0.05)
    return found


async def test_a_steered_job_keeps_its_key_and_its_schema(gateway, replica):
    host, schema = await replica(gateway), {"type": "object", "required": ["n"]}
    prompt = play(note(1), STALLED | {"if_told": '{"n": 1}'})
    await host.until_calls(await host.detach(prompt, key="k", output_schema=schema), 1)
    await host.ok("only Europe", action="steer", key="k")
    answer = await host.ok(prompt, key="k", output_schema=schema)
    assert (answer["data"], len(await runs_in(gateway, answer["meta"]["thread_id"]))) == ({"n": 1}, 2)


async def test_a_steered_job_keeps_its_budget(gateway, replica):
    host = await replica(gateway)
    started = await host.detach(play(*(note(number, sleep=0.4) for number in range(20))), token_budget=450)
    await host.until_calls(started, 1)
    await host.ok("go on", action="steer", handle=started["handle"])
    error = await host(action="result", handle=started["handle"])
    assert (error["code"], error["usage"]["total_tokens"] < 800) == ("BUDGET_EXCEEDED", True)


async def test_steers_that_come_together_or_during_a_start_all_reach_the_model(gateway, replica):
    hosts, words = [await replica(gateway) for _ in range(2)], [new_word() for _ in range(8)]
    started = await hosts[0].detach(play(*(note(number, sleep=0.4) for number in range(6)), {"text": "Done."}))

    async def steer(at, text):
        await asyncio.sleep(0.1 * (at // 2))
        await hosts[at % 2].ok(text, action="steer", handle=started["handle"])

    await asyncio.gather(*(steer(at, text) for at, text in enumerate(words)))
    assert (await hosts[1].ok(action="result", handle=started["handle"]))["response"] == "Done."
    state = (await asyncio.to_thread(gateway.call, "GET", f"/api/threads/{started['thread_id']}/state")).json()
    said = json.dumps([message["content"] for message in state["values"]["messages"] if message["type"] == "human"])
    assert [said.count(text) for text in (*words, "@play")] == [1] * 9


@pytest.mark.parametrize("moment", ["start", "input"])
async def test_a_steer_that_comes_before_deerflow_has_stored_the_prompt_keeps_the_prompt(either, replica, moment):
    host = await replica(either)
    either.stall_next_run(moment)
    started = await host.detach("size up Acme")
    await host.ok("only Europe @history", action="steer", handle=started["handle"])
    answer = (await host.ok(action="result", handle=started["handle"]))["response"]
    assert (answer.count("size up Acme"), answer.count("only Europe")) == (1, 1)


async def test_words_that_deerflow_stored_just_before_the_next_steer_are_not_sent_again(either, replica):
    host = await replica(either)
    await host.until_calls(started := await host.detach(play(note(1), STALLED)), 1)
    either.stall_next_run("input")
    await host.ok("only Europe", action="steer", handle=started["handle"])
    [thread] = either.threads.values()
    await until(lambda: "only Europe" in str(thread.messages))
    await host.ok("only 2026", action="steer", handle=started["handle"])
    assert (await host.ok(action="result", handle=started["handle"]))["response"] == "The report."
    assert [str(thread.messages).count(words) for words in ("only Europe", "only 2026")] == [1, 1]


async def test_a_queued_job_takes_the_words_before_it_starts(gateway, replica, shared_nats, scope):
    host = await replica(gateway, max_runs=1, job_queue=scope, nats_url=shared_nats.url)
    first, queued = await host.detach("@sleep 30"), await host.detach("size up Acme")
    await host.ok("only Europe", action="steer", handle=queued["handle"])
    assert (await host.status(queued))["state"] == "queued"
    await host.ok(action="stop", handle=first["handle"])
    answer = await host.ok(action="result", handle=queued["handle"])
    assert "size up Acme" in answer["response"] and "only Europe" in answer["response"]
    assert len(await runs_in(gateway, answer["meta"]["thread_id"])) == 1


@pytest.mark.usefixtures("short_leases")
@pytest.mark.parametrize("moment", ["before", "unsent", "sent"])
async def test_words_that_were_accepted_outlive_the_jobs_host(either, doomed, replica, moment):
    dying, heir = await doomed(), await replica(either, deerflow_timeout_s=0.3)
    await heir.until_calls(started := await dying.detach(play(note(1), STALLED)), 1)
    if moment == "before":
        await dying.die()
    else:
        dying.proxy.on(START, Fault(stall=True) if moment == "sent" else Fault(hold_s=60))
    await heir.ok("only Europe", action="steer", handle=started["handle"])
    if moment != "before":
        await until(lambda: dying.proxy.faults)
        await dying.die()
    assert (await heir.ok(action="result", handle=started["handle"]))["response"] == "The report."
    assert (either.model_calls("only Europe"), len(either.runs)) == (1, 2)


async def test_words_outlive_a_crash_of_deerflow(either, replica):
    host = await replica(either)
    await host.until_calls(started := await host.detach(play(note(1), STALLED)), 1)
    await either.crash()
    await host.ok("only Europe", action="steer", handle=started["handle"])
    await either.restart()
    assert (await host.ok(action="result", handle=started["handle"]))["response"] == "The report."
    assert either.model_calls("only Europe") == 1


async def test_a_job_that_asks_or_has_ended_refuses_and_says_what_to_do(gateway, replica):
    host = await replica(gateway)
    asking, done = (await host("@ask"))["context"], (await host.ok("hi"))["meta"]
    for action in "steer", "finish":
        for job, advice in (asking, "Answer it"), (done, f"/continue {done['handle']} PROMPT"):
            error = await host("more", action=action, handle=job["handle"])
            assert (error["code"], advice in error["message"]) == ("NOT_RUNNING", True)
    assert [job["state"] for job in await host.jobs()] == ["completed", "input_required"]


@pytest.mark.parametrize("text", [None, " ", "a\0b", "x" * 100_001, 5])
async def test_bad_words_are_refused_and_the_run_goes_on(standin, replica, text):
    host = await replica(standin)
    started = await host.detach("@sleep 0.3")
    error = await host(text, action="steer", handle=started["handle"])
    assert (error["code"], "\n" in error["message"]) == ("BAD_INPUT", False)
    assert await host.ok(action="result", handle=started["handle"]) and len(standin.runs) == 1


async def test_finish_gets_a_report_that_says_why_it_is_early(gateway, replica):
    host, other = await replica(gateway), await replica(gateway)
    await host.until_calls(started := await host.detach(ENDLESS), 2)
    await other.ok(action="finish", handle=started["handle"])
    answer = await other.ok(action="result", handle=started["handle"])
    assert (answer["response"], answer["meta"]["stop_reason"]) == ("The report.", "asked")
    assert (await other.status(started))["stop_reason"] == "asked"
    assert (await other.ok("@tokens 1", conversation=started["handle"]))["meta"]["stop_reason"] is None


@pytest.mark.parametrize("budget", [700, 1500])
async def test_wrap_up_gets_a_report_within_the_budget(gateway, replica, budget):
    answer = await (await replica(gateway)).ok(ENDLESS, token_budget=budget, wrap_up=True)
    assert (answer["response"], answer["meta"]["stop_reason"]) == ("The report.", "budget")
    assert budget / 2 < answer["meta"]["total_usage"]["total_tokens"] <= budget


async def test_wrap_up_gets_a_report_before_the_deadline(gateway, replica):
    host = await replica(gateway, run_timeout_s=5)
    answer = await host.ok(ENDLESS, wrap_up=True)
    assert (answer["response"], answer["meta"]["stop_reason"]) == ("The report.", "deadline")
    assert len((await host.status(answer["meta"]))["tool_calls"]) >= 1


async def test_wrap_up_leaves_a_job_with_room_alone(gateway, replica):
    answer = await (await replica(gateway)).ok(play(note(1), {"text": "Done."}), token_budget=2000, wrap_up=True)
    assert (answer["response"], answer["meta"]["stop_reason"]) == ("Done.", None)


async def test_a_model_that_goes_on_is_cut_and_without_wrap_up_the_error_says_how_to_get_a_report(gateway, replica):
    host, stubborn = await replica(gateway), play(*(note(number, sleep=0.2) for number in range(30)))
    assert (await host(stubborn, token_budget=700, wrap_up=True))["code"] == "BUDGET_EXCEEDED"
    error = await host(ENDLESS, token_budget=200)
    assert "wrap_up" in error["message"] and f"/continue {error['conversation']} Write up" in error["message"]
    assert (await host.ok("Write up what you have", conversation=error["conversation"]))["response"] == "The report."
