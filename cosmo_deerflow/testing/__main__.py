"""Serve a stand-in Gateway until SIGTERM or Ctrl-C. The first line of output is its URL."""

import argparse
import asyncio
import contextlib
import signal

from .gateway import StandInGateway


def _login(text: str) -> tuple[str, str]:
    email, _, password = text.partition(":")
    if not email or not password:
        raise argparse.ArgumentTypeError("expected EMAIL:PASSWORD")
    return email, password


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
    parser.add_argument("--memory", action="store_true", help="report DeerFlow's memory as enabled")
    parser.add_argument("--buffer-events", type=int, default=256, metavar="N", help="events kept per run")
    try:
        asyncio.run(_serve(StandInGateway(**vars(parser.parse_args()))))
    except (OSError, OverflowError, ValueError) as exc:
        parser.exit(1, f"{parser.prog}: {exc}\n")


if __name__ == "__main__":
    main()
