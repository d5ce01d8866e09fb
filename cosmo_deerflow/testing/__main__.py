"""Serve a stand-in Gateway until SIGTERM or Ctrl-C. The first line of output is its URL."""

import argparse
import asyncio
import contextlib
import json
import signal
from pathlib import Path

from .gateway import StandInGateway


def _login(text: str) -> tuple[str, str]:
    email, _, password = text.partition(":")
    if not email or not password:
        raise argparse.ArgumentTypeError("expected EMAIL:PASSWORD")
    return email, password


def _mcp_servers(path: str) -> object:
    try:
        return json.loads(Path(path).read_bytes())["mcpServers"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read mcpServers from {path}: {error}") from None


async def _serve(gateway: StandInGateway) -> None:
    stop = asyncio.Event()
    with contextlib.suppress(NotImplementedError):  # Windows loops have no signal handlers.
        for signum in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signum, stop.set)
    async with gateway:
        print(gateway.url, flush=True)
        await stop.wait()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m cosmo_deerflow.testing", description=__doc__)
    parser.add_argument("--port", type=int, default=0, help="port on 127.0.0.1 (default: any free one)")
    parser.add_argument("--version", choices=["2.0", "2.1"], default="2.1", help="DeerFlow version to act as")
    parser.add_argument("--login", type=_login, metavar="EMAIL:PASSWORD", help="require this login")
    parser.add_argument(
        "--account",
        dest="accounts",
        type=_login,
        action="append",
        default=[],
        metavar="EMAIL:PASSWORD",
        help="one more account, which is no admin",
    )
    parser.add_argument("--internal-token", metavar="TOKEN", help="accept this as DeerFlow's internal token")
    parser.add_argument("--memory", action="store_true", help="turn long-term memory on")
    parser.add_argument("--convert-documents", action="store_true", help="write a .md beside each uploaded document")
    parser.add_argument("--database", choices=["sqlite", "postgres", "memory"], default="sqlite", help="act as this")
    parser.add_argument(
        "--extensions-config",
        dest="mcp_servers",
        type=_mcp_servers,
        default={},
        metavar="FILE",
        help="call the MCP servers of this extensions_config.json",
    )
    parser.add_argument("--buffer-events", type=int, default=256, metavar="N", help="events kept per run")
    parser.add_argument("--progress-s", type=float, default=5, metavar="S", help="time between token totals mid-run")
    options = vars(parser.parse_args())
    options["accounts"] = dict(options["accounts"])
    try:
        asyncio.run(_serve(StandInGateway(**options)))
    except (OSError, OverflowError, ValueError) as exc:
        parser.exit(1, f"{parser.prog}: {exc}\n")


if __name__ == "__main__":
    main()
