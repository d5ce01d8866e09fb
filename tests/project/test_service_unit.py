import re
import shutil

import pytest

from cosmo_deerflow.settings.loading import Settings, default_job_store
from tests.harness.processes import ROOT, cli_here
from tests.project.programs import run

UNIT = ROOT / "deploy/cosmo-deerflow.service"


def directive(name):
    return re.search(rf"(?m)^{name}=(.*)", UNIT.read_text())[1]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd-analyze is not installed")
def test_systemd_accepts_the_unit_and_the_teams_drop_in_without_a_warning():
    result = run("systemd-analyze", "verify", UNIT)
    assert result.returncode == 0 and UNIT.name not in result.stderr, result.stderr
    dump = run("env", "SYSTEMD_LOG_LEVEL=debug", "systemd-analyze", "verify", UNIT).stdout
    assert f"DropIn Path: {UNIT}.d/team.conf" in dump


def test_systemd_waits_longer_than_a_drain():
    assert int(directive("TimeoutStopSec")) > Settings().drain_s


def test_the_default_job_store_lies_in_the_folder_that_systemd_keeps(monkeypatch):
    for name, value in re.findall(r"(?m)^Environment=(HOME|XDG_\w+)=(.*)", UNIT.read_text()):
        monkeypatch.setenv(name, value.replace("%S", "/var/lib").replace("%t", "/run"))
    assert default_job_store(Settings()).startswith(f"sqlite:////var/lib/{directive('StateDirectory')}/")


def test_a_bad_setting_exits_with_the_status_that_prevents_a_restart():
    assert cli_here("start", "--max-runs", "many").returncode == int(directive("RestartPreventExitStatus"))
