"""Problems for the CUDA kernels, their inputs, and what NumPy makes of them in float64."""

import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jgather._backends import cuda
from jgather._backends.problem import Problem

METHODS = ("sorted", "few_rows", "shared_tile")
F32, BF16, F16 = (np.dtype(dtype) for dtype in (jnp.float32, jnp.bfloat16, jnp.float16))
DTYPE_PAIRS = ((F32, F32), (BF16, BF16), (F16, F16), (F32, BF16), (F32, F16))


def sum_of(rows, lookups, width, *, batch=1, outer=1, dtypes=(F32, F32), **options):
    return Problem("sum", *dtypes, batch, outer, rows, lookups, width, **options)


def random_problem(rng, method):
    rows = rng.choice([1, 2, 7, 16, 33, 64] + ([] if method == "few_rows" else [256, 257, 3000]))
    lookups = rng.choice([1, 3, 31, 32, 33, 100, 1025, 9000])
    width = rng.choice([1, 2, 3, 4, 8, 33, 64, 300] if max(rows, lookups) < 2000 else [1, 2, 3, 8])
    batch, outer = rng.choice([1, 1, 3, 40] if max(rows, lookups) * width < 300 else [1, 1, 2], 2).tolist()
    per_column = bool(rng.random() < 0.3)
    return sum_of(
        int(rows),
        int(lookups),
        int(width),
        batch=batch,
        outer=1 if per_column else outer,
        dtypes=DTYPE_PAIRS[rng.integers(len(DTYPE_PAIRS))],
        per_column=per_column,
        wrap_negative=bool(rng.integers(2)),
        onto_zeros=bool(rng.integers(2)),
    )


def wild_ids(rng, problem):
    """Skewed towards a few rows, with a fifth negative, just out of range, or anywhere in int32."""
    rows, shape = problem.rows, problem.ids_shape
    ids = rng.permutation(rows)[(rows * rng.random(shape) ** 3).astype(int)]
    edges = [-(2**31), -rows - 1, -rows, -1, rows - 1, rows, 2**31 - 1]
    wild = rng.choice([*edges, *rng.integers(-(2**31), 2**31, 3)], shape)
    return np.where(rng.random(shape) < 0.2, wild, ids).astype(np.int32)


def whole_inputs(rng, problem):
    """A table, ids and values. Their sums are exact in float32 in any order, and round in half precision."""
    table = rng.integers(-200, 200, problem.table_shape, np.int16).astype(problem.table_dtype)
    values = rng.integers(-90, 91, problem.values_shape, np.int16).astype(problem.values_dtype)
    return table, wild_ids(rng, problem), values


def reference(problem, table, ids, values):
    total = np.zeros(table.shape) if problem.onto_zeros else table.astype(np.float64)
    rows = np.broadcast_to(ids[:, None].astype(np.int64), values.shape)
    rows = np.where((rows < 0) & problem.wrap_negative, rows + problem.rows, rows)
    b, o, lookup, w = np.nonzero((rows >= 0) & (rows < problem.rows))
    with np.errstate(invalid="ignore"):
        np.add.at(total, (b, o, rows[b, o, lookup, w], w), values[b, o, lookup, w].astype(np.float64))
    return total


def lower_sum(problem, method, skipped=0):
    """`cuda.run` with `method`, whichever it would have chosen.

    With `skipped`, the values come flat and after that many others, and XLA may pass the slice in place.
    """
    assert cuda.refusal(problem) is None, cuda.refusal(problem)
    values_shape = (skipped + math.prod(problem.values_shape),) if skipped else problem.values_shape
    operands = (
        jax.ShapeDtypeStruct(problem.table_shape, problem.table_dtype),
        jax.ShapeDtypeStruct(problem.ids_shape, np.int32),
        jax.ShapeDtypeStruct(values_shape, problem.values_dtype),
    )

    def run(table, ids, values):
        return cuda.run(problem, table, ids, values[skipped:].reshape(problem.values_shape))

    with mock.patch.object(cuda, "choose_method", return_value=method):
        lowered = jax.jit(run).lower(*operands)
    assert f'method = "{method}"' in lowered.as_text()
    return lowered


def compile_sum(problem, method, skipped=0):
    compiled = lower_sum(problem, method, skipped).compile()
    return lambda *inputs: np.asarray(compiled(*inputs))


def assert_exact(problem, method, inputs, skipped=0):
    """The result must be the exact sum, rounded once."""
    table, ids, values = inputs
    if skipped:
        values = np.concatenate([np.full(skipped, np.nan, values.dtype), values.ravel()])
    result = compile_sum(problem, method, skipped)(table, ids, values)
    with np.errstate(over="ignore"):
        expected = reference(problem, *inputs).astype(problem.table_dtype)
    assert result.dtype == expected.dtype
    np.testing.assert_array_equal(result.astype(F32), expected.astype(F32), err_msg=f"{method}: {problem}")
