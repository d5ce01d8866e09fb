"""The processes of one round: NATS, a Gateway, and a host."""

import asyncio
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import click
import psutil

REAL_GATEWAY = ("DEERFLOW_URL", "DEERFLOW_USERNAME", "DEERFLOW_PASSWORD")
PEER = "synadia-ai-nats-deerflow-channel==0.2.0"
PEER_VENV = Path(__file__).parents[1] / ".venv-peer"


def peer_command() -> list[str]:
    """Installs the peer in an environment of its own, on this Python."""
    program = PEER_VENV / "bin/deerflow-nats-channel"
    if not program.exists():
        subprocess.run(["uv", "venv", "--quiet", "--clear", "--python", sys.executable, PEER_VENV], check=True)
        install = ["uv", "pip", "install", "--quiet", "--compile-bytecode", "--python", str(PEER_VENV), PEER]
        subprocess.run(install, check=True)
    return [str(program)]


@asynccontextmanager
async def child(
    *command: str, env: dict[str, str] | None = None, cwd: Path | None = None
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Runs with an empty home and none of the user's settings."""
    with tempfile.TemporaryDirectory() as home:
        process = await asyncio.create_subprocess_exec(
            *command,
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.environ["PATH"], "HOME": home, **(env or {})},
        )
        try:
            yield process
        finally:
            if process.returncode is None:
                process.kill()
            await process.wait()


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


async def until_listening(port: int) -> None:
    async with asyncio.timeout(30):
        while True:
            with suppress(ConnectionRefusedError):
                return (await asyncio.open_connection("127.0.0.1", port))[1].close()
            await asyncio.sleep(0.02)


@asynccontextmanager
async def gateway(*, real: bool = False, version: str = "2.0") -> AsyncIterator[dict[str, str]]:
    """The environment that leads a host to the real Gateway, or to a new stand-in.

    2.1 refuses the peer's request. The stand-in's buffer holds a whole burst, since the peer cannot recover from an
    overrun.
    """
    if real:
        if missing := [variable for variable in REAL_GATEWAY if variable not in os.environ]:
            raise click.UsageError(f"A real Gateway needs {', '.join(missing)}")
        yield {variable: os.environ[variable] for variable in REAL_GATEWAY}
        return
    flags = ["--version", version, "--buffer-events", "100000"]
    async with child(sys.executable, "-m", "cosmo_deerflow.testing", *flags) as process:
        assert process.stdout
        yield {"DEERFLOW_URL": (await process.stdout.readline()).decode().strip()}


@asynccontextmanager
async def host(
    side: str, nats_url: str, gateway: dict[str, str], *flags: str, checkout: Path | None = None
) -> AsyncIterator[tuple[str, psutil.Process]]:
    """Starts the `peer`, or ours from this or another `checkout`. Yields its `agent.owner.name` and its process."""
    owner = f"b{secrets.token_hex(4)}"
    # The peer's session is its thread, which must be new on a Gateway that outlives the round.
    name = owner if side == "peer" else "default"
    command = peer_command() if side == "peer" else [sys.executable, "-m", "cosmo_deerflow"]
    session = ["--session", name] if side == "peer" else []
    arguments = ["start", "--owner", owner, "--nats-url", nats_url, *session, *flags]
    async with child(*command, *arguments, env=gateway, cwd=checkout) as run:  # `-m` looks there first
        yield f"df.{owner}.{name}", psutil.Process(run.pid)
