"""The command that validates a GPU, rehearsed so that its first real run is not spent on typos."""

import json
import os
import subprocess
import sys

import pytest

from tests.gpu import advice, devices, validate

pytestmark = [pytest.mark.any_jax, pytest.mark.skipif(sys.platform != "linux", reason="CUDA needs Linux")]

PASSED, FAILED = {"outcome": "passed"}, {"outcome": "failed", "reason": "exit status 1"}


def results_of(tmp_path, *arguments):
    path = tmp_path / "new folder" / "gpu.json"
    return validate.main([*arguments, "--output", str(path)]), json.loads(path.read_text())


def test_a_rehearsal(tmp_path):
    devices.emulator()
    status, results = results_of(tmp_path, "--emulator", "few_rows", "gradient:small_table")
    assert status == 0, results
    assert (results["device"], results["switch_on"]) == ("emulator", [])
    assert results["stages"]["few_rows"]["same_bits"]
    timed = results["stages"]["gradient:small_table"]
    assert timed["method"] == "few_rows"
    assert [timed["rivals"][rival]["uses_kernel"] for rival in ("jgather", "jgather, native")] == [
        False,
        True,
    ]


def timed(method, gain, left_to_xla_because=None):
    return PASSED | {"method": method, "gain_over_xla": gain, "left_to_xla_because": left_to_xla_because}


def test_it_goes_on_past_a_failure_and_switches_on_what_passed_and_won(tmp_path, monkeypatch):
    stages = {
        "sorted": FAILED,
        "gradient:token_embedding": timed("sorted", 2),
        "gradient:small_table": timed("few_rows", 5),
    }
    monkeypatch.setattr(validate, "run_stage", lambda name, *_: stages.get(name, PASSED))
    status, results = results_of(tmp_path)
    assert (status, results["switch_on"]) == (1, ["few_rows"])
    assert all("seconds" in stage for stage in results["stages"].values())
    assert results_of(tmp_path, "--emulator")[1]["switch_on"] == []


@pytest.mark.parametrize(
    ("stages", "wins"),
    [
        ({"gradient:a": timed("sorted", 1.5), "gradient:b": timed("sorted", 0.95)}, True),
        ({"gradient:a": timed("sorted", 1.5), "gradient:b": timed("sorted", 0.1, "it is small")}, True),
        ({"gradient:a": timed("sorted", 9), "gradient:b": timed("sorted", 0.8)}, False),
        ({"gradient:a": timed("sorted", 1.01)}, False),
        ({"gradient:a": timed("few_rows", 2)}, False),
        ({"gradient:a": timed("sorted", 2), "gradient:b": FAILED}, False),
        ({"gradient:a": timed("sorted", 2), "memcheck": FAILED}, False),
        ({"gradient:a": timed("sorted", 2), "memcheck": {"outcome": "skipped"}}, True),
        ({"gradient:a": timed("sorted", 2), "sorted": {"outcome": "skipped"}}, False),
    ],
)
def test_the_advice(stages, wins):
    assert advice.on_each_method({"sorted": PASSED} | stages)["sorted"]["wins"] == wins


def test_without_a_gpu_it_says_so_and_stops(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    status, results = results_of(tmp_path)
    assert (status, results["switch_on"]) == (1, [])
    assert "JAX finds no GPU" in results["stages"]["machine"]["reason"]
    assert results["stages"]["sorted"]["outcome"] == "skipped"


def test_a_stage_that_hangs_is_stopped_with_its_output():
    command = [sys.executable, "-c", "import time; print('started', flush=True); time.sleep(60)"]
    assert validate._run(command, os.environ, seconds=1) == (None, "started\n")


def test_a_missing_sanitizer_skips_only_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(validate.shutil, "which", lambda _: None)
    assert validate.run_stage("memcheck", tmp_path, 60, emulator=False)["outcome"] == "skipped"
    # `false` stands in for a Python whose tests fail.
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho "$2"\nfalse\n')
    python.chmod(0o755)
    script = ["sh", devices.KERNELS / "check.sh"]
    finished = subprocess.run(
        script, env=os.environ | {"PYTHON": str(python)}, capture_output=True, text=True
    )
    assert (finished.returncode, finished.stdout.split()) == (1, ["pytest", "tests.gpu.validate"])
