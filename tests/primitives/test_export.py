"""Exported programs hold only StableHLO, for every platform, with static or symbolic shapes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jgather
from tests import reference
from tests.lowering import kernels_in

PLATFORMS = ("cpu", "cuda", "tpu")


def value_and_gradient(case, reduce, **options):
    def function(data, indices):
        result = case.gather(data, indices, **options)
        if reduce:
            result = case.scatter(
                data, result * result, indices, reduce=reduce, include_self=False, **options
            )
        return result.astype("float32").sum()

    return jax.jit(jax.value_and_grad(function))


def assert_same_result(exported, function, *args):
    assert "custom_call @jgather" not in exported.mlir_module()
    jax.tree.map(
        lambda a, b: assert_allclose(np.float32(a), np.float32(b)), exported.call(*args), function(*args)
    )


@pytest.mark.parametrize("reduce", [None, "sum", "set", "prod", "max", "min", "mean"])
@pytest.mark.parametrize(
    ("kind", "dtype", "deterministic"),
    [("axis", "bfloat16", False), ("elements", "float32", True), ("nd", "float16", True)],
)
def test_every_operator_and_gradient_for_every_platform(kind, dtype, deterministic, reduce):
    rng = np.random.default_rng(1)
    case = reference.random_case(rng, kind, empty_axes=False)
    args = reference.whole_numbers(rng, case.data_shape, dtype), case.indices
    function = value_and_gradient(case, reduce, deterministic=deterministic)
    assert_same_result(jax.export.export(function, platforms=PLATFORMS)(*args), function, *args)


@pytest.mark.parametrize(
    ("mode", "reduce"),
    [("fill", None), (None, "set"), ("clip", "prod"), ("wrap", "max"), ("fill", "mean")],
)
@pytest.mark.parametrize(
    ("kind", "symbols", "shape"),
    [("axis", "b, n", (2, 9)), ("elements", "b, n, w", (2, 9, 3)), ("nd", "b, n, 2", (2, 9, 2))],
)
def test_symbolic_shapes(kind, symbols, shape, mode, reduce):
    rng = np.random.default_rng(0)
    indices = rng.integers(-3, 3, shape, np.int32)
    case = reference.Case(kind, (2, 4, 3), indices, 1, 1, {"mode": mode, "padding_index": -2})
    data = reference.whole_numbers(rng, case.data_shape)
    specs = jax.export.symbolic_args_specs((data, indices), ("b, rows, w", symbols))
    function = value_and_gradient(case, reduce, deterministic=True)
    assert_same_result(jax.export.export(function, platforms=PLATFORMS)(*specs), function, data, indices)


def test_host_indices_into_a_symbolic_axis():
    read = jax.jit(lambda x: jgather.gather(x, np.array([-1, 2**32, 4])))
    exported = jax.export.export(read)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32"))
    assert_allclose(exported.call(jnp.arange(3.0)), [2, np.nan, np.nan])


@pytest.mark.usefixtures("on_cpu")
def test_a_saved_program_has_a_gradient_and_no_kernel():
    table, indices = jnp.ones((64, 64)), jnp.arange(8192) % 64
    loss = lambda x, i: jgather.gather(x, i).sum()
    assert kernels_in(jax.grad(loss), table, indices)
    saved = jax.export.export(jax.jit(loss))(table, indices).serialize(vjp_order=1)
    gradient = jax.grad(jax.export.deserialize(saved).call)
    assert not kernels_in(gradient, table, indices)
    assert (gradient(table, indices) == 128).all()


def test_native_says_why_it_cannot_be_exported():
    write = jax.jit(lambda x: jgather.scatter(x, [0], 1.0, backend="native"))
    with pytest.raises(ValueError, match="only StableHLO"):
        jax.export.export(write)(jnp.zeros(3))


def test_symbolic_lengths_as_an_index_and_as_a_value():
    read = jax.jit(lambda x: jgather.gather(x, [x.shape[0] - 1, 9], mode="fill", fill_value=x.shape[0]))
    exported = jax.export.export(read)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32"))
    assert exported.call(jnp.arange(3.0)).tolist() == [2, 3]


def test_symbolic_lengths_that_may_not_fit_are_explained():
    def export(*constraints):
        n, w, c = jax.export.symbolic_shape("n, w, c", constraints=constraints)
        specs = jax.ShapeDtypeStruct((n, w), "float32"), jax.ShapeDtypeStruct((1, c), "int32")
        return jax.export.export(jax.jit(jgather.gather_elements))(*specs)

    with pytest.raises(ValueError, match=r'^gather_elements: .*constraints=\["c <= w"\]'):
        export()
    assert export("c <= w").call(jnp.eye(3), jnp.array([[0, 2]])).tolist() == [[1, 0]]
