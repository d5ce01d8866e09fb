"""The Gateway's endpoints, and the way to them."""

import asyncio
import gzip
import io
import secrets
from contextlib import aclosing

import httpx
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from hypothesis import given
from hypothesis import strategies as st

from cosmo_deerflow.errors import BadSetting, GatewayError, LoginFailed, Unreachable
from cosmo_deerflow.gateway.client import Gateway
from cosmo_deerflow.gateway.follow import BURST_BYTES, Follower, ReadThrottle
from cosmo_deerflow.gateway.http import TransportError
from cosmo_deerflow.gateway.launch import cancel_run
from cosmo_deerflow.gateway.names import needs_conversion, stored_name, upload_names
from cosmo_deerflow.gateway.request import run_body
from cosmo_deerflow.model.events import Text
from cosmo_deerflow.model.requests import RunOptions
from cosmo_deerflow.settings.gateway import GatewaySettings
from cosmo_deerflow.testing import StandInGateway
from tests.harness.callers import words
from tests.harness.gateways import LOGIN
from tests.harness.processes import free_port
from tests.harness.proxy import Fault, Proxy, http

FLASH = RunOptions("flash", None, "lead_agent")


@pytest.fixture(autouse=True)
def _no_retries(monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.gateway.http.RETRY_DELAYS_S", ())


def client_of(url, **settings):
    return aclosing(Gateway(GatewaySettings(deerflow_url=url, **settings)))


def body_of(prompt, uploads=()):
    return run_body(prompt, history=[], uploads=uploads, options=FLASH, metadata={})


@pytest.fixture
async def client(gateway):
    async with aclosing(Gateway(GatewaySettings(**gateway.settings))) as client:
        yield client


async def new_thread(client, **metadata):
    return (await client.create_thread(secrets.token_hex(8), metadata)).thread_id


async def test_the_catalogues_are_read(client):
    assert "lead_agent" in await client.assistants()
    assert "deep-research" in [skill.name for skill in await client.skills() if skill.enabled and skill.description]
    config = await client.memory_config()
    assert not config.enabled and config.debounce_s > 0


async def test_a_search_is_newest_first_and_stops_at_its_limit(client, monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.gateway.client.SEARCH_PAGE", 2)
    mark = {"mark": secrets.token_hex(8)}
    newest_first = [await new_thread(client, **mark) for _ in range(5)][::-1]
    assert [thread.thread_id for thread in await client.search(mark)] == newest_first
    assert [thread.thread_id for thread in await client.search(mark, limit=3)] == newest_first[:3]


async def test_one_unreadable_row_does_not_fail_a_search():
    good = {"thread_id": "t", "updated_at": "2026-01-01T00:00:00Z", "values": {"title": "Bees"}}
    rows = httpx.MockTransport(lambda _: httpx.Response(200, json=[{"thread_id": "u", "metadata": 7}, good]))
    assert [thread.thread_id for thread in await Gateway(GatewaySettings(), rows).search({})] == ["t"]


async def test_of_simultaneous_creations_all_get_the_first_ones_metadata(client):
    thread_id = secrets.token_hex(8)
    threads = await asyncio.gather(*(client.create_thread(thread_id, {"by": number}) for number in range(6)))
    assert {thread.metadata["by"] for thread in threads} == {(await client.thread(thread_id)).metadata["by"]}


async def test_a_runs_input_can_be_read_again(client):
    thread_id, body = await new_thread(client), body_of("@tokens 1")
    async with aclosing(await client.start_run(thread_id, body)) as stream:
        assert await client.run_input(thread_id, stream.run_id) == body["input"]


async def test_a_user_has_the_token_and_never_the_logins_cookies():
    requests = []

    def answer(request):
        requests.append(dict(request.headers))
        if "login" in request.extensions["target"]:
            return httpx.Response(200, headers={"Set-Cookie": "access_token=jwt; Path=/"})
        is_in = "jwt" in request.headers.get("cookie", "") or request.headers.get("x-deerflow-owner-user-id") == "ann"
        return httpx.Response(200 if is_in else 401, json={"models": []})

    settings = GatewaySettings(deerflow_username="a", deerflow_password="b", deerflow_token="s3cret")
    login = Gateway(settings, httpx.MockTransport(answer))
    await login.models()
    await login.as_user("ann").models()
    assert "s3cret" not in str(requests[:-1]) and "jwt" not in str(requests[-1])
    assert requests[-1]["cookie"] == f"csrf_token={requests[-1]['x-csrf-token']}"
    with pytest.raises(LoginFailed, match="deerflow_token") as refusal:
        await login.as_user("bob").models()
    assert "s3cret" not in refusal.value.message
    with pytest.raises(BadSetting, match="not the email"):
        login.as_user("ann@example.com")


@pytest.mark.parametrize(
    ("wanted", "taken", "names"),
    [
        (["a.txt", 'say "hi".txt', "q3.xlsx"], ["b.txt"], ["a.txt", 'say "hi".txt', "q3.xlsx"]),
        (["a.txt", "A.TXT"], ["a.txt"], ["a_1.txt", "A_2.TXT"]),
        (['a".txt'], ["a%22.txt"], ["a%22_1.txt"]),
        (["q3.xlsx"], ["q3.md"], ["q3_1.xlsx"]),
        (["q3.xlsx", "q3.PDF", "q3.md"], [], ["q3.xlsx", "q3_1.PDF", "q3_2.md"]),
    ],
)
def test_only_names_that_clash_are_changed(wanted, taken, names):
    assert upload_names(wanted, taken) == names


NAMES = st.builds(str.__add__, st.sampled_from(["a", "a_1", 'a"', "a%22", '"' * 200]), st.sampled_from([".md", ".pdf"]))


@given(st.lists(NAMES, max_size=8), st.sets(NAMES.map(stored_name), max_size=4))
def test_no_upload_or_conversion_overwrites_a_file(wanted, taken):
    stored = [stored_name(name) for name in upload_names(wanted, taken)]
    files = [*taken, *stored, *(name.removesuffix(".pdf") + ".md" for name in stored if needs_conversion(name))]
    assert len(stored) == len(wanted) and len(set(files)) == len(files) and all(len(name) <= 255 for name in stored)


async def test_uploads_are_split_by_deerflows_count_and_bytes():
    files = {f"{number}.bin": io.BytesIO(b"x" * size) for number, size in enumerate([40, 40, 40, 1, 1, 1, 1])}
    async with StandInGateway(max_files=3, max_upload_bytes=100) as standin, client_of(standin.url) as client:
        stored = await client.upload(await new_thread(client), files)
    assert [(file.filename, file.size) for file in stored] == [(n, len(f.getvalue())) for n, f in files.items()]


@pytest.mark.slow
async def test_three_files_of_40_mib_are_stored(client):
    thread_id = await new_thread(client)
    stored = await client.upload(thread_id, {f"{number}.bin": io.BytesIO(bytes(40 << 20)) for number in range(3)})
    await client.delete_thread(thread_id)
    assert [file.size for file in stored] == [40 << 20] * 3


async def test_the_model_is_told_of_a_conversion():
    async with StandInGateway(convert_documents=True) as standin, client_of(standin.url) as client:
        stored = await client.upload(await new_thread(client), {"q3.xlsx": io.BytesIO(b"x")})
    files = body_of("go", stored)["input"]["messages"][0]["additional_kwargs"]["files"]
    assert [file["path"] for file in files] == ["/mnt/user-data/uploads/q3.xlsx", "/mnt/user-data/uploads/q3.md"]
    assert files[1]["size"] > 0


async def test_a_missing_file_is_none_and_a_forbidden_one_is_an_error(standin):
    async with Proxy(standin.url) as proxy, client_of(proxy.url) as client:
        where = await new_thread(client), "/mnt/user-data/outputs/r.md", 0, 10
        assert await client.download(*where) is None
        proxy.on(rb"GET \S+/artifacts", Fault(forward=False, reply=http(403)))
        with pytest.raises(GatewayError, match=r"forbids the file 'r\.md' \(HTTP 403\)"):
            await client.download(*where)


async def test_a_request_that_was_cut_after_sending_is_known_to_have_been_sent(standin):
    async with Proxy(standin.url) as proxy, client_of(proxy.url) as client:
        proxy.on(rb"POST", Fault())
        with pytest.raises(TransportError) as cut:
            await client.start_run("t", {})
    async with client_of(f"http://127.0.0.1:{free_port()}") as client:
        with pytest.raises(TransportError) as refused:
            await client.start_run("t", {})
    assert (cut.value.sent, refused.value.sent) == (True, False)


async def test_retried_cancels_and_rejoins_reach_another_worker(standin):
    """Each connection stays with one worker, and only every fourth reaches the one that holds the run."""

    def worker(request):
        if proxy.connection % 4 and (b"/cancel" in request or b"/join" in request):
            return Fault(forward=False, reply=http(409, b"{}", "application/json"), keep_open=True)
        return None

    async def emit(events):
        if any(isinstance(event, Text) for event in events):
            joined.set()

    async with Proxy(standin.url) as proxy, client_of(proxy.url) as client:
        proxy.choose, joined, thread_id = worker, asyncio.Event(), await new_thread(client)
        async with aclosing(await client.start_run(thread_id, body_of("@tokens 200 0.1"))) as stream:
            following = asyncio.create_task(Follower(client, thread_id, stream.run_id, None, emit).follow())
            await asyncio.wait_for(joined.wait(), 15)
            assert (await cancel_run(client, thread_id, stream.run_id)).status == "interrupted"
            await asyncio.gather(following, return_exceptions=True)
    assert proxy.faults >= 2


@pytest.mark.parametrize(
    ("scheme", "reply", "cause"),
    [
        ("http", None, "the proxy gave no connection"),
        ("http", http(502), "HTTP 502"),
        ("http", http(407), "HTTP 407"),
        ("https", http(403), "the proxy refused the connection with HTTP 403"),
    ],
)
async def test_a_failure_through_the_environments_proxy_names_it(standin, monkeypatch, scheme, reply, cause):
    async with Proxy(standin.url) as proxy:
        proxy.choose = lambda _: Fault(forward=False, reply=reply)
        address = proxy.url.removeprefix("http://") if reply else f"127.0.0.1:{free_port()}"
        monkeypatch.setenv(f"{scheme}_proxy", f"http://me:s3cret@{address}")
        monkeypatch.setenv("no_proxy", "")
        async with client_of(f"{scheme}://deerflow.invalid") as client:
            with pytest.raises((Unreachable, GatewayError)) as failure:
                await client.models()
    message = failure.value.message
    assert cause in message and f"{address} in {scheme.upper()}_PROXY" in message and "s3cret" not in message


def test_a_proxy_that_cannot_be_used_is_a_bad_setting(monkeypatch):
    monkeypatch.setenv("http_proxy", "socks5://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(BadSetting, match="HTTP_PROXY"):
        Gateway(GatewaySettings(deerflow_url="http://deerflow.invalid"))


async def test_a_login_that_is_refused_mid_upload_is_renewed_and_the_file_sent_whole():
    login = {"deerflow_username": LOGIN[0], "deerflow_password": LOGIN[1]}
    async with StandInGateway(login=LOGIN) as standin, client_of(standin.url, **login) as client:
        thread_id = await new_thread(client)
        standin.expire_logins()
        [stored] = await client.upload(thread_id, {"a.txt": io.BytesIO(b"abc")})
    assert (stored.size, standin.logins) == (3, 2)


@given(st.lists(st.tuples(st.floats(0, 0.2), st.integers(1, 2 * BURST_BYTES), st.booleans())))
def test_no_token_waits_100_ms_and_none_at_the_start_of_a_message_or_in_a_burst(reads):
    throttle, now, place = ReadThrottle(), 1000.0, 0
    for gap_s, size, in_message in reads:
        now, place = now + gap_s, place + 1 if in_message else 0
        when = throttle.next_read_at(now, size, in_message=in_message)
        assert when is None or (now < when < now + 0.09 and place > 2 and size < BURST_BYTES)


async def test_steady_tokens_come_in_fewer_events_and_leave_the_connection_usable(standin):
    texts = []

    async def emit(events):
        texts.extend(event.delta for event in events if isinstance(event, Text))

    async with client_of(standin.url) as client:
        stream = await client.start_run(thread_id := await new_thread(client), body_of("@tokens 60 0.01"))
        outcome = await Follower(client, thread_id, stream.run_id, None, emit).follow(stream)
        assert await client.models()
    assert outcome.answer == "".join(texts) == words(60) and len(texts) < 45


async def test_a_proxy_that_compresses_although_it_was_asked_not_to_is_understood():
    async def answer(request):
        is_stream = request.path.endswith("/stream")
        body = b"event: end\n\n" if is_stream else b'{"models": [{"name": "m"}]}'
        kind = "text/event-stream" if is_stream else "application/json"
        return web.Response(body=gzip.compress(body), content_type=kind, headers={"Content-Encoding": "gzip"})

    (app := web.Application()).add_routes([web.route("*", "/behind/api/{path:.*}", answer)])
    async with (
        TestServer(app, host="127.0.0.1") as server,
        aclosing(Gateway(GatewaySettings(deerflow_url=str(server.make_url("/behind"))))) as client,
    ):
        assert [model.name for model in await client.models()] == ["m"]
        async with aclosing(await client.start_run("t", {})) as stream:
            assert [data async for data in stream.body] == [b"event: end\n\n"]
