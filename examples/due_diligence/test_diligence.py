"""Runs the project as its README says, with a scripted DeerFlow. It needs nats-server on PATH."""

import ast
import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from cosmo_deerflow.testing import Question, ToolCall

COMPANIES = ["Acme", "Globex", "Initech"]
VERDICTS = {"Acme": "offer 4000000", "Globex": "walk away", "Initech": "check its sources"}


def company_of(turn):
    return re.search(r"The company: (\w+)", [*turn.history, turn.prompt][0])[1]


def analyst(turn):
    """Asks about the market, uses its tools, and answers. For Initech it makes up its source."""
    name = company_of(turn)
    if not turn.history:
        return Question("Which market?")
    assert "Assume Europe" in turn.prompt
    if not turn.results:
        asking = [ToolCall(tool, {"prompt": name}) for tool in ("bus_pricing", "bus_legal")]
        return [*asking, ToolCall("web_search", {"query": name})]
    told = {result.name: result.text for result in turn.results}
    url = "https://example.com/made-up" if name == "Initech" else json.loads(told["web_search"])[0]["url"]
    facts = {"lawsuits": int(told["bus_legal"].split()[0]), "summary": f"It is known [citation:{name}]({url})."}
    return json.dumps(json.loads(told["bus_pricing"]) | facts)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(*command, env=None, until=""):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parent, env=env, **pipes) as process:
        try:
            log = ""
            while until not in log:
                line = process.stdout.readline()
                assert line, log
                log += line
            yield process
        finally:
            process.kill()


@pytest.fixture
def brain(deerflow_gateway):
    """Starts NATS and the host, and gives the way to start `brain.py`."""
    nats_port, tools_port = free_port(), free_port()
    env = os.environ | {
        "NATS_URL": f"nats://127.0.0.1:{nats_port}",
        "DEERFLOW_URL": deerflow_gateway.url,
        "COSMO_DEERFLOW_TOOLS_PORT": str(tools_port),
        "COSMO_DEERFLOW_TOOLS_TOKEN": "test-token",
    }
    deerflow_gateway.tools = {"web_search": lambda args: [{"url": f"https://example.com/{args['query']}"}]}
    deerflow_gateway.mcp_servers = {
        "bus": {"type": "http", "url": f"http://127.0.0.1:{tools_port}/mcp", "headers": {"Authorization": "test-token"}}
    }
    host = [sys.executable, "-m", "cosmo_deerflow", "start", "--no-synadia", "--config-file", "deerflow.toml"]
    with ExitStack() as stack:
        stack.enter_context(running("nats-server", "-a", "127.0.0.1", "-p", str(nats_port), until="Server is ready"))
        stack.enter_context(running(*host, env=env, until="serving the Neuron"))
        yield lambda: running(sys.executable, "brain.py", "q3", *COMPANIES, env=env)


def verdicts(brain):
    with brain() as process:
        printed, _ = process.communicate(timeout=60)
    assert process.returncode == 0, printed
    return ast.literal_eval(printed)["output"]


def test_killed_halfway_and_run_again_it_gives_every_verdict_and_pays_nothing_twice(deerflow_gateway, brain):
    halfway, killed = threading.Barrier(4), threading.Event()
    steps = {"Acme": 3, "Globex": 1, "Initech": 3}  # the model call in which each is when the brain dies

    async def interrupted(turn):
        name = company_of(turn)
        steps[name] -= 1
        if steps[name] == 0:
            await asyncio.to_thread(halfway.wait, 60)
            await asyncio.to_thread(killed.wait, 60)
        return analyst(turn)

    deerflow_gateway.script = interrupted
    with brain():
        halfway.wait(60)
    killed.set()

    assert verdicts(brain) == VERDICTS
    assert verdicts(brain) == VERDICTS
    # One call to ask, one to use the tools and one to answer, as if nothing had happened.
    assert [deerflow_gateway.model_calls(name) for name in COMPANIES] == [3, 3, 3]
    assert len(deerflow_gateway.runs) == 2 * len(COMPANIES)
