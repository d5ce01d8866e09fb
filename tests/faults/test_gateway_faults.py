"""The way to the Gateway fails. Tests on `path` run on the stand-in and on real Gateways."""

import asyncio
import secrets
import ssl
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace

import pytest
import trustme

from cosmo_deerflow.testing import StandInGateway
from tests.harness.callers import Caller, attached, calling, until, words
from tests.harness.gateways import LOGIN, GatewayAt
from tests.harness.processes import StandInProcess, free_port
from tests.harness.proxy import JOIN, START, STREAMS, Fault, Proxy, http


@dataclass
class Path:
    proxy: Proxy
    caller: Caller
    gateway: GatewayAt
    scope: str

    def runs(self):
        """Every run that this host started."""
        search = {"metadata": {"cosmo_deerflow_scope": self.scope}}
        threads = self.gateway.call("POST", "/api/threads/search", json=search).json()
        return [run for t in threads for run in self.gateway.call("GET", f"/api/threads/{t['thread_id']}/runs").json()]


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.gateway.http.RETRY_DELAYS_S", (0.01, 0.01, 0.01))
    monkeypatch.setattr("cosmo_deerflow.gateway.launch.CANCEL_DELAYS_S", (0, *[0.02] * 5))
    monkeypatch.setattr("cosmo_deerflow.gateway.launch.LOOK_S", 1.5)
    monkeypatch.setattr("cosmo_deerflow.gateway.launch.LOOK_EVERY_S", 0.05)
    monkeypatch.setattr("cosmo_deerflow.gateway.follow.PATIENCE_S", 0.5)


@pytest.fixture
async def path(gateway, embed_host):
    async with Proxy(gateway.url) as proxy:
        host = await embed_host(replace(gateway, url=proxy.url), deerflow_timeout_s=5 if gateway.is_real else 1.5)
        async with host.caller() as caller:
            yield Path(proxy, caller, gateway, caller.agent.prompt_subject)
        await host.stop()


@pytest.mark.parametrize(
    ("fault", "times"),
    [(Fault(after=15_000), 1), (Fault(after=9_000), 6), (Fault(after=15_000, stall=True), 1)],
    ids=["cut", "cut-often", "stalled"],
)
async def test_a_broken_stream_is_rejoined(path, fault, times):
    path.proxy.on(STREAMS, fault, times)
    assert (await path.caller.ask("@tokens 100 0.005")).answer == words(100)
    assert (path.proxy.faults > 0, len(path.runs())) == (True, 1)


async def test_a_stall_that_overruns_the_buffer_loses_nothing(path):
    path.proxy.on(START, Fault(after=15_000, stall=True))
    assert (await path.caller.ask("@tokens 1000 0.002")).answer == words(1000)


async def test_messages_and_files_that_left_the_buffer_come_from_the_state(path):
    path.proxy.on(START, Fault(after=2_000, stall=True))
    heard = await path.caller.ask("@loop 20")
    assert (heard.answer, len(heard.details("tool_use")), len(heard.details("tool_result"))) == ("Loop done.", 20, 20)


@pytest.mark.parametrize(
    "fault",
    [Fault(), Fault(forward=False), Fault(delay_s=0.3), Fault(reply=http(504)), Fault(forward=False, reply=http(502))],
    ids=["answer-lost", "request-lost", "request-late", "504-after-start", "502-before-start"],
)
async def test_a_start_that_fails_ambiguously_makes_one_run(path, fault):
    path.proxy.on(START, fault)
    assert (await path.caller.ask("@tokens 5")).answer == words(5)
    assert (path.proxy.faults, len(path.runs())) == (1, 1)


@pytest.mark.parametrize("reply", [http(502), http(504), b""], ids=["502", "504", "cut"])
async def test_requests_that_are_safe_to_repeat_are_repeated(path, reply):
    for request_line in (
        rb"POST /api/threads ",
        rb"POST \S+/uploads ",
        rb"GET \S+/runs/[\w-]+ ",
        rb"GET \S+/artifacts",
    ):
        path.proxy.on(request_line, Fault(reply=reply))
    heard = await path.caller.ask("@artifact", attachments=attached(("a.txt", b"x")))
    assert (len(heard.files["report.md"]), path.proxy.faults, heard.error) == (1033, 4, None)


@pytest.mark.parametrize(
    ("request_line", "reply", "code", "cause"),
    [
        (START, http(413), 400, "too large for the proxy"),
        (rb"POST \S+/uploads ", http(413), 400, "too large for the proxy"),
        (rb"POST /api/threads ", http(200), 500, "HTML page"),
        (rb"POST /api/threads ", http(502), 500, "HTTP 502"),
        (
            START,
            http(422, b'{"detail":[{"loc":["body","on_disconnect"],"msg":"Extra"}]}', "application/json"),
            500,
            "body.on_disconnect",
        ),
    ],
    ids=["413", "413-upload", "html", "502", "422"],
)
async def test_a_refusal_names_its_cause(standin, embed_host, request_line, reply, code, cause):
    async with Proxy(standin.url) as proxy:
        host = await embed_host(proxy)
        proxy.on(request_line, Fault(forward=False, reply=reply), times=10)
        async with host.caller() as caller:
            heard = await caller.ask("hi", attachments=attached(("a.txt", b"x")))
    assert (heard.code, standin.runs) == (code, []) and cause in heard.error and "<html" not in heard.error


async def test_a_stream_that_cannot_be_rejoined_is_an_error_with_the_way_back(path):
    path.proxy.on(START, Fault(after=15_000))
    path.proxy.on(JOIN, Fault(forward=False, reply=http(409, b'{"detail":"another worker"}', "application/json")), 99)
    heard = await path.caller.ask("@tokens 200 0.015")
    assert heard.code == 500 and "409" in heard.error and f"/result {heard.handle}" in heard.error
    path.proxy.heal()
    assert (await path.caller.ask(f"/result {heard.handle}")).answer == words(200)


async def test_a_question_can_be_answered_while_its_detached_runs_own_stream_is_stalled(standin, embed_host):
    async with Proxy(standin.url) as proxy:
        host = await embed_host(proxy)
        proxy.on(START, Fault(after=2_000, stall=True))
        async with host.caller() as caller:
            handle = (await caller.ask("/detach @ask")).handle
            assert (await caller.ask(f"/result {handle}", replies=["@tokens 1"])).answer.endswith("w0 ")


async def test_a_cancel_that_another_worker_refuses_is_retried_then_reported(path):
    conflict = Fault(forward=False, reply=http(409, b'{"detail":"another worker"}', "application/json"))
    handle = (await path.caller.ask("/detach @tokens 900 0.05")).handle
    path.proxy.on(rb"POST \S+/cancel", conflict, times=8)
    assert "could not be stopped" in (await path.caller.ask(f"/stop {handle}")).error
    assert (await path.caller.ask(f"/stop {handle}")).answer == "The run is stopped."


@pytest.mark.parametrize("action", ["interrupt", "rollback"])
async def test_a_run_cancelled_by_someone_else_is_an_error(path, action):
    heard, listening = path.caller.begin("@tokens 600 0.05")
    await until(lambda: heard.text)
    [run] = path.runs()
    path.gateway.call("POST", f"/api/threads/{run['thread_id']}/runs/{run['run_id']}/cancel?action={action}")
    assert (await listening).code == 500 and ("cancelled" in heard.error or "rolled back" in heard.error)


async def test_the_timeout_cancels_the_run_and_drops_the_queue(gateway, embed_host):
    host = await embed_host(gateway, run_timeout_s=3 if gateway.is_real else 1, max_runs=1)
    async with host.caller() as caller:
        late = await asyncio.gather(*(caller.ask("@tokens 600 0.05") for _ in range(2)))
        assert all("run_timeout_s" in heard.error for heard in late)
        assert "run_timeout_s" in (await caller.ask(f"/result {late[0].handle}")).error
        assert Path(None, caller, gateway, caller.agent.prompt_subject).runs()[-1]["status"] == "interrupted"


@pytest.mark.slow
async def test_a_surviving_replica_cancels_a_dead_ones_overdue_run(gateway, start_host, nats_server):
    doomed = await start_host(gateway, "--run-timeout-s", 3)
    async with calling(nats_server.url) as caller:
        handle = (await caller.ask("/detach @tokens 900 0.05")).handle
        doomed.kill()
        survivor = await start_host(gateway, "--run-timeout-s", 3)
        assert "run_timeout_s" in (await caller.ask(f"/result {handle}")).error
        [run] = Path(None, caller, gateway, caller.agent.prompt_subject).runs()
    assert run["status"] == "interrupted"
    await until(lambda: "outcome=timed_out" in survivor.log)


async def test_the_host_outlives_a_gateway_that_is_down_or_killed(embed_host):
    port = free_port()
    host = await embed_host(GatewayAt(f"http://127.0.0.1:{port}"), max_resumes=0)
    async with host.caller() as caller:
        assert "unreachable" in (await caller.ask("hi")).error
        with StandInProcess("--port", port):
            heard, listening = caller.begin("@tokens 600 0.05")
            await until(lambda: heard.text)
        assert (await listening).code == 500 and "cut short" in heard.error and "unreachable" in heard.error
        assert (
            b'"gateway_reachable":false'
            in (await caller.nc.request(caller.agent.prompt_subject.replace("prompt", "status"))).data
        )
        with StandInProcess("--port", port):
            assert (await caller.ask("@tokens 1")).answer == "w0 "


@pytest.mark.parametrize("runs", [20, pytest.param(200, marks=pytest.mark.slow)])
async def test_a_login_that_expires_under_many_runs_is_renewed_once(embed_host, runs):
    async with StandInGateway(login=LOGIN) as standin:
        host = await embed_host(GatewayAt(standin.url, LOGIN))
        async with host.caller() as caller:
            asking = asyncio.gather(*(caller.ask("@tokens 3 0.5") for _ in range(runs)))
            await until(lambda: len(standin.runs) == runs)
            standin.expire_logins()
            assert {heard.answer for heard in await asking} == {words(3)}
    assert standin.logins == 2


async def test_a_wrong_password_is_sent_once(embed_host):
    password = secrets.token_hex(8)
    async with StandInGateway(login=LOGIN) as standin:
        host = await embed_host(GatewayAt(standin.url, (LOGIN[0], password)))
        async with host.caller() as caller:
            refused = [await caller.ask("hi") for _ in range(10)]
    assert standin.logins == 1 and all("deerflow_password" in heard.error for heard in refused)
    assert password not in host.log + refused[0].error


@pytest.mark.parametrize("trusted", [True, False])
async def test_a_gateway_on_https_needs_its_private_ca(embed_host, tmp_path, trusted):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(ca_file := tmp_path / "ca.pem")
    async with AsyncExitStack() as stack:
        standin = await stack.enter_async_context(StandInGateway(ssl=context, login=LOGIN))
        host = await embed_host(GatewayAt(standin.url, LOGIN), deerflow_ca_file=ca_file if trusted else None)
        heard = await (await stack.enter_async_context(host.caller())).ask("@tokens 1")
    assert heard.answer == "w0 " if trusted else "deerflow_ca_file" in heard.error
