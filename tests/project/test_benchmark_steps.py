"""The whole steps of the benchmark agree in every spelling, and a wrong one would be noticed."""

import dataclasses

import jax
import numpy as np
import pytest

import jgather
from benchmarks import harness
from benchmarks.harness import JAX, OURS, TORCH
from benchmarks.steps import edges, libraries, ports, programs, runners, suite, worker
from benchmarks.steps.program import FUSED, LibraryProgram, descend
from tests.fuse.comparing import assert_same
from tests.lowering import kernels_in

pytestmark = pytest.mark.any_jax

SCALE = 0.004
PROGRAMS = programs.PROGRAMS | edges.PROGRAMS


def outcome(program, rival, number=0):
    return runners.spelling(program, rival, number, SCALE, "cpu").outcome()


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_spelling_takes_the_same_step(name):
    program = PROGRAMS[name]
    expected = outcome(program, JAX)
    assert all(np.any(change) for change in jax.tree.leaves(expected))
    for rival in {*program.jax_steps(), *[TORCH] * harness.has_torch()} - {JAX}:
        for number in range(len(program.spellings(rival))):
            assert harness.relative_error(outcome(program, rival, number), expected) < 1e-4, rival


@pytest.mark.parametrize("name", ports.PROGRAMS)
def test_a_ported_step_is_the_same_under_fuse(name, on_cpu):
    step, args = ports.PROGRAMS[name].build(np.random.default_rng(0), 0.2)
    assert kernels_in(jgather.fuse(step), *args)
    assert_same(jgather.fuse(step)(*args), jax.jit(step)(*args))


@pytest.mark.parametrize("name", libraries.PROGRAMS)
def test_a_step_of_another_library_can_be_traced_under_fuse(name, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    try:
        step, args = libraries.PROGRAMS[name].build(np.random.default_rng(0), SCALE)
    except ImportError as error:  # Some of the libraries are not in the `test` extra.
        pytest.skip(str(error))
    types = [jax.tree.leaves(jax.eval_shape(f, *args)) for f in (step, jgather.fuse(step))]
    assert types[0] == types[1]


def test_a_step_of_another_library_is_checked_against_the_plain_one():
    program = libraries.PROGRAMS["jraph_gat"]
    assert harness.relative_error(outcome(program, FUSED), outcome(program, JAX)) < 1e-4


def test_a_step_whose_library_is_missing_is_left_out(monkeypatch, capsys):
    monkeypatch.setitem(suite.PROGRAMS, "absent", LibraryProgram(None, "no_such_library"))
    assert not list(suite.comparisons("absent", ["default"], SCALE, False, "cpu"))
    assert "absent needs no_such_library" in capsys.readouterr().err


def toy(scale_of_small_gradient):
    """Its value does not depend on the argument, and one leaf's gradient is far smaller than the other's."""

    def loss(params, batch):
        small = params["small"].sum() * 1e-6 * scale_of_small_gradient
        return params["large"].sum() + small - jax.lax.stop_gradient(small)

    inputs = {"large": np.ones(9, "float32"), "small": np.ones(2, "float32")}, {"rate": np.float32(0.125)}
    return dataclasses.replace(PROGRAMS["gcn"], inputs=lambda rng, scale: inputs, ours=descend(loss))


def test_the_check_sees_a_small_gradient_that_is_slightly_wrong():
    assert harness.relative_error(outcome(toy(1.01), OURS), outcome(toy(1), OURS)) == pytest.approx(
        0.01, 0.01
    )


def test_steps_donate_their_state_and_pass_it_on():
    spelling = runners.spelling(toy(1), OURS, 0, SCALE, "cpu")
    (first, _), (second, _) = spelling.run(), spelling.run()
    assert first["large"].is_deleted()
    assert second["large"].tolist() == [0.75] * 9


def test_an_allocator_setting_ignores_the_callers(monkeypatch):
    monkeypatch.setenv("MALLOC_ARENA_MAX", "7")
    assert "MALLOC_ARENA_MAX" not in suite.environment("default", "cpu")
    assert suite.environment("tuned", "cpu")["MALLOC_ARENA_MAX"] == "1"


def test_a_process_that_fails_is_reported():
    with (
        worker.started("unknown", OURS, 0, SCALE, "cpu", suite.environment("default", "cpu")) as when_ready,
        pytest.raises(RuntimeError, match="the process of jgather ended"),
    ):
        when_ready()


def test_a_step_on_two_devices_splits_its_examples():
    program = suite.PROGRAMS["word2vec_on_two_devices"]
    state, batch = runners.placed(program, program.inputs(np.random.default_rng(0), SCALE))
    assert not batch["word_ids"].sharding.is_fully_replicated
    assert all(table.sharding.is_fully_replicated for table in state.values())
    assert harness.relative_error(outcome(program, OURS), outcome(program, JAX)) < 1e-4
