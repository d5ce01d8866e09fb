"""The manual's samples run, its commands parse, and its links lead somewhere."""

import ast
import asyncio
import re
import shlex

import pytest

from cosmo_deerflow.cli.main import group
from cosmo_deerflow.settings.loading import load_settings
from tests.harness.processes import ROOT, free_port

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def samples(language):
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        # tests/team runs the team's Python on the NATS that it needs, and test_tutorial.py runs the other two pages.
        if language != "python" or page.name not in ("team.md", "tutorial.md", "calling.md")
        for number, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))
    ]


@pytest.mark.parametrize("code", samples("python"))
async def test_a_python_sample_runs(code, standin, embed_host, nats_server, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEERFLOW_URL", standin.url)
    host = await embed_host(standin, owner="acme", namespace="dev", nats_url=nats_server.url)
    code = code.replace("nats://127.0.0.1:4222", nats_server.url).replace("8770", str(free_port()))
    program = compile(code, "sample", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if running := await asyncio.to_thread(eval, program, {}):  # one with no `await` would block the host
        await running
    await host.stop()
    printed = capsys.readouterr().out
    assert bool(printed) == ("print(" in code)
    assert ("echo: " in printed) == bool(standin.runs)


@pytest.mark.parametrize("code", samples("toml"))
def test_a_config_sample_loads(code, tmp_path):
    (path := tmp_path / "config.toml").write_text(code)
    assert load_settings(config_file=path).owner


@pytest.mark.parametrize("code", [sample for sample in samples("sh") if "cosmo-deerflow " in sample.values[0]])
def test_the_commands_of_a_shell_sample_parse(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = re.findall(r"(?:^|\| )cosmo-deerflow ([^|>\n]*)", code, re.M)
    assert lines
    for name, *args in (shlex.split(line, comments=True) for line in lines):
        for named_file in (arg for arg in args if re.fullmatch(r"[\w-]+\.[a-z]+", arg)):
            (tmp_path / named_file).touch()
        command = group.get_command(None, name)
        if name == "callers":
            command, args = command.commands[args[0]], args[1:]
        assert command.make_context(name, args).params


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_pages_and_headings_that_exist(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
