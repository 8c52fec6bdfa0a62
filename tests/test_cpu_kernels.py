"""The CPU kernels, called directly, against NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgather._backends import cpu
from jgather._backends.problem import Problem

pytestmark = pytest.mark.skipif(isinstance(cpu.load(), str), reason="the CPU kernels are not built")

# The comments say how the kernels split each shape up.
SHAPES = {
    "tiny": dict(rows=3, lookups=7, width=5),
    "few rows": dict(rows=5, lookups=9000, width=33),  # Private tables.
    "scalars": dict(rows=40_000, lookups=70_000, width=1),  # Each thread owns some rows.
    "pairs": dict(batch=2, rows=50, lookups=40_000, width=2),
    "tiny batches": dict(batch=3000, rows=4, lookups=3, width=3),  # Groups of slices.
    "middle axis": dict(batch=2, outer=37, rows=300, lookups=200, width=1),
    "large table": dict(batch=2, outer=2, rows=1800, lookups=500, width=300),  # Buckets.
    "crowded large table": dict(rows=1100, lookups=8000, width=520),  # Buckets with private tiles.
    "very wide rows": dict(rows=33, lookups=150, width=17_000),  # Strips.
    "few lookups": dict(batch=2, outer=3, rows=9000, lookups=1500, width=7),  # In place.
    "per column": dict(batch=2, rows=30, lookups=2000, width=37, per_column=True),
    "per wide column": dict(rows=9, lookups=20, width=700, per_column=True),
    "few per column": dict(batch=2, rows=200_000, lookups=300, width=3, per_column=True),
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


def check(problem):
    """Inputs are small integers or signs, on which float32 arithmetic is exact in any order."""
    rng = np.random.default_rng(0)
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
        ("sum", "float32", dict(onto_zeros=True, wrap_negative=True)),
        ("sum", "bfloat16", dict(onto_zeros=True)),
        ("sum", "float16", dict(wrap_negative=True)),
        ("sum", "float64", {}),
        ("sum", "float32", dict(values_dtype="bfloat16")),
        ("max", "bfloat16", {}),
        ("min", "float32", {}),
        ("prod", "float32", {}),
        ("set", "int16", dict(wrap_negative=True)),
        ("gather", "float32", dict(wrap_negative=True)),
    ],
)
def test_every_shape(operation, dtype, options, shape):
    check(make_problem(operation, dtype, **options, **SHAPES[shape]))
