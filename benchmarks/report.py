"""Turns results into Markdown tables."""

import statistics
from collections import defaultdict
from typing import Any

from benchmarks.harness import COMPILED_TORCH, DETERMINISTIC_JAX, FBGEMM, JAX, OURS, SCIPY, TORCH
from benchmarks.steps.catalogue import SUITES as STEP_SUITES

Row = dict[str, Any]

_LISTED_CLIFFS = 20  # The worst ones. The summary and results.json cover all.


def speed_over(row: Row, *peers: str, ours: str = OURS) -> float | None:
    """How many times faster jgather is than the fastest of `peers` that ran."""
    times = [row["rivals"][peer]["ms"] for peer in peers if peer in row["rivals"]]
    return min(times) / row["rivals"][ours]["ms"] if times and ours in row["rivals"] else None


def _share_of_bandwidth(row: Row, bandwidth: float, ours: str = OURS) -> float | None:
    is_known = row["bytes_moved"] and ours in row["rivals"]
    return row["bytes_moved"] / bandwidth / (row["rivals"][ours]["ms"] / 1e3) if is_known else None


def rivals_in(rows: list[Row]) -> list[str]:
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
    if rows[0]["suite"] == "cliffs":
        rows = sorted(rows, key=lambda row: speed_over(row, JAX))[:_LISTED_CLIFFS]
    lines = [_cells(row, rivals_in(rows), bandwidth) for row in rows]
    titles = [title for title in lines[0] if any(line[title] for line in lines)]
    rules = ["---" if title in ("Workload", "Back end", "Program") else "--:" for title in titles]
    body = [[line[title] for title in titles] for line in lines]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (titles, rules, *body))


def _cells(row: Row, rivals: list[str], bandwidth: float) -> dict[str, str]:
    """A row's cells under their titles."""

    def figure(rival: str, key: str, unit: float = 1) -> float | None:
        value = row["rivals"].get(rival, {}).get(key)
        return value and value / unit

    cells = {"Workload": row["name"]} | {
        f"{rival}, ms": milliseconds(figure(rival, "ms")) for rival in rivals
    }
    cells |= {f"Over {peer}": _cell(speed_over(row, peer), ".2f") for peer in (JAX, TORCH, FBGEMM, SCIPY)}
    cells["Of bandwidth"] = _cell(_share_of_bandwidth(row, bandwidth), ".0%")
    cells["Temporary MB"] = _cell(figure(OURS, "temporary_bytes", 1e6), ".1f")
    if row["suite"] in (*STEP_SUITES, "cliffs"):
        for rival in (rival for rival in rivals if rival != OURS):
            cells[f"{rival}, MB"] = _cell(figure(rival, "temporary_bytes", 1e6), ".1f")
            if rival.startswith((OURS, TORCH)):
                cells[f"{rival}, over JAX"] = _cell(speed_over(row, JAX, ours=rival), ".2f")
    our_figures = next(figures for rival, figures in row["rivals"].items() if rival.startswith(OURS))
    cells["Back end"] = {True: "kernel", False: "XLA", None: ""}[our_figures["uses_kernel"]]
    return cells | {"Program": row.get("description", "")}


def milliseconds(value: float | None) -> str:
    return _cell(value, ".4f" if value and value < 0.1 else ".2f")


def _cell(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _summary(rows: list[Row], bandwidth: float) -> str:
    """A line of geometric means, with medians and worst cases, for each way of calling jgather."""
    rivals, lines = rivals_in(rows), []
    for ours in (rival for rival in rivals if rival.startswith(OURS)):
        peers = {JAX: [JAX], "the faster peer": [JAX, FBGEMM, COMPILED_TORCH, TORCH]}
        if "deterministic" in ours:
            peers["deterministic JAX"] = [DETERMINISTIC_JAX]
        parts = []
        for label, names in peers.items():
            if names[-1] in rivals:
                ratios = [ratio for row in rows if (ratio := speed_over(row, *names, ours=ours))]
                spread = f"median {statistics.median(ratios):.2f}, worst {min(ratios):.2f}"
                parts.append(f"{statistics.geometric_mean(ratios):.2f} over {label} ({spread})")
        if shares := [share for row in rows if (share := _share_of_bandwidth(row, bandwidth, ours))]:
            parts.append(f"{statistics.geometric_mean(shares):.0%} of the bandwidth")
        if parts:
            lines.append(f"- Geometric means for {ours}: {', '.join(parts)}.")
    return "\n".join(lines)
