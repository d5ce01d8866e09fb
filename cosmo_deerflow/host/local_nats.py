"""A `nats-server` of our own on loopback, for `start --local` and the demo."""

import asyncio
import ctypes
import fcntl
import itertools
import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from cosmo_deerflow.errors import BadSetting, Unreachable

ANY_PORT = -1
STARTUP_S = 30
PR_SET_PDEATHSIG = 1


def nats_server_path() -> str:
    # Debian installs it in /usr/sbin, which is not on an ordinary user's PATH.
    found = shutil.which("nats-server", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
    if found is None:
        raise BadSetting("nats-server is not installed: `apt-get install nats-server` or `brew install nats-server`")
    return found


@contextmanager
def claimed_store(folder: Path) -> Iterator[Path]:
    """A folder for JetStream that no other server uses: `folder`, or if that is taken, a numbered one beside it."""
    for number in itertools.count(1):
        store = folder if number == 1 else folder.with_name(f"{folder.name}-{number}")
        try:
            store.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = (store / "lock").open("w")
        except OSError as error:
            problem = BadSetting(f"The job queue cannot be stored in {store}: {error.strerror}")
            raise problem.then("Set XDG_STATE_HOME to a folder that you can write to") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            yield store
            return


def _die_with_parent() -> None:
    """A server left by a killed host would keep the port, and share its store with the next one."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


@asynccontextmanager
async def local_nats(*ports: int, store: Path | None = None, token: str | None = None) -> AsyncIterator[str]:
    """Yields the URL of a server on the first of `ports` that is free, or else on any port.

    It has JetStream if it has a `store`. With a `token`, which the URL then holds, other OS users cannot connect.
    """
    with tempfile.TemporaryDirectory(prefix="cosmo-deerflow-") as folder:
        config = Path(folder, "nats.conf")  # the folder is private, and a command line is not
        config.write_text(f'authorization {{token: "{token}"}}\n' if token else "debug: false\n")
        for port in (*ports, ANY_PORT):
            server = await asyncio.create_subprocess_exec(
                nats_server_path(),
                *("-c", str(config), "-a", "127.0.0.1", "-p", str(port), "--ports_file_dir", folder),
                *(("-js", "-sd", str(store)) if store else ()),
                stderr=asyncio.subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C must not end it before we have drained
                preexec_fn=_die_with_parent,
            )
            try:
                if url := await _url(server, Path(folder)):
                    yield url.replace("://", f"://{token}@") if token else url
                    return
            finally:
                with suppress(ProcessLookupError):
                    server.terminate()
                await server.wait()
    raise Unreachable("nats-server did not start: run it by hand to see why")


async def _url(server: asyncio.subprocess.Process, folder: Path) -> str | None:
    with suppress(TimeoutError):
        async with asyncio.timeout(STARTUP_S):
            while server.returncode is None:
                for file in folder.glob(f"*_{server.pid}.ports"):
                    with suppress(ValueError):  # half written
                        return str(json.loads(file.read_bytes())["nats"][0])
                await asyncio.sleep(0.02)
    return None
