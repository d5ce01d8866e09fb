"""Named callers, on the service itself."""

import asyncio

import pytest

from cosmo_deerflow.errors import BadInput, BudgetExceeded, RunCancelled
from cosmo_deerflow.model.requests import Caller, JobRef, ListRequest, Reply, RequestContext, ResultRequest, RunRequest
from tests.harness.callers import until
from tests.jobs.conftest import note, play, question

KEY = "U" + "A" * 55


def alice(**fields):
    return {"alice": {"key": KEY, **fields}}


async def send(host, request):
    return await host.neuron.service.handle(request, RequestContext(Caller(KEY)))


async def test_a_caller_at_max_runs_gets_each_handle_at_once(standin, replica, shared_nats, scope):
    host = await replica(standin, job_queue=scope, nats_url=shared_nats.url, callers=alice(max_runs=1))
    for _ in range(2):
        await send(host, RunRequest("@sleep 60", detach=True))
    await until(lambda: host.neuron.service._quotas._gates[KEY].taken)  # the scheduler waits for room
    await asyncio.wait_for(send(host, RunRequest("@sleep 60", detach=True)), 10)
    assert [job.state for job in (await send(host, ListRequest())).jobs] == ["queued", "queued", "running"]


async def test_an_adopter_holds_a_job_to_its_callers_daily_tokens(standin, replica):
    old, new = [await replica(standin, callers=alice(daily_tokens=300)) for _ in range(2)]
    spender = play(*(note(number, sleep=0.1) for number in range(30)), {"text": "Done."})
    started = await send(old, RunRequest(spender, detach=True))
    await old.neuron.aclose()
    with pytest.raises(BudgetExceeded):
        await send(new, ResultRequest(JobRef(started.ids.handle)))


@pytest.mark.parametrize("operator", [False, True])
async def test_refused_prompts_are_not_listed(standin, replica, operator):
    host = await replica(standin, callers=alice(operator=operator))
    if operator:
        made = [(await host.ok("hi", key=name, conversation=name))["meta"]["job_id"] for name in "abc"]
    else:
        made = [(await send(host, RunRequest("hi"))).ids.job_id for _ in range(3)]
    for _ in range(3):
        with pytest.raises(BadInput):
            await send(host, RunRequest("hi", model="none-such"))
    assert [job.id for job in (await send(host, ListRequest(limit=3))).jobs] == made[::-1]


async def test_a_burst_through_replicas_passes_daily_tokens_by_one_call_for_each_of_four_jobs(standin, replica):
    hosts = [await replica(standin, callers=alice(daily_tokens=300)) for _ in range(3)]
    sends = (send(hosts[number % 3], RunRequest("@sleep 0.3")) for number in range(12))
    replies = await asyncio.gather(*sends, return_exceptions=True)
    assert 4 <= standin.model_calls() <= 2 + 4  # a call takes some 105 tokens, so two leave the caller below 300
    assert sum(isinstance(reply, BudgetExceeded) for reply in replies) == 12 - standin.model_calls()


async def test_max_runs_is_exact_across_replicas(standin, replica, monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.jobs.quotas.POLL_S", 0.01)
    at_once = []

    async def script(turn):
        at_once.append(sum(run.status == "running" for run in standin.runs))
        await asyncio.sleep(0.1)
        return "Done."

    standin.script, hosts = script, [await replica(standin, callers=alice(max_runs=2)) for _ in range(4)]
    keys = [None, "k{}"] * 8
    await asyncio.gather(
        *(send(hosts[n % 4], RunRequest("hi", key=key and key.format(n))) for n, key in enumerate(keys))
    )
    assert (len(at_once), max(at_once)) == (16, 2)


async def test_jobs_that_go_on_pass_daily_tokens_by_at_most_one_call_each(standin, replica):
    hosts = [await replica(standin, callers=alice(daily_tokens=1000)) for _ in range(2)]
    spender = play(*(note(number, sleep=0.25) for number in range(30)), {"text": "Done."})
    replies = await asyncio.gather(*(send(hosts[n % 2], RunRequest(spender)) for n in range(4)), return_exceptions=True)
    assert all(isinstance(reply, BudgetExceeded) for reply in replies)
    assert 1000 <= sum(run.totals["total_tokens"] for run in standin.runs) < 1000 + 4 * 120


async def test_tokens_count_on_the_day_that_they_are_spent(standin, replica, monkeypatch):
    host = await replica(standin, callers=alice(daily_tokens=350))
    store = host.neuron.service.store
    today = store.database.now
    with monkeypatch.context() as yesterday:
        yesterday.setattr(store.database, "now", lambda: today() - 86400)
        asked = await send(host, RunRequest(play(note(1), question("More?"))))
    answer = await send(host, RunRequest(reply=Reply("@tokens 1", handle=asked.ids.handle)))
    assert asked.total_usage.total_tokens > 200
    assert await store.standing(Caller(KEY)) == (0, answer.total_usage.total_tokens - asked.total_usage.total_tokens)


async def test_the_waiting_jobs_of_a_sender_who_is_no_longer_listed_are_cancelled(standin, replica, shared_nats, scope):
    old = await replica(standin, job_queue=scope, nats_url=shared_nats.url, max_runs=1)
    _, waiting = [await send(old, RunRequest(prompt, detach=True)) for prompt in ("@sleep 60", "never")]
    await old.neuron.aclose()
    new = await replica(standin, listed=["U" + "B" * 55])
    with pytest.raises(RunCancelled, match="may no longer call"):
        await send(new, ResultRequest(JobRef(waiting.ids.handle)))
    assert [run.prompt for run in standin.runs] == ["@sleep 60"]
