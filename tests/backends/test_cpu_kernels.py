"""The CPU kernels, called directly, against NumPy in float64."""

import functools
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.cores import recording
from jgather._backends.cpu import calling
from jgather._backends.cpu import pair as cpu
from jgather._backends.problem import Problem
from jgather._backends.site import Site

pytestmark = pytest.mark.skipif(isinstance(calling.load(), str), reason="the CPU kernels are not built")

# The comments say how the kernels split each shape up.
SHAPES = {
    "tiny": {"rows": 3, "lookups": 7, "width": 5},
    "few rows": {"rows": 5, "lookups": 9000, "width": 33},  # Private tables.
    "scalars": {"rows": 40_000, "lookups": 70_000, "width": 1},  # Two tables, or shared rows.
    "pairs": {"batch": 2, "rows": 50, "lookups": 40_000, "width": 2},
    "tiny batches": {"batch": 3000, "rows": 4, "lookups": 3, "width": 3},  # Groups of slices.
    "middle axis": {"batch": 2, "outer": 37, "rows": 300, "lookups": 200, "width": 1},
    "middle axis, few rows": {"outer": 6, "rows": 7, "lookups": 70_000, "width": 1},
    "large table": {"batch": 2, "outer": 2, "rows": 1800, "lookups": 500, "width": 300},  # Buckets.
    "crowded large table": {"rows": 1100, "lookups": 8000, "width": 520},  # Buckets with private tiles.
    "very wide rows": {"rows": 33, "lookups": 150, "width": 17_000},  # Strips.
    "few lookups": {"batch": 2, "outer": 3, "rows": 20_000, "lookups": 1500, "width": 7},  # In place.
    "very few lookups": {"batch": 2, "outer": 2, "rows": 3000, "lookups": 40, "width": 11},  # No sort.
    "fewer lookups than rows": {"rows": 30_000, "lookups": 25_000, "width": 20},  # In place, but every row.
    "per column": {"batch": 2, "rows": 30, "lookups": 2000, "width": 37, "per_column": True},
    "per wide column": {"rows": 9, "lookups": 20, "width": 700, "per_column": True},
    "few per column": {"batch": 2, "rows": 200_000, "lookups": 300, "width": 3, "per_column": True},
}
UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def make_problem(operation, dtype, values_dtype=None, batch=1, outer=1, **fields):
    dtypes = jnp.dtype(dtype), jnp.dtype(values_dtype or dtype)
    return Problem(operation, *dtypes, batch=batch, outer=outer, **fields)


def run(problem, table, ids, values):
    assert cpu.refusal(problem) is None
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        return np.asarray(jax.jit(functools.partial(cpu.run, problem))(table, ids, values))


def wild_ids(rng, problem):
    """Half of them are one id, and some are out of range."""
    rows, shape = problem.rows, problem.ids_shape
    ids = np.where(rng.random(shape) < 0.5, rows // 2, rng.integers(-rows, rows, shape))
    wild = rng.choice([-(2**31), 2**31 - 1, rows, -rows - 1, -rows, rows - 1], shape)
    return np.where(rng.random(shape) < 0.05, wild, ids).astype(np.int32)


def flat_targets(problem, ids):
    """For each value, its element of the flat table and whether it has one."""
    ids = ids.astype(np.int64)[:, None]
    ids = np.where((ids < 0) & problem.wrap_negative, ids + problem.rows, ids)
    slices = np.arange(problem.batch * problem.outer).reshape(problem.batch, problem.outer, 1, 1)
    targets = (slices * problem.rows + ids) * problem.width + np.arange(problem.width)
    return targets, np.broadcast_to((ids >= 0) & (ids < problem.rows), targets.shape)


def reference(problem, table, ids, values):
    targets, valid = flat_targets(problem, ids)
    if problem.operation == "gather":
        return np.where(valid, table.ravel()[np.where(valid, targets, 0)], values)
    if problem.operation == "set":
        last = np.full(table.size, -1)
        np.maximum.at(last, targets[valid], np.flatnonzero(valid))
        return np.where(last >= 0, values.ravel()[last], table.ravel()).reshape(table.shape)
    result = np.zeros(table.size) if problem.onto_zeros else table.astype(np.float64).ravel()
    with np.errstate(invalid="ignore", over="ignore"):
        UFUNCS[problem.operation].at(result, targets[valid], values[valid].astype(np.float64))
        return result.reshape(table.shape).astype(problem.table_dtype)


def check(problem, seed=0):
    """Inputs are small integers or signs, on which float32 arithmetic is exact in any order."""
    rng = np.random.default_rng(seed)
    table = rng.integers(-100, 100, problem.table_shape, np.int8).astype(problem.table_dtype)
    values = rng.integers(-100, 100, () if problem.operation == "gather" else problem.values_shape, np.int8)
    values = np.where(values < 0, -1, 1) if problem.operation == "prod" else values
    operands = table, wild_ids(rng, problem), np.asarray(values).astype(problem.values_dtype)
    assert_same(run(problem, *operands), reference(problem, *operands))


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    wide = np.complex128 if np.iscomplexobj(expected) else np.float64
    np.testing.assert_array_equal(actual.astype(wide), expected.astype(wide))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("operation", "dtype", "options"),
    [
        ("sum", "float32", {"onto_zeros": True, "wrap_negative": True}),
        ("sum", "bfloat16", {"onto_zeros": True}),
        ("sum", "float16", {"wrap_negative": True}),
        ("sum", "float64", {}),
        ("sum", "float32", {"values_dtype": "bfloat16"}),
        ("max", "bfloat16", {}),
        ("min", "float32", {}),
        ("prod", "float32", {}),
        ("set", "int16", {"wrap_negative": True}),
        ("gather", "float32", {"wrap_negative": True}),
    ],
)
def test_every_shape(operation, dtype, options, shape):
    check(make_problem(operation, dtype, **options, **SHAPES[shape]))


@pytest.mark.parametrize("operation", UFUNCS)
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
def test_every_reduction_and_float_type(operation, dtype):
    check(make_problem(operation, dtype, rows=40, lookups=90, width=31))
    if dtype == "float32":
        check(make_problem(operation, dtype, outer=6, rows=40, lookups=90, width=1))


@pytest.mark.parametrize("operation", ["max", "min"])
@pytest.mark.parametrize("shape", ["scalars", "large table"])
def test_extremes_of_integers(operation, shape):
    check(make_problem(operation, "int32", **SHAPES[shape]))


@pytest.mark.parametrize("operation", ["gather", "set"])
@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "uint32", "complex64", "complex128"])
def test_copies_of_every_element_size(operation, dtype):
    check(make_problem(operation, dtype, batch=2, rows=40, lookups=90, width=3, per_column=True))


def random_problem(seed):
    rng = np.random.default_rng(seed)
    sizes, room = {}, 2e6
    for name in rng.permutation(["batch", "outer", "rows", "width"]):
        sizes[str(name)] = 1 if rng.random() < 0.3 else int(room ** rng.random())
        room /= sizes[name]
    per_column = bool(rng.random() < 0.25)
    if per_column:
        sizes["batch"] *= sizes.pop("outer")
    operation = str(rng.choice(["sum", "sum", "sum", "gather", "set", "max"]))
    dtypes = ["float32", "bfloat16", "float16"] + ["int32"] * (operation != "max")
    return make_problem(
        operation,
        rng.choice(dtypes),
        lookups=min(int((room * sizes["rows"]) ** rng.random()), 150_000),
        per_column=per_column,
        wrap_negative=bool(rng.random() < 0.5),
        onto_zeros=operation == "sum" and bool(rng.random() < 0.5),
        **sizes,
    )


@pytest.mark.parametrize("width", [1, 2, 3, 4, 8, 16])
@pytest.mark.parametrize(
    ("operation", "dtype"), [("sum", "float32"), ("max", "float32"), ("sum", "bfloat16")]
)
def test_blocks_of_good_ids_give_the_bits_of_the_others(operation, dtype, width):
    """Narrow rows then take a loop of their own, which a negative id rules out."""
    rng = np.random.default_rng(width)
    problem = make_problem(
        operation, dtype, batch=2, rows=300, lookups=40_003, width=width, wrap_negative=True
    )
    ids = rng.integers(0, 300, problem.ids_shape, np.int32)
    ids[:, 5000::9000] = 300
    table, values = (
        rng.normal(size=x).astype(jnp.dtype(dtype)) for x in (problem.table_shape, problem.values_shape)
    )
    got = run(problem, table, ids, values)
    assert got.tobytes() == run(problem, table, np.where(ids < 300, ids - 300, ids), values).tobytes()
    expected = reference(problem, table.astype(np.float64), ids, values.astype(np.float64))
    np.testing.assert_allclose(got.astype(np.float64), expected, 4 * float(jnp.finfo(dtype).eps), 1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_random_problems(seed):
    check(random_problem(seed), seed)


@pytest.mark.parametrize("pattern", ["every lookup", "every other lookup"])
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("float32", {"rows": 1, "width": 1}),
        ("float32", {"rows": 3, "width": 1, "outer": 4}),
        ("float32", {"rows": 400_000, "width": 1}),
        ("float32", {"rows": 3_000_000, "width": 1}),
        ("float32", {"rows": 1_500_000, "width": 2, "per_column": True}),
        ("float32", {"rows": 40_000, "width": 16}),
        ("float32", {"rows": 300_000, "width": 16}),
        ("bfloat16", {"rows": 1, "width": 1}),
        ("bfloat16", {"rows": 4_000_000, "width": 16}),
    ],
)
def test_long_sums_do_not_drift(dtype, shape, pattern):
    problem = make_problem("sum", dtype, lookups=1_000_000, **shape)
    ids = np.zeros(problem.ids_shape, np.int32)
    if pattern == "every other lookup":
        ids[:, ::2] = problem.rows
    hits = np.count_nonzero(ids[0, :, 0] == 0)
    # The table cancels most of the sum, so that drift would show through bfloat16's rounding.
    step = np.asarray(0.1).astype(problem.table_dtype)
    total = float(step) * hits
    table = np.zeros(problem.table_shape, problem.table_dtype)
    table[:, :, 0] = -total
    result = run(problem, table, ids, np.full(problem.values_shape, step))
    expected = total + table[:, :, 0].astype(np.float64)
    np.testing.assert_allclose(result[:, :, 0].astype(np.float64), expected, rtol=0, atol=1e-4 * total)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_sums_round_once_to_nearest_even(dtype):
    """Every half-precision number, NaN, infinity and subnormals included, plus a neighbour in size."""
    rng = np.random.default_rng(0)
    bits = np.arange(2**16, dtype=np.uint16)
    table = bits.view(dtype).reshape(1, 1, 1, -1)
    values = (bits ^ rng.integers(0, 2**11, bits.shape, np.uint16)).view(dtype).reshape(table.shape)
    with np.errstate(invalid="ignore", over="ignore"):
        expected = (table.astype(np.float32) + values.astype(np.float32)).astype(dtype)
    problem = make_problem("sum", dtype, rows=1, lookups=1, width=2**16)
    assert_same(run(problem, table, np.zeros((1, 1, 1), np.int32), values), expected)


@pytest.mark.parametrize("operation", ["sum", "max", "min"])
@pytest.mark.parametrize("shape", ["few rows", "scalars", "crowded large table", "few lookups"])
def test_nan_and_infinity_stay_in_their_elements(operation, shape):
    problem = make_problem(operation, "bfloat16", **SHAPES[shape])
    rng = np.random.default_rng(0)
    table, values = np.ones(problem.table_shape, jnp.bfloat16), np.ones(problem.values_shape, jnp.bfloat16)
    values.flat[rng.integers(0, values.size, 12)] = [np.nan, np.inf, -np.inf] * 4
    table.flat[rng.integers(0, table.size, 3)] = np.nan
    operands = table, wild_ids(rng, problem), values
    assert_same(run(problem, *operands), reference(problem, *operands))


@pytest.mark.parametrize(
    ("operation", "negative"), [("max", [0, 0, 1]), ("min", [1, 1, 1]), ("sum", [0, 0, 1])]
)
def test_signs_of_zero(operation, negative):
    problem = make_problem(operation, "float32", rows=1, lookups=1, width=3)
    table, values = np.float32([[[[0.0, -0.0, -0.0]]]]), np.float32([[[[-0.0, 0.0, -0.0]]]])
    result = run(problem, table, np.zeros((1, 1, 1), np.int32), values)
    np.testing.assert_array_equal(np.signbit(result).ravel(), negative)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_few_lookups_leave_the_other_rows_bits_alone(dtype):
    problem = make_problem("sum", dtype, rows=2**13, lookups=3, width=8)
    bits = np.arange(2**16, dtype=np.uint16).reshape(problem.table_shape)
    result = run(
        problem, bits.view(dtype), np.int32([[[0], [0], [-1]]]), np.ones(problem.values_shape, dtype)
    )
    np.testing.assert_array_equal(result.view(np.uint16)[0, 0, 1:], bits[0, 0, 1:])
    np.testing.assert_array_equal(result[0, 0, 0].astype(np.float32), 2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("shape", [{"width": 1}, {"width": 1, "outer": 5}, {"width": 19}])
def test_few_extremes_need_no_wider_copy_of_the_table(dtype, shape):
    problem = make_problem("min", dtype, rows=100_000, lookups=30_000, **shape)
    check(problem)
    assert calling.scratch_bytes(calling.PAIR, cpu.fields(problem) | {"max_threads": 2}) < 1000


def temporary_bytes(problem, **jit_options):
    operands = (
        jax.ShapeDtypeStruct(problem.table_shape, problem.table_dtype),
        jax.ShapeDtypeStruct(problem.ids_shape, np.int32),
        jax.ShapeDtypeStruct(problem.values_shape, problem.values_dtype),
    )
    traced = jax.jit(functools.partial(cpu.run, problem), **jit_options).trace(*operands)
    with jax.default_device(jax.devices("cpu")[0]):
        return traced.lower().compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("operation", ["sum", "set", "max"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.optimized
def test_a_donated_table_is_updated_in_place(operation, dtype, monkeypatch):
    monkeypatch.setattr(calling, "usable_cores", lambda: 4)
    problem = make_problem(operation, dtype, rows=20_000_000, lookups=4096, width=32)
    assert temporary_bytes(problem, donate_argnums=0) < 2**20


@pytest.mark.parametrize(
    "shape",
    [
        {"rows": 32_000, "lookups": 32_768, "width": 512},
        {"rows": 16, "lookups": 131_072, "width": 128},
        {"rows": 1_000_000, "lookups": 4_000_000, "width": 1},
        {"outer": 2048, "rows": 4096, "lookups": 2048, "width": 1},
        {"rows": 3, "lookups": 8, "width": 10_000_000},
    ],
)
@pytest.mark.optimized
def test_scratch_is_a_few_words_for_each_row_and_lookup(shape, monkeypatch):
    monkeypatch.setattr(calling, "usable_cores", lambda: 4)
    problem = make_problem("sum", "bfloat16", onto_zeros=True, **shape)
    assert temporary_bytes(problem) < 16 * (problem.rows + problem.lookups) + 2**21


@pytest.mark.parametrize(("dtype", "width"), [("float32", 1), ("bfloat16", 2)])
def test_threads_that_divide_the_rows_of_single_numbers(dtype, width, monkeypatch):
    """Up to eight pick their own lookups out, and more partition them first."""
    monkeypatch.setattr(calling, "usable_cores", lambda: 16)
    problem = make_problem("sum", dtype, rows=500_000, lookups=1_400_001, width=width, wrap_negative=True)
    for threads in (4, 8, 16):
        (call,) = recording.record(functools.partial(check, problem), threads)
        assert max(phase.threads for phase in call) > threads // 2


def digest_of_inexact_sums():
    digest, rng = hashlib.sha256(), np.random.default_rng(0)
    for shape in SHAPES.values():
        problem = make_problem("sum", "float32", **shape)
        table, values = (rng.random(s, np.float32) for s in (problem.table_shape, problem.values_shape))
        digest.update(run(problem, table, wild_ids(rng, problem), values).tobytes())
    return digest.hexdigest()


@pytest.mark.parametrize("threads", [1, 13])
def test_bits_do_not_depend_on_the_number_of_threads(threads):
    script = f"from jgather._backends.cpu import calling; calling.usable_cores = lambda: {threads}\n"
    script += f"import runpy; print(runpy.run_path({__file__!r})['digest_of_inexact_sums']())"
    environment = {**os.environ, "PJRT_NPROC": str(threads), "XLA_FLAGS": "", "JAX_NUM_CPU_DEVICES": "1"}
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=root, text=True)
    assert output.strip() == digest_of_inexact_sums()


@pytest.mark.parametrize(
    ("operation", "dtype", "shape", "reason"),
    [
        ("sum", "complex64", {}, "no CPU kernel for sum on complex64"),
        ("prod", "int32", {}, "no CPU kernel for prod on int32"),
        ("gather", "int4", {}, "no CPU kernel for gather on int4"),
        ("sum", "float32", {"batch": 2**11, "rows": 2**20}, "fewer than 2**31"),
        ("sum", "float32", {"lookups": 2**20, "width": 2**11, "per_column": True}, "fewer than 2**31"),
    ],
)
def test_refusals(operation, dtype, shape, reason):
    assert reason in cpu.refusal(
        make_problem(operation, dtype, **{"rows": 3, "lookups": 3, "width": 3} | shape)
    )


@pytest.mark.parametrize(
    ("operation", "dtype", "shape", "prefers_kernel"),
    [
        ("gather", "float32", {"rows": 1000, "lookups": 50_000}, False),
        ("sum", "float32", {"rows": 1000, "lookups": 50_000}, True),
        ("sum", "float32", {"rows": 10, "lookups": 20}, False),
        ("sum", "float32", {"rows": 10, "lookups": 5000, "width": 1}, True),
        ("sum", "bfloat16", {"rows": 10, "lookups": 40}, True),
        ("sum", "bfloat16", {"rows": 10, "lookups": 20}, jax.__version_info__ < (0, 12)),
        ("max", "float32", {"rows": 10, "lookups": 5000, "width": 1}, False),
        ("max", "float32", {"rows": 10, "lookups": 500_000, "width": 1}, True),
        ("max", "float32", {"rows": 1000, "lookups": 20_000, "width": 8}, False),
        ("max", "bfloat16", {"rows": 1000, "lookups": 20_000, "width": 8}, True),
        ("max", "float32", {"rows": 10**6, "lookups": 20_000, "width": 1, "outer": 8}, True),
        ("sum", "float32", {"rows": 2000, "lookups": 6000, "onto_zeros": True}, False),
        ("sum", "float32", {"rows": 200, "lookups": 6000, "onto_zeros": True}, True),
        ("set", "float32", {"rows": 10, "lookups": 40}, True),
        ("set", "float32", {"rows": 10, "lookups": 20}, jax.__version_info__ < (0, 12)),
        ("set", "float32", {"rows": 10, "lookups": 1}, False),
        ("sum", "float32", {"rows": 10, "lookups": 300}, True),
        ("sum", "float32", {"rows": 10, "lookups": 300, "onto_zeros": True}, False),
        ("sum", "float32", {"rows": 10**6, "lookups": 5000}, True),
        ("sum", "float32", {"rows": 10**6, "lookups": 5000, "onto_zeros": True}, False),
        ("sum", "float32", {"rows": 25_000, "lookups": 5000, "onto_zeros": True}, False),
        ("sum", "float32", {"rows": 15_000, "lookups": 5000, "onto_zeros": True, "outer": 8}, True),
        ("sum", "bfloat16", {"rows": 10**6, "lookups": 5000, "onto_zeros": True}, True),
        ("sum", "float16", {"rows": 10**6, "lookups": 5000, "onto_zeros": True}, False),
        ("sum", "float16", {"rows": 10_000, "lookups": 5000, "onto_zeros": True}, True),
    ],
)
def test_automatic_choice(operation, dtype, shape, prefers_kernel):
    assert (
        cpu.why_prefer_xla(make_problem(operation, dtype, **{"width": 64} | shape), Site("cpu")) is None
    ) == prefers_kernel


def test_operands_of_the_wrong_size_are_an_error():
    problem = make_problem("sum", "float32", rows=4, lookups=9, width=2)
    ids, values = np.zeros(problem.ids_shape, np.int32), np.ones(problem.values_shape, np.float32)
    with pytest.raises(jax.errors.JaxRuntimeError, match="sizes"):
        run(problem, np.zeros((3, 2), np.float32), ids, values)
