import ast
import asyncio
import re
import secrets
import sys

import pytest

import cosmo_deerflow
import cosmo_deerflow.testing
from tests.client.conftest import on_gateways
from tests.harness.callers import until, unwrapped, words
from tests.harness.processes import ROOT, Child
from tests.project.programs import printed, run

EXAMPLES = ROOT / "examples"


def example(name, env=None, input="", args=()):
    result = run(sys.executable, EXAMPLES / f"{name}.py", *args, env=env, input=input)
    shown = printed(result)
    assert result.stderr == ""
    return unwrapped(shown)


@on_gateways
def test_the_writer_merges_a_study_for_each_of_the_planners_questions(gateway):
    shown = example("planner_and_writer", gateway.env)
    assert shown.startswith("# NATS\n")
    assert re.findall(r"## (Sum up the (\w+).*)\n\necho: \1", shown) == [
        (f"Sum up the {angle} of NATS in one paragraph.", angle) for angle in ("history", "strengths", "limits")
    ]


@on_gateways
def test_a_stock_caller_gets_the_standalone_hosts_answer(gateway):
    assert example("synadia_host", gateway.env) == f"Serving agents.prompt.df.acme.default\n{words(12)}\n"


@on_gateways
def test_a_neuron_answers_deerflow_and_a_synadia_agent_reviews_the_report(gateway):
    lines = example("mixed_team", gateway.env).splitlines()
    assert lines[0].startswith("deerflow: Which database?") and lines[1].startswith("architect: SQLite")
    assert lines[-2:] == ["deerflow: Report ready.", "reviewer: report.md has 65 lines: approved. "]


@on_gateways
def test_a_grant_is_asked_for_once_and_remembered(gateway):
    question, *rest = example("approval", gateway.env, input="yes\n").splitlines()
    assert question.startswith("May I run DeerFlow in ultra mode?")
    assert rest == [
        "NATS: echo: Describe NATS briefly.",
        "The Engram remembers the grant.",
        "Kafka: echo: Describe Kafka briefly.",
    ]


@pytest.mark.slow
async def test_without_a_yes_no_run_starts(standin):
    shown = await asyncio.to_thread(example, "approval", {"DEERFLOW_URL": standin.url})
    assert shown.endswith("Not approved, so nothing was run.\n") and standin.runs == []


def reports(shown):
    return set(re.findall(r"/(\w+): Report ready.\n  report.md, 1033 bytes: # Report\n", shown))


@on_gateways
@pytest.mark.slow
def test_ten_detached_studies_are_collected(gateway):
    assert len(reports(example("detached_studies", gateway.env, args=[secrets.token_hex(4)]))) == 10


@pytest.mark.slow
async def test_detached_studies_that_are_killed_and_run_again_are_paid_for_once(standin):
    env = {"DEERFLOW_URL": standin.url}
    with Child(sys.executable, EXAMPLES / "detached_studies.py", env=env):
        await until(lambda: len(standin.runs) >= 3)
    assert len(reports(await asyncio.to_thread(example, "detached_studies", env))) == len(standin.runs) == 10


@pytest.mark.slow
async def test_the_standalone_host_serves_a_deerflow_whose_memory_is_on(standin):
    standin.memory = True  # DeerFlow's default
    assert words(12) in await asyncio.to_thread(example, "synadia_host", {"DEERFLOW_URL": standin.url})


@pytest.mark.slow
def test_with_no_url_an_example_uses_the_stand_in_and_says_so():
    shown = example("planner_and_writer")
    assert shown.startswith("Using the scripted stand-in") and "# NATS" in shown


def test_examples_and_neurons_import_only_public_names():
    public = {module.__name__: set(module.__all__) for module in (cosmo_deerflow, cosmo_deerflow.testing)}
    for path in [*EXAMPLES.glob("*.py"), *(ROOT / "neurons").glob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("cosmo_deerflow"):
                assert {alias.name for alias in node.names} <= public.get(node.module, set()), path
            elif isinstance(node, ast.Import):
                assert not any(alias.name.startswith("cosmo_deerflow") for alias in node.names), path
