"""Runs the rounds, alternating the sides, each on fresh processes."""

import os
import platform
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import click
import psutil
import uvloop

from benchmarks import report, rig
from benchmarks.callers import Answer, Floor, SynadiaCaller, WorkflowCaller
from benchmarks.measures import EVERY_SIDE, MEASURES, Side
from cosmo_deerflow.host.local_nats import local_nats


@asynccontextmanager
async def prepared(name: str, nats_url: str, real: bool, baseline: Path | None) -> AsyncIterator[Side]:
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        gateway = await enter(rig.gateway(real=real))
        if name == "floor":
            yield Side(name, await enter(Floor.open(gateway)), psutil.Process())
        elif name == "workflow":
            _, process = await enter(rig.host("ours", nats_url, gateway, "--no-synadia", "--namespace", "bench"))
            yield Side(name, await enter(WorkflowCaller.open(nats_url, "bench")), process)
        else:
            checkout = baseline if name == "baseline" else None
            address, process = await enter(rig.host(name, nats_url, gateway, checkout=checkout))
            yield Side(name, await enter(SynadiaCaller.open(nats_url, address)), process)


async def measure(
    names: list[str], sides: list[str], rounds: int, real: bool, baseline: Path | None
) -> tuple[report.Rounds, str, bool]:
    figures: report.Rounds = defaultdict(lambda: defaultdict(list))
    answers: Counter[str] = Counter()
    inexact: Counter[str] = Counter()
    async with local_nats() as nats_url:
        for number in range(rounds):
            for side_name in sides[:: -1 if number % 2 else 1]:
                began = time.monotonic()
                async with prepared(side_name, nats_url, real, baseline) as side:
                    for name in (name for name in names if side_name in MEASURES[name].sides):
                        if name != "memory":  # the peer's first answer holds the thread's title
                            await side.caller.ask("@tokens 1", Answer())
                        for figure, value in (await MEASURES[name].run(side)).items():
                            figures[figure][side_name].append(value)
                    answers[side_name] += side.answers
                    inexact[side_name] += side.inexact
                click.echo(f"round {number + 1} of {rounds}: {side_name}, {time.monotonic() - began:.0f} s", err=True)
    exactness = ", ".join(f"{side} {answers[side] - inexact[side]} of {answers[side]}" for side in sides)
    return report.with_added_time(figures), exactness, not (inexact["ours"] or inexact["workflow"])


@click.command()
@click.option("--rounds", default=5, show_default=True, type=click.IntRange(1))
@click.option("--only", multiple=True, type=click.Choice(list(MEASURES)), help="Take just this measure.")
@click.option("--side", "only_sides", multiple=True, type=click.Choice(EVERY_SIDE), help="Measure just this side.")
@click.option("--without-peer", is_flag=True, help="Leave the peer out, and do not install it.")
@click.option(
    "--baseline",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Also measure the host of this other checkout, such as the last release's.",
)
@click.option("--real", is_flag=True, help=f"Time the first token on the Gateway in {', '.join(rig.REAL_GATEWAY)}.")
@click.option("--chart", type=click.Path(path_type=Path), help="Write a chart to this file.")
def main(
    rounds: int,
    only: tuple[str, ...],
    only_sides: tuple[str, ...],
    without_peer: bool,
    baseline: Path | None,
    real: bool,
    chart: Path | None,
) -> None:
    """Print medians, with the least and the most of the rounds. Exits 1 if an answer of ours is inexact."""
    if baseline and not (baseline / "cosmo_deerflow/__main__.py").exists():
        raise click.UsageError(f"--baseline: {baseline} is not a checkout of cosmo-deerflow")
    names = ["first"] if real else [name for name in MEASURES if not only or name in only]
    left_out = {"peer": without_peer, "baseline": not baseline}
    sides = [s for s in only_sides or EVERY_SIDE if not left_out.get(s) and any(s in MEASURES[n].sides for n in names)]
    if chart and not {"ours", "peer"} <= set(sides):
        raise click.UsageError("--chart needs our side and the peer")
    figures, exactness, exact = uvloop.run(measure(names, sides, rounds, real, baseline))
    click.echo(f"{report.table(figures)}\n\nExact answers: {exactness}.")
    click.echo(f"{rounds} rounds, Python {platform.python_version()}, {os.cpu_count()} cores, {platform.machine()}.")
    if chart:
        report.chart(figures, chart)
    raise SystemExit(0 if exact else 1)


main()
