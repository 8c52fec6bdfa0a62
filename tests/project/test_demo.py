import os
import re
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from jgather.__main__ import _main
from jgather._backends.cpu import calling
from jgather._demo import measuring, model
from jgather._demo.comparison import BATCH


def run_demo(*args):
    _main(list(map(str, args)))


def figures(label, output):
    """The numbers in each row of the table that starts with `label`."""
    rows = re.findall(rf"{label}(.*)", output)
    return [[float(number) for number in re.findall(r"\d+\.\d+(?:e.\d+)?", row)] for row in rows]


def test_the_main_job_learns_and_compares():
    command = [sys.executable, "-m", "jgather", "--steps", "15", "--width", "32"]
    output = subprocess.check_output(command, text=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    assert re.search(r"jgather\nfloat32\n  Whole training step.*the speed\n  Temporary memory", output)
    assert re.search(r"model.py:\d+.*\n(  .*\n)*  gather of .* -> edge dot, on native", output)
    plain_losses, losses = figures(" loss", output)
    assert losses == pytest.approx(plain_losses, abs=0.002)
    assert losses[-1] < losses[0] - 0.01
    (plain_megabytes, megabytes), _ = figures("Temporary memory", output)
    assert megabytes < BATCH // 2 * 32 * 4 / 1e6 < plain_megabytes  # The rows of one end of the pairs.
    in_float32, (plain_in_bfloat16, in_bfloat16) = figures("error against float64", output)
    assert max(in_float32) < 1e-5
    assert in_bfloat16 < 2**-7 < plain_in_bfloat16
    assert re.search(r"Back end of the gradient: native CPU kernels \(.+ jgather_cpu", output)


@pytest.mark.optimized
def test_a_users_own_ids(tmp_path, capsys):
    np.save(tmp_path / "ids.npy", np.arange(12, dtype=">u2").reshape(3, 4).T)
    run_demo(tmp_path / "ids.npy", "--rows", 50, "--width", 3, "--dtype", "float16", "--steps", 1)
    output = capsys.readouterr().out
    assert "50 x 3 float16" in output
    assert figures("error against float64", output)[0][1] < 2**-8


@pytest.mark.usefixtures("on_cpu")
def test_the_back_end_is_read_from_the_program(monkeypatch):
    arguments = model.plain_scores, jnp.ones((3, 2)), jnp.zeros((2, 4), int)
    assert measuring.back_end(*arguments).startswith("XLA (the lowered program calls no kernel")
    monkeypatch.setattr(calling, "load", lambda: "the library was not built")
    assert measuring.back_end(*arguments) == "XLA (the library was not built)"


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
    with pytest.raises(SystemExit) as stop:
        run_demo(path, *options)
    (line,) = stop.value.code.splitlines()
    assert message in line
