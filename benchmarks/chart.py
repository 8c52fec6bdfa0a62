"""Draws the results: whole steps if they ran, or else the models' backward passes, or else everything."""

from pathlib import Path
from typing import Any

from benchmarks.harness import JAX, OURS, TORCH
from benchmarks.report import Row, rivals_in, speed_over

_COLOURS = {OURS: "#2a6fbb", JAX: "#a0a0a0", TORCH: "#e8833a"}
_OTHER_COLOUR = "#5fb3a1"


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    steps = [row for row in results["rows"] if row["suite"] == "steps"]
    subject = _whole_steps(figure, steps) if steps else _operators(figure, results["rows"])
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, frameon=False, loc="outside lower center", ncols=4)
    figure.suptitle(f"{subject}\n{results['hardware']}, jax {results['versions']['jax']}", fontsize=11)
    figure.savefig(path, dpi=110)


def _whole_steps(figure: Any, rows: list[Row]) -> str:
    """A panel for each allocator, and in it each rival's speed over plain JAX, labelled with its time."""
    names, allocators = (list(dict.fromkeys(row[key] for row in rows)) for key in ("name", "direction"))
    rivals = sorted(rivals_in(rows), key=lambda rival: not rival.startswith(OURS))
    height = 0.85 / len(rivals)
    figure.set_size_inches(3 + 4 * len(allocators), 1.9 + 0.19 * len(rivals) * len(names))
    (panels,) = figure.subplots(1, len(allocators), sharex=True, sharey=True, squeeze=False)
    for axes, allocator in zip(panels, allocators, strict=True):
        shown = [row for row in rows if row["direction"] == allocator]
        for number, rival in enumerate(rivals):
            places = [names.index(row["name"]) + (number - (len(rivals) - 1) / 2) * height for row in shown]
            speeds = [speed_over(row, JAX, ours=rival) for row in shown]
            bars = axes.barh(places, speeds, height, color=_COLOURS.get(rival, _OTHER_COLOUR), label=rival)
            labels = [f"{row['rivals'][rival]['ms']:.0f} ms" for row in shown]
            if rival != JAX:
                labels = [f"{speed:.1f}x, {label}" for speed, label in zip(speeds, labels, strict=True)]
            axes.bar_label(bars, labels, padding=3, fontsize=8)
        axes.set_xlabel(f"Speed over plain JAX, {allocator}")
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.margins(x=0.22, y=0.02)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].invert_yaxis()
    return "Speed of whole steps"


def _operators(figure: Any, rows: list[Row]) -> str:
    """Bars of jgather's speed over each peer."""
    headline = [row for row in rows if (row["suite"], row["direction"]) == ("models", "backward")]
    rows = headline or rows
    figure.set_size_inches(8, 1.4 + 0.36 * len(rows))
    axes = figure.subplots()
    for peer, offset, colour in ((JAX, -0.2, "#2a6fbb"), (TORCH, 0.2, "#e8833a")):
        ratios = {place + offset: ratio for place, row in enumerate(rows) if (ratio := speed_over(row, peer))}
        if ratios:
            lengths = [ratio - 1 for ratio in ratios.values()]
            bars = axes.barh(list(ratios), lengths, 0.38, left=1, color=colour, label=f"over {peer}")
            axes.bar_label(bars, [f"{ratio:.1f}" for ratio in ratios.values()], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [r["name"] + ("" if headline else f", {r['direction']}") for r in rows])
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.use_sticky_edges = False
    axes.margins(x=0.08, y=0.02)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=1)
    return "Speed of jgather's backward pass" if headline else "Speed of jgather"
