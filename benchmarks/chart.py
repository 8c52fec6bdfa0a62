"""Draws the results: whole steps if they ran, or else the models' backward passes, or else everything."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import COMPILED_TORCH, JAX, OURS, TORCH
from benchmarks.report import Row, speed_over
from benchmarks.steps.catalogue import SUITES
from benchmarks.steps.program import FUSED, SPARSE

_BARS = {
    OURS: ("jgather's operators", "#1f5fa8"),
    FUSED: ("jgather.fuse, on the plain code", "#5fb3d9"),
    SPARSE: ("jgather's sparse gradients", "#3c9d74"),
    TORCH: ("PyTorch", "#e8833a"),
    COMPILED_TORCH: ("PyTorch, compiled", "#b5541c"),
}


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    steps = [row for row in results["rows"] if row["suite"] in SUITES]
    subject = _whole_steps(figure, steps) if steps else _operators(figure, results["rows"])
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
    legend = {label: handle for own in pairs for handle, label in own}
    figure.legend(legend.values(), legend.keys(), frameon=False, loc="outside lower center", ncols=6)
    figure.suptitle(f"{subject}\n{results['hardware']}, jax {results['versions']['jax']}", fontsize=11)
    figure.savefig(path, dpi=110)


def _whole_steps(figure: Any, rows: list[Row]) -> str:
    """A panel for each suite and allocator, and in it each rival's speed over plain JAX."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row["suite"], row["direction"]), []).append(row)
    figure.set_size_inches(np.clip(1.15 * max(map(len, groups.values())), 7, 14), 1 + 2.9 * len(groups))
    panels = figure.subplots(len(groups), squeeze=False)[:, 0]
    first_panels: dict[str, Any] = {}
    for axes, ((suite, allocator), shown) in zip(panels, groups.items(), strict=True):
        if first_panels.setdefault(suite, axes) is not axes:
            axes.sharey(first_panels[suite])
        present = [[rival for rival in _BARS if rival in row["rivals"]] for row in shown]
        width = min(0.5, 0.88 / max(map(len, present)))
        for rival, (label, colour) in _BARS.items():
            speeds = {
                place + (own.index(rival) - (len(own) - 1) / 2) * width: speed_over(row, JAX, ours=rival)
                for place, (row, own) in enumerate(zip(shown, present, strict=True))
                if rival in own
            }
            if speeds:
                bars = axes.bar(list(speeds), list(speeds.values()), width, color=colour, label=label)
                axes.bar_label(
                    bars, [f"{x:.{int(x < 9.95)}f}" for x in speeds.values()], padding=2, fontsize=8
                )
        axes.axhline(1, color="#606060", linewidth=1, linestyle="--", label="plain JAX", zorder=0)
        labels = [f"{row['name']} {row['rivals'][JAX]['ms']:.0f}\xa0ms" for row in shown]
        breaks = " _" if len(shown) > 10 else " "
        axes.set_xticks(range(len(shown)), [re.sub(f"[{breaks}]", "\n", label) for label in labels])
        axes.set_xlabel(f"Step, and its time in plain JAX ({allocator})")
        axes.set_ylabel("Speed over plain JAX")
        axes.yaxis.set_major_formatter("{x:g}x")
        axes.margins(x=0.02, y=0.08)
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
