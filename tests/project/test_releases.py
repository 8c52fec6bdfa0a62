"""What earlier releases stored still loads. `tests/data/record_release.py` wrote it with their code."""

import pickle
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import serialization
from numpy.testing import assert_allclose

import jgather
from tests.data import record_grid_archive
from tests.data.record_release import IDS, optimizers, start, step

OPTIMIZERS = optimizers()
RECORDS = {
    commit: serialization.msgpack_restore(
        (Path(__file__).parents[1] / "data" / f"release_{commit}.msgpack").read_bytes()
    )
    for commit in ("34777bb", "4ca4927")
}


def assert_within_rounding(ours, theirs):
    jax.tree.map(lambda a, b: assert_allclose(np.float32(a), np.float32(b), rtol=2**-6), ours, theirs)


@pytest.mark.parametrize(("commit", "run"), [(c, run) for c in RECORDS for run in RECORDS[c]["runs"]])
def test_half_precision_training_goes_on_as_the_release_would(commit, run):
    name, dtype = run.split()
    template = jax.eval_shape(lambda: start(OPTIMIZERS[name], dtype))
    stored, expected = serialization.from_state_dict([template] * 2, RECORDS[commit]["runs"][run])
    result = step(OPTIMIZERS[name], *stored)
    assert_within_rounding(result, expected)
    # Or it could not be the carry of a loop.
    assert [x.dtype for x in jax.tree.leaves(result)] == [x.dtype for x in jax.tree.leaves(stored)]


def test_orbax_widens_a_stored_state_of_lazy_to_todays(tmp_path):
    checkpoint = pytest.importorskip("orbax.checkpoint")
    template = start(OPTIMIZERS["lazy"], "bfloat16")
    stored = serialization.from_state_dict(template, RECORDS["4ca4927"]["runs"]["lazy bfloat16"]["0"])
    with checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", jax.device_put(stored))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", template)
    assert_within_rounding(restored, stored)
    assert restored[1].inner_state.inner_state[0].nu["table"].dtype == np.float32


@pytest.mark.usefixtures("on_cpu")
def test_a_pickled_table_and_an_archive_that_takes_it():
    record = RECORDS["4ca4927"]
    table = pickle.loads(record["pickled table"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*kernels cannot run here")  # Once their interface has changed.
        programs = [jgather.serving.load(record["archive"], backend=name).call for name in ("auto", "xla")]
    for bags in (jgather.gather_reduce, *programs):
        assert_allclose(bags(table, IDS), record["bags"], rtol=1e-6)


@pytest.mark.usefixtures("on_cpu")
def test_an_archive_of_grids_keeps_its_kernels_though_they_have_gained_fields():
    record = np.load(Path(record_grid_archive.__file__).with_name("grid_archive_4ca4927.npz"))
    program = jgather.serving.load(record["archive"].tobytes(), backend="native")
    assert "@jgather_cpu_grids" in program.mlir_module()
    for place, result in enumerate(program.call(record_grid_archive.GRID, record_grid_archive.COORDS)):
        assert_allclose(result, record[f"arr_{place}"], rtol=1e-6, atol=1e-6)
