"""Reads a terminal without holding up the event loop."""

import asyncio
import os
import sys


async def typed_line() -> str:
    """A line with its end, or what was typed before Ctrl-D.

    Not `input`: NATS must be served meanwhile, and a thread that reads could not be cancelled.
    """
    loop, descriptor, ready = asyncio.get_running_loop(), sys.stdin.fileno(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)
    return os.read(descriptor, 1 << 16).decode(errors="replace")  # a terminal gives one line at a time
