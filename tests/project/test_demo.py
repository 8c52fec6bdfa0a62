import re
import subprocess
import sys

import numpy as np
import pytest


def run_demo(*args):
    return subprocess.run([sys.executable, "-m", "jgather", *map(str, args)], capture_output=True, text=True)


def figures(label, output):
    """The numbers in each row of the table that starts with `label`."""
    rows = re.findall(rf"{label}(.*)", output)
    return [[float(number) for number in re.findall(r"\d\.\d+(?:e.\d+)?", row)] for row in rows]


def test_the_main_job_learns_and_compares():
    output = run_demo("--steps", 15, "--width", 32).stdout
    ((take_first, take_last, first, last),) = figures("Loss, first and last step", output)
    assert (first, last) == pytest.approx((take_first, take_last), abs=0.002)
    assert last < first - 0.01
    (_, in_float32), (take_in_bfloat16, in_bfloat16) = figures("error against float64", output)
    assert in_float32 < 1e-5
    assert in_bfloat16 < 2**-8 < take_in_bfloat16
    assert re.search(r"Back end of the gradient: (native \w+ kernels|XLA) \(.+\)", output)


def test_a_users_own_ids(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(12, dtype=">u2").reshape(3, 4).T)
    result = run_demo(tmp_path / "ids.npy", "--rows", 50, "--width", 3, "--dtype", "float16", "--steps", 1)
    assert result.returncode == 0
    assert "50 x 3 float16" in result.stdout


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "cannot read"),
        (b"1, 2, 3", [], "not a .npy file"),
        (b"", [], "not a .npy file"),
        (np.array([{}]), [], "not a .npy file"),
        (np.ones(3), [], "no integer ids, but float64"),
        (np.ones(0, int), [], "no integer ids"),
        (np.array([-100]), [], "one is -100"),
        (np.array([7]), ["--rows", 7], "id 7 does not fit"),
        (np.array([2**40]), [], "too many"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, content, options, message):
    path = tmp_path / "ids.npy"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content is not None:
        np.save(path, content)
    result = run_demo(path, *options)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert message in line
