"""Runs the rounds, alternating the sides, each on fresh processes."""

import asyncio
import os
import platform
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import click
import psutil

from benchmarks import report, rig
from benchmarks.callers import Floor, SynadiaCaller, WorkflowCaller
from benchmarks.measures import EVERY_SIDE, MEASURES, Side
from cosmo_deerflow.host.local_nats import local_nats

REAL_GATEWAY = ("DEERFLOW_URL", "DEERFLOW_USERNAME", "DEERFLOW_PASSWORD")


@asynccontextmanager
async def prepared(name: str, nats_url: str, real: bool) -> AsyncIterator[Side]:
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        if real:
            gateway = {variable: os.environ[variable] for variable in REAL_GATEWAY}
        else:
            gateway = {"DEERFLOW_URL": await enter(rig.stand_in())}
        if name == "floor":
            yield Side(await enter(Floor.open(gateway)), psutil.Process())
        elif name == "workflow":
            _, process = await enter(rig.host("ours", nats_url, gateway, "--no-synadia", "--namespace", "bench"))
            yield Side(await enter(WorkflowCaller.open(nats_url, "bench")), process)
        else:
            address, process = await enter(rig.host(name, nats_url, gateway))
            yield Side(await enter(SynadiaCaller.open(nats_url, address)), process)


async def measure(names: list[str], sides: list[str], rounds: int, real: bool) -> tuple[report.Figures, str, bool]:
    figures: report.Figures = {name: defaultdict(list) for name in names}
    answers: Counter[str] = Counter()
    inexact: Counter[str] = Counter()
    async with local_nats() as nats_url:
        for number in range(rounds):
            for side_name in sides[:: -1 if number % 2 else 1]:
                click.echo(f"round {number + 1} of {rounds}: {side_name}", err=True)
                async with prepared(side_name, nats_url, real) as side:
                    for name in (name for name in names if side_name in MEASURES[name].sides):
                        if name != "idle":
                            await side.caller.ask("@tokens 1")  # the peer's first answer holds the thread's title
                        figures[name][side_name].append(await MEASURES[name].run(side))
                    answers[side_name] += side.answers
                    inexact[side_name] += side.inexact
    exactness = ", ".join(f"{side} {answers[side] - inexact[side]} of {answers[side]}" for side in sides)
    return report.with_added_time(figures), exactness, not (inexact["ours"] or inexact["workflow"])


@click.command()
@click.option("--rounds", default=5, show_default=True, type=click.IntRange(1))
@click.option("--only", multiple=True, type=click.Choice(list(MEASURES)), help="Take just this measure.")
@click.option("--without-peer", is_flag=True, help="Leave the peer out, and do not install it.")
@click.option("--real", is_flag=True, help=f"Time the first token on the Gateway in {', '.join(REAL_GATEWAY)}.")
@click.option("--chart", type=click.Path(path_type=Path), help="Write a chart to this file.")
def main(rounds: int, only: tuple[str, ...], without_peer: bool, real: bool, chart: Path | None) -> None:
    """Print medians, with the least and the most of the rounds. Exits 1 if an answer of ours is inexact."""
    if real and (missing := [variable for variable in REAL_GATEWAY if variable not in os.environ]):
        raise click.UsageError(f"--real needs {', '.join(missing)}")
    if chart and without_peer:
        raise click.UsageError("--chart needs the peer")
    names = ["first"] if real else [name for name in MEASURES if not only or name in only]
    sides = [side for side in EVERY_SIDE if not (without_peer and side == "peer")]
    figures, exactness, exact = asyncio.run(measure(names, sides, rounds, real))
    click.echo(f"{report.table(figures)}\n\nExact answers: {exactness}.")
    click.echo(f"{rounds} rounds, Python {platform.python_version()}, {os.cpu_count()} cores, {platform.machine()}.")
    if chart:
        report.chart(figures, chart)
    raise SystemExit(0 if exact else 1)


main()
