"""Runs the project as its README says, with a scripted DeerFlow. It needs nats-server on PATH."""

import ast
import asyncio
import json
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import nats
import pytest

from cosmo_deerflow.testing import Question, ToolCall

COMPANIES = ["Acme", "Globex", "Initech"]
VERDICTS = {"Acme": "offer 4000000 for 40 employees", "Globex": "walk away", "Initech": "failed: BAD_OUTPUT"}


def company_of(turn):
    return re.search(r"The company: (\w+)", [*turn.history, turn.prompt][0])[1]


def analyst(turn):
    """Asks about the market, uses its tools, and answers. For Initech it makes up a number and its quote."""
    name = company_of(turn)
    if not turn.history:
        return Question("Which market?")
    if not turn.results:
        asking = [ToolCall(tool, {"prompt": name}) for tool in ("bus_pricing", "bus_legal")]
        return [*asking, ToolCall("web_search", {"query": name})]
    told = {result.name: result.text for result in turn.results}
    [page] = json.loads(told["web_search"])
    about = page["snippet"].replace("40", "9000") if name == "Initech" else page["snippet"]
    quotes = {"price_eur": ("pricing", told["bus_pricing"]), "lawsuits": ("legal", told["bus_legal"])}
    quotes["employees"] = page["url"], about
    data = {field: int(re.search(r"\d+", quote)[0]) for field, (_, quote) in quotes.items()}
    evidence = [{"field": f"/{field}", "source": source, "quote": quote} for field, (source, quote) in quotes.items()]
    return json.dumps({"data": data, "evidence": evidence})


def search(args):
    return [{"url": f"https://example.com/{args['query']}", "snippet": f"{args['query']} has 40 employees."}]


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
    """Starts NATS and the host, and gives the URL of NATS and the way to start `brain.py`."""
    nats_port, tools_port = free_port(), free_port()
    env = os.environ | {
        "NATS_URL": f"nats://127.0.0.1:{nats_port}",
        "DEERFLOW_URL": deerflow_gateway.url,
        "COSMO_DEERFLOW_TOOLS_PORT": str(tools_port),
        "COSMO_DEERFLOW_TOOLS_TOKEN": "test-token",
    }
    deerflow_gateway.script, deerflow_gateway.tools = analyst, {"web_search": search}
    deerflow_gateway.mcp_servers = {
        "bus": {"type": "http", "url": f"http://127.0.0.1:{tools_port}/mcp", "headers": {"Authorization": "test-token"}}
    }
    host = [sys.executable, "-m", "cosmo_deerflow", "start", "--no-synadia", "--config-file", "deerflow.toml"]
    with ExitStack() as stack:
        stack.enter_context(running("nats-server", "-a", "127.0.0.1", "-p", str(nats_port), until="Server is ready"))
        stack.enter_context(running(*host, env=env, until="serving the Neuron"))
        yield env["NATS_URL"], lambda deal: running(sys.executable, "brain.py", deal, *COMPANIES, env=env)


def verdicts(brain):
    with brain as process:
        printed, _ = process.communicate(timeout=90)
    assert process.returncode == 0, printed
    return ast.literal_eval(printed)["output"]


async def until_pricing_is_called(url, start):
    async with await nats.connect(url) as nc:
        tasks = await nc.subscribe("cosmonapse.diligence.TASK")
        await nc.flush()
        with start:
            while json.loads((await tasks.next_msg(60)).data)["directed"]["id"] != "pricing":
                pass


@pytest.mark.slow
def test_killed_while_tools_are_called_and_run_again_it_gives_the_report_of_a_clean_run(deerflow_gateway, brain):
    url, start = brain
    asyncio.run(until_pricing_is_called(url, start("q3")))
    assert verdicts(start("q3")) == VERDICTS
    assert "interrupted" in [run.status for run in deerflow_gateway.runs]  # a job had lost its call

    paid = deerflow_gateway.model_calls()
    assert (verdicts(start("q3")), deerflow_gateway.model_calls()) == (VERDICTS, paid)
    assert verdicts(start("clean")) == VERDICTS
