"""`cosmo-deerflow` as a real process, forked from one that has done its imports, which cost a second."""

import asyncio
import fcntl
import multiprocessing
import os
import sys
import termios
import threading
import time
from multiprocessing.connection import Connection

from cosmo_deerflow.cli.main import main

_CONTEXT = multiprocessing.get_context("forkserver")
_COMMANDS = ("ask", "chat", "jobs", "replay", "start", "expose", "attach")
_REAPING = threading.Lock()  # an exit status can be read only once, and tests wait in threads
_CONTEXT.set_forkserver_preload(
    [__name__, "pytest", "jsonschema", *(f"cosmo_deerflow.cli.{name}" for name in _COMMANDS)]
)


def _run(args, streams, cwd, env):
    for number, stream in enumerate(streams):
        os.dup2(stream.fileno(), number)
        stream.close()
    os.setsid()
    if os.isatty(0):  # its own terminal, so that a typed Ctrl-C becomes a signal
        fcntl.ioctl(0, termios.TIOCSCTTY)
    sys.stdin, sys.stdout, sys.stderr = (open(n, "w" if n else "r", closefd=False) for n in range(3))  # noqa: SIM115
    sys.stdin.buffer.raw.name = "<stdin>"
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["cosmo-deerflow", *args]
    main()


class Forked:
    """`streams` are the descriptors of its stdin, stdout and stderr."""

    def __init__(self, args, streams, cwd=None, env=os.environ):
        passed = [Connection(os.dup(stream)) for stream in streams]
        self._process = _CONTEXT.Process(target=_run, args=([*map(str, args)], passed, cwd or os.getcwd(), dict(env)))
        with _REAPING:
            self._process.start()
        self.pid = self._process.pid
        for stream in passed:
            stream.close()

    def poll(self):
        with _REAPING:
            return self._process.exitcode

    async def wait(self):
        while self.poll() is None:
            await asyncio.sleep(0.01)
        return self.poll()

    def kill(self):
        self._process.kill()


class ForkedPopen(Forked):
    """The same, with the methods of `subprocess.Popen`."""

    returncode = property(Forked.poll)

    def wait(self, timeout=60):
        until = time.monotonic() + timeout
        while self.poll() is None:
            assert time.monotonic() < until, "the process does not end"
            time.sleep(0.01)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)
