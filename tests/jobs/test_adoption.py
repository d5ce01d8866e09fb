import asyncio

import pytest

from cosmo_deerflow.errors import Unreachable
from cosmo_deerflow.testing import StandInGateway
from tests.harness.callers import until
from tests.harness.gateways import LOGIN, TOKEN, GatewayAt
from tests.harness.proxy import START, Fault, Proxy
from tests.jobs.conftest import note, play


@pytest.fixture(autouse=True)
def _short_claims(monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.runs.claims.TTL_S", 1.6)
    monkeypatch.setattr("cosmo_deerflow.gateway.launch.LOOK_S", 0.2)
    monkeypatch.setattr("cosmo_deerflow.gateway.launch.CANCEL_DELAYS_S", (0, 0.05))
    monkeypatch.setattr("cosmo_deerflow.gateway.http.RETRY_DELAYS_S", (0.01,))


@pytest.fixture
async def doomed(either, replica):
    """A host, and a way to cut it off from the Gateway for good: to other hosts that is its death."""
    async with Proxy(either.url) as proxy:

        async def die():
            proxy.choose = lambda request: Fault(forward=False)
            await proxy.cut_all()

        async def start(**settings):
            host = await replica(either, deerflow_url=proxy.url, **settings)
            host.die, host.proxy = die, proxy
            return host

        yield start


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
    dying, heir = await doomed(), await replica(either)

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


async def test_an_unreadable_record_does_not_shield_other_threads(standin, replica):
    host = await replica(standin, delete_threads_after_days=1 / 86400)
    threads = [(await host.ok("hi"))["meta"]["thread_id"] for _ in range(3)]
    standin.threads[threads[1]].metadata["cosmo_deerflow"] = {"v": 2}
    await until(lambda: set(standin.threads) == {threads[1]})


async def test_a_host_that_was_only_slow_takes_its_job_back(standin, replica):
    async with Proxy(standin.url) as proxy:
        slow, other = await replica(standin, deerflow_url=proxy.url), await replica(standin)
        await slow.detach("@sleep 60")
        proxy.choose = lambda request: Fault(forward=False)
        await until(lambda: other.neuron.service.scope.owned)
        proxy.choose = lambda request: None
        await until(lambda: not other.neuron.service.scope.owned)
        await other.ok(action="stop", handle=(await other.jobs())[0]["handle"])
        await until(lambda: slow.reports)
        assert other.reports == []
        await slow.neuron.aclose()


@pytest.mark.parametrize("is_wanted", [False, True])
async def test_a_claim_that_expired_is_lost_only_if_someone_went_past_it(standin, replica, monkeypatch, is_wanted):
    slow, other = [(await replica(standin)).neuron.service.runtime.claims for _ in range(2)]
    with monkeypatch.context() as patch:
        patch.setattr("cosmo_deerflow.runs.claims.TTL_S", 0)
        claim = await slow._take("name")
    if not is_wanted:
        await claim.confirm()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(other._take("name"), 0.2)
        return
    async with other.hold("name") as theirs:
        with pytest.raises(Unreachable):
            await claim.confirm()
        await theirs.confirm()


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


async def test_a_note_to_erase_that_cannot_be_read_does_not_stop_the_housekeeping(replica):
    async with StandInGateway(login=LOGIN, internal_token=TOKEN, progress_s=0) as standin:
        host = await replica(GatewayAt(standin.url, LOGIN), deerflow_token=TOKEN, delete_threads_after_days=1e-6)
        thread_id = (await host.ok("hi"))["meta"]["thread_id"]
        later = {"cosmo_deerflow_kind": "erase", "cosmo_deerflow": {"v": 2}}
        await host.neuron.service.runtime.accounts.service.create_thread("ce-later", later)
        await until(lambda: thread_id not in standin.threads, 10)
        await host.neuron.aclose()


@pytest.mark.parametrize("writes", [1, 2])
async def test_a_question_opens_again_if_its_host_dies_between_the_writes_of_an_answer(replica, writes):
    async with StandInGateway(login=LOGIN, internal_token="token") as gateway, Proxy(gateway.url) as proxy:
        dying = await replica(gateway, deerflow_url=proxy.url, deerflow_token="token")
        heir = await replica(gateway, deerflow_token="token")
        asked, seen = await dying("@ask", key="k"), []

        def after_the_writes(request):
            if len(seen) == writes and request.startswith((b"GET", b"POST", b"PATCH", b"DELETE")):
                return Fault(forward=False)
            if b'"state":"running"' in request:
                seen.append(request)

        proxy.choose = after_the_writes
        assert (await dying.answer(asked, "Oslo"))["code"] == "UNREACHABLE"
        again = await heir("@ask", key="k")
        assert (await heir.answer(again, "@tokens 2"))["response"] == "w0 w1 "
        assert len(gateway.runs) == 2
        await asyncio.gather(dying.neuron.aclose(), heir.neuron.aclose())
