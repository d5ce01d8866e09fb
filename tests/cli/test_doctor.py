import asyncio
import json
import sys

import httpx
import pytest

from cosmo_deerflow.testing import StandInGateway
from tests.harness.gateways import LOGIN, GatewayAt
from tests.harness.processes import Child, cli, cli_here, free_port


async def doctor(*flags, env=None):
    result = await asyncio.to_thread(cli_here, "doctor", "--owner", "me", *flags, env=env)
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1) and "s3cret" not in result.stdout + result.stderr
    return [name for name, holds in report["checks"].items() if not holds], " ".join(report["messages"])


async def test_all_holds_on_a_working_set_up(gateway, nats_server):
    assert await doctor("--nats-url", nats_server.url, env=gateway.env) == ([], "")


async def test_what_is_down_is_named_with_the_next_step_and_no_secret():
    port = free_port()
    failed, advice = await doctor(
        *("--nats-url", f"nats://me:s3cret@127.0.0.1:{port},nats://me:s3cret@127.0.0.1:{port}"),
        *("--deerflow-url", f"http://me:s3cret@127.0.0.1:{port}/?key=s3cret"),
        *("--synapse", f"nats://s3cret@127.0.0.1:{port}"),
        *("--deerflow-cookie", "a=s3cret", "--deerflow-csrf-token", "s3cret", "--deerflow-password", "s3cret"),
    )
    assert failed == ["nats_reachable", "synapse_reachable", "deerflow_reachable"]
    assert "start nats-server" in advice and "Start DeerFlow" in advice


@pytest.mark.parametrize(
    "url", ["http://me:s3cret@host", "nats://me:s3cret@host:port", "nats://me:s3cret/@", "me:s3,cret@x:y"]
)
async def test_a_malformed_nats_url_is_not_quoted(standin, url):
    assert (await doctor("--nats-url", url, "--deerflow-url", standin.url))[0] == ["nats_reachable"]


async def test_a_wrong_password_is_named_and_tried_once(nats_server):
    async with StandInGateway(login=LOGIN) as standin:
        env = {"DEERFLOW_URL": standin.url, "DEERFLOW_USERNAME": LOGIN[0], "DEERFLOW_PASSWORD": "s3cret"}
        failed, advice = await doctor("--nats-url", nats_server.url, env=env)
    assert (failed, standin.logins) == (["deerflow_login"], 1) and "deerflow_password" in advice


@pytest.mark.parametrize("page", [False, True])
async def test_a_url_that_is_not_deerflow_is_named(nats_server, tmp_path, page):
    if page:
        (tmp_path / "api/models").mkdir(parents=True)
    port = free_port()
    with Child(sys.executable, "-u", "-m", "http.server", "-b", "127.0.0.1", port, cwd=tmp_path) as server:
        server.wait_for("Serving")
        failed, advice = await doctor("--nats-url", nats_server.url, "--deerflow-url", f"http://127.0.0.1:{port}")
    assert failed == ["deerflow_reachable"] and "not DeerFlow" in advice and "deerflow_url" in advice


async def test_memory_an_unknown_model_and_missing_jetstream_are_named(standin, nats_server):
    standin.memory = True
    flags = ["--nats-url", nats_server.url, "--deerflow-url", standin.url, "--model", "gpt", "--object-store", "up"]
    failed, advice = await doctor(*flags, "--job-queue", "JOBS")
    assert failed == ["object_store", "job_queue", "deerflow_model", "conversations_private"]
    assert "job_queue needs JetStream" in advice


async def test_the_memory_check_covers_the_neuron_whatever_the_session(standin, shared_nats):
    standin.memory = True
    flags = ["--nats-url", shared_nats.url, "--deerflow-url", standin.url, "--session", "team"]
    assert (await doctor(*flags))[0] == []
    for neuron in (["--no-synadia"], ["--namespace", "dev"]):
        assert (await doctor(*flags, *neuron))[0] == ["conversations_private"]


async def test_the_in_memory_back_end_a_missing_assistant_and_an_open_neuron_are_named(standin, shared_nats):
    standin.database, standin.agents = "memory", ["my-analyst"]
    flags = ["--nats-url", shared_nats.url, "--deerflow-url", standin.url, "--allowed-senders", "U" + "A" * 55]
    failed, advice = await doctor(*flags, "--namespace", "dev", "--allowed-assistants", "My_Analyst,my-analist")
    assert failed == ["neuron_apart", "deerflow_assistants", "deerflow_search"] and not standin.threads
    assert "'my-analist'; did you mean my-analyst?" in advice and "database.backend" in advice


async def test_the_tools_are_checked_too(standin, shared_nats, tmp_path):
    (config := tmp_path / "config.toml").write_text("[tools.price]\nneuron = 'pricing'")
    flags = ["--nats-url", shared_nats.url, "--deerflow-url", standin.url, "--config-file", config]
    failed, advice = await doctor(*flags)
    assert failed == ["tools_config"] and "tools_token" in advice


def test_the_command_prints_json_and_exits_1_on_a_failure():
    result = cli("doctor", "--max-runs", "many")
    assert (result.returncode, json.loads(result.stdout)["checks"]) == (1, {"config": False})


async def test_a_bad_setting_fails_the_config_check():
    assert (await doctor("--max-runs", "many"))[0] == ["config"]


@pytest.mark.parametrize("csrf_apart", [False, True])
async def test_a_cookie_stands_in_for_the_login(gateway, embed_host, csrf_apart):
    form = dict(zip(("username", "password"), gateway.login, strict=True))
    if httpx.get(f"{gateway.url}/api/models").is_success:
        pytest.skip("this Gateway wants no login")
    cookies = httpx.post(f"{gateway.url}/api/v1/auth/login/local", data=form).cookies
    login = {"deerflow_cookie": f"access_token={cookies['access_token']}"}
    if csrf_apart:
        login["deerflow_csrf_token"] = cookies["csrf_token"]
    else:
        login["deerflow_cookie"] += f"; csrf_token={cookies['csrf_token']}"
    async with (await embed_host(GatewayAt(gateway.url), **login)).caller() as caller:
        assert (await caller.ask("@tokens 1")).answer == "w0 "
