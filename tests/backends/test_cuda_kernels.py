"""The CUDA kernels against NumPy: always in the emulator, and on a GPU if there is one."""

import contextlib

import jax
import numpy as np
import pytest

from jgather._backends import cuda
from tests.gpu import devices
from tests.gpu.sums import (
    BF16,
    DTYPE_PAIRS,
    F16,
    F32,
    METHODS,
    assert_exact,
    compile_sum,
    random_problem,
    reference,
    sum_of,
    whole_inputs,
)

pytestmark = pytest.mark.any_jax

every_method = pytest.mark.parametrize("method", METHODS)


@pytest.fixture(params=["emulator", "gpu"], autouse=True)
def device(request):
    if request.param == "gpu":
        devices.require_gpu()
    with devices.emulated() if request.param == "emulator" else contextlib.nullcontext():
        yield request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@every_method
def test_random_problems_are_exact(method, rng):
    for _ in range(50):
        problem = random_problem(rng, method)
        assert_exact(problem, method, whole_inputs(rng, problem))


@every_method
def test_every_dtype_and_vector_length(method, rng):
    for dtypes in DTYPE_PAIRS:
        for width in (5, 6, 12, 72):
            problem = sum_of(11, 1500, width, dtypes=dtypes, onto_zeros=width in (5, 72))
            assert_exact(problem, method, whole_inputs(rng, problem))


@every_method
@pytest.mark.parametrize("dtypes", DTYPE_PAIRS[:2] + DTYPE_PAIRS[3:4], ids=str)
@pytest.mark.parametrize("onto_zeros", [False, True])
def test_buffers_at_any_element_alignment(method, dtypes, onto_zeros, device, rng):
    problem = sum_of(11, 2100, 64, dtypes=dtypes, onto_zeros=onto_zeros)
    inputs = whole_inputs(rng, problem)
    if device == "gpu":
        for skipped in (1, 2, 4):
            assert_exact(problem, method, inputs, skipped=skipped)
        return
    for shifts in ((1, 0), (2, 0), (4, 0), (0, 1), (0, 2), (0, 4), (6, 3)):
        with devices.misaligned(*shifts):
            assert_exact(problem, method, inputs)


EDGES = {
    "three sorting passes": ("sorted", sum_of(40_000, 3000, 1, batch=2, wrap_negative=True)),
    "flagged rows in every slab": ("sorted", sum_of(90, 40, 32, batch=2, outer=3, onto_zeros=True)),
    "flagged long rows": ("sorted", sum_of(9, 4, 4104, dtypes=(F32, F16), onto_zeros=True)),
    "the most private rows": ("few_rows", sum_of(64, 70_000, 2, dtypes=(BF16, BF16))),
    "the largest tile": ("shared_tile", sum_of(16384, 9000, 2, per_column=True, onto_zeros=True)),
    "many slabs in a block": ("shared_tile", sum_of(5, 3, 1, batch=700)),
}


@pytest.mark.parametrize("edge", EDGES)
def test_edges_of_the_plans(edge, rng):
    method, problem = EDGES[edge]
    assert_exact(problem, method, whole_inputs(rng, problem))


def test_sums_large_enough_for_long_chunks(rng):
    problem = sum_of(50, 33_000, 1, outer=1100, dtypes=(F32, BF16), onto_zeros=True)
    ids = rng.integers(0, 50, problem.ids_shape, np.int32)
    terms, scales = rng.integers(-9, 10, problem.lookups), rng.integers(1, 10, problem.outer)
    values = np.outer(scales.astype(BF16), terms.astype(BF16)).reshape(problem.values_shape)
    result = compile_sum(problem, "sorted")(np.zeros(problem.table_shape, F32), ids, values)
    np.testing.assert_array_equal(result[0, :, :, 0], np.outer(scales, np.bincount(ids.ravel(), terms)))


def test_runs_that_end_at_and_beside_chunk_edges(rng):
    problem = sum_of(2100, 2100, 2)
    table, _, values = whole_inputs(rng, problem)
    run = compile_sum(problem, "sorted")
    for length in (1, 16, 31, 32, 33, 64, 511, 512, 513, 2100):
        for shift in (0, 1, length - 1):
            ids = ((np.arange(2100, dtype=np.int32) + shift) // length).reshape(problem.ids_shape)
            np.testing.assert_array_equal(run(table, ids, values), reference(problem, table, ids, values))


@every_method
@pytest.mark.parametrize("lookups", [300, 20_000])
def test_rows_that_are_not_hit_keep_their_bits(method, lookups, rng):
    problem = sum_of(6, lookups, 4)
    table, ids, values = whole_inputs(rng, problem)
    table.view(np.uint32)[0, 0, 1:] = [0x80000000, 0x7F800001, 0xFFC12345, 1]  # -0, two NaNs, a subnormal
    ids = np.where((ids > 0) & (ids < 6), 0, ids)
    run = compile_sum(problem, method)
    assert run(table, ids, values)[0, 0, 1:].tobytes() == table[0, 0, 1:].tobytes()
    assert run(table, np.full_like(ids, 6), values).tobytes() == table.tobytes()


@every_method
@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_inf_and_nan_stay_in_their_cell(method, dtype, rng):
    problem = sum_of(8, 9000, 8, dtypes=(dtype, dtype), onto_zeros=True)
    table, ids, values = whole_inputs(rng, problem)
    ids[0, :4, 0] = [2, 5, 8, -1]
    values[0, 0, 0, 1], values[0, 0, 1, 6], values[0, 0, 2:4] = np.inf, np.nan, np.nan
    assert np.sum(~np.isfinite(reference(problem, table, ids, values))) == 2
    assert_exact(problem, method, (table, ids, values))


@every_method
def test_the_table_joins_the_sum_before_the_one_rounding(method):
    problem = sum_of(1, 2, 1, dtypes=(BF16, BF16))
    # 256 + 1 is a tie that rounds to 256, so rounding the terms first would give 256 twice over.
    table, values = np.ones(problem.table_shape, BF16), np.array([256, 1], BF16).reshape(problem.values_shape)
    assert compile_sum(problem, method)(table, np.zeros(problem.ids_shape, np.int32), values).item() == 258


@every_method
def test_a_million_terms_do_not_drift(method):
    problem = sum_of(3, 10**6, 1, onto_zeros=True)
    ids, values = np.ones(problem.ids_shape, np.int32), np.full(problem.values_shape, 0.1, F32)
    result = compile_sum(problem, method)(np.zeros(problem.table_shape, F32), ids, values)
    np.testing.assert_allclose(result.ravel(), [0, 1e5, 0], rtol=1e-4 if method == "shared_tile" else 1e-5)


@every_method
@pytest.mark.parametrize("per_column", [False, True])
def test_only_the_shared_tile_depends_on_the_order_of_threads(method, per_column, device, rng):
    problem = sum_of(20, 9000, 6, batch=2, per_column=per_column)
    table, ids, _ = whole_inputs(rng, problem)
    inputs = table, ids, rng.standard_normal(problem.values_shape, F32)
    run = compile_sum(problem, method)
    results = [run(*inputs) for _ in range(4)]  # The emulator draws a new order for each.
    np.testing.assert_allclose(results[0], reference(problem, *inputs), atol=2e-3)
    versions = len({result.tobytes() for result in results})
    if method != "shared_tile":
        assert versions == 1
    elif device == "emulator":
        assert versions > 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scratch": 1000}, "scratch buffer is too small"),
        ({"method": "few_rows"}, "at most 64 rows"),
        ({"method": "fastest"}, "must be sorted, few_rows or shared_tile"),
        ({"values": np.ones((1, 1, 49, 4), F32)}, "must agree"),
        ({"values": np.ones((50, 4), F32)}, "four axes"),
        ({"values": np.ones((1, 1, 50, 4), np.int32)}, "float32, bfloat16 or float16"),
        ({"dtype": BF16}, "float32 or have the dtype of the values"),
        ({"given": [np.ones((1, 1, 70, 4), F32)]}, "aliased"),
    ],
)
def test_the_handler_refuses_a_malformed_call(change, message):
    assert cuda.refusal(sum_of(70, 50, 4)) is None
    call = {
        "scratch": 2**16,
        "method": "sorted",
        "values": np.ones((1, 1, 50, 4), F32),
        "dtype": F32,
        **change,
    }
    results = (
        jax.ShapeDtypeStruct((1, 1, 70, 4), call["dtype"]),
        jax.ShapeDtypeStruct((call["scratch"],), np.uint8),
    )
    operands = np.zeros((1, 50, 1), np.int32), call["values"], *call.get("given", [])
    handler = jax.ffi.ffi_call(devices.HANDLER, results)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(handler(*operands, method=call["method"], wrap_negative=False))
