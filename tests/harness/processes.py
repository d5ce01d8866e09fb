"""`nats-server`, the stand-in Gateway and our commands, as subprocesses on loopback."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import pytest
from click.testing import CliRunner

from cosmo_deerflow.cli.main import main
from cosmo_deerflow.host.local_nats import nats_server_path
from tests.harness.forked import ForkedPopen

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
BIN = Path(sys.executable).parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def cli(*args, env=None, **options):
    """Runs `cosmo-deerflow` to its end."""
    command = [sys.executable, "-m", "cosmo_deerflow", *map(str, args)]
    options = {"capture_output": True, "text": True, "timeout": 60} | options
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.run(command, env=os.environ | (env or {}), **options)


def cli_here(*args, env=None):
    """As `cli`, but in this process, which saves a second. For commands that handle no signal and read no stdin."""
    with CliRunner().isolation(env=env) as (stdout, stderr, _), patch("sys.argv", ["cosmo-deerflow", *map(str, args)]):
        with pytest.raises(SystemExit) as exit:
            main()
        sys.stdout.flush()
        return subprocess.CompletedProcess(
            args, exit.value.code or 0, stdout.getvalue().decode(), stderr.getvalue().decode()
        )


class Child:
    """A process whose stdout and stderr go to `log`."""

    def __init__(self, *command, env=None, cwd=None):
        self._output = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self.process = self._start([*map(str, command)], os.environ | (env or {}), cwd)

    def _start(self, command, env, cwd):
        output = self._output
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env, cwd=cwd)

    @property
    def log(self):
        return Path(self._output.name).read_text(errors="replace")

    def wait_for(self, pattern, timeout_s=30):
        """Blocks until the log matches. From a test that serves something itself, use asyncio.to_thread."""
        until = time.monotonic() + timeout_s
        while True:
            running = self.process.poll() is None
            if match := re.search(pattern, self.log):
                return match
            assert running and time.monotonic() < until, f"no {pattern!r} in:\n{self.log}"
            time.sleep(0.02)

    def terminate(self):
        self.process.send_signal(signal.SIGTERM)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._output.close()


class Command(Child):
    """A serving `cosmo-deerflow` command."""

    def __init__(self, *args, **options):
        super().__init__(sys.executable, "-m", "cosmo_deerflow", *args, **options)
        self._has_neuron = args[:1] == ("start",) and "--namespace" in args

    def ready(self):
        self.wait_for("serving the Neuron|standing by" if self._has_neuron else "serving|standing by")
        return self


class ForkedCommand(Command):
    """The same, forked from a process that has done its imports. Its memory says nothing of a real host's."""

    def _start(self, command, env, cwd):
        with open(os.devnull) as nothing:
            streams = [nothing.fileno(), self._output.fileno(), self._output.fileno()]
            return ForkedPopen(command[3:], streams, cwd, env)


class StandInProcess(Child):
    def __init__(self, *args):
        super().__init__(sys.executable, "-m", "cosmo_deerflow.testing", *args)
        self.url = self.wait_for(r"(http://\S+)\n")[1]


class NatsServer:
    """Can be stopped and started again on its port. `config` is the text of a config file."""

    def __init__(self, *args, config=None, program=None, env=None):
        self._env = env
        self._program = program or nats_server_path()
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self._folder = tempfile.TemporaryDirectory()
        self._args = [*args, *([] if "store_dir" in (config or "") else ["-sd", self._folder.name])]
        if config:
            self.config_file = Path(self._folder.name, "nats.conf")
            self.config_file.write_text(config.replace("/var/lib/nats", self._folder.name))
            self._args += ["-c", self.config_file]
        self.start()

    def start(self):
        self.child = Child(self._program, "-a", "127.0.0.1", "-p", self.port, *self._args, env=self._env)
        self.child.wait_for("Server is ready")

    def stop(self):
        self.child.__exit__()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._folder.cleanup()
