"""A call from connecting to closing, and what Ctrl-C does at each point of it."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any

from cosmo_deerflow.bus.connection import NatsConnection
from cosmo_deerflow.cli.terminal.call import Call, Request
from cosmo_deerflow.cli.terminal.connection import nats_options, reach
from cosmo_deerflow.cli.terminal.output import Output
from cosmo_deerflow.cli.terminal.records import End, Status
from cosmo_deerflow.errors import BadInput, BadSetting, BridgeError
from cosmo_deerflow.settings.loading import Settings

CHECK_S = 0.5


async def _race(task: asyncio.Task[Any], *others: Callable[[], Awaitable[Any]]) -> None:
    """Returns when the first is done. `task` is left running."""
    waits = [asyncio.ensure_future(other()) for other in others]
    try:
        await asyncio.wait([task, *waits], return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()


async def _cancel(task: asyncio.Task[Any]) -> None:
    task.cancel()
    await asyncio.wait([task])


class Lifetime:
    def __init__(self, settings: Settings, request: Request, output: Output) -> None:
        self._settings = settings
        self._request = request
        self._output = output
        self._link = NatsConnection(nats_options(settings))
        self._call: Call | None = None
        self._first_press, self._second_press = asyncio.Event(), asyncio.Event()

    @property
    def was_sent(self) -> bool:
        return self._call is not None and self._call.was_sent

    async def run(self) -> End:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_press)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._link.aclose)
            stack.push_async_callback(_cancel, asyncio.create_task(self._output.animate()))
            work = asyncio.create_task(self._work(stack))
            await _race(work, self._first_press.wait, self._until_cut_off)
            if work.done() and not self._first_press.is_set():
                return work.result()
            if self._first_press.is_set():
                return await self._interrupt(work)
            await _cancel(work)
            reason = f"NATS at {self._link.servers} closed the connection, and did not come back"
            if self._call is None:
                return End(outcome="failed", reason=reason)
            return self._call.end("failed", reason=reason, resumable=self._call.peer.is_deerflow)

    async def _until_cut_off(self) -> None:
        """The connection would try for ever, but a script needs an end. By then a host gives up on its caller too."""
        away_s = 0.0
        while away_s <= self._settings.caller_grace_s and not self._link.closed.is_set():
            await asyncio.sleep(CHECK_S)
            away_s = away_s + CHECK_S if self._link.nc.is_reconnecting else 0

    def _on_press(self) -> None:
        (self._second_press if self._first_press.is_set() else self._first_press).set()

    async def _work(self, stack: AsyncExitStack) -> End:
        self._output.doing("Finding the agent")
        try:
            peer = await reach(self._link, self._settings, stack)
        except BridgeError as error:
            return End(outcome="refused" if isinstance(error, BadInput | BadSetting) else "failed", reason=str(error))
        self._call = Call(peer, self._request, self._output)
        return await self._call.run()

    async def _interrupt(self, work: asyncio.Task[End]) -> End:
        call = self._call
        if call and call.peer.is_deerflow and not call.settled.is_set() and not work.done():
            self._output.show(Status(status="Stopping the run as soon as it starts. Ctrl-C again leaves at once."))
            await _race(work, call.settled.wait, self._second_press.wait)
        await _cancel(work)
        if call is None or not call.was_sent:
            return End(outcome="interrupted", reason="Nothing was sent.")
        if not call.peer.is_deerflow:
            return call.end("interrupted", reason="This agent has no way to stop a prompt, so it may go on.")
        if call.handle is None or not call.settled.is_set():
            ended = None if work.cancelled() else work.result()
            if ended and ended.outcome in ("answer", "refused"):
                return call.end("interrupted", reason="No run was started.")
            reason = (
                "No run had started, so none was stopped. One that starts now ends after the host's caller_grace_s."
            )
            return call.end("interrupted", reason=reason)
        return await self._stop(call)

    async def _stop(self, call: Call) -> End:
        self._output.doing("Stopping the run")
        stopping = asyncio.create_task(call.stop())
        await _race(stopping, self._second_press.wait)
        await _cancel(stopping)
        if stopping.cancelled():
            return call.end("interrupted", reason="The run may go on: its stop was not confirmed.", resumable=True)
        try:
            said = stopping.result()
        except BridgeError as error:
            return call.end("interrupted", reason=f"The run was not stopped, and may go on: {error}", resumable=True)
        return call.end(
            "interrupted",
            reason=f"{said} Its question stays open." if call.is_asking else said,
            resumable=call.is_asking,
        )
