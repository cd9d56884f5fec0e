"""Draw the table's ratios: `python -m benchmarks.chart TABLE.md CHART.svg`."""

import sys
from collections import defaultdict
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.timing import read_rows

_TINY_MS = 0.05  # a peer's time, below which a ratio tells the cost of a call and not of its work
_MARKS = {
    "Most sizes": {"color": "#1f6fb4", "marker": "o"},
    "Tiny calls": {"edgecolor": "#777777", "facecolor": "none", "marker": "o"},
    "Model of a chip": {"color": "#d9822b", "marker": "x"},
}
_TICKS = (0.01, 0.1, 0.5, 1, 2, 10, 100)


def kind(row):
    if float(row["Peer"]) < _TINY_MS:
        return "Tiny calls"
    return "Model of a chip" if row["Device"][:1].isdigit() else "Most sizes"


def draw(rows):
    rows = [row for row in rows if row["Ratio"]]
    functions = list(dict.fromkeys(row["Function"] for row in rows))
    points = defaultdict(list)
    for row in rows:
        points[kind(row)].append((float(row["Ratio"]), functions.index(row["Function"])))
    figure = Figure(figsize=(8, 1.2 + 0.22 * len(functions)), layout="constrained")
    axes = figure.subplots()
    for name in filter(points.get, _MARKS):
        axes.scatter(*zip(*points[name], strict=True), s=22, alpha=0.8, label=name, **_MARKS[name])
    axes.set(xscale="log", ylim=(len(functions) - 0.5, -0.5))
    axes.set_xlabel("The fastest peer's time over ours; the dashed line is the aim")
    axes.set_xticks(_TICKS, [f"{tick:g}x" for tick in _TICKS])
    axes.set_yticks(range(len(functions)), functions, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.axvline(2, color="black", linewidth=0.8, linestyle="--")
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(_MARKS), frameon=False)
    return figure


if __name__ == "__main__":
    table, chart = map(Path, sys.argv[1:])
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxcube"}):
        draw(read_rows(table.read_text(encoding="utf-8"))).savefig(chart, metadata={"Date": None})
