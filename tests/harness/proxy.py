"""A TCP proxy on loopback that cuts, stalls or answers chosen HTTP requests."""

import asyncio
import itertools
import re
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

START = rb"POST \S+/runs/stream"
JOIN = rb"GET \S+/join"
STREAMS = START + b"|" + JOIN


@dataclass
class Fault:
    """`forward` sends the request on. Then `after` bytes of the answer pass, and the connection stalls,
    or gets `reply` and is cut."""

    forward: bool = True
    after: int = 0
    stall: bool = False
    reply: bytes = b""
    keep_open: bool = False  # with no `forward`: the connection goes on after `reply`, as a worker's does
    delay_s: float = 0  # before the request is sent on, by which time its client may have been cut off
    hold_s: float = 0  # the request is that slow, and arrives even if its client has died. Its answer passes


def http(status, body=b"<html>nginx</html>", kind="text/html"):
    head = f"HTTP/1.1 {status} X\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    return head.encode() + body


class Proxy:
    def __init__(self, target_url):
        self._target = urlsplit(target_url)
        self._rules = []
        self._connections = set()
        self.choose = lambda request: None
        self.faults = 0
        self.connection = 0  # the number of the one whose request is being chosen for
        self._numbers = itertools.count(1)

    def on(self, request_line, fault, times=1):
        self._rules += [(request_line, fault)] * times

    def heal(self):
        self._rules.clear()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=2048)
        self.url = f"{self._target.scheme}://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        await self.cut_all()

    async def cut_all(self):
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _fault_for(self, data):
        for index, (request_line, fault) in enumerate(self._rules):
            if re.match(request_line, data):
                del self._rules[index]
                return fault
        return self.choose(data)

    async def _serve(self, client_reader, client):
        self._connections.add(asyncio.current_task())
        fault, upstream, pumps = None, None, []
        number = next(self._numbers)

        async def requests():
            nonlocal fault
            while data := await client_reader.read(1 << 16):
                self.connection = number
                if fault is None and (fault := self._fault_for(data)):
                    self.faults += 1
                    if fault.hold_s:
                        data += await _rest(client_reader)
                        await asyncio.sleep(fault.hold_s)
                        upstream.write(data)
                        fault = None
                        await asyncio.sleep(0.5)  # for the server to read it, before a dead client's end is passed on
                        continue
                    if fault.keep_open:
                        client.write(fault.reply.replace(b"Connection: close\r\n", b""))
                        fault = None
                        continue
                    if not fault.forward or fault.delay_s:
                        data += await _rest(client_reader) if fault.delay_s else b""
                        client.write(fault.reply)
                        client.close()
                        await asyncio.sleep(fault.delay_s)
                    if not fault.forward:
                        return
                upstream.write(data)
                await upstream.drain()
                if fault and fault.delay_s:
                    await asyncio.Future()

        async def answers():
            passed = 0
            while data := await upstream_reader.read(1 << 16):
                if fault and passed + len(data) > fault.after:
                    client.write(data[: fault.after - passed] + fault.reply)
                    return await (asyncio.Future() if fault.stall else asyncio.sleep(0))
                passed += len(data) if fault else 0
                client.write(data)
                await client.drain()

        try:
            with suppress(OSError, asyncio.CancelledError):
                upstream_reader, upstream = await asyncio.open_connection(self._target.hostname, self._target.port)
                pumps = [asyncio.create_task(requests()), asyncio.create_task(answers())]
                await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for pump in pumps:
                pump.cancel()
            await asyncio.gather(*pumps, return_exceptions=True)
            for writer in filter(None, (client, upstream)):
                writer.close()
            self._connections.discard(asyncio.current_task())


async def _rest(reader):
    """A request's body, if it was written apart from its head."""
    with suppress(TimeoutError):
        return await asyncio.wait_for(reader.read(1 << 16), 0.1)
    return b""
