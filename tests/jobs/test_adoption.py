import asyncio

import pytest

from tests.chaos.scripts import present
from tests.harness.callers import until, words
from tests.harness.proxy import START, Fault, Proxy
from tests.jobs.conftest import contents, note, play

pytestmark = pytest.mark.usefixtures("short_leases")


async def test_a_host_that_ends_hands_over_and_the_tokens_count_once(gateway, replica):
    old, new = await replica(gateway), await replica(gateway)
    started = await old.detach(play(note(1), {"text": "Done.", "sleep": 2}))
    await old.neuron.aclose()
    [report] = await until(lambda: new.reports, 45)
    answer = await new.ok(action="result", handle=started["handle"])
    assert [(handed.outcome, handed.tokens) for handed in old.reports] == [("handed_over", None)]
    assert (report.outcome, report.tokens) == ("answer", answer["meta"]["total_usage"]["total_tokens"])
    assert report.tokens > 200 and answer["response"] == "Done."


async def test_a_dead_hosts_run_is_held_to_its_deadline(either, doomed, replica):
    dying, heir = await doomed(run_timeout_s=2), await replica(either)
    started = await dying.detach("@sleep 60")
    await dying.die()
    await heir.until_state(started["job_id"], "expired")
    assert [run.status for run in either.runs] == ["interrupted"]
    assert (await heir(action="result", handle=started["handle"]))["code"] == "TIMED_OUT"


async def test_a_dead_hosts_run_is_held_to_its_budget(either, doomed, replica):
    dying, heir = await doomed(), await replica(either)
    steps = [note(1, sleep=0.5), note(2), note(3), {"text": "Done.", "sleep": 60}]
    started = await dying.detach(play(*steps), token_budget=150)
    await dying.die()
    assert (await heir(action="result", handle=started["handle"]))["code"] == "BUDGET_EXCEEDED"
    assert [(report.outcome, report.tokens > 300) for report in heir.reports] == [("budget_exceeded", True)]


async def test_a_living_hosts_run_is_not_adopted(standin, replica):
    owner, other = await replica(standin), await replica(standin)
    await owner.ok(play({"text": "Done.", "sleep": 3}))
    assert ([report.outcome for report in owner.reports], other.reports) == (["answer"], [])


@pytest.mark.parametrize("arrives", [True, False])
async def test_a_key_makes_one_run_if_its_host_dies_as_it_starts(either, doomed, replica, arrives):
    dying, heir = await doomed(), await replica(either, deerflow_timeout_s=0.5)

    def at_the_start(request):
        if request.startswith(b"POST") and b"/runs/stream" in request.partition(b"\r\n")[0]:
            dying.proxy.choose = lambda request: Fault(forward=False)
            return Fault(forward=arrives)

    dying.proxy.choose = at_the_start
    sending = asyncio.create_task(dying("@tokens 2", key="k"))
    await until(lambda: dying.proxy.faults)
    await dying.die()
    assert (await heir.ok("@tokens 2", key="k"))["response"] == "w0 w1 "
    assert len(either.runs) == 1
    sending.cancel()
    await asyncio.wait([sending])


async def test_a_run_that_comes_after_its_start_was_given_up_is_cancelled_and_counted(either, doomed, replica):
    dying, heir = await doomed(), await replica(either, deerflow_timeout_s=0.2)
    dying.proxy.on(START, Fault(hold_s=3))
    sending = asyncio.create_task(dying(play({"text": "Done."}, note(1), {"text": "Late.", "sleep": 30}), key="k"))
    await until(lambda: dying.proxy.faults)
    await dying.die(cut=False)
    answer = await heir.ok(action="result", key="k")
    await until(lambda: len(either.runs) == 2 and either.runs[1].status != "running")
    spent = sum(run.totals["total_tokens"] for run in either.runs)
    async with asyncio.timeout(10):
        while (await heir.jobs())[0]["tokens"] != spent:
            await asyncio.sleep(0.1)
    assert (await heir.ok(action="result", key="k"))["response"] == answer["response"] == "Done."
    assert answer["meta"]["total_usage"]["total_tokens"] in (either.runs[0].totals["total_tokens"], spent)
    sending.cancel()
    await asyncio.wait([sending])


async def test_an_unkeyed_prompt_whose_request_never_arrived_is_not_sent_again(either, doomed, replica):
    dying, heir = await doomed(), await replica(either, deerflow_timeout_s=0.2)
    dying.proxy.on(START, Fault(hold_s=60))
    sending = asyncio.create_task(dying("hi"))
    await until(lambda: dying.proxy.faults)
    await dying.die()
    [job] = await heir.jobs()
    error = await heir(action="result", handle=job["handle"])
    assert (error["code"], error["recoverable"], either.runs) == ("RUN_FAILED", True, [])
    sending.cancel()
    await asyncio.wait([sending])


async def test_a_caller_hears_its_answer_once_although_its_host_loses_the_job_meanwhile(standin, embed_host, job_store):
    slow = await embed_host(standin, job_store=job_store)
    async with slow.caller() as caller:
        heard, listening = caller.begin("@tokens 60 0.05")
        await until(lambda: heard.text)
        other = await embed_host(standin, job_store=job_store)
        await slow.host._services[0]._upkeep.close()  # it renews no lease
        await other.wait_for("adopted job=")
        assert (await listening).answer == words(60)
    assert (slow.log.count("outcome="), other.log.count("outcome=answer")) == (0, 1)


async def test_a_host_that_cannot_reach_deerflow_leaves_its_job_to_one_that_can(standin, replica):
    async with Proxy(standin.url) as proxy:
        cut_off = await replica(standin, deerflow_url=proxy.url, deerflow_timeout_s=0.3)
        other = await replica(standin)
        waiting = asyncio.create_task(cut_off(play(*present("a.md", "A"), {"text": "Done.", "sleep": 1.5})))
        await until(lambda: standin.model_calls() == 4)
        proxy.choose = lambda request: Fault(forward=False)
        await proxy.cut_all()
        assert (contents(await waiting), [report.outcome for report in other.reports]) == ({"a.md": "A"}, ["answer"])


async def test_a_run_outlives_a_store_that_is_away_for_longer_than_its_lease(standin, replica):
    host = await replica(standin)
    waiting = asyncio.create_task(host.ok(play(note(1, sleep=0.3), {"text": "Done."})))
    await until(lambda: standin.runs)
    come_back = host.lose_store()
    refused = await host("hi")
    assert (refused["code"], refused["recoverable"], "job store" in refused["message"]) == ("UNREACHABLE", True, True)
    await asyncio.sleep(1.5)
    come_back()
    assert ((await waiting)["response"], len(standin.runs)) == ("Done.", 1)
    assert [report.outcome for report in host.reports] == ["answer"]


async def test_a_start_that_gets_no_answer_before_the_shutdown_gives_a_handle(standin, replica, monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.concurrency.FAREWELL_S", 0.1)
    async with Proxy(standin.url) as proxy:
        proxy.on(START, Fault(stall=True))
        old = await replica(standin, deerflow_url=proxy.url)
        sending = asyncio.create_task(old("@tokens 2", action="detach"))
        await until(lambda: standin.runs)
        await old.neuron.aclose()
        error = await sending
    assert error["code"] == "SHUTTING_DOWN"
    assert (await (await replica(standin)).ok(action="result", handle=error["handle"]))["response"] == "w0 w1 "


async def test_a_question_opens_again_if_its_host_dies_before_it_sends_the_answer(either, doomed, replica):
    dying, heir = await doomed(), await replica(either)
    asked = await dying("@ask", key="k")
    dying.proxy.on(rb"GET \S+/state", Fault(stall=True))
    sending = asyncio.create_task(dying.answer(asked, "Oslo"))
    await until(lambda: dying.proxy.faults)
    await dying.die()
    again = await heir("@ask", key="k")
    assert again.get("question") == "Which city?", again
    assert (await heir.answer(again, "@tokens 2"))["response"] == "w0 w1 "
    assert ((await sending)["code"], len(either.runs)) == ("UNREACHABLE", 2)
