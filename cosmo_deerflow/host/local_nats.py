"""A `nats-server` of our own on loopback, for `start --local` and the demo."""

import asyncio
import json
import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from cosmo_deerflow.errors import BadSetting, Unreachable

ANY_PORT = -1
STARTUP_S = 10


def nats_server_path() -> str:
    # Debian installs it in /usr/sbin, which is not on an ordinary user's PATH.
    found = shutil.which("nats-server", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
    if found is None:
        raise BadSetting("nats-server is not installed: `apt-get install nats-server` or `brew install nats-server`")
    return found


@asynccontextmanager
async def local_nats(*ports: int, jetstream: bool = False) -> AsyncIterator[str]:
    """Yields the URL of a server on the first of `ports` that is free, or else on any port."""
    with tempfile.TemporaryDirectory(prefix="cosmo-deerflow-") as folder:
        for port in (*ports, ANY_PORT):
            storage = ["-js", "-sd", folder] if jetstream else []
            server = await asyncio.create_subprocess_exec(
                *(
                    nats_server_path(),
                    "-a",
                    "127.0.0.1",
                    "-p",
                    str(port),
                    "--ports_file_dir",
                    folder,
                    *storage,
                ),
                stderr=asyncio.subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C must not end it before we have drained
            )
            try:
                if url := await _url(server, Path(folder)):
                    yield url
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
