import asyncio
import json
import os
import re
import shlex
import sys

import pytest

from tests.harness.callers import dispatch, orchestrating, output_of
from tests.harness.processes import BIN, ROOT, Child, cli, cli_here, free_port
from tests.project.programs import cosmo, printed, run


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def steps_for(project):
    """The text under each numbered step."""
    return [text.strip() for text in re.split(r"(?m)^\d\. .*\n", printed(cli_here("init", project)))[1:]]


def wire(project):
    """Edits brain.py as `init` says, and gives the steps after that."""
    builder, argument, *rest = steps_for(project)
    brain = project / "brain.py"
    text = brain.read_text().replace("async def main", f"{builder}\n\n\nasync def main")
    brain.write_text(text.replace("await run_brain(\n", f"await run_brain(\n{argument}\n"))
    return rest


def test_init_adds_the_module_in_our_neurons_folder_and_changes_nothing_else(project):
    before = files_in(project)
    assert printed(cli("init", cwd=project)).startswith("Wrote neurons/deerflow.py.")
    after = files_in(project)
    assert after == before | {"neurons/deerflow.py": (ROOT / "neurons/deerflow.py").read_bytes()}
    assert "up to date" in printed(cli_here("init", project))
    assert files_in(project) == after


def test_init_keeps_a_module_that_the_user_wrote(project):
    (project / "neurons/deerflow.py").write_bytes(b"# mine \xff\n")
    before = files_in(project)
    assert "differs from ours" in printed(cli_here("init", project))
    assert files_in(project) == before


def test_init_does_not_write_through_a_dangling_link(project, tmp_path):
    (project / "neurons/deerflow.py").symlink_to(tmp_path / "elsewhere.py")
    assert printed(cli_here("init", project)).startswith("Kept")
    assert not (tmp_path / "elsewhere.py").exists()


def test_init_outside_a_project_says_how_to_make_one(tmp_path):
    result = cli_here("init", tmp_path / "typo")
    [line] = result.stderr.splitlines()
    assert result.returncode == 2 and "`cosmo init " in line
    assert list(tmp_path.iterdir()) == []


def test_a_module_that_cannot_be_written_is_a_one_line_error(project):
    (project / "neurons/deerflow.py").mkdir()
    result = cli_here("init", project)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and "cannot be written" in line


def test_init_lists_only_the_steps_that_are_left(project):
    rest = wire(project)
    assert steps_for(project) == rest
    brain = project / "brain.py"
    brain.write_text(brain.read_text().replace("build_deerflow(synapse),", "# build_deerflow(synapse),"))
    assert steps_for(project) == ["build_deerflow(synapse),", *rest]


@pytest.mark.slow
async def test_after_the_printed_steps_cosmos_own_tools_work_with_deerflow(project, gateway, tmp_path):
    port = free_port()
    url = f"cosmo://127.0.0.1:{port}"
    synapse, brain, trial = wire(project)[-1].replace("\\\n", "").replace("7070", str(port)).splitlines()
    env = gateway.env | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "PYTHONUNBUFFERED": "1"}
    where = ["--url", url, "--namespace", "lab"]
    with Child(BIN / "cosmo", *shlex.split(synapse)[1:], "--port", port, env=env) as bus:
        bus.wait_for(re.escape(url))
        with (
            Child("env", *shlex.split(brain), env=env, cwd=project) as host,
            Child(BIN / "cosmo", "prism", "--tail", "--json", *where) as prism,
        ):
            host.wait_for("type a request")
            assert "What is NATS?" in printed(run(*shlex.split(trial), env=env))
            listed = {row["id"]: row for row in json.loads(cosmo("registry", "list", "--json", *where))}
            prism.wait_for('"REGISTER"')
            async with orchestrating(url, "lab") as orchestrator:
                output_of(await dispatch(orchestrator, prompt="@todos", mode="pro", stream=True))
                async with await orchestrator.dispatch(neuron="deerflow", input={"prompt": "@options"}) as pathway:
                    await orchestrator.respond_to_clarification(await pathway.wait(60), answer="SQLite")
                    output_of(await pathway.wait(60))
            await asyncio.to_thread(prism.wait_for, r'"AGENT_OUTPUT".*SQLite.*\n')
            signals = prism.log
            assert "Traceback" not in host.log
    assert (listed["deerflow"]["role"], listed["deerflow"]["capabilities"]) == ("neuron", ["deerflow", "research"])
    types = {json.loads(line)["type"] for line in signals.splitlines()}
    assert types >= {"TASK", "PLAN", "TOOL_CALL", "TOOL_RESULT", "CONTEXT_SYNC", "CLARIFICATION", "AGENT_OUTPUT"}
    (tmp_path / "signals.jsonl").write_text(signals)
    cosmo("validate", "--strict", tmp_path / "signals.jsonl")


@pytest.mark.slow
def test_the_terminal_receptor_in_the_docs_asks_and_answers(project, gateway):
    wire(project)
    page = (ROOT / "docs/cosmo-projects.md").read_text()
    (project / "receptors/terminal.py").write_text(re.search(r"(?s)# receptors/terminal.py\n(.*?)```", page)[1])

    def ask(*args):
        return printed(run(sys.executable, "brain.py", "ask", *args, cwd=project, env=gateway.env))

    question = ask("@options")
    assert "Which database?" in question and "2. SQLite" in question
    answer = ask("2", "--conversation", re.search(r"--conversation (\S+)", question)[1])
    assert answer.startswith("echo: ") and "SQLite" in answer
