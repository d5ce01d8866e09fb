"""A caller's process. It takes orders on stdin, insists on each, and writes each Ending to stdout."""

import asyncio
import json
import logging
import sys
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict

import nats

from cosmo_deerflow import Client
from cosmo_deerflow.errors import BridgeError
from tests.chaos.routes import routes
from tests.chaos.scripts import Order


async def stop(ways, route, order):
    """Insists on the order's stop, if it is to have one."""
    client = Client.on(ways["task"].dendrite) if route == "task" else ways["client"].client
    while order.stop_after_s is not None:
        await asyncio.sleep(order.stop_after_s)
        with suppress(BridgeError, TimeoutError, nats.errors.Error):
            return await asyncio.wait_for(client.job(key=order.key).stop(), 20)


async def serve(patience_s, nats_url, *owners):
    async def carry_out(owner, route, order):
        made = Order(**order)
        stopping = tasks.create_task(stop(ways[owner], route, made))
        ending = await ways[owner][route].insist(made, float(patience_s))
        stopping.cancel()
        print(json.dumps({"mark": order["mark"], "ending": asdict(ending)}), flush=True)

    async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
        ways = {owner: await stack.enter_async_context(routes(nats_url, owner)) for owner in owners}
        stdin = asyncio.StreamReader()
        await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(stdin), sys.stdin)
        print("{}", flush=True)
        while line := await stdin.readline():
            tasks.create_task(carry_out(**json.loads(line)))


if __name__ == "__main__":
    logging.getLogger("nats").setLevel(logging.CRITICAL)
    asyncio.run(serve(*sys.argv[1:]))
