"""What `gather_reduce` means, on every back end."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jgather
from jgather import gather_reduce
from tests.bag_reference import (
    ALL_REDUCTIONS,
    GROUPINGS,
    REDUCTIONS,
    Bags,
    assert_close,
    assert_matches_reference,
    cotangent_for,
    make_bags,
    with_gradients,
)
from tests.lowering import kernels_in, temporary_bytes


@pytest.mark.parametrize("reduce", ALL_REDUCTIONS)
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_random_bags_match_the_reference(grouping, reduce, backend, strict_promotion):
    rng = np.random.default_rng([GROUPINGS.index(grouping), ALL_REDUCTIONS.index(reduce)])
    for weighted, width in [(True, (3, 7)), (False, ())]:
        case = make_bags(rng, grouping, reduce, weighted, bags=7, width=width)
        case.policy = {
            "mode": str(rng.choice(["fill", "fill", "clip", "wrap"])),
            "padding_index": [None, -1, 0][rng.integers(3)],
            "wrap_negative": bool(rng.random() < 0.7),
        }
        assert_matches_reference(case, backend=backend)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(
    ("grouping", "bags", "size"), [("last axis", 37, 5), ("last axis", 3, 61), ("segment_ids", 9, 21)]
)
def test_inputs_of_several_chunks(grouping, bags, size, reduce, backend, small_inputs_loop):
    case = make_bags(np.random.default_rng(0), grouping, reduce, bags=bags, size=size, width=(1031,))
    assert_matches_reference(case, backend=backend)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("grouping", ["offsets", "segment_ids"])
def test_bags_and_rows_with_thousands_of_lookups(grouping, reduce):
    case = make_bags(np.random.default_rng(0), grouping, reduce, rows=2, bags=2, size=6000, width=(2,))
    case.groups = {grouping: np.sort(case.groups[grouping])}
    assert_matches_reference(case, backend="native")


@pytest.mark.parametrize("width", [2, 3, 4])
def test_narrow_rows_in_no_order(width):
    case = make_bags(
        np.random.default_rng(0), "segment_ids", "sum", width != 3, bags=9, size=70, width=(width,)
    )
    case.policy = {"mode": "fill", "padding_index": 0}
    assert_matches_reference(case, backend="native")


@pytest.mark.parametrize(
    ("grouping", "size", "rows", "width", "heads", "reduce", "dtype"),
    [
        ("last axis", 5, 8, (1,), (), "sum", np.float32),
        ("offsets", 3, 8, (3,), (), "max", np.float32),
        ("offsets", 40, 8, (2, 1), (2,), "mean", np.float32),
        ("offsets", 2, 60_000, (7,), (7,), "min", np.float32),
        ("last axis", 3, 8, (2, 3), (2,), "max", np.float16),
        ("last axis", 4, 8, (3, 2), (3,), "sum", np.float32),
        ("segment_ids", 4, 8, (3, 8), (3,), "sum", np.float32),
        ("offsets", 3, 60_000, (4, 2), (4,), "max", np.float32),
    ],
)
def test_many_bags_of_narrow_rows(grouping, size, rows, width, heads, reduce, dtype):
    case = make_bags(
        np.random.default_rng(0), grouping, reduce, True, rows, 1200 // size, size, width, dtype, heads
    )
    assert_matches_reference(case, 2**-9 if dtype == np.float16 else 1e-5, backend="native")


@pytest.mark.parametrize("grouping", ["offsets", "segment_ids"])
@pytest.mark.parametrize(
    ("width", "reduce", "dtype"),
    [
        ((4, 3), "min", np.float32),
        ((9, 2), "sum", np.float16),
        ((11, 5), "max", np.float32),
        ((3, 31), "mean", np.float32),
        ((75, 7), "sum", np.float32),
    ],
)
def test_each_lane_of_a_vector_gets_its_own_heads_weight(grouping, width, reduce, dtype):
    case = make_bags(np.random.default_rng(0), grouping, reduce, True, 9, 30, 4, width, dtype, width[:1])
    assert_matches_reference(case, 2**-9 if dtype == np.float16 else 1e-5, backend="native")


@pytest.mark.parametrize("reduce", ["max", "min"])
@pytest.mark.parametrize("width", [3, 21])
def test_extremes_of_integers_span_int32(reduce, width, backend):
    rng = np.random.default_rng(0)
    data = rng.integers(-(2**31), 2**31, (9, width), np.int32)
    data[:2] = [[-(2**31)], [2**31 - 1]]
    ids, weights = rng.integers(9, size=(40, 3), dtype=np.int32), rng.integers(-2, 3, (40, 3), np.int32)
    ids[:4], weights[:2] = [[0], [1], [-1], [9]], 1
    expected = getattr(np, reduce)(data[ids % 9] * weights[..., None], 1)
    expected[2:4] = [[0], [-(2**31)]]
    order, bags = rng.permutation(120), np.arange(120) // 3

    def each_grouping(ids, weights):
        run = partial(gather_reduce, data, reduce=reduce, padding_index=-1, backend=backend)
        flat, own = ids.ravel(), weights.ravel()
        return (
            run(ids, weights=weights),
            run(flat, weights=own, offsets=np.arange(0, 120, 3)),
            run(flat[order], weights=own[order], segment_ids=bags[order], num_segments=40),
        )

    np.testing.assert_array_equal(jax.jit(each_grouping)(ids, weights), [expected] * 3)
    assert bool(kernels_in(each_grouping, ids, weights)) == (backend == "native")


HEADS = [
    ((6, 8), (6,)),
    ((4, 16), (4,)),
    ((3, 5), (3, 1)),
    ((3, 7), (3, 7)),
    ((3, 7), (1, 7)),
    ((2, 3, 2), (1, 3)),
    ((2, 3, 4), (2, 1, 4)),
    ((5,), (1,)),
]


@pytest.mark.parametrize("number", range(2 * len(HEADS)))
def test_weights_for_each_head_or_channel(number, backend, strict_promotion):
    (width, heads), reduce = HEADS[number % len(HEADS)], ALL_REDUCTIONS[number % 5]
    case = make_bags(np.random.default_rng(number), GROUPINGS[number % 3], reduce, width=width, heads=heads)
    assert_matches_reference(case, backend=backend)


@pytest.mark.parametrize("reduce", ["sum", "min"])
def test_half_precision_weights_for_each_channel_are_not_copied(reduce):
    rng, shapes = np.random.default_rng(0), {"width": (4, 33), "heads": (4, 33), "dtype": jnp.bfloat16}
    assert_matches_reference(make_bags(rng, "segment_ids", reduce, **shapes), 2**-8, backend="native")
    case = make_bags(rng, "segment_ids", reduce, size=1024, **shapes)
    assert (
        temporary_bytes(with_gradients(case), cotangent_for(case), *case.operands) < case.weights.nbytes / 3
    )


@pytest.mark.parametrize(
    ("stored", "dtype", "reduce"),
    [
        (np.int8, np.float32, "sum"),
        (np.uint8, jnp.bfloat16, "max"),
        (np.int32, np.float32, "weighted_mean"),
        (np.float32, jnp.bfloat16, "mean"),
        (np.float32, np.float16, "sum"),
        (jnp.bfloat16, np.float32, "sum"),
        (np.float16, jnp.bfloat16, "sum"),
    ],
)
def test_dtype_sets_the_result_and_the_gradients_keep_theirs(
    stored, dtype, reduce, backend, strict_promotion
):
    case = make_bags(np.random.default_rng(0), "offsets", reduce, width=(19,))
    case.data, case.weights = (abs(case.data) * 20).astype(stored), case.weights + np.float32(0.25)
    cotangent = cotangent_for(case).astype(dtype)
    result, (data_bar, weights_bar) = jax.jit(with_gradients(case, dtype=dtype, backend=backend))(
        cotangent, *case.operands
    )
    expected_data_bar, expected_weights_bar = case.expected_gradients(cotangent)
    assert (result.dtype, weights_bar.dtype) == (dtype, np.float32)
    assert_close((result, weights_bar), (case.expected(), expected_weights_bar), 2**-8)
    if jnp.issubdtype(stored, jnp.floating):
        assert data_bar.dtype == stored
        assert_close(data_bar, expected_data_bar, 2**-8)


def test_dtype_never_converts_the_table(backend):
    table, ids = jax.ShapeDtypeStruct((100_000, 64), np.int8), np.zeros((512, 32), np.int32)
    bags = lambda table, ids: gather_reduce(table, ids, weights=ids * 0.5, dtype=np.float32, backend=backend)
    assert temporary_bytes(bags, table, ids) < table.size / 4


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        (np.int32([2_000_000_000, 2_000_000_002]), {"reduce": "mean"}, 2_000_000_001),
        (np.int32([-(2**31), -(2**31) + 1]), {"reduce": "mean"}, -(2**31)),
        (np.uint32([2**32 - 1, 2**32 - 4]), {"reduce": "mean"}, 2**32 - 3),
        (np.int32([1000, 2000]), {"reduce": "weighted_mean", "weights": [2 * 10**9] * 2}, 1500),
        (np.int8([100, 50]), {"reduce": "weighted_mean", "weights": np.int64([3 * 10**9, 10**9])}, 87),
        (np.int8([100, 101]), {"reduce": "mean", "dtype": np.float32}, 100.5),
        (np.int8([100, 101]), {"dtype": np.int32}, 201),
        (np.array([7, 6], jnp.int4), {"dtype": np.int8}, 13),
        (np.array([True, True]), {"dtype": np.int32}, 2),
        (np.array([True, False]), {"reduce": "min"}, False),
    ],
)
def test_integers(data, options, expected):
    result = gather_reduce(data, [0, 1], offsets=[0], **options)
    assert result.dtype == options.get("dtype", data.dtype)
    assert result.tolist() == [expected]


@pytest.mark.parametrize(
    ("dtype", "weights_dtype", "reduce"),
    [
        ("int32", "int32", "weighted_mean"),
        ("uint32", "int32", "weighted_mean"),
        ("uint8", "uint32", "mean"),
        ("int64", "uint64", "weighted_mean"),
    ],
)
def test_a_mean_of_integers_is_exact_for_any_weights(dtype, weights_dtype, reduce, strict_promotion):
    rng, offsets = np.random.default_rng(0), np.array([0, 2, 2, 4, 5, 300])
    (low, high), (least, most) = ((np.iinfo(d).min, np.iinfo(d).max) for d in (dtype, weights_dtype))
    data, ids = rng.integers(low, high, (9, 3), dtype), rng.integers(0, 9, 600)
    data[:, 0], data[:, 1] = low, high
    means = jax.jit(lambda weights: gather_reduce(data, ids, offsets=offsets, weights=weights, reduce=reduce))
    for span in [(0, 9), (max(least, -9), 9), (least, most), (most - 1, most), (least, least + 1)]:
        weights = rng.integers(*span, 600, weights_dtype, endpoint=True)
        weights[:2] = (most, -most) if least and span[1] == most else 0  # They add up to 0.
        with jax.enable_x64(dtype == "int64"):
            result = np.asarray(means(weights))
        bags = zip(*(np.split(x.astype(object), offsets[1:]) for x in (data[ids], weights)), strict=True)
        for got, (rows, own) in zip(result, bags, strict=True):
            divisor = len(own) if reduce == "mean" else own.sum()
            exact = own @ rows // divisor if divisor else np.zeros(3, object)
            assert not ((got.astype(object) - exact) % 2 ** np.iinfo(dtype).bits).any()


def test_a_mean_of_integers_refuses_what_it_cannot_hold():
    with pytest.raises(ValueError, match="weights holds 4294967296"):
        gather_reduce([1, 2], [0, 1], weights=np.array([1, 2**32]), reduce="weighted_mean")
    ids = jax.ShapeDtypeStruct((2**29,), "int32")
    for mean in (lambda i: gather_reduce([1], i, reduce="mean"), lambda i: jgather.segment_mean(i, i, 1)):
        with pytest.raises(ValueError, match=r"exact for fewer than 2\*\*29 terms"):
            jax.eval_shape(mean, ids)


def test_a_bag_of_four_bit_integers():
    result = gather_reduce(np.array([7, -3], jnp.int4), [0, 1])
    assert (result.dtype, int(result)) == (jnp.int4, 4)


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("reduce", "pair", "expected"),
    [
        ("max", [-0.0, 0.0], 0.0),
        ("max", [0.0, -0.0], 0.0),
        ("min", [0.0, -0.0], -0.0),
        ("max", [1e-40, 0.0], 0.0),
        ("min", [1e-40, -1e-40], -0.0),
    ],
)
def test_zeros_and_subnormals_have_one_extreme_and_tie(reduce, pair, expected, backend):
    data, ids = jnp.float32(pair), np.array([0, 1])
    by_segment = getattr(jgather, f"segment_{reduce}")
    for extreme in (
        lambda x: gather_reduce(x, ids, reduce=reduce, backend=backend),
        lambda x: gather_reduce(x, ids, offsets=[0], reduce=reduce, backend=backend)[0],
        lambda x: by_segment(x[ids], 0 * ids, 1, backend=backend)[0],
    ):
        value, gradient = jax.value_and_grad(extreme)(data)
        assert np.asarray(value).tobytes() == np.float32(expected).tobytes()
        assert gradient.tolist() == [0.5, 0.5]
        assert jgather.sparse.grad(extreme, sparse=True)(data).values.tolist() == [0.5, 0.5]


@pytest.mark.parametrize(("dtype", "poison"), [(np.int8, -128), (np.uint32, 2**32 - 1)])
def test_the_poison_is_that_of_the_result(dtype, poison, backend):
    bags = lambda ids: gather_reduce(np.int32([5, 7]), ids, dtype=dtype, backend=backend)
    assert jax.jit(bags)(np.array([[1, 0], [1, 2]])).tolist() == [12, poison]


@pytest.mark.parametrize("options", [{"backend": "native"}, {"backend": "xla"}, {"reduce": "max"}], ids=str)
def test_a_traced_bad_index_poisons_its_bag_of_integers(options):
    bags = lambda ids: gather_reduce(np.int32([5, 7]), ids, padding_index=-9, **options)
    assert jax.jit(bags)(np.array([[1, -9], [1, 2]])).tolist() == [7, -(2**31)]


def test_traced_ids_into_an_empty_table_are_bad():
    bags = jax.jit(lambda ids: gather_reduce(np.ones((0, 2)), ids, padding_index=-1))(np.array([[-1], [0]]))
    np.testing.assert_array_equal(bags, [[0, 0], [np.nan, np.nan]])


@pytest.mark.parametrize("surroundings", ["many calls", "scan"])
def test_few_lookups_add_to_a_shared_gradient_in_place(surroundings):
    table, ids = jax.ShapeDtypeStruct((200_000, 32), np.float32), np.zeros((26, 8, 8), np.int32)
    energy = lambda table, ids: (gather_reduce(table, ids) ** 2).sum()
    losses = {
        "many calls": lambda table, ids: sum(energy(table, part) for part in ids),
        "scan": lambda table, ids: jax.lax.scan(lambda c, part: (c + energy(table, part), None), 0.0, ids)[0],
    }
    assert temporary_bytes(jax.grad(losses[surroundings]), table, ids) < 2**20


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_a_shared_gradient_is_right_where_xla_adds_the_kernels_terms(reduce):
    case = make_bags(
        np.random.default_rng(0), "offsets", reduce, rows=5000, bags=50, size=30, width=(2, 3), heads=(2,)
    )
    loss = lambda data, *rest: sum((case.run(data * n, *rest) * cotangent_for(case)).sum() for n in (1, 2))
    assert "stablehlo.scatter" in jax.jit(jax.grad(loss)).lower(*case.operands).as_text()
    assert_close(jax.jit(jax.grad(loss))(*case.operands), case.expected_gradients(3 * cotangent_for(case))[0])


@pytest.mark.parametrize("width", [1, 3, 8, 16, 31, 100, 300])
def test_every_shape_of_strip(width):
    for weighted in (False, True):
        case = make_bags(np.random.default_rng(0), "last axis", "sum", weighted, width=(width,))
        assert_matches_reference(case, backend="native")


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 2**-8), (jnp.float16, 2**-11)])
@pytest.mark.optimized
def test_half_precision_is_rounded_once(dtype, tolerance, reduce, backend):
    rng = np.random.default_rng(0)
    case = make_bags(rng, "offsets", reduce, reduce != "mean", rows=4, size=400, width=(19,), dtype=dtype)
    case.data = rng.uniform(1, 2, case.data.shape).astype(dtype)
    assert_matches_reference(case, tolerance, backend=backend)


def test_float32_weights_are_not_rounded_to_half_precision_data(backend):
    data, weights = jnp.ones((1, 1), jnp.bfloat16), np.float32([1 + 2**-12, -1])
    result = gather_reduce(data, [0, 0], weights=weights, backend=backend)
    assert (result.dtype, result.tolist()) == (jnp.bfloat16, [2**-12])


def test_float64(x64, backend):
    case = make_bags(np.random.default_rng(0), "segment_ids", "sum", width=(11,), dtype=np.float64)
    case.data += 2**-40
    np.testing.assert_array_equal(case.run(*case.operands, backend=backend), case.expected())
    assert_matches_reference(dataclasses.replace(case, reduce="max"), backend=backend)


@pytest.mark.optimized
def test_a_hot_row_does_not_drift():
    ids, tenths = np.zeros(1_000_000, np.int32), np.full(1_000_000, 0.1, np.float32)
    total = lambda data: gather_reduce(data, ids, weights=tenths, backend="native")
    np.testing.assert_allclose(jax.value_and_grad(total)(jnp.ones(1))[1], 100_000, rtol=1e-5)
    np.testing.assert_allclose(total(jnp.ones(1)), 100_000, rtol=1e-5)


@pytest.mark.parametrize(
    ("data", "reduce", "expected"),
    [
        (np.int8([100, 101, -7]), "mean", [100, -7, 0]),
        (np.int32([1, -4, -7]), "mean", [-2, -7, 0]),
        (np.int32([-1, -4, -7]), "max", [-1, -7, 0]),
        (np.uint8([200, 100, 7]), "sum", [44, 7, 0]),
        (np.array([True, True, False]), "sum", [True, False, False]),
        (np.complex64([1j, 2, 3]), "mean", [1 + 0.5j, 3, 0]),
        (np.array([1, 2, -3], jnp.float8_e4m3fn), "max", [2, -3, 0]),
    ],
)
def test_other_dtypes(data, reduce, expected):
    by_offsets = gather_reduce(data, [0, 1, 2], offsets=[0, 2, 3], reduce=reduce)
    by_axis = gather_reduce(data, [[0, 1], [2, 9], [9, 9]], padding_index=9, reduce=reduce)
    for result in (by_offsets, by_axis):
        assert (result.dtype, result.tolist()) == (data.dtype, expected)


def test_complex_gradients_follow_jax():
    data, weights, ids = jnp.array([[1 + 2j], [3 - 1j]]), jnp.array([2j, 1 - 1j, 3]), np.array([1, 0, 1])
    fused = lambda data, weights: abs(gather_reduce(data, ids, weights=weights)[0])
    plain = lambda data, weights: abs(weights @ data[ids, 0])
    for actual, expected in zip(*(jax.grad(f, (0, 1))(data, weights) for f in (fused, plain)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize("empty", [{"rows": 0}, {"bags": 0}, {"size": 0}, {"width": (0,)}], ids=str)
def test_empty_axes(grouping, empty):
    assert_matches_reference(make_bags(np.random.default_rng(0), grouping, "max", **empty), backend="native")


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("groups", [{"offsets": [0, 4]}, {"segment_ids": [0, 0, 0, 0, 2]}], ids=str)
def test_what_is_left_out_cannot_leak_an_inf_or_a_nan(groups, reduce, backend):
    data = np.float32([[np.nan, np.inf], [1, 2], [np.inf, np.nan]])
    indices = np.array([1, -1, 7, -9, 7 if "offsets" in groups else 0])
    weights = np.float32([2, np.nan, np.inf, np.nan, np.inf])
    groups, bags = {name: np.array(x) for name, x in groups.items()}, None if "offsets" in groups else 2
    case = Bags(data, indices, weights, groups, bags, reduce, {"mode": "fill", "padding_index": -1})
    assert np.isfinite(case.expected()).all()
    assert_matches_reference(case, backend=backend)


def test_a_nan_is_the_maximum_and_minus_infinity_is_not_emptiness(backend):
    data, ids = jnp.array([1, np.nan, -np.inf]), [[0, 1], [1, 0], [2, 2]]
    maxima, pull_back = jax.vjp(lambda x: gather_reduce(x, ids, reduce="max", backend=backend), data)
    np.testing.assert_array_equal(maxima, [np.nan, np.nan, -np.inf])
    np.testing.assert_array_equal(pull_back(jnp.ones(3))[0], [0, 2, 1])


@pytest.mark.parametrize("last", [5, np.inf])
@pytest.mark.parametrize(("reduce", "sign"), [("max", -1), ("min", 1)])
def test_among_bags_in_no_order_only_the_empty_are_zero(reduce, sign, last, backend):
    data, bags = sign * np.float32([[1, np.inf], [last, 2]]), {"segment_ids": [3, 0, 2, 3], "num_segments": 4}
    result = gather_reduce(data, [0, 1, 9, 1], reduce=reduce, mode="fill", backend=backend, **bags)
    np.testing.assert_array_equal(sign * result, [[last, 2], [0, 0], [0, 0], [1, 2]])


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(
    "groups", [{}, {"offsets": np.array([0, 2, 4])}, {"segment_ids": np.array([2, 2, 1, 1, 0, 0])}], ids=str
)
def test_a_traced_bad_index_makes_its_bag_nan(groups, reduce, backend):
    indices = np.int32([0, -100, -(2**31), 3, 1, -1]).reshape(-1 if groups else (3, 2))
    bags = 3 if "segment_ids" in groups else None
    case = Bags(np.float32([1, 2, 4]), indices, None, groups, bags, reduce, {"padding_index": -100})
    result, gradients = jax.jit(with_gradients(case, backend=backend))(np.ones(3, "f"), *case.operands)
    assert_close(result, case.expected() + np.array([0, np.nan, 0]))
    assert_close(gradients, case.expected_gradients(np.ones(3)))


def test_without_weight_a_mean_is_zero_unless_an_index_is_bad(backend):
    def means(ids, weights):
        data = np.float32([1, np.inf])
        return gather_reduce(data, ids, weights=weights, reduce="weighted_mean", backend=backend)

    ids, weights = np.array([[5, 5], [0, 5], [1, 1], [0, 1]]), np.float32([[1, 1], [0, 1], [0, 0], [1, -1]])
    np.testing.assert_array_equal(jax.jit(means)(ids, weights), [np.nan, np.nan, 0, 0])


def test_traced_wild_offsets_are_clamped(backend):
    case = make_bags(np.random.default_rng(0), "offsets", "mean", bags=6)
    for offsets in ([3, 9, 5, -(2**31), 2**31 - 1, 12], [-4, -1, 7, 7, 24, 25]):
        case.groups = {"offsets": np.int32(offsets)}
        assert_matches_reference(case, backend=backend)


def test_wide_segment_ids_are_not_cut_to_32_bits():
    segment_ids = np.array([2**32, 0, 1 - 2**32])
    assert gather_reduce([1.0, 2, 4], [0, 1, 2], segment_ids=segment_ids, num_segments=2).tolist() == [2, 0]


@pytest.mark.parametrize("reduce", ["mean", "max"])
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_neither_direction_holds_the_rows_looked_up(grouping, reduce, backend):
    case = make_bags(np.random.default_rng(0), grouping, reduce, rows=500, bags=512, size=256, width=(256,))
    function, arguments = with_gradients(case, backend=backend), (cotangent_for(case), *case.operands)
    assert temporary_bytes(function, *arguments) < case.indices.size * 256 * 4 / 16


@pytest.mark.parametrize("backend", ["auto", "xla", "native"])
def test_which_back_end_runs(backend):
    case = make_bags(np.random.default_rng(0), "offsets", "max", size=400)
    kernels = kernels_in(with_gradients(case, backend=backend), cotangent_for(case), *case.operands)
    assert kernels == (set() if backend == "xla" else {"jgather_cpu_edges"})


def test_on_a_gpu_deterministic_sums_are_sorted_and_native_is_refused():
    case = make_bags(np.random.default_rng(0), "segment_ids", "sum", bags=512, size=256, width=(256,))

    def lower_for_gpu(**options):
        traced = jax.jit(with_gradients(case, **options)).trace(cotangent_for(case), *case.operands)
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    assert "unique_indices = false" in lower_for_gpu(backend="xla")
    assert "unique_indices = false" not in lower_for_gpu(backend="xla", deterministic=True)
    with pytest.raises(ValueError, match="there are kernels only for CPUs"):
        lower_for_gpu(backend="native")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"indices": [0, 3]}, IndexError, r"index 3 at position \(1,\)"),
        ({"indices": 0}, ValueError, "indices is a scalar"),
        ({"data": 1.0}, ValueError, "at least one axis"),
        ({"offsets": [1]}, ValueError, "the first is 1"),
        ({"offsets": [0, 2, 1]}, ValueError, r"offsets\[2\] is 1, after 2"),
        ({"offsets": [0, 2**32]}, ValueError, "the last is 4294967296"),
        ({"offsets": [0.0]}, TypeError, "offsets must be integers"),
        ({"offsets": [0], "indices": [[0]]}, ValueError, "must both have one axis"),
        ({"offsets": [0], "segment_ids": [0, 0]}, ValueError, "only one of them"),
        ({"segment_ids": [0, 0]}, ValueError, "go together"),
        ({"num_segments": 2}, ValueError, "go together"),
        ({"segment_ids": [0], "num_segments": 1}, ValueError, "one bag for each index"),
        ({"segment_ids": [0, 0], "num_segments": -1}, ValueError, "0 or more"),
        ({"weights": [1.0]}, ValueError, "must have the shape of indices"),
        ({"weights": [0.5, 1], "data": [1, 2]}, TypeError, "would lose part.*Pass dtype="),
        ({"reduce": "prod"}, ValueError, "reduce must be one of"),
        ({"mode": "mean"}, ValueError, "reduce='mean'"),
        ({"weights": np.ones((2, 3))}, ValueError, r"leading axes of a row, \(2,\)"),
        ({"weights": np.ones((2, 2, 1))}, ValueError, "leading axes of a row"),
        ({"dtype": int}, TypeError, "would lose part of each float32"),
        ({"dtype": "large"}, TypeError, "dtype must be a dtype"),
        ({"reduce": "mean", "data": [True, False]}, TypeError, "Pass dtype="),
        ({"reduce": "max", "data": [1j, 2]}, TypeError, "has no reduce='max'"),
        ({"backend": "native", "data": np.int16([1, 2])}, ValueError, "no kernel .* int16 in int16"),
    ],
)
def test_refusals(arguments, error, message):
    with pytest.raises(error, match=f"^gather_reduce: .*{message}"):
        gather_reduce(**{"data": np.ones((3, 2)), "indices": [0, 1]} | arguments)
