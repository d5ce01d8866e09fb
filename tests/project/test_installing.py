"""The package as users get it: installed outside the checkout, with no extras and no pins of ours."""

import os
import shutil
import sys

import pytest

from tests.harness.processes import ROOT
from tests.project.programs import printed, run

# Read at import, before the suite moves HOME: uv's cache and index settings are under the real one.
USERS_HOME = {name: os.environ[name] for name in ("HOME", "XDG_CONFIG_HOME") if name in os.environ}
UV = shutil.which("uv")

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not UV, reason="uv is not installed"), pytest.mark.timeout(600)]


def uv(*args, cwd):
    printed(run(UV, *args, cwd=cwd, env={"UV_SYSTEM_CERTS": "1"} | USERS_HOME, timeout=500))


def wheel(folder):
    """Built from a copy, since setuptools leaves files in the tree that it builds."""
    shutil.copytree(ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    uv("build", "--python", sys.executable, "--out-dir", "dist", "source", cwd=folder)
    [built] = folder.glob("dist/*.whl")
    return built


def git_url(_):
    """The last commit, without any changes since."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_package_runs_the_demo_and_init_and_has_no_neurons_package(source, tmp_path, project):
    uv("venv", "--python", sys.executable, "venv", cwd=tmp_path)
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/cosmo-deerflow"
    uv("pip", "install", "--python", python, source(tmp_path), cwd=tmp_path)
    assert printed(run(command, "demo", cwd=tmp_path)).endswith("4 steps: 4 ok\n")
    assert "No module named 'neurons'" in run(python, "-c", "import neurons", cwd=tmp_path).stderr
    printed(run(command, "init", cwd=project))
    printed(run(python, "-c", "from neurons.deerflow import AXON", cwd=project))
