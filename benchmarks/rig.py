"""The processes of one round: NATS, a Gateway, and a host."""

import asyncio
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import psutil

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


@asynccontextmanager
async def stand_in() -> AsyncIterator[str]:
    """Acts as 2.0, since 2.1 refuses the peer's request. Its buffer holds a whole burst, since the peer
    cannot recover from an overrun."""
    flags = ["--version", "2.0", "--buffer-events", "100000"]
    async with child(sys.executable, "-m", "cosmo_deerflow.testing", *flags) as process:
        assert process.stdout
        yield (await process.stdout.readline()).decode().strip()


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
