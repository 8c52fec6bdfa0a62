"""`interpolate` and `deposit` under JAX's transforms, in exports and on eight devices."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.ndimage import map_coordinates
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jgather import deposit, dialects, interpolate
from tests.bag_reference import assert_close
from tests.grid_reference import make_case
from tests.lowering import collective_sizes
from tests.primitives.test_bags_meshes import make_mesh


def plain_interpolate(grid, coords):
    return map_coordinates(grid, list(coords.T), order=1, mode="wrap")


def plain_deposit(grid, coords, values):
    return grid + jax.linear_transpose(partial(plain_interpolate, coords=coords), grid)(values)[0]


@pytest.mark.parametrize(("depth", "backend"), [(2, "xla"), (1, "native"), (3, "native")])
def test_third_derivatives_in_every_array(depth, backend):
    case = make_case(np.random.default_rng(0), "wrap", (3, 2, 4)[:depth], (), (5,))
    options = {"boundary": "wrap", "backend": backend}

    def third(read, add):
        def loss(operands):
            grid, coords, _ = operands
            return (read(add(*operands) * grid, coords) ** 2).sum()

        def along_gradient(x):
            tangent = jax.jvp(jax.grad(loss), (x,), (jax.tree.map(jnp.cos, x),))[1]
            return sum(part.sum() for part in tangent)

        return jax.jit(jax.grad(along_gradient))(case.operands)

    ours = third(partial(interpolate, **options), partial(deposit, **options))
    assert_close(ours, third(plain_interpolate, plain_deposit), 1e-4)


def plain_cubic(grid, coords):
    """With a weight for every cell of a grid that wraps."""
    weights = []
    for x, size in zip(coords.T, grid.shape, strict=True):
        d = jnp.abs((x[:, None] - jnp.arange(size) + size / 2) % size - size / 2)
        far = jnp.where(d < 2, ((-0.5 * d + 2.5) * d - 4) * d + 2, 0)
        weights.append(jnp.where(d < 1, (1.5 * d - 2.5) * d * d + 1, far))
    return jnp.einsum("ijk,pi,pj,pk->p", grid, *weights)


def test_third_derivatives_of_a_cubic_whose_corners_come_in_groups(backend):
    rng = np.random.default_rng(0)
    grid, coords = np.float32(rng.normal(size=(4, 5, 6))), np.float32(rng.uniform(-2, 7, (5, 3)))
    steps = np.float32(rng.normal(size=(2, 5, 3)))

    def third(read):
        along = lambda f, step: lambda grid, x: jax.jvp(partial(f, grid), (x,), (step,))[1]
        return jax.jit(jax.value_and_grad(lambda *xs: reduce(along, steps, read)(*xs).sum(), (0, 1)))(
            grid, coords
        )

    assert_close(
        third(partial(interpolate, method="cubic", boundary="wrap", backend=backend)),
        third(plain_cubic),
        1e-4,
    )


def test_derivatives_of_a_spline_end_at_its_degree():
    # Here the spline is the product of two cubics, each with a third derivative of 6.
    cubes = np.arange(4.0, dtype=np.float32) ** 3
    coords = jnp.array([[1.25, 1.5]] * 3)
    along = lambda f, step: lambda x: jax.jvp(f, (x,), (jnp.broadcast_to(jnp.array(step), x.shape),))[1]
    read = partial(interpolate, np.outer(cubes, cubes), method="bspline3")
    sixth = reduce(along, [(1.0, 0.0), (0.0, 1.0)] * 3, read)
    assert_close(jax.jit(sixth)(coords), np.full(3, 36), 1e-4)
    assert not jax.jit(along(sixth, (1.0, 1.0)))(coords).any()


def test_derivatives_past_the_depth_are_zero(backend):
    read = partial(interpolate, jnp.array([[0.0, 1.0], [2.0, 7.0]]), backend=backend)
    point = jnp.array([0.25, 0.5])
    assert jax.jit(jax.hessian(read))(point).tolist() == [[0, 4], [4, 0]]
    assert not jax.jit(jax.jacrev(jax.hessian(read)))(point).any()


def test_each_is_the_transpose_of_the_other_but_not_in_the_coordinates():
    case = make_case(np.random.default_rng(0), "clip")
    (grid, coords, values), (read, sums, *_) = case.operands, case.expected()
    assert_close(jax.linear_transpose(lambda g: interpolate(g, coords), grid)(values), (sums,))
    assert_close(jax.linear_transpose(lambda g, v: deposit(g, coords, v), grid, values)(grid), (grid, read))
    with pytest.raises(TypeError, match="not linear in the coordinates"):
        jax.linear_transpose(partial(interpolate, grid), coords)(values)


def test_a_half_precision_tangent_is_rounded_once(backend):
    grid, coords = jnp.array([0, 1000], jnp.bfloat16), jnp.array([[0.5]])
    tangents = jnp.array([1, 1000], jnp.bfloat16), jnp.array([[-0.5]])
    assert jax.jvp(partial(interpolate, backend=backend), (grid, coords), tangents)[1].tolist() == [0.5]


@pytest.mark.parametrize(
    "axes",
    [(0, None, None), (4, None, None), (None, 1, 0), (None, None, 2), (None, None, 0), (1, 2, 3)],
    ids=str,
)
def test_vmap_over_any_operands(axes, backend):
    rng = np.random.default_rng(0)
    base, other = (make_case(rng, "fill", batch=(3,)) for _ in range(2))
    other = base._replace(**{base._fields[k]: other[k] for k in range(3) if axes[k] is not None})
    operands = [
        base[k] if axis is None else np.stack([base[k], other[k]], axis) for k, axis in enumerate(axes)
    ]
    expected = jax.tree.map(lambda *xs: np.stack(xs), base.expected(), other.expected())
    assert_close(jax.jit(jax.vmap(base.function(backend=backend), axes))(*operands), expected)


def test_vmap_never_copies_an_unmapped_grid():
    loss = lambda grid, coords: jax.vmap(interpolate, (None, 0))(grid, coords).sum()
    jaxpr = jax.make_jaxpr(jax.grad(loss, (0, 1)))(jnp.zeros((50, 60)), jnp.zeros((7, 9, 2)))
    assert max(var.aval.size for eqn in jaxpr.eqns for var in eqn.outvars) == 50 * 60


def test_in_a_rematerialised_scan(backend):
    case = make_case(np.random.default_rng(0), "hash", points=(4, 5))

    def loss(grid, coords):
        read = partial(interpolate, grid, boundary="hash", backend=backend)
        step = jax.checkpoint(lambda total, x: (total + (read(x[0]) * x[1]).sum(), None))
        return jax.lax.scan(step, 0.0, (coords, case.values))[0]

    assert_close(jax.jit(jax.grad(loss, (0, 1)))(case.grid, case.coords), case.expected()[1:3])


@pytest.mark.parametrize(
    ("boundary", "cells", "method"), [("wrap", "h, w", "bspline2"), ("hash", "n", "linear")]
)
def test_export_with_symbolic_shapes(boundary, cells, method):
    case = make_case(np.random.default_rng(0), boundary, batch=(2,), method=method)
    specs = jax.export.symbolic_args_specs(case.operands, (f"b, {cells}, c", "b, p, 2", "b, p, c"))
    exported = jax.export.export(jax.jit(case.function()), platforms=["cpu", "cuda", "tpu"])(*specs)
    assert "custom_call @jgather" not in exported.mlir_module()
    assert_close(exported.call(*case.operands), case.expected())


# The boundary, and the splits of the grid and of the points.
LAYOUTS = {
    "batch": ("clip", P("x"), P("x", "y")),
    "batch of points alone": ("fill", P(), P("y")),
    "cells": ("wrap", P(None, "y", "x"), P(None, "x")),
    "cells beside points": ("clip", P(None, "y"), P(None, "x")),
    "rows": ("hash", P("x", "y"), P("x")),
    "channels": ("fill", P(None, None, None, "y"), P(None, ("x", "y"))),
}
METHODS = {"cells beside points": "bspline2", "batch of points alone": "nearest"}


def placed(kind, case, grid_spec, points_spec):
    specs = (grid_spec, points_spec, points_spec)
    return [jax.device_put(x, NamedSharding(make_mesh(kind), s)) for x, s in zip(case, specs, strict=False)]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_and_gradients_on_a_mesh(layout, kind):
    boundary, *specs = LAYOUTS[layout]
    case = make_case(
        np.random.default_rng(0),
        boundary,
        (4, 6),
        (4,),
        (16,),
        (4,),
        rows=12,
        method=METHODS.get(layout, "linear"),
    )
    operands = placed(kind, case, *specs)
    function = case.function(backend="native")
    results = jax.jit(function)(*operands)
    assert_close(results, case.expected())
    if kind == AxisType.Explicit:
        assert [jax.typeof(x) for x in results[1:]] == [jax.typeof(operands[k]) for k in (0, 1, 0)]


@pytest.mark.parametrize("grid_spec", [P(), P("y")], ids=["whole", "split"])
def test_a_large_grid_never_moves(grid_spec):
    case = make_case(np.random.default_rng(0), "clip", (64, 64), points=(16,))
    assert max(collective_sizes(case.function(), *placed(AxisType.Explicit, case, grid_spec, P("x")))) < 300


@pytest.mark.parametrize("axes", [(None, 0), (0, 0), (0, None)], ids=str)
def test_vmap_over_a_split_axis(axes):
    case = make_case(np.random.default_rng(0), "clip", batch=(4,))
    mapped = [x[0] if axis is None else x for x, axis in zip(case, axes, strict=False)]
    loss = lambda *xs: (jax.vmap(interpolate, axes)(*xs) ** 2).sum()
    step, mesh = jax.jit(jax.grad(loss, (0, 1))), make_mesh(AxisType.Explicit)
    specs = [NamedSharding(mesh, P() if axis is None else P("x")) for axis in axes]
    assert_close(step(*jax.device_put(mapped, specs)), step(*mapped))


def test_a_replicated_grid_gets_every_shards_gradient(backend):
    case, mesh = make_case(np.random.default_rng(0), "clip", points=(8,)), make_mesh(AxisType.Auto)
    read = jax.shard_map(
        partial(interpolate, backend=backend), mesh=mesh, in_specs=(P(), P("y")), out_specs=P("y")
    )
    gradients = jax.jit(jax.grad(lambda *xs: (read(*xs) * case.values).sum(), (0, 1)))(case.grid, case.coords)
    assert_close(gradients, case.expected()[1:3])


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("spec", [P("x"), P(None, "y"), P("x", "y")], ids=str)
def test_map_coordinates_takes_one_split_array_of_coordinates(spec, order):
    mesh, rng = make_mesh(AxisType.Explicit), np.random.default_rng(0)
    image = rng.normal(size=(5,) * mesh.shape["x"]).astype(np.float32)
    coordinates = rng.uniform(-1, 5, (image.ndim, 8)).astype(np.float32)
    read = jax.jit(partial(dialects.scipy.map_coordinates, order=order))
    actual = read(*placed(AxisType.Explicit, (image, coordinates), P(), spec))
    assert_close(actual, map_coordinates(image, list(coordinates), order))


def test_out_sharding():
    case = make_case(np.random.default_rng(0), "clip", points=(8,))
    grid, coords, values = placed(AxisType.Explicit, case, P(), P("x"))
    assert jax.typeof(interpolate(grid, coords)).sharding.spec == P("x", None)
    assert jax.typeof(interpolate(grid, coords, out_sharding=P("y"))).sharding.spec == P("y", None)
    assert jax.typeof(deposit(grid, coords, values, out_sharding=P("y"))).sharding.spec == P("y", None, None)
