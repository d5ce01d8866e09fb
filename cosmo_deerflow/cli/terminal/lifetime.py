"""A call from its start to its end, and what Ctrl-C does at each point of it."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Coroutine
from typing import TypeVar

from cosmo_deerflow.cli.terminal.call import Call, end_after
from cosmo_deerflow.cli.terminal.output import Output
from cosmo_deerflow.cli.terminal.records import End
from cosmo_deerflow.errors import BridgeError

R = TypeVar("R")


class Interrupts:
    """A count of Ctrl-C presses and SIGTERMs. Once it is made, those no longer end the process."""

    def __init__(self) -> None:
        self.is_terminated = False
        self._presses = asyncio.Semaphore(0)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)

    def press(self) -> None:
        self._presses.release()

    def reset(self) -> None:
        self._presses = asyncio.Semaphore(0)

    async def race(self, task: asyncio.Task[R]) -> bool:
        """Whether `task` ended before the next press. If not, it is cancelled, and may still be tidying up."""
        press = asyncio.create_task(self._presses.acquire())
        await asyncio.wait([task, press], return_when=asyncio.FIRST_COMPLETED)
        press.cancel()
        return not task.cancel()

    def _on_signal(self, number: int) -> None:
        self.is_terminated |= number == signal.SIGTERM
        self.press()


async def _unless_pressed(interrupts: Interrupts, work: Coroutine[None, None, End]) -> End | None:
    task = asyncio.create_task(work)
    if await interrupts.race(task):
        return task.result()
    await asyncio.wait([task])
    return None


async def run_call(make_call: Callable[[], Awaitable[Call]], output: Output, interrupts: Interrupts) -> End:
    """Makes a call and runs it to its end. The first Ctrl-C stops the run, and the second leaves at once."""
    call: Call | None = None

    async def work() -> End:
        nonlocal call
        try:
            call = await make_call()
        except BridgeError as error:
            return end_after(error)
        output.doing("")
        return await call.run()

    async def stop(call: Call) -> End:
        output.doing("Stopping the run. Ctrl-C again leaves at once")
        await asyncio.gather(working, return_exceptions=True)  # it withdraws a prompt that has no run yet
        return await call.stop()

    drawing, working = asyncio.create_task(output.animate()), asyncio.create_task(work())
    try:
        if await interrupts.race(working):
            return working.result()
        if call is None:
            await asyncio.wait([working])
            return End(outcome="interrupted", reason="Nothing was sent.")
        return await _unless_pressed(interrupts, stop(call)) or call.left()
    finally:
        drawing.cancel()
