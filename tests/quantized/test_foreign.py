"""Tables from PyTorch and GGUF, against what their own code unpacks."""

import enum
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from numpy.testing import assert_array_equal

import jgather
from jgather.quantized import from_gguf, from_torch
from tests.data.record_foreign_tables import PATH
from tests.quantized.reference import parts_of, values_of

RECORD = dict(np.load(PATH))
LOADERS = {
    "torch8": partial(from_torch, bits=8),
    "torch4": partial(from_torch, bits=4),
    "Q8_0": partial(from_gguf, kind="Q8_0"),
    "Q4_0": partial(from_gguf, kind=enum.IntEnum("Kind", "Q4_0").Q4_0),
}


@pytest.mark.optimized
@pytest.mark.parametrize("name", LOADERS)
def test_the_values_are_those_of_the_runtime(name):
    table, expected = LOADERS[name](RECORD[name]), RECORD[f"{name}_values"]
    values, (codes, scales, _) = values_of(table), parts_of(table)
    assert (table.shape, table.dtype) == (expected.shape, np.float32)
    assert_array_equal((codes * scales).astype(np.float32), codes * scales)
    if name == "torch8":
        assert_array_equal(codes, RECORD[name][:, :-8])
        assert (abs(values - expected) <= 1.02 * 2.0**-16 * np.ptp(expected, axis=1, keepdims=True)).all()
    else:
        assert_array_equal(values, expected)
    for backend in ("xla", "native"):
        assert_array_equal(jgather.gather(table, np.arange(6), backend=backend), values)


@pytest.mark.parametrize("name", ["torch4", "Q4_0"])
def test_stacked_split_and_exported_bytes(name):
    load, packed = LOADERS[name], RECORD[name]
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    any_rows = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("rows"), packed.shape[1]), packed.dtype)
    for table in (
        load(packed.reshape(2, 3, -1)),
        load(jax.device_put(packed, NamedSharding(mesh, jax.P("x")))),
        jax.export.export(jax.jit(load))(any_rows).call(packed),
    ):
        assert_array_equal(values_of(table).reshape(6, -1), RECORD[f"{name}_values"])


@pytest.mark.parametrize(
    ("name", "at", "number", "columns"),
    [
        ("torch8", 37, np.float32(np.nan), (0, 37)),
        ("torch8", 37, np.float32(3e38), (0, 37)),
        ("torch4", 21, np.float16(-np.inf), (0, 38)),
        ("Q8_0", 34, np.float16(np.inf), (32, 64)),
    ],
)
def test_a_scale_or_an_offset_that_is_not_finite(name, at, number, columns):
    packed = RECORD[name].copy()
    packed[2, at : at + number.itemsize] = list(number.tobytes())
    with pytest.raises(ValueError, match=r"elements \[2, {}:{}\] .* not finite".format(*columns)):
        LOADERS[name](packed)
    is_nan = np.isnan(values_of(jax.jit(LOADERS[name])(packed)))
    assert is_nan[2, slice(*columns)].sum() == is_nan.sum() == columns[1] - columns[0]


BYTES = np.zeros((2, 34), np.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: from_torch(BYTES[:, :8], bits=8), ValueError, r"then 8 bytes .* shape \(2, 8\)"),
        (lambda: from_torch(BYTES, bits=2), ValueError, "bits must be 8 or 4"),
        (lambda: from_torch(BYTES[0], bits=8), ValueError, r"\[rows, bytes\]"),
        (lambda: from_torch(BYTES.view(np.int8), bits=8), TypeError, "as uint8; got int8"),
        (lambda: from_torch(SimpleNamespace(dtype="torch.quint8"), bits=8), TypeError, "got torch.quint8"),
        (lambda: from_gguf(BYTES, "Q4_0"), ValueError, r"blocks of 18 bytes.* \(2, 34\)"),
        (lambda: from_gguf(BYTES[:, :0], "Q8_0"), ValueError, "one or more blocks"),
        (lambda: from_gguf(BYTES, "Q4_K"), ValueError, "one of 'Q8_0', 'Q4_0'; got 'Q4_K'"),
        (lambda: from_gguf(BYTES.view(np.float16), "Q8_0"), TypeError, "quantized.quantize"),
    ],
)
def test_errors_name_their_cause(call, error, message):
    with pytest.raises(error, match=f"^quantized.from_.*{message}"):
        call()
