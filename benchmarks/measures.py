"""What is measured. Each function gives one round's figures for one side."""

import asyncio
import itertools
import statistics
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import psutil

from benchmarks.callers import Answer, Caller, Floor

BURST = 20_000
MODEL_PACE_S = 0.02  # 50 tokens a second
STREAMS = 200
Figures = dict[str, float]


@dataclass
class Side:
    """A caller, and the process whose CPU and memory are counted."""

    name: str
    caller: Caller
    process: psutil.Process
    answers: int = 0
    inexact: int = 0

    async def tokens(self, count: int, delay_s: float = 0, command: str = "", answer: Answer | None = None) -> Answer:
        answer = answer or Answer()
        await self.caller.ask(f"{command}@tokens {count} {delay_s or ''}".strip(), answer)
        self.answers += 1
        self.inexact += "".join(answer.parts) != "".join(f"w{number} " for number in range(count))
        return answer

    async def many(self, prompts: int, count: int, delay_s: float = 0, command: Callable[[], str] = str) -> float:
        began = time.perf_counter()
        await asyncio.gather(*(self.tokens(count, delay_s, command()) for _ in range(prompts)))
        return time.perf_counter() - began

    def cpu_now_s(self) -> float:
        """Linux's CPU clock of the process. Its times in /proc count only in steps of 10 ms."""
        return time.clock_gettime(~self.process.pid << 3 | 2)

    async def cpu_s(self, work: Callable[[], Awaitable[object]], times: int = 1) -> float:
        before = self.cpu_now_s()
        for _ in range(times):
            await work()
        return (self.cpu_now_s() - before) / times


def new_key() -> str:
    return f"/key {uuid.uuid4()} "


async def memory(side: Side) -> Figures:
    await asyncio.sleep(0.3)
    figures = {"idle": side.process.memory_info().rss / (1 << 20)}
    if side.name != "peer":  # which has one run open at a time
        await side.many(5, 2)
        before, answers = side.process.memory_info().rss, [Answer() for _ in range(STREAMS)]
        running = asyncio.gather(*(side.tokens(2, 0.8, answer=answer) for answer in answers))
        await _first_tokens(answers)
        figures["open"] = (side.process.memory_info().rss - before) / STREAMS / 1024
        await running
    return figures


async def _first_tokens(answers: list[Answer]) -> None:
    async with asyncio.timeout(60):
        for answer in answers:
            await answer.begun.wait()


async def _first_token_ms(side: Side, command: Callable[[], str] = str) -> float:
    times = []
    for _ in range(30):
        times.append((await side.tokens(3, 0.005, command())).first_token_s)
        await asyncio.sleep(0.01)
    return 1000 * statistics.median(times)


async def first_token(side: Side) -> Figures:
    return {"first": await _first_token_ms(side)}


async def _prompts_per_s(side: Side, command: Callable[[], str] = str) -> float:
    batches = 1 if side.name == "peer" else 3
    return 100 * batches / sum([await side.many(100, 20, command=command) for _ in range(batches)])


async def rate(side: Side) -> Figures:
    before, answers = side.cpu_now_s(), side.answers
    per_s = await _prompts_per_s(side)
    return {"rate": per_s, "prompt": 1000 * (side.cpu_now_s() - before) / (side.answers - answers)}


async def keyed(side: Side) -> Figures:
    return {"key_first": await _first_token_ms(side, new_key), "key_rate": await _prompts_per_s(side, new_key)}


async def burst(side: Side) -> Figures:
    return {"burst": 1e6 * await side.cpu_s(lambda: side.tokens(BURST), 2) / BURST}


async def _at_model_pace(side: Side, streams: int, count: int) -> tuple[float, list[float]]:
    """The CPU for each token while all the streams are flowing, and the gaps between their chunks."""
    answers = [Answer() for _ in range(streams)]

    async def read(answer: Answer) -> None:
        if isinstance(side.caller, Floor):
            await side.caller.drain(f"@tokens {count} {MODEL_PACE_S}", answer)
        else:
            await side.tokens(count, MODEL_PACE_S, answer=answer)

    everyone = asyncio.gather(*map(read, answers))
    await _first_tokens(answers)
    began, cpu_s, tokens = time.perf_counter(), side.cpu_now_s(), sum(answer.tokens for answer in answers)
    first_token_at = min(answer.arrivals[0] for answer in answers)
    await asyncio.sleep(first_token_at + 0.95 * count * MODEL_PACE_S - began)
    ended, cpu_s = time.perf_counter(), side.cpu_now_s() - cpu_s
    tokens = sum(answer.tokens for answer in answers) - tokens
    await everyone
    gaps = [b - a for answer in answers for a, b in itertools.pairwise(answer.arrivals) if began < a < b < ended]
    return 1e6 * cpu_s / tokens, gaps


async def one_stream(side: Side) -> Figures:
    cpu_us, gaps = await _at_model_pace(side, 1, 150)
    return {"one": cpu_us, "one_gap": 1000 * max(gaps)}


async def many_streams(side: Side) -> Figures:
    cpu_us, gaps = await _at_model_pace(side, STREAMS, 175)
    return {"many": cpu_us, "many_gap": 1000 * statistics.quantiles(gaps, n=100)[-1]}


async def concurrent(side: Side) -> Figures:
    figures = {"twenty": await side.many(20, 5, 0.1)}
    return figures if side.name == "peer" else figures | {"hundred": await side.many(100, 10, 0.1)}


async def scaling(side: Side) -> Figures:
    tokens = await side.cpu_s(lambda: side.tokens(BURST)) / await side.cpu_s(lambda: side.tokens(BURST // 10), 10)
    runs = await side.cpu_s(lambda: side.many(250, 5, 0.1)) / await side.cpu_s(lambda: side.many(25, 5, 0.1), 2)
    command = f"/continue {(await side.tokens(20)).conversation} "
    turns = [await side.cpu_s(lambda: side.tokens(20, command=command)) for _ in range(105)]
    turn = statistics.median(turns[95:]) / statistics.median(turns[5:15])
    return {"tokens": tokens, "runs": runs, "turn": turn, "length": sum(turns[:100]) / sum(turns[:10])}


@dataclass(frozen=True)
class Measure:
    """One piece of work, and the sides that do it."""

    run: Callable[[Side], Awaitable[Figures]]
    sides: tuple[str, ...]


EVERY_SIDE = ("ours", "baseline", "peer", "floor", "workflow")
MEASURES = {
    "memory": Measure(memory, ("ours", "baseline", "peer")),
    "first": Measure(first_token, EVERY_SIDE),
    "rate": Measure(rate, EVERY_SIDE),
    "key": Measure(keyed, ("ours", "baseline")),
    "burst": Measure(burst, EVERY_SIDE),
    "one": Measure(one_stream, ("ours", "baseline", "peer", "floor")),
    "many": Measure(many_streams, ("ours", "baseline", "floor")),
    "concurrent": Measure(concurrent, ("ours", "peer", "floor", "workflow")),
    "scaling": Measure(scaling, ("ours",)),
}
