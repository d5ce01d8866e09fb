"""The figures as a Markdown table and a chart."""

from collections.abc import Mapping
from pathlib import Path
from statistics import median

Rounds = dict[str, dict[str, list[float]]]
"""By figure and side, one value for each round."""
COLUMNS = {"ours": "Ours", "baseline": "Baseline", "peer": "Peer", "floor": "Floor", "workflow": "Ours, as a Neuron"}
LABELS = {
    "added": "Time added to the first token, ms",
    "first": "Time to the first token, ms",
    "key_first": "The same with a key, ms",
    "rate": "Prompts a second (100 at once, 20 tokens each)",
    "key_rate": "The same with a key",
    "prompt": "CPU for each of those prompts, with no key, ms",
    "one": "CPU per token, one stream at 50 tokens a second, µs",
    "one_gap": "Longest gap between its chunks, ms",
    "many": "CPU per token, 200 streams at 50 tokens a second, µs",
    "many_gap": "Gap between their chunks, 99th percentile, ms",
    "burst": "CPU per token in a 20,000-token burst, µs",
    "twenty": "20 concurrent runs of 0.5 s, s",
    "hundred": "100 concurrent runs of 1 s, s",
    "idle": "Idle memory, MiB",
    "open": "Memory for each open run, KiB",
    "tokens": "CPU for 10 times the tokens (2,000 to 20,000), times",
    "runs": "CPU for 10 times the concurrent runs (25 to 250), times",
    "turn": "CPU for a prompt in a 10 times longer conversation, times",
    "length": "CPU for a whole conversation of 10 times the turns (10 to 100), times",
}
MORE_IS_BETTER = ("rate", "key_rate")
CHARTED = ("added", "rate", "one", "burst", "twenty", "idle")


def with_added_time(figures: Rounds) -> Rounds:
    """Each round's time to the first token, less the floor's in that round."""
    first = figures.get("first", {})
    added = {
        side: [own - floor for own, floor in zip(rounds, first["floor"], strict=True)]
        for side, rounds in first.items()
        if side != "floor" and "floor" in first
    }
    return ({"added": added} if added else {}) | figures


def _verdict(name: str, sides: Mapping[str, list[float]]) -> str:
    if not ("ours" in sides and "peer" in sides) or min(ours := median(sides["ours"]), median(sides["peer"])) <= 0:
        return ""
    ratio = median(sides["peer"]) / ours
    is_better = (ratio < 1) == (name in MORE_IS_BETTER)
    return f"{max(ratio, 1 / ratio):.1f} times {'better' if is_better else 'worse'}"


def _number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def cell(rounds: list[float]) -> str:
    if len(rounds) < 2:
        return "".join(map(_number, rounds))
    return f"{_number(median(rounds))} ({_number(min(rounds))} to {_number(max(rounds))})"


def table(figures: Rounds) -> str:
    columns = [side for side in COLUMNS if any(side in sides for sides in figures.values())]
    rows = [["Measure", *(COLUMNS[side] for side in columns), "Ours against the peer"], ["---"] * (len(columns) + 2)]
    for name, label in LABELS.items():
        if sides := figures.get(name):
            rows.append([label, *(cell(sides.get(side, [])) for side in columns), _verdict(name, sides)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def chart(figures: Rounds, path: Path) -> None:
    from matplotlib.figure import Figure

    names = [name for name in CHARTED if name in figures]
    figure = Figure(figsize=(8, 1.15 * len(names)), layout="constrained")
    for name, [axes] in zip(names, figure.subplots(len(names), squeeze=False), strict=True):
        rounds = [figures[name]["peer"], figures[name]["ours"]]
        middles = [median(got) for got in rounds]
        spread = [[median(got) - min(got) for got in rounds], [max(got) - median(got) for got in rounds]]
        bars = axes.barh(["Synadia's channel", "cosmo-deerflow"], middles, xerr=spread, color=["#b0b0b0", "#1f6fb2"])
        axes.bar_label(bars, [_number(middle) for middle in middles], padding=4)
        better = "more" if name in MORE_IS_BETTER else "less"
        axes.set_title(f"{LABELS[name]}: {better} is better", loc="left", fontsize=10)
        axes.set(xticks=[], xlim=(0, 1.12 * max(map(max, rounds))))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
