"""Named callers, on the service itself."""

import asyncio

import pytest

from cosmo_deerflow.errors import BadInput, BudgetExceeded
from cosmo_deerflow.model.requests import Caller, JobRef, ListRequest, RequestContext, ResultRequest, RunRequest
from tests.harness.callers import until
from tests.jobs.conftest import note, play

KEY = "U" + "A" * 55


def alice(**fields):
    return {"alice": {"key": KEY, **fields}}


async def send(host, request):
    return await host.neuron.service.handle(request, RequestContext(Caller(KEY)))


async def test_a_caller_at_max_runs_gets_each_handle_at_once(standin, replica, shared_nats, scope):
    host = await replica(standin, job_queue=scope, nats_url=shared_nats.url, callers=alice(max_runs=1))
    for _ in range(2):
        await send(host, RunRequest("@sleep 60", detach=True))
    await until(lambda: host.neuron.service.scope.quotas._gates[KEY].taken)  # the queue's worker waits for room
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
async def test_threads_without_jobs_do_not_crowd_jobs_off_a_page(standin, replica, monkeypatch, operator):
    monkeypatch.setattr("cosmo_deerflow.jobs.listing.SPARE_THREADS", 1)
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
