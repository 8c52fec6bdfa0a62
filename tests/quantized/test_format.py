"""`quantize`, and the table as something that users store."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import jgather
from jgather.quantized import Table, quantize
from tests.data.record_quantized import DATA, OPTIONS, PATH
from tests.flax_nnx import needs_nnx, nnx
from tests.quantized.reference import parts_of, random_table, values_of


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("shape", "bits", "block_size"),
    [((9, 37), 8, None), ((9, 37), 4, None), ((3, 2, 21), 4, 5), ((4, 40), 8, 16), ((5, 1), 4, 99)],
)
def test_each_element_takes_the_nearest_code_of_its_block(shape, bits, block_size):
    rng = np.random.default_rng(0)
    magnitudes = 10.0 ** rng.integers(-25, 30, (*shape[:-1], 1))
    data = ((rng.normal(size=shape) + 3) * magnitudes).astype(np.float32)
    table, size = quantize(data, bits=bits, block_size=block_size), min(block_size or shape[-1], shape[-1])
    codes, scales, offsets = parts_of(table)
    for start in range(0, shape[-1], size):
        block = data[..., start : start + size].astype(np.float64)
        np.testing.assert_array_equal(offsets[..., start], block.min(-1))
        np.testing.assert_allclose(scales[..., start], np.ptp(block, axis=-1) / (2**bits - 1), rtol=2e-5)
    assert (np.abs(codes * scales + offsets - data) <= 0.5001 * scales).all()
    np.testing.assert_array_equal((codes * scales).astype(np.float32), codes * scales)
    np.testing.assert_array_equal(table.dequantize(), values_of(table))
    row_bytes = -(-shape[-1] * bits // 8) + 8 * -(-shape[-1] // size)
    assert (table.shape, table.nbytes) == (shape, np.prod(shape[:-1]) * row_bytes)


def test_constant_rows_and_whole_steps_are_exact(strict_promotion):
    data = [[0.3] * 4, [0.0] * 4, [-255.0, 0.0, -7.0, -128.0], [-3e38] * 4]
    np.testing.assert_array_equal(quantize(data).dequantize(), np.float32(data))


def test_a_range_whose_steps_would_underflow_is_kept():
    data = np.float32([[0, 4e-37, 1e-36]])
    np.testing.assert_allclose(quantize(data).dequantize(), data, atol=np.finfo(np.float32).tiny)


def test_an_export_quantises_any_number_of_rows():
    function = jax.jit(lambda data: quantize(data, bits=4, block_size=4))
    any_rows = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("rows"), DATA.shape[1]), DATA.dtype)
    assert_same(jax.export.export(function)(any_rows).call(DATA), function(DATA))


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
def test_empty_tables(shape):
    table = quantize(jnp.zeros(shape), bits=4)
    assert (table.dequantize().shape, table.nbytes) == (shape, 0)
    assert jgather.gather_reduce(table, [[0, 1]], mode="fill").tolist() == [[0] * shape[1]]
    assert jnp.isnan(jax.jit(jgather.gather)(table, jnp.array([7]))).tolist() == [[True] * shape[1]]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_results_have_the_original_dtype(dtype, x64):
    table, values = random_table(np.random.default_rng(0), (4, 6), jnp.dtype(dtype))
    np.testing.assert_array_equal(table.dequantize(), values.astype(table.dtype), strict=True)
    np.testing.assert_array_equal(table.dequantize("float32"), values, strict=True)
    np.testing.assert_array_equal(jgather.gather(table, [2]), values[2:3].astype(dtype), strict=True)


@pytest.mark.parametrize("values", [(1, np.nan), (np.inf, 1), (-np.inf, -np.inf), (-3e38, 3e38)])
def test_a_block_that_is_not_finite(values):
    data = np.ones((3, 5), np.float32)
    data[1, 2:4] = values
    with pytest.raises(ValueError, match=r"must be finite, but data\[1, 2:4\]"):
        quantize(data, block_size=2)
    traced = jax.jit(quantize, static_argnames="block_size")(data, block_size=2)
    data[1, 2:4] = np.nan
    np.testing.assert_array_equal(traced.dequantize(), data)


ONES = np.ones((2, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: quantize(ONES, bits=2), ValueError, "bits must be 8 or 4"),
        (lambda t: quantize(ONES, block_size=0), ValueError, "block_size must be 1 or more"),
        (lambda t: quantize(ONES[0]), ValueError, "must have rows"),
        (lambda t: quantize([[1, 2]]), TypeError, "must be floats"),
        (lambda t: quantize(t), TypeError, "cannot be a quantized.Table"),
        (lambda t: t.dequantize(int), TypeError, "must be a float"),
        (lambda t: t[np.array([0])], TypeError, "Use jgather.gather"),
        (lambda t: t[0], TypeError, "Use jgather.gather"),
        (np.asarray, TypeError, "is not an array"),
        (lambda t: jgather.gather(ONES, t), TypeError, "quantized.Table"),
        (lambda t: Table(ONES).shape, TypeError, "from floats with jgather.quantized.quantize"),
        (lambda t: Table({"v2_bits8": ONES}).shape, ValueError, "not a format that this version"),
        (lambda t: jgather.gather(jax.tree.map(jnp.float16, t), [0]), ValueError, "out of any cast"),
        (lambda t: jgather.gather(jax.tree.map(lambda x: x[:, 1:], t), [0]), ValueError, "of 12 bytes"),
        (lambda t: jgather.gather(t, [2]), IndexError, "2"),
        (lambda t: jgather.gather(t, [0.5]), TypeError, r"\(1,\); use .astype"),
        (lambda t: jgather.gather_reduce(t, [[0]], dtype=int), TypeError, "would lose part"),
        (lambda t: jax.vmap(lambda row: jgather.gather_reduce(row, [0]))(t), ValueError, "must have rows"),
        (lambda t: jgather.gather_nd(t, [[0]]), TypeError, "gather_nd: data cannot be a quantized.Table"),
        (lambda t: jgather.gather_elements(t, [[0]]), TypeError, "cannot be a quantized.Table"),
        (lambda t: jgather.gather_dot(t, [0], ONES, [0]), TypeError, "cannot be a quantized.Table"),
        (lambda t: jgather.scatter(t, [0], 1.0), TypeError, "cannot be a quantized.Table"),
        (lambda t: jgather.segment_sum(t, [0, 0], 1), TypeError, "cannot be a quantized.Table"),
        (lambda t: jax.grad(lambda t: jgather.gather(t, 0).sum())(t), TypeError, "real- or complex.*uint8"),
        (lambda t: jax.grad(lambda x: jgather.gather(quantize(x), 0).sum())(ONES), TypeError, "no gradient"),
    ],
)
def test_errors_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(quantize(ONES))


def test_the_length_is_the_number_of_rows_and_it_is_still_a_named_tuple():
    table = quantize(np.ones((37, 4), np.float32))
    assert len(table) == len(table._replace(**table._asdict())) == jax.jit(len)(table) == 37


@needs_nnx
def test_nnx_prints_a_table_of_one_row_or_of_shardings():
    for table in (quantize(ONES[:1]), jax.tree.map(lambda _: jax.P(), quantize(ONES))):
        assert "v1_bits8" in repr(nnx.Variable(table))


def test_a_stopped_gradient_is_no_error():
    def loss(x):
        return (jgather.gather(quantize(jax.lax.stop_gradient(x)), [1, 0]) * x).sum()

    np.testing.assert_array_equal(jax.grad(loss)(ONES), ONES)


@pytest.mark.parametrize("name", OPTIONS)
def test_recorded_tables_keep_their_bytes_and_their_meaning(name, backend):
    recorded = serialization.msgpack_restore(PATH.read_bytes())[name]
    table, fresh = Table(**recorded["table"]), quantize(DATA, **OPTIONS[name])
    jax.tree.map(np.testing.assert_array_equal, fresh, table)
    np.testing.assert_array_equal(values_of(table), recorded["values"])
    np.testing.assert_array_equal(jgather.gather(table, [0, 1, 2], backend=backend), recorded["values"])


def assert_same(restored, table):
    assert type(restored) is Table
    np.testing.assert_array_equal(restored.dequantize(), table.dequantize(), strict=True)


def test_flax_and_pickle_restore_a_table():
    table = quantize(DATA.astype(jnp.bfloat16), bits=4, block_size=4)
    assert_same(pickle.loads(pickle.dumps(table)), table)
    assert_same(
        serialization.from_bytes({"words": table}, serialization.to_bytes({"words": table}))["words"], table
    )


def test_a_template_of_another_format_with_as_many_bytes_is_refused():
    stored = serialization.to_bytes(quantize(jnp.ones((2, 8)), bits=4))
    with pytest.raises(ValueError, match="v1_bits8_width4"):
        serialization.from_bytes(quantize(ONES), stored)


def test_orbax_restores_a_table_with_or_without_a_template(tmp_path):
    checkpoint = pytest.importorskip("orbax.checkpoint")
    table = quantize(DATA, bits=4)
    with checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", {"words": table})
        checkpointer.wait_until_finished()
        assert_same(checkpointer.restore(tmp_path / "step", {"words": table})["words"], table)
        assert_same(Table(**checkpointer.restore(tmp_path / "step")["words"]), table)
