import asyncio
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager

import aiohttp
import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.client.conftest import on_gateways
from tests.harness.processes import cli, free_port
from tests.project.programs import printed


@asynccontextmanager
async def rewording(gateway, replacements):
    """The URL of a proxy that rewords prompts, so that the script acts as a model with a mind of its own."""

    async def forward(request):
        body = await request.read()
        for old, new in replacements.items():
            body = body.replace(old, new)
        headers = {name: request.headers[name] for name in ("Content-Type", "Range") if name in request.headers}
        async with session.request(request.method, request.path_qs, data=body, headers=headers) as reply:
            response = web.StreamResponse(status=reply.status, headers=reply.headers)
            await response.prepare(request)
            async for data in reply.content.iter_any():
                await response.write(data)
        return response

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", forward)
    async with aiohttp.ClientSession(gateway.url) as session, TestServer(app) as server:
        yield str(server.make_url(""))


@contextmanager
def at_the_question():
    """A demo that waits for a person at a terminal, and that terminal's keyboard."""
    keyboard, terminal = pty.openpty()
    command = [sys.executable, "-m", "cosmo_deerflow", "demo"]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as demo:
        try:
            seen = b""
            while b"Your answer [2]: " not in seen:
                seen += (data := demo.stdout.read1())
                assert data, seen
            yield demo, keyboard
        finally:
            demo.terminate()
            os.close(keyboard)
            os.close(terminal)


def test_with_no_url_the_demo_shows_every_step_on_the_stand_in_and_writes_no_file(tmp_path):
    deployment = {"NATS_URL": f"nats://127.0.0.1:{free_port()}", "NATS_SESSION": "ops", "COSMO_DEERFLOW_MODEL": "gpt"}
    deployment |= {"XDG_STATE_HOME": str(tmp_path), "COSMO_DEERFLOW_JOB_STORE": f"sqlite:///{tmp_path}/users.db"}
    result = cli("demo", cwd=tmp_path, env=deployment)
    shown = printed(result)
    assert "stand-in" in shown and "agents.prompt.df.demo.default" in shown
    for part in ("AGENT_OUTPUT Plan done.", "w0 w1 w2", "Which database?", "echo: SQLite", "[report.md, 1,033 bytes]"):
        assert part in shown
    assert shown.endswith("4 steps: 4 ok\n")
    assert (result.stderr, list(tmp_path.iterdir())) == ("", [])


@on_gateways
@pytest.mark.slow
def test_a_url_in_the_environment_makes_the_demo_use_that_deerflow(gateway):
    shown = printed(cli("demo", env=gateway.env))
    assert shown.startswith(f"DeerFlow: {gateway.url}\n") and "stand-in" not in shown
    assert shown.endswith("4 steps: 4 ok\n")


@pytest.mark.parametrize("source", ["flag", "file"])
@pytest.mark.slow
def test_a_deerflow_that_is_down_fails_before_any_step(source, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    url, config = f"http://me:hunter2@{address}", tmp_path / "config.toml"
    config.write_text(f'deerflow_url = "{url}"')
    result = cli("demo", *(["--deerflow-url", url] if source == "flag" else ["--config-file", config]))
    assert (result.returncode, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert address in line and "Start DeerFlow" in line and "hunter2" not in line


@pytest.mark.slow
async def test_a_step_that_fails_is_named_and_the_demo_exits_1(standin):
    async with rewording(standin, {b"@todos": b"@fail 401", b"@artifact": b"@fail 402"}) as url:
        result = await asyncio.to_thread(cli, "demo", "--deerflow-url", url)
    assert result.returncode == 1
    assert re.findall(r"failed: .*?\b(40\d)\b", result.stdout) == ["401", "402"]
    assert result.stdout.endswith("4 steps: 2 failed, 2 ok\n")


@pytest.mark.slow
async def test_what_a_model_chooses_not_to_do_is_neither_ok_nor_a_failure(standin):
    standin.memory = True  # DeerFlow's default
    async with rewording(standin, {b"@todos": b"@ask", b"@options": b"", b"@artifact": b""}) as url:
        shown = printed(await asyncio.to_thread(cli, "demo", "--deerflow-url", url))
    assert "not shown: the model chose not to ask" in shown
    assert "not shown: the model chose not to present a file" in shown
    assert shown.endswith("4 steps: 2 ok, 2 not shown\n")


@pytest.mark.slow
def test_a_person_answers_at_a_terminal_and_the_models_echo_cannot_drive_it():
    with at_the_question() as (demo, keyboard):
        os.write(keyboard, "Duck\x1b]0;title\x07\x9b2JDB\n".encode())
        rest = demo.stdout.read().decode()
        assert demo.wait() == 0
    assert "echo: Duck\ufffd]0;title\ufffd\ufffd2JDB\n" in rest


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_an_interrupted_demo_leaves_no_server_behind(number):
    with at_the_question() as (demo, _):
        [server] = psutil.Process(demo.pid).children()
        demo.send_signal(number)
        assert b"Traceback" not in demo.stdout.read()
        assert demo.wait() == 130
    assert not server.is_running()
