"""The figures as a Markdown table and a chart."""

from collections.abc import Mapping
from pathlib import Path
from statistics import median

from benchmarks.measures import EVERY_SIDE, MEASURES

Figures = dict[str, dict[str, list[float]]]
"""By measure and side, one figure for each round."""
ADDED = "added"
LABELS = {ADDED: "Time added to the first token, ms"} | {name: measure.label for name, measure in MEASURES.items()}
CHARTED = (ADDED, "rate", "burst", "twenty", "idle")


def with_added_time(figures: Figures) -> Figures:
    """Each round's time to the first token, less the floor's in that round."""
    first = figures.get("first", {})
    added = {
        side: [own - floor for own, floor in zip(rounds, first["floor"], strict=True)]
        for side, rounds in first.items()
        if side != "floor"
    }
    return ({ADDED: added} if added else {}) | figures


def _advantage(name: str, sides: Mapping[str, list[float]]) -> float:
    ratio = median(sides["peer"]) / median(sides["ours"])
    return 1 / ratio if name in MEASURES and MEASURES[name].higher_is_better else ratio


def _number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(figures: Figures) -> str:
    rows = ["| Measure | Ours | Peer | Floor | Ours, as a Neuron | Ours is better by |", "|---|---|---|---|---|---|"]
    for name, sides in figures.items():
        cells = [
            f"{_number(median(got))} ({_number(min(got))} to {_number(max(got))})" if (got := sides.get(side)) else ""
            for side in EVERY_SIDE
        ]
        advantage = f"{_advantage(name, sides):.3g} times" if "peer" in sides and "ours" in sides else ""
        rows.append(f"| {' | '.join([LABELS[name], *cells, advantage])} |")
    return "\n".join(rows)


def chart(figures: Figures, path: Path) -> None:
    from matplotlib.figure import Figure

    names = [name for name in CHARTED if name in figures]
    figure = Figure(figsize=(8, 1.15 * len(names)), layout="constrained")
    for name, [axes] in zip(names, figure.subplots(len(names), squeeze=False), strict=True):
        rounds = [figures[name]["peer"], figures[name]["ours"]]
        middles = [median(got) for got in rounds]
        spread = [[median(got) - min(got) for got in rounds], [max(got) - median(got) for got in rounds]]
        bars = axes.barh(["Synadia's channel", "cosmo-deerflow"], middles, xerr=spread, color=["#b0b0b0", "#1f6fb2"])
        axes.bar_label(bars, [_number(middle) for middle in middles], padding=4)
        better = "more" if name in MEASURES and MEASURES[name].higher_is_better else "less"
        axes.set_title(f"{LABELS[name]}: {better} is better", loc="left", fontsize=10)
        axes.set(xticks=[], xlim=(0, 1.12 * max(map(max, rounds))))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
