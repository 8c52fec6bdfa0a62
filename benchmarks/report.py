"""Turns results into Markdown tables and a chart."""

import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.harness import DETERMINISTIC_JAX, JAX, OURS, TORCH

Row = dict[str, Any]


def speed_over(row: Row, *peers: str, ours: str = OURS) -> float | None:
    """How many times faster jgather is than the fastest of `peers` that ran."""
    times = [row["rivals"][peer]["ms"] for peer in peers if peer in row["rivals"]]
    return min(times) / row["rivals"][ours]["ms"] if times and ours in row["rivals"] else None


def _share_of_bandwidth(row: Row, bandwidth: float, ours: str = OURS) -> float | None:
    is_known = row["bytes_moved"] and ours in row["rivals"]
    return row["bytes_moved"] / bandwidth / (row["rivals"][ours]["ms"] / 1e3) if is_known else None


def _rivals(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(rival for row in rows for rival in row["rivals"]))


def tables(results: dict[str, Any]) -> str:
    groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in results["rows"]:
        groups[row["suite"], row["direction"]].append(row)
    bandwidth = results["copy_bytes_per_second"]
    return "\n\n".join(
        f"### {suite}: {direction}\n\n{_table(rows, bandwidth)}\n\n{_summary(rows, bandwidth)}"
        for (suite, direction), rows in groups.items()
    )


def _table(rows: list[Row], bandwidth: float) -> str:
    rivals = _rivals(rows)
    header = ["Workload", *(f"{rival}, ms" for rival in rivals), "Over JAX", "Over PyTorch"]
    lines = [
        [*header, "Of bandwidth", "Temporary MB", "Back end"],
        ["---", *["--:"] * (len(header) + 1), "---"],
    ]
    for row in rows:
        ours = row["rivals"][OURS]
        times = [row["rivals"].get(rival, {}).get("ms") for rival in rivals]
        share = _share_of_bandwidth(row, bandwidth)
        figures = [_cell(x, ".2f") for x in (*times, speed_over(row, JAX), speed_over(row, TORCH))]
        memory = _cell(ours["temporary_bytes"] and ours["temporary_bytes"] / 1e6, ".1f")
        lines.append(
            [row["name"], *figures, _cell(share, ".0%"), memory, "kernel" if ours["uses_kernel"] else "XLA"]
        )
    filled_columns = [column for column in zip(*lines, strict=True) if any(column[2:])]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in zip(*filled_columns, strict=True))


def _cell(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _summary(rows: list[Row], bandwidth: float) -> str:
    """A line of geometric means for each way of calling jgather."""
    rivals, lines = _rivals(rows), []
    for ours in (rival for rival in rivals if rival.startswith(OURS)):
        peers = {JAX: [JAX], "the faster peer": [JAX, TORCH]}
        if "deterministic" in ours:
            peers["deterministic JAX"] = [DETERMINISTIC_JAX]
        parts = []
        for label, names in peers.items():
            if names[-1] in rivals:
                ratios = [ratio for row in rows if (ratio := speed_over(row, *names, ours=ours))]
                parts.append(
                    f"{statistics.geometric_mean(ratios):.2f} over {label} (worst {min(ratios):.2f})"
                )
        if shares := [share for row in rows if (share := _share_of_bandwidth(row, bandwidth, ours))]:
            parts.append(f"{statistics.geometric_mean(shares):.0%} of the bandwidth")
        if parts:
            lines.append(f"- Geometric means for {ours}: {', '.join(parts)}.")
    return "\n".join(lines)


def chart(results: dict[str, Any], path: Path) -> None:
    """Bars of jgather's speed over each peer: the models' backward passes, or else everything that ran."""
    from matplotlib.figure import Figure

    headline = [row for row in results["rows"] if (row["suite"], row["direction"]) == ("models", "backward")]
    rows = headline or results["rows"]
    figure = Figure(figsize=(8, 1.4 + 0.36 * len(rows)), layout="constrained")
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
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=2)
    subject = "Speed of jgather's backward pass" if headline else "Speed of jgather"
    axes.set_title(f"{subject}\n{results['hardware']}, jax {results['versions']['jax']}", fontsize=11)
    figure.savefig(path, dpi=110)
