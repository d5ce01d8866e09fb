"""A caller's process. It takes orders on stdin, insists on each, and writes each Ending to stdout."""

import asyncio
import json
import logging
import sys
from contextlib import AsyncExitStack
from dataclasses import asdict

from tests.chaos.routes import routes
from tests.chaos.scripts import Order


async def serve(patience_s, nats_url, *owners):
    async def carry_out(owner, route, order):
        ending = await ways[owner][route].insist(Order(**order), float(patience_s))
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
