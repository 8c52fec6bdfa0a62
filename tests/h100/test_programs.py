"""Whole programs, compiled for an H100."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.experimental import compute_on

import jgather
from benchmarks.steps import catalogue
from jgather import optim, sparse
from tests.families import Sizes, families
from tests.gpu.devices import HANDLER
from tests.h100 import compiler
from tests.h100.compiler import array, compiled, ids

ROWS, LOOKUPS, WIDTH = 10**6, 2**16, 128
LOOKED_UP_BYTES = 4 * LOOKUPS * WIDTH


def sparse_step(table, ids, targets, **options):
    loss = lambda table: ((jgather.gather(table, ids, **options) - targets) ** 2).sum()
    optimizer = optim.sgd(0.1)
    updates, _ = optimizer.update(sparse.grad(loss, sparse=True)(table), optimizer.init(table))
    return optim.apply_updates(table, updates)


def step_by_hand(table, ids, targets):
    return table.at[ids].add(-0.1 * jax.grad(lambda rows: ((rows - targets) ** 2).sum())(table[ids]))


def step_arguments(mesh=None):
    batch = {"on": mesh, "split": ["data"]}
    return array(ROWS, WIDTH, on=mesh, split=["model"]), ids(LOOKUPS, **batch), array(LOOKUPS, WIDTH, **batch)


def test_a_sparse_step_only_adds_the_merging_of_repeats():
    ours, plain = (compiled(step, *step_arguments(), donate=0) for step in (sparse_step, step_by_hand))
    assert (ours.loops, ours.kernels) == (0, set())
    assert len(ours.launches) <= len(plain.launches) + 14, (ours, plain)
    assert ours.temporary_bytes <= plain.temporary_bytes + 1.1 * LOOKED_UP_BYTES, (ours, plain)


def test_a_sparse_step_on_a_mesh_makes_nothing_of_the_tables_size():
    ours = compiled(sparse_step, *step_arguments(compiler.mesh(data=2, model=2)), donate=0)
    assert ours.loops == 0
    assert ours.temporary_bytes <= 4 * LOOKED_UP_BYTES < 4 * ROWS * WIDTH / 2, ours


@pytest.mark.usefixtures("cuda_library")
def test_a_native_sparse_step():
    ours = compiled(partial(sparse_step, backend="native"), *step_arguments(), donate=0)
    assert (ours.loops, ours.kernels) == (0, {HANDLER})
    assert ours.temporary_bytes <= 4 * LOOKED_UP_BYTES, ours


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_sparse_step_sums_in_a_fixed_order_if_a_lookup_asks(deterministic):
    text = jax.jit(partial(sparse_step, deterministic=deterministic)).lower(*step_arguments()).as_text()
    # One sort finds the distinct rows, and XLA drops another, whose order only CPU kernels read.
    # A third fixes the order of the sum.
    assert text.count('"stablehlo.sort"') == 2 + deterministic


@pytest.mark.usefixtures("cuda_library")
def test_a_slice_can_be_summed_natively():
    add_slice = lambda t, i, v: jgather.scatter(t, i, v[1:], backend="native")
    assert compiled(add_slice, array(100), ids(1024), array(1025)).kernels == {HANDLER}


def on_the_host(function):
    """In each way that this JAX has."""
    as_a_call = getattr(compute_on, "compute_on2", compute_on.compute_on)
    yield as_a_call(function, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)
    if as_a_call is not compute_on.compute_on:
        yield compute_on.compute_on("device_host")(jax.jit(function))


@pytest.mark.parametrize("name", ["gather", "bag sum", "message pass"])
def test_a_lookup_that_is_offloaded_to_the_host(name):
    family = families(Sizes(rows=1000, lookups=4096, width=64, bag=8))[name]
    arguments = compiler.arguments_of(family)
    for offloaded in on_the_host(family.ours):
        step = jax.jit(family.step(offloaded))
        # Checked first, since a kernel here would abort the compiler.
        for platform in ("cuda", "tpu"):
            text = step.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
            assert '_xla_compute_type = "host"' in text
            assert "@jgather" not in text
        assert "HostExecute" in compiled(step, *arguments).text


@pytest.mark.usefixtures("cuda_library")
def test_a_native_sum_on_the_host_is_refused():
    for offloaded in on_the_host(partial(jgather.scatter, backend="native")):
        with pytest.raises(ValueError, match="cannot call a kernel on its host"):
            jax.jit(offloaded).lower(array(1000, 64), ids(512), array(512, 64))


@pytest.mark.parametrize(
    ("name", "memory", "share"),
    [("mpnn", None, 0.2), ("edge_conv", None, 0.5), ("mesh", None, 0.7), ("gatv2", 2**28, 0.3)],
)
def test_fuse_saves_memory_on_a_large_graph(name, memory, share):
    program = catalogue.PROGRAMS[name]
    half, whole = (program.inputs(np.random.default_rng(0), scale) for scale in (0.5, 1))
    larger = lambda a, b: array(
        *np.where(np.equal(a.shape, b.shape), 1, 40) * np.array(b.shape, int), dtype=b.dtype
    )
    arguments = jax.tree.map(larger, half, whole)
    ours, plain = (
        compiled(f, *arguments, donate=0) for f in (jgather.fuse(program.plain, memory=memory), program.plain)
    )
    assert ours.temporary_bytes <= share * plain.temporary_bytes, (ours, plain)
    assert (ours.loops > 0) == (memory is not None)
