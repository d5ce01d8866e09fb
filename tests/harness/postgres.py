"""A PostgreSQL server of the test's own, on loopback."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.harness.processes import Child, free_port

AS_USER = {"user": "postgres"} if os.geteuid() == 0 else {}  # the server refuses to run as root


def _programs():
    if found := sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [*filter(None, [shutil.which("initdb")])]:
        return Path(found[-1]).parent
    assert not os.environ.get("CI"), "PostgreSQL is not installed"
    pytest.skip("needs PostgreSQL's server")


class _Server(Child):
    def _start(self, command, env, cwd):
        return subprocess.Popen(command, stdout=self._output, stderr=self._output, env=env, cwd=cwd, **AS_USER)


class PostgresServer:
    """Can be killed and started again on its port."""

    def __init__(self):
        self._bin = _programs()
        self.port = free_port()
        self._folder = tempfile.TemporaryDirectory()
        if AS_USER:
            shutil.chown(self._folder.name, **AS_USER)
        self._run("initdb", "-A", "trust", "-U", "postgres", "-E", "UTF8", "--no-sync", "-D", self._folder.name)
        self.start()

    def start(self):
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "fsync=off", "max_connections=300"]
        flags = [part for setting in settings for part in ("-c", setting)]
        self.child = _Server(self._bin / "postgres", "-D", self._folder.name, "-p", self.port, *flags, cwd="/")
        self.child.wait_for("ready to accept connections", 60)

    def kill(self):
        """As `kill -9` of all its processes."""
        self.child.process.send_signal(signal.SIGSTOP)
        workers = psutil.Process(self.child.process.pid).children()
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        self.child.__exit__()
        psutil.wait_procs(workers, timeout=2)

    def url(self, database):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def sql(self, statement, url=None):
        return self._run("psql", "-XAtc", statement, url or self.url("postgres"))

    def new_database(self, like=None):
        """The URL of a new database: an empty one, or a copy of the one at the URL `like`."""
        url = self.url(name := f"d{secrets.token_hex(6)}")
        self.sql(f"CREATE DATABASE {name}")
        if like:
            self._run("psql", "-Xq", url, input=self._run("pg_dump", like))
        return url

    def _run(self, program, *args, input=None):
        command = [self._bin / program, *args]
        done = subprocess.run(command, input=input, capture_output=True, text=True, cwd="/", **AS_USER)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.child.process.send_signal(signal.SIGQUIT)
        self.child.process.wait()
        self.child.__exit__()
        self._folder.cleanup()
