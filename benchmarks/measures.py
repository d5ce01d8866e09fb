"""What is measured. Each function gives one round's figure for one side."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

import psutil

from benchmarks.callers import Answer

BURST = 20_000


class Caller(Protocol):
    async def ask(self, prompt: str) -> Answer: ...


@dataclass
class Side:
    caller: Caller
    process: psutil.Process
    answers: int = 0
    inexact: int = 0

    async def tokens(self, count: int, delay_s: float = 0, command: str = "") -> Answer:
        answer = await self.caller.ask(f"{command}@tokens {count} {delay_s or ''}".strip())
        self.answers += 1
        self.inexact += "".join(answer.parts) != "".join(f"w{number} " for number in range(count))
        return answer

    async def many(self, prompts: int, count: int, delay_s: float = 0) -> float:
        began = time.perf_counter()
        await asyncio.gather(*(self.tokens(count, delay_s) for _ in range(prompts)))
        return time.perf_counter() - began

    async def cpu_s(self, work: Callable[[], Awaitable[object]], times: int = 1) -> float:
        """The kernel counts in 10 ms, so short work is repeated."""
        before = sum(self.process.cpu_times()[:2])
        for _ in range(times):
            await work()
        return (sum(self.process.cpu_times()[:2]) - before) / times

    async def cpu_ratio(self, large: Callable[[], Awaitable[object]], tenth: Callable[[], Awaitable[object]]) -> float:
        """Alternates the two, so that a change in the machine's speed falls on both."""
        pairs = [(await self.cpu_s(large), await self.cpu_s(tenth, 10)) for _ in range(4)]
        return sum(pair[0] for pair in pairs) / sum(pair[1] for pair in pairs)


async def idle_mib(side: Side) -> float:
    await asyncio.sleep(0.5)
    return side.process.memory_info().rss / (1 << 20)


async def first_token_ms(side: Side) -> float:
    times = []
    for _ in range(30):
        times.append((await side.tokens(3, 0.005)).first_token_s)
        await asyncio.sleep(0.01)
    return 1000 * statistics.median(times)


async def prompts_per_s(side: Side) -> float:
    return 300 / sum([await side.many(100, 20) for _ in range(3)])


async def burst_cpu_us(side: Side) -> float:
    return 1e6 * await side.cpu_s(lambda: side.tokens(BURST), 5) / BURST


async def paced_cpu_us(side: Side) -> float:
    return 1e6 * await side.cpu_s(lambda: side.tokens(2000, 0.001)) / 2000


async def twenty_runs_s(side: Side) -> float:
    return await side.many(20, 5, 0.1)


async def hundred_runs_s(side: Side) -> float:
    return await side.many(100, 10, 0.1)


async def token_scaling(side: Side) -> float:
    return await side.cpu_ratio(lambda: side.tokens(BURST), lambda: side.tokens(BURST // 10))


async def length_scaling(side: Side) -> float:
    async def converse(turns: int) -> None:
        conversation = (await side.tokens(20)).conversation
        for _ in range(turns - 1):
            await side.tokens(20, command=f"/continue {conversation} ")

    return await side.cpu_ratio(lambda: converse(100), lambda: converse(10))


async def late_turn_scaling(side: Side) -> float:
    async def turn_cpu_s(turns: int) -> float:
        """Of five turns from there on, in each of ten conversations."""
        commands = [f"/continue {(await side.tokens(20)).conversation} " for _ in range(10)]

        async def turn_of_each() -> None:
            for command in commands:
                await side.tokens(20, command=command)

        await side.cpu_s(turn_of_each, turns - 2)
        return await side.cpu_s(turn_of_each, 5)

    return await turn_cpu_s(100) / await turn_cpu_s(10)


async def concurrency_scaling(side: Side) -> float:
    await side.many(250, 5, 0.1)
    return await side.cpu_ratio(lambda: side.many(250, 5, 0.1), lambda: side.many(25, 5, 0.1))


@dataclass(frozen=True)
class Measure:
    label: str
    run: Callable[[Side], Awaitable[float]]
    sides: tuple[str, ...]
    higher_is_better: bool = False


EVERY_SIDE = ("ours", "peer", "floor", "workflow")
MEASURES = {
    "idle": Measure("Idle memory, MiB", idle_mib, ("ours", "peer")),
    "first": Measure("Time to the first token, ms", first_token_ms, EVERY_SIDE),
    "rate": Measure("Prompts a second (100 at once, 20 tokens each)", prompts_per_s, EVERY_SIDE, True),
    "burst": Measure("CPU per token in a 20,000-token burst, µs", burst_cpu_us, EVERY_SIDE),
    "paced": Measure("CPU per token at one a millisecond, µs", paced_cpu_us, EVERY_SIDE),
    "twenty": Measure("20 concurrent runs of 0.5 s, s", twenty_runs_s, EVERY_SIDE),
    "hundred": Measure("100 concurrent runs of 1 s, s", hundred_runs_s, ("ours", "floor", "workflow")),
    "tokens": Measure("CPU for 10 times the tokens (2,000 to 20,000), times", token_scaling, ("ours",)),
    "turn": Measure("CPU for a prompt in a 10 times longer conversation, times", late_turn_scaling, ("ours",)),
    "length": Measure(
        "CPU for a whole conversation of 10 times the turns (10 to 100), times", length_scaling, ("ours",)
    ),
    "runs": Measure("CPU for 10 times the concurrent runs (25 to 250), times", concurrency_scaling, ("ours",)),
}
