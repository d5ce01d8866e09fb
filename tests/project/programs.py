"""Running a program as its user would."""

import os
import subprocess

from tests.harness.processes import BIN


def run(*command, env=None, input="", timeout=100, **options):
    arguments = [*map(str, command)]
    environment = os.environ | (env or {})
    return subprocess.run(
        arguments, env=environment, input=input, capture_output=True, text=True, timeout=timeout, **options
    )


def printed(result):
    """The output of a program that succeeded."""
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout


def cosmo(*args):
    return printed(run(BIN / "cosmo", *args))
