"""Every operator, compiled for an H100, costs about what its plain JAX spelling does."""

import functools
import math
import re
from functools import partial

import jax
import pytest
from jax.sharding import AxisType

import jgather
from tests.families import Sizes, families
from tests.gpu.devices import HANDLER
from tests.h100 import compiler
from tests.h100.compiler import arguments_of, array, compiled, ids

SIZES = Sizes(rows=50_000, lookups=2**19, width=64, bag=32)
FAMILIES = families(SIZES)
ONE_OF_EACH_KIND = ["gather", "scatter", "segment_softmax", "bag sum", "message pass", "gather_dot"]
ON_EDGES = [name for name in FAMILIES if name.startswith(("bag", "message", "gather_dot"))]


def assert_does_no_harm(ours, plain, id_count):
    """Testing the ids, which most plain spellings skip, may take a few launches and a word for each id."""
    assert (ours.loops, ours.kernels) == (0, set())
    assert len(ours.launches) <= len(plain.launches) + 4, (ours, plain)
    assert ours.temporary_bytes <= plain.temporary_bytes + 4 * id_count, (ours, plain)


def id_count(family):
    """A point counts as an id, a weight and a mask for each corner, some of which XLA chooses to store."""
    ids = sum(math.prod(argument.shape) for argument in family.arguments if argument.below)
    return ids + sum(x.shape[0] * 3 * x.corners for x in family.arguments)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_step_on_one_device(name):
    family = FAMILIES[name]
    ours, plain = (compiled(family.step(f), *arguments_of(family)) for f in (family.ours, family.plain))
    # A variance also keeps what its means lost in rounding.
    spare_words = SIZES.rows * SIZES.width if name == "segment_var" else 0
    assert_does_no_harm(ours, plain, id_count(family) + spare_words)


@pytest.mark.parametrize(
    "name", ["gather", "scatter mean", "bag sum", "bag max", "message pass", "gather_dot"]
)
def test_the_forward_pass_alone(name):
    family = FAMILIES[name]
    ours, plain = (compiled(f, *arguments_of(family)) for f in (family.ours, family.plain))
    assert_does_no_harm(ours, plain, id_count(family))


@functools.cache
def plain_step_on_a_mesh(name):
    family = FAMILIES[name]
    return compiled(family.step(family.plain), *arguments_of(family, compiler.mesh(AxisType.Auto, data=4)))


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=lambda kind: kind.name)
@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_a_data_parallel_step(name, axis_type):
    family = FAMILIES[name]
    ours = compiled(family.step(family.ours), *arguments_of(family, compiler.mesh(axis_type, data=4)))
    assert_does_no_harm(ours, plain_step_on_a_mesh(name), id_count(family))


@pytest.mark.parametrize("name", ["gather", "bag sum"])
def test_a_table_that_is_split_by_rows_is_never_made_whole(name):
    family, mesh = FAMILIES[name], compiler.mesh(data=2, model=2)
    table = array(2**23, SIZES.width, on=mesh, split=["model"])
    ours = compiled(family.step(family.ours), table, arguments_of(family, mesh)[1])
    assert ours.loops == 0
    assert ours.temporary_bytes <= 3 * 4 * SIZES.lookups * SIZES.width < table.size, ours


@pytest.mark.parametrize(
    ("name", "rows", "width"),
    [
        ("gather", 128_256, 4096),
        ("gather", 8000, 4096),
        ("scatter", 128_256, 1024),
        ("segment_sum", 128_256, 1024),
        ("bag sum", 2_000_000, 128),
        ("bag sum", 8000, 128),
    ],
)
def test_an_exact_bfloat16_sum_widens_the_smaller_of_the_table_and_the_lookups(name, rows, width):
    lookups = 65_536
    family = families(Sizes(rows, lookups, width, 32))[name]
    is_gradient = name in ("gather", "bag sum")
    ours, plain = (
        compiled(family.step(f) if is_gradient else f, *arguments_of(family, dtype="bfloat16"))
        for f in (family.ours, family.plain)
    )
    wide_rows, bookkeeping = 4 * min(rows, lookups) * width, 4 * (rows + 8 * lookups)
    assert ours.loops == 0
    assert ours.temporary_bytes <= plain.temporary_bytes + wide_rows + bookkeeping, (ours, plain)


@pytest.mark.parametrize(("count", "dtype"), [(16, "bfloat16"), (20_000, "float32")])
def test_gather_matmul_stores_no_matrix_for_each_lookup(count, dtype):
    lookups, width = 65_536, 128
    loss = lambda *operands: (jgather.gather_matmul(*operands).astype("float32") ** 2).sum()
    arguments = array(lookups, width, dtype=dtype), array(count, width, width, dtype=dtype), ids(lookups)
    ours = compiled(jax.grad(loss, (0, 1)), *arguments)
    assert (ours.loops, ours.kernels) == (0, set())
    assert ours.temporary_bytes <= 4 * 6 * lookups * width, ours


def test_an_int8_table_is_not_widened():
    bags = partial(jgather.gather_reduce, dtype="float32")
    plain = lambda t, i: t[i].astype("float32").sum(1)
    arguments = array(2_000_000, 128, dtype="int8"), ids(4096, 100)
    assert_does_no_harm(compiled(bags, *arguments), compiled(plain, *arguments), arguments[1].size)


def test_keeping_the_last_update_takes_a_word_for_each_row():
    arguments = arguments_of(FAMILIES["scatter"])
    ours = compiled(partial(jgather.scatter, reduce="set"), *arguments, donate=0)
    plain = compiled(lambda t, i, v: t.at[i].set(v), *arguments, donate=0)
    assert_does_no_harm(ours, plain, SIZES.rows)


@pytest.mark.usefixtures("cuda_library")
@pytest.mark.parametrize("on_mesh", [False, True])
@pytest.mark.parametrize("name", ["gather", "gather_elements", "scatter", "segment_softmax"])
def test_native_sums_reach_the_cuda_kernel(name, on_mesh):
    family, mesh = FAMILIES[name], compiler.mesh(data=4) if on_mesh else None
    ours = compiled(family.step(partial(family.ours, backend="native")), *arguments_of(family, mesh))
    assert (ours.loops, ours.kernels) == (0, {HANDLER})
    # A kernel cannot fuse, so the values that it sums are stored.
    stored = 4 * max(math.prod(argument.shape) for argument in family.arguments)
    assert ours.temporary_bytes <= 2 * max(stored, 4 * SIZES.lookups * SIZES.width), ours


@pytest.mark.parametrize("name", [name for name in ON_EDGES if "max" not in name])
def test_native_edges_are_refused(name):
    family = FAMILIES[name]
    with pytest.raises(ValueError, match=r'backend="native" has no kernel .* only for CPUs'):
        jax.jit(partial(family.ours, backend="native")).lower(*arguments_of(family))


def test_determinism_in_compiler_options_reaches_the_default_back_end():
    family = families(Sizes(1000, 256, 8, 1))["gather"]

    def scatters_with_atomics(**options):
        text = compiled(family.step(family.ours), *arguments_of(family), **options).text
        return [
            line for line in text.splitlines() if " scatter(" in line and "unique_indices=true" not in line
        ]

    assert scatters_with_atomics()
    assert not scatters_with_atomics(xla_gpu_deterministic_ops=True)


@pytest.mark.parametrize(
    ("name", "on_mesh"),
    [("message pass", False), ("gather_dot", False), ("bag sum", False), ("bag sum", True)],
)
def test_fuse_changes_nothing_in_float32(name, on_mesh):
    family = FAMILIES[name]
    arguments = arguments_of(family, compiler.mesh(AxisType.Auto, data=4) if on_mesh else None)
    plain = compiled(family.step(family.plain), *arguments)
    for fused in (jgather.fuse(family.step(family.plain)), family.step(jgather.fuse(family.plain))):
        ours = compiled(fused, *arguments)
        assert sorted(ours.launches) == sorted(plain.launches)
        assert ours.temporary_bytes == plain.temporary_bytes


def test_fuse_makes_a_bfloat16_sum_exact_at_the_stated_cost():
    family = FAMILIES["gather"]
    step, arguments = family.step(family.plain), arguments_of(family, dtype="bfloat16")
    ours, plain = compiled(jgather.fuse(step), *arguments), compiled(step, *arguments)
    assert re.findall(r"= (\w+)\[\S+ scatter\(", ours.text) == ["f32"]
    assert ours.loops == 0
    assert ours.temporary_bytes <= plain.temporary_bytes + 4 * SIZES.rows * SIZES.width + 1024, (ours, plain)


def test_a_step_on_two_donated_tables_holds_only_their_gradients():
    def step(dot, a, i, b, j):
        a_grad, b_grad = jax.grad(lambda a, b: jax.nn.softplus(dot(a, i, b, j)).sum(), (0, 1))(a, b)
        return a - 0.1 * a_grad, b - 0.1 * b_grad

    family, table = FAMILIES["gather_dot"], array(200_000, 128)
    arguments = table, ids(65_536, 1), table, ids(65_536, 6)
    ours, plain = (compiled(partial(step, f), *arguments, donate=(0, 2)) for f in (family.ours, family.plain))
    # For the plain spelling, jax 0.12 stores one table's looked-up rows and only one gradient at a time.
    both_gradients = 2 * 4 * table.size
    assert_does_no_harm(ours, plain._replace(temporary_bytes=both_gradients), 7 * 65_536)
