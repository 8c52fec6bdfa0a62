"""The benchmark's checks and outputs. Its timings are for people to read, never for a test."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import gathers, harness, report, scatters, workloads


def small(workload):
    def shrink(shape):
        return tuple(min(length, 6) for length in shape)

    return workloads.Workload(
        **vars(workload) | dict.fromkeys(["cpu", "gpu"], tuple(map(shrink, workload.cpu)))
    )


@pytest.mark.parametrize(
    ("suite", "workload"),
    [(gathers, w) for w in workloads.MODELS[5:8] + workloads.MODELS[-2:]]
    + [(scatters, workloads.SEGMENTS[1])],
    ids=lambda value: getattr(value, "name", ""),
)
def test_every_spelling_computes_the_expected_result(suite, workload):
    for comparison in suite.comparisons(small(workload), "cpu"):
        for spellings in comparison.rivals.values():
            assert all(harness.relative_error(s.run(), comparison.expected) < 0.02 for s in spellings)


def test_the_rivals_for_a_gpu_are_summed_up():
    _, backward, _ = gathers.comparisons(small(workloads.MODELS[1]), "gpu")
    row = {"suite": "models", "name": "small", "direction": "backward", "bytes_moved": backward.bytes_moved}
    results = {"rows": [row | {"rivals": harness.measure(backward, 1)}], "copy_bytes_per_second": 1e9}
    assert re.search(r"jgather, deterministic: .* over deterministic JAX", report.tables(results))


def test_a_wrong_result_is_never_timed():
    rivals = {harness.OURS: [harness.jax_spelling(lambda x: x * 1.01, jnp.ones(3))]}
    with pytest.raises(AssertionError, match="jgather is off by"):
        harness.measure(harness.Comparison("wrong", "forward", "float32", np.ones(3), rivals), rounds=1)


def test_the_command_writes_results_and_a_chart(tmp_path):
    command = [
        sys.executable,
        "-m",
        "benchmarks",
        "position_bias",
        "--direction",
        "backward",
        "--rounds",
        "1",
    ]
    subprocess.run(
        [*command, "--device", "cpu", "--output", tmp_path], cwd=Path(__file__).parents[2], check=True
    )
    results = json.loads((tmp_path / "results.json").read_text())
    (row,) = results["rows"]
    assert row["rivals"]["jgather"]["uses_kernel"]
    assert {"jax", "jaxlib", "python"} <= set(results["versions"])
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
