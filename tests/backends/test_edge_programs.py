"""The compiler and the CPU kernel of edge programs. Each loop holds many operations, to compile seldom."""

import dataclasses
import math
import operator

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jgather
from benchmarks.cores import recording
from jgather._backends.cpu import calling, programs
from jgather._backends.cpu.programs import costs
from jgather._backends.cpu.programs import program as encoding
from jgather._backends.cpu.programs.graph import RowLoop
from jgather._base.loops import Contraction, Loop, Scatter, Store, Total, take_rows

pytestmark = pytest.mark.usefixtures("on_cpu")

rng = np.random.default_rng(0)
WIDE = 384  # Rows of this length have loops along them.


def normal(*shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def loop_of(body, streamed, whole=(), sinks=None, count=None):
    rows = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in streamed]
    with jax.disable_jit():  # Leaves no calls.
        traced = jax.make_jaxpr(body)(np.int32(0), *rows, *whole)
    assert not traced.consts
    sinks = sinks or [Store()] * len(traced.out_avals)
    return Loop(count or len(streamed[0]), traced.jaxpr, len(streamed), tuple(sinks))


def compiled(*args, **kwargs):
    program = programs.compile_loop(loop_of(*args, **kwargs))
    assert isinstance(program, programs.Program), program
    return program


def results(body, streamed, whole=(), sinks=None, count=None):
    program = compiled(body, streamed, whole, sinks, count)
    return jax.tree.map(np.asarray, jax.jit(lambda *xs: programs.run(program, xs))(*streamed, *whole))


def each_of(functions, *streamed):
    """Each function's result for every edge, by name."""
    found = results(lambda _, *xs: [f(*xs) for f in functions.values()], streamed)
    return dict(zip(functions, found, strict=True))


def assert_agree(got, expected, name, ulps=0):
    """NaNs, infinities and the signs of zeros must be the same."""
    assert got.shape == expected.shape, name
    if not jnp.issubdtype(got.dtype, jnp.floating):
        np.testing.assert_array_equal(got, expected, err_msg=name)
        return
    info = jnp.finfo(got.dtype)
    with np.errstate(all="ignore"):
        got, expected = got.astype(np.float64), expected.astype(got.dtype).astype(np.float64)
    # Subnormal results are flushed.
    np.testing.assert_allclose(
        got, expected, ulps * float(info.eps), float(info.tiny) * (info.bits > 16), err_msg=name
    )
    are_zero = (got == 0) & (expected == 0)
    np.testing.assert_array_equal(np.signbit(got[are_zero]), np.signbit(expected[are_zero]), err_msg=name)


def special_floats(dtype):
    info = np.finfo(dtype)
    sizes = [0, 0.5, np.nextafter(dtype(0.5), dtype(0)), 1, 1.5, 2, 2.5, 3, 87, 88.5, 709.5, 2**23 + 1, 2**31]
    sizes += [2**32, 2**63, 2**64, np.pi, 1e-10, 1e-30, 4 * info.tiny, info.max, np.inf, np.nan]
    return np.array([*sizes, *(-float(x) for x in sizes)], dtype)


def floats(dtype):
    spread = rng.choice([-1, 1], 3000) * np.exp(rng.uniform(-12, 16, 3000))
    return np.concatenate(
        [special_floats(dtype), spread, rng.uniform(-1, 1, 1000), 1 + normal(500) / 50]
    ).astype(dtype)


def integers(dtype):
    info = np.iinfo(dtype)
    special = [
        0,
        1,
        2,
        3,
        7,
        8,
        15,
        16,
        31,
        32,
        33,
        63,
        64,
        100,
        info.max,
        info.max // 2 + 1,
        info.min,
        info.min + 1,
    ]
    special += [-1, -2, -7, -100] if info.min else []
    return np.concatenate([np.array(special, dtype), rng.integers(info.min, info.max, 30, dtype)])


def all_pairs(values):
    return [x.ravel() for x in np.meshgrid(values, values)]


def inverse_erf(y):
    low, high = np.zeros_like(y), np.full_like(y, 7)
    erf, erfc, size = np.vectorize(math.erf), np.vectorize(math.erfc), np.abs(y)
    high = np.where(size < 0.5, size, high)
    for _ in range(60):
        middle = (low + high) / 2
        is_low = np.where(size < 0.5, erf(middle) < size, erfc(middle) > 1 - size)
        low, high = np.where(is_low, middle, low), np.where(is_low, high, middle)
    return np.copysign(np.where(size < 1, high, np.where(size == 1, np.inf, np.nan)), y)


def saturated(x, dtype):
    info = np.iinfo(dtype)
    return np.array([0 if math.isnan(v) else int(min(max(v, info.min), info.max)) for v in x.tolist()], dtype)


EXACT = {
    "neg": np.negative,
    "abs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "sign": lambda x: np.where(x == 0, x, np.sign(x)),
    "round": lambda x: np.where(np.abs(x - np.trunc(x)) == 0.5, np.trunc(x) + np.sign(x), np.rint(x)),
    "sqrt": np.sqrt,
    "square": np.square,
    "is_finite": np.isfinite,
    "stop_gradient": np.positive,
}
ROUNDED = {
    **{
        name: getattr(np, name)
        for name in ["exp", "expm1", "log", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh", "cbrt"]
    },
    **{name: getattr(np, f"arc{name[1:]}") for name in ["asin", "acos", "atan", "asinh", "acosh", "atanh"]},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "erf_inv": inverse_erf,
}
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_functions_of_one_float(dtype):
    x = floats(dtype)
    wide = x.astype(np.float64)
    functions = {name: getattr(lax, name) for name in EXACT | ROUNDED}
    functions |= {
        "rint": jnp.rint,
        "cube": lambda x: x**3,
        "inverse_square": lambda x: x**-2,
        "log2": jnp.log2,
    }
    functions |= {"exp2": lambda x: lax.exp2(jnp.clip(x, -4, 4)), "tanh_slope": jax.grad(jnp.arctanh)}
    got = each_of(functions, x)
    for name, reference in (EXACT | {"rint": np.rint}).items():
        assert_agree(got[name], reference(wide), name)
    others = {"cube": lambda x: x**3, "inverse_square": lambda x: 1 / x**2, "log2": np.log2}
    others |= {"exp2": lambda x: np.exp2(np.clip(x, -4, 4)), "tanh_slope": lambda x: 1 / ((1 + x) * (1 - x))}
    for name, reference in (ROUNDED | others).items():
        assert_agree(got[name], reference(wide), name, ulps=4)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_functions_of_two_floats(dtype):
    a, b = all_pairs(np.concatenate([special_floats(dtype), normal(30, dtype=dtype) * 10]))
    signs = np.signbit(a), np.signbit(b)
    references = COMPARISONS | {
        "add": np.add,
        "sub": np.subtract,
        "mul": np.multiply,
        "div": np.divide,
        "rem": np.fmod,
        "max": lambda a, b: np.where((a == b) & signs[0], b, np.where(a == b, a, np.maximum(a, b))),
        "min": lambda a, b: np.where((a == b) & signs[1], b, np.where(a == b, a, np.minimum(a, b))),
        "atan2": np.arctan2,
        "pow": np.power,
    }
    got = each_of({name: getattr(lax, name) for name in [*references, "nextafter"]}, a, b)
    for name, reference in references.items():
        expected = reference(a.astype(np.float64), b.astype(np.float64))
        assert_agree(got[name], expected, name, ulps=2 * (name in ("atan2", "pow")))
    np.testing.assert_array_equal(got["nextafter"], np.nextafter(a, b))
    for name, rounding in (("rem_nearest", "rint"), ("rem_floor", "floor")):
        x, box = normal(2, 300, dtype=dtype)
        body = lambda _, x, box, rounding=rounding: x - box * getattr(jnp, rounding)(x / box)
        assert name in compiled(body, [x, box]).listing()
        assert_agree(results(body, [x, box])[0], x - box * getattr(np, rounding)(x / box), name)
        body = lambda _, x, rounding=rounding: x - 4 * getattr(jnp, rounding)(x / 4)
        assert f"{name}_by" in compiled(body, [a]).listing()
        assert_agree(results(body, [a])[0], a - 4 * getattr(np, rounding)(a / 4), name)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("keeps_floor", [False, True])
@np.errstate(all="ignore")
def test_a_point_is_split_into_its_cell_and_its_place_there(dtype, keeps_floor):
    x = np.concatenate([special_floats(dtype), normal(300, dtype=dtype) * 10, dtype([3e9, -3e9, -1e-20, 7])])
    x = x[(x == 0) | ~(np.abs(x) < np.finfo(dtype).tiny)]
    body = lambda _, x: [jnp.floor(x).astype(np.int32), x - jnp.floor(x), *[jnp.floor(x)] * keeps_floor]
    names = {x.name for x in compiled(body, [x]).code} - {"read", "store"}
    assert names == ({"floor", "to_int32", "sub"} if keeps_floor else {"floor_to_int32", "fraction"})
    cells, places, *_ = results(body, [x])
    whole = np.nan_to_num(np.floor(x).astype(np.float64))
    np.testing.assert_array_equal(cells, np.clip(whole, -(2**31), 2**31 - 1).astype(np.int32))
    assert_agree(places, x - np.floor(x), "fraction")


FUSED = {
    "add_add": lambda xp, a, b, c, d: c + (a + b),
    "add_mul": lambda xp, a, b, c, d: (a + c) * b,
    "sub_mul": lambda xp, a, b, c, d: c * (a - b),
    "mul_mul": lambda xp, a, b, c, d: a * b * c,
    "mul_add": lambda xp, a, b, c, d: b + a * c,
    "mul_sub": lambda xp, a, b, c, d: a * d - b,
    "mul_sub_from": lambda xp, a, b, c, d: a - b * c,
    "add_products": lambda xp, a, b, c, d: a * a + b * d,
    "sub_products": lambda xp, a, b, c, d: b * b - c * d,
    "wrap": lambda xp, a, b, c, d: xp.where(d < xp.zeros_like(d), d + b, d),
    "clamp": lambda xp, a, b, c, d: xp.minimum(xp.maximum(a, b), xp.ones_like(c)),
    "select_eq": lambda xp, a, b, c, d: xp.where(a != b, c, d),
    "select_lt": lambda xp, a, b, c, d: xp.where(a > b, c, d),
    "select_le": lambda xp, a, b, c, d: xp.where(a <= b, c, d),
}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", [np.float32, np.float64, *INTEGERS[4:]])
@np.errstate(all="ignore")
def test_fused_instructions_give_the_bits_of_their_operations(dtype):
    values = (
        integers(dtype) if np.issubdtype(dtype, np.integer) else [0, 1, np.inf, -np.inf, np.nan, *normal(20)]
    )
    operands = list(rng.choice(np.array(values, dtype), (4, 2000)))
    body = lambda _, *xs: [f(jnp, *xs) for f in FUSED.values()]
    never_negative = {"wrap"} if np.issubdtype(dtype, np.unsignedinteger) else set()
    assert {x.name for x in compiled(body, operands).code} == {*FUSED, "read", "store"} - never_negative
    for (name, function), got in zip(FUSED.items(), results(body, operands), strict=True):
        assert_agree(got, function(np, *operands), name)
    # Each operand in turn is the same for all edges.
    shared = np.array(3, dtype)
    choices = lambda xs, shared: [[*xs[:i], shared, *xs[i + 1 :]] for i in range(4)]
    body = lambda _, *xs: [f(jnp, *some) for some in choices(xs[:4], xs[4]) for f in FUSED.values()]
    expected = [f(np, *some) for some in choices(operands, np.full(2000, shared)) for f in FUSED.values()]
    for name, got, theirs in zip([*FUSED] * 4, results(body, operands, [shared]), expected, strict=True):
        assert_agree(got, theirs, name)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_and_divide_as_in_xla(dtype):
    a, b = all_pairs(integers(dtype))
    width, is_signed = 8 * a.itemsize, a.dtype.kind == "i"
    bits = lambda x: x % 2**width
    signed = lambda x: bits(x + 2 ** (width - 1)) - 2 ** (width - 1)
    quotient = lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else -1
    binary = COMPARISONS | {
        **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
        **{f"bitwise_{name}": getattr(operator, f"__{name}__") for name in ("and", "or", "xor")},
        "max": max,
        "min": min,
        "div": quotient,
        "rem": lambda a, b: a - b * quotient(a, b),
        "shift_left": lambda a, b: a << min(bits(b), 64),
        "shift_right_logical": lambda a, b: bits(a) >> min(bits(b), 64),
        "shift_right_arithmetic": lambda a, b: signed(a) >> min(bits(b), 64),
    }
    unary = {
        "neg": operator.neg,
        "bitwise_not": operator.invert,
        "sign": lambda a: (a > 0) - (a < 0),
        "population_count": lambda a: bits(a).bit_count(),
        "clz": lambda a: width - bits(a).bit_length(),
    } | ({"abs": abs} if is_signed else {})
    cases = {name: (getattr(lax, name), f) for name, f in binary.items()}
    cases |= {
        name: (lambda a, _, name=name: getattr(lax, name)(a), lambda a, _, f=f: f(a))
        for name, f in unary.items()
    }
    for n in (1, 3, 8, 100, np.iinfo(dtype).max):
        cases[f"div {n}"] = lambda a, _, n=n: lax.div(a, dtype(n)), lambda a, _, n=n: quotient(a, n)
        cases[f"// {n}"] = lambda a, _, n=n: a // dtype(n), lambda a, _, n=n: a // n
        cases[f"% {n}"] = lambda a, _, n=n: wrapped_remainder(a, dtype(n)), lambda a, _, n=n: a % n
    got = each_of({name: ours for name, (ours, _) in cases.items()}, a, b)
    for name, (_, reference) in cases.items():
        exact = map(reference, a.tolist(), b.tolist())
        assert_agree(got[name], np.array([signed(x) if is_signed else bits(x) for x in exact], dtype), name)


ON_BITS = {
    "add_and": lambda a, b: (a + b) & 255,
    "xor_and": lambda a, b: (a ^ b) & 0x7FFF0FFF,
    "and_mul": lambda a, b: (a & b) * 77,
}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", INTEGERS[4:])
@pytest.mark.parametrize("name", ON_BITS)
def test_fused_instructions_on_bits(name, dtype):
    operands, body = list(all_pairs(np.array(integers(dtype), dtype))), lambda _, a, b: [ON_BITS[name](a, b)]
    assert name in compiled(body, operands).listing()
    assert_agree(results(body, operands)[0], ON_BITS[name](*operands), name)


def wrapped_remainder(a, n):
    rest = lax.rem(a, n)
    return jnp.where(((rest < 0) != (n < 0)) & (rest != 0), rest + n, rest)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("source", [np.float32, np.float64, np.float16, jnp.bfloat16, np.bool_, *INTEGERS])
@np.errstate(all="ignore")
def test_casts(source):
    is_float = jnp.issubdtype(source, jnp.floating)
    if np.dtype(source).itemsize == 2 and is_float:
        x = np.arange(0, 2**16, 7, dtype=np.uint16).view(source)
        x = x[~(np.abs(x.astype(np.float32)) < np.finfo(np.float32).tiny)]
    else:
        x = (
            floats(source)
            if is_float
            else np.array([True, False])
            if source is np.bool_
            else integers(source)
        )
    targets = [np.float32, np.float64, np.float16, jnp.bfloat16, np.bool_, *INTEGERS]
    functions = {target: lambda x, target=target: x.astype(target) for target in targets}
    functions["through half"] = lambda x: x.astype(np.float32).astype(jnp.bfloat16).astype(np.float32)
    functions["reduced"] = lambda x: lax.reduce_precision(x.astype(np.float32), 5, 10)
    if source is not np.bool_:
        functions["bits"] = lambda x: lax.bitcast_convert_type(
            lax.select(x == x, x, jnp.ones_like(x)), f"int{8 * x.itemsize}"
        )
    got, single = each_of(functions, x), x.astype(np.float32)
    for target in targets:
        given = single if target in (np.float16, jnp.bfloat16) else x  # XLA too goes through float32.
        saturates = is_float and target in INTEGERS
        expected = saturated(x.astype(np.float64), target) if saturates else given.astype(target)
        assert got[target].dtype == target
        assert_agree(got[target], expected, str(target))
    assert_agree(got["through half"], single.astype(jnp.bfloat16), "through half")
    half = single.astype(np.float16)
    is_normal = ~(np.abs(single) < 2**-14)
    assert_agree(got["reduced"][is_normal], half[is_normal], "reduced")
    assert not got["reduced"][np.abs(single) < 2**-15].any()
    if source is not np.bool_:
        assert_agree(got["bits"], np.where(x == x, x, np.ones_like(x)).view(got["bits"].dtype), "bits")


def random_index_arithmetic(seed):
    """A function that NumPy and JAX can both run, full of what the bounds on integers simplify."""

    def function(xp, edge, wild):
        choices = np.random.default_rng(seed)
        pick = lambda options: options[choices.integers(len(options))]
        values = [edge, wild, edge - np.int32(150), xp.clip(wild, -5, 40)]
        remainder = wrapped_remainder if xp is jnp else np.remainder
        for _ in range(40):
            a, b, n = (
                pick(values),
                pick(values),
                np.int32(pick([1, 2, 3, 7, 8, 64, 299, 300, 2**20, 2**31 - 1])),
            )
            shift = np.int32(pick([0, 1, 5, 23, 31]))
            unsigned = a.astype(np.uint32)
            options = [
                *(
                    a + b,
                    a - b,
                    a * b,
                    a + n,
                    a - n,
                    a * n,
                    a * -n,
                    a // n,
                    remainder(a, n),
                    a & b,
                    a | b,
                    a ^ b,
                ),
                *(a & n, a >> shift, a << shift, xp.minimum(a, b), xp.maximum(a, n), xp.minimum(a, n)),
                *(
                    xp.where(a < 0, a + n, a),
                    xp.where(a < n, b, a),
                    xp.where(a == b, n, b),
                    xp.where(a >= b, a, -n),
                ),
                *(
                    (unsigned // np.uint32(n)).astype(np.int32),
                    xp.where(unsigned < b.astype(np.uint32), a, b),
                ),
                *(a.astype(np.int8).astype(np.int32), (unsigned >> np.uint32(shift)).astype(np.int32)),
            ]
            values.append(pick(options))
        return values

    return function


@np.errstate(all="ignore")
def test_bounds_on_integers_change_no_result():
    wild, edges = rng.choice(integers(np.int32), 300), np.arange(300, dtype=np.int32)
    functions = [random_index_arithmetic(seed) for seed in range(3)]
    got = results(lambda *xs: [jnp.stack(f(jnp, *xs)) for f in functions], [wild])
    for function, values in zip(functions, got, strict=True):
        np.testing.assert_array_equal(values, np.stack(function(np, edges, wild), 1))


def test_coordinates_from_the_edges_number_need_no_division_or_check():
    def body(edge, table):
        row = wrapped_remainder(lax.div(edge, np.int32(7)), np.int32(10))
        row = jnp.clip(jnp.where(row < 0, row + 10, row), 0, 9)
        return jnp.where((row >= 0) & (row < 10), take_rows(table, row), np.nan)

    table = normal(10, 1)
    names = [x.name for x in compiled(body, [], [table], count=700).code]
    assert names == ["edge", "scale", "scale", "mul_sub_from", "gather", "store"]
    np.testing.assert_array_equal(results(body, [], [table], count=700)[0], table[np.arange(700) // 7 % 10])


def test_ids_that_differ_by_constants_share_their_arithmetic():
    def ids_of(xp, i):
        start = xp.clip(i, 0, 9)
        return start == i, xp.stack([(start + plane * 10) * 3 + c for plane in (0, 2) for c in range(3)], -1)

    def body(_, i, table):
        is_inside, ids = ids_of(jnp, i)
        rows = take_rows(table, ids)
        return rows, jnp.where(is_inside, ids, -1), rows, take_rows(table, ids + 1)

    i, table = wild_ids(500, 10), rng.integers(99, size=(90, 1)).astype(np.float32)
    arguments = body, [i], [table], [Store(), Scatter(90), Store()]
    code = compiled(*arguments).code
    assert len({x.operands[0] for x in code if x.name == "scatter"}) == 1
    assert max(len(x.results) for x in code) > 1
    (is_inside, ids), expected = ids_of(np, i), np.zeros_like(table)
    np.add.at(expected, ids[is_inside], table[ids[is_inside]])
    for got, theirs in zip(
        results(*arguments), (table[ids], expected, table[np.minimum(ids + 1, 89)]), strict=True
    ):
        np.testing.assert_array_equal(got, theirs)


WITHIN_AN_EDGE = {
    "moves": lambda x, i, w: jnp.concatenate(
        [x.T[::-1, 1:].reshape(-1), jnp.tile(x[0], 2), *jnp.unstack(x[:, ::3])]
    ),
    "pad": lambda x, i, w: lax.pad(x, x[0, 0], [(1, -1, 1), (-2, 2, 0)]),
    "split": lambda x, i, w: jnp.stack(jnp.split(x, 2, 1)[::-1], 1) + jnp.arange(4.0),
    "reductions": lambda x, i, w: jnp.stack([x.sum(0), x.max(0), x.min(0), x.prod(0)]) + x.sum(),
    "masks": lambda x, i, w: jnp.stack([(x > 0).any(0), (x > -1).all(0), (x[0] > 0) ^ ~(x[1] > 0)]),
    "winners": lambda x, i, w: jnp.stack([x.argmax(1), jnp.round(x).argmin(1), jnp.log(x).argmax(1)]),
    "running": lambda x, i, w: lax.cumsum(x, 1) + lax.cummax(x, 0, reverse=True) + lax.cumprod(x, 0),
    "products": lambda x, i, w: jnp.einsum("ij,kj->ki", x, x[:2]) + jnp.einsum("ij,ij->i", x, x),
    "weights": lambda x, i, w: x @ w[:8] + jnp.tanh(w[8] * 2),
    "weights first": lambda x, i, w: w[:, :8] @ x.T,
    "weights by head": lambda x, i, w: jnp.einsum("hk,khn->nh", x, w[:8, :18].reshape(8, 3, 6)),
    "few weights": lambda x, i, w: x @ w[0, :8],
    "shared mask": lambda x, i, w: jnp.where(w[:3, :8] > 0, x, w[0, 0]),
    "constant indices": lambda x, i, w: x[jnp.arange(3)[::-1], jnp.arange(3) * 2 - 3],
    "constant updates": lambda x, i, w: (
        x.at[jnp.arange(4) // 2, 1].add(x[0, :4]).at[2, 2:4].set(1.0).at[0].max(x[1])
    ),
    "computed indices": lambda x, i, w: jnp.take_along_axis(x, i[:, None], 1),
    "computed slice": lambda x, i, w: lax.dynamic_slice(x, (i[0], i[1]), (2, 3)),
    "computed update": lambda x, i, w: (
        lax.dynamic_update_slice(x, x[:1, :2] * 2, (i[0], i[1])).at[i, 0].add(1.0)
    ),
    "shared table": lambda x, i, w: (
        w.at[i, i[::-1] * 3].get(mode="fill", fill_value=7) + lax.dynamic_slice(w[1], i[:1], (3,))
    ),
    "cases": lambda x, i, w: lax.select_n(jnp.abs(i[0]) % 3, *x),
    "slope of selects": lambda x, i, w: jax.grad(
        lambda x: (jax.nn.leaky_relu(x, 0.2) * x[0] + jnp.abs(x - 1) * x[1]).sum()
    )(x),
    "constants": lambda x, i, w: (
        x * jnp.ceil(jnp.clip(jnp.arange(8.0) - 3.5, -2, 2) % 3) * jnp.sign(jnp.arange(8.0) - 1)
    ),
    "slope": lambda x, i, w: jax.grad(lambda x: jnp.sum(jnp.tanh(x[1:] - x[0]) ** 2) * x[:, 0].prod())(x),
}


def test_operations_within_an_edge_agree_with_xla():
    x, i, w = normal(200, 3, 8), rng.integers(-10, 10, (200, 3), np.int32), normal(9, 21)
    got = results(lambda _, *xs: [f(*xs) for f in WITHIN_AN_EDGE.values()], [x, i], [w])
    expected = jax.jit(jax.vmap(lambda x, i: [f(x, i, w=jnp.asarray(w)) for f in WITHIN_AN_EDGE.values()]))(
        x, i
    )
    for name, ours, theirs in zip(WITHIN_AN_EDGE, got, expected, strict=True):
        assert ours.dtype == theirs.dtype, name
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5, err_msg=name)


def wild_ids(count, rows):
    """Scattered ids, short runs and long runs. Some of each are out of range, but none of the first."""
    ids = rng.integers(-2, rows + 2, count)
    ids = np.where(rng.random(count) < 0.05, rng.choice(integers(np.int32), count), ids)
    third = count // 3
    ids[: third // 2] = rng.integers(rows, size=third // 2)
    return np.concatenate(
        [ids[:third], np.repeat(ids, 3)[:third], np.repeat(ids, 29)[: count - 2 * third]]
    ).astype(np.int32)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "dtype", [np.float32, np.float64, jnp.bfloat16, np.int8, np.int32, np.uint32, np.int64]
)
@pytest.mark.parametrize("count", [1, 20_001])
def test_rows_of_every_width_are_gathered_and_reduced(dtype, count):
    rows, widths, reducers = 300, (1, 2, 3, 31), {"sum": np.add, "max": np.maximum, "min": np.minimum}
    tables = [rng.integers(-50, 50, (40, width)).astype(dtype) for width in widths]
    sources, targets = wild_ids(count, 40), wild_ids(count, rows)
    sinks = [Store(), *(Scatter(rows, name) for name in reducers), *map(Total, reducers)]

    def body(_, source, target, *tables):
        found = [take_rows(table, source) for table in tables]
        return [x for row in found for x in (row, *(target, row) * 3, *[row] * 3)]

    got = iter(results(body, [sources, targets], tables, sinks * len(widths)))
    kept, is_float = (targets >= 0) & (targets < rows), jnp.issubdtype(dtype, jnp.floating)
    lowest, highest = (-np.inf, np.inf) if is_float else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for table in tables:
        found = table[np.clip(sources, 0, 39)].astype(np.float64 if is_float else dtype)
        expected = [found]
        for reducer, start in zip(reducers.values(), (0, lowest, highest), strict=True):
            expected.append(np.full((rows, table.shape[1]), start, found.dtype))
            reducer.at(expected[-1], targets[kept], found[kept])
        expected += [reducer.reduce(found, dtype=found.dtype) for reducer in reducers.values()]
        for sink, theirs in zip(sinks, expected, strict=True):
            ours = next(got)
            assert ours.dtype == (
                np.float32 if dtype == jnp.bfloat16 and sink[:2][-1:] == ("sum",) else dtype
            )
            np.testing.assert_array_equal(ours.astype(theirs.dtype), theirs, err_msg=str(sink))


def test_squares_and_negated_rows():
    widths, ids = (1, 3, 31), wild_ids(1000, 50)
    rows, kept = [rng.integers(-9, 9, (1000, n)).astype(np.float32) for n in widths], (ids >= 0) & (ids < 50)
    body = lambda _, i, *xs: [*(y for x in xs for y in (i, -x)), (xs[1] ** 2).sum(), -(xs[0] ** 2)]
    arguments = body, [ids, *rows], [], [*[Scatter(50)] * 3, Store(), Total()]
    assert {x.name for x in compiled(*arguments).code} == {
        "read",
        "store",
        "scatter_negated",
        "square",
        "square_add",
        "add_squares",
    }
    *sums, lengths, total = results(*arguments)
    for got, x in zip(sums, rows, strict=True):
        np.add.at(got := got.copy(), ids[kept], x[kept])
        assert not got.any()
    np.testing.assert_array_equal(lengths, (rows[1] ** 2).sum(1))
    assert total == -(rows[0] ** 2).sum()


def test_a_nan_reaches_only_its_own_row():
    ids, values = wild_ids(1000, 50), normal(1000, 5)
    values[rng.integers(1000, size=8), rng.integers(5, size=8)] = np.nan
    sinks, kept = [Scatter(50), Scatter(50, "max"), Scatter(0)], (ids >= 0) & (ids < 50)
    sums, maxima, nothing = results(lambda _, i, x: [i, x] * 3, [ids, values], sinks=sinks)
    is_hit = np.zeros((50, 5), bool)
    np.logical_or.at(is_hit, ids[kept], np.isnan(values[kept]))
    assert is_hit.any()
    np.testing.assert_array_equal(np.isnan(sums), is_hit)
    np.testing.assert_array_equal(np.isnan(maxima), is_hit)
    assert nothing.shape == (0, 5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_contractions(dtype):
    shapes = [(1, 21, 37), (2, 40, 3), (3, 2, 2), (1, 1, 9)]
    operands = [normal(5001, k, length, dtype=dtype) for k, *lengths in shapes for length in lengths]
    with jax.enable_x64(dtype == np.float64):
        got = results(lambda _, *xs: xs, operands, sinks=[Contraction()] * len(shapes))
    for ours, left, right in zip(got, operands[::2], operands[1::2], strict=True):
        assert ours.dtype == dtype
        expected = np.einsum("ekm,ekn->mn", left, right, dtype=np.float64)
        np.testing.assert_allclose(ours, expected, atol=3000 * np.finfo(dtype).eps)


def test_long_sums_do_not_drift():
    def body(edge, tenth):
        row, wide = jnp.full(8, tenth), jnp.full(WIDE, jnp.where(edge == 0, 0, tenth))
        return row, edge * 0, row, edge & 1, row, row[None], jnp.ones((1, 8)), wide

    count, sinks = 1_000_000, [Total(), Scatter(2**20), Scatter(2), Contraction(), Total()]
    total, one_row, two_rows, product, wide = results(body, [], [np.float32(0.1)], sinks, count)
    for got in (total, one_row[0], 2 * two_rows, product, wide):
        np.testing.assert_allclose(got, 100_000, 1e-5)


@pytest.mark.parametrize("parts", [1, 2, 16])
def test_the_bits_do_not_depend_on_the_threads(parts, monkeypatch):
    """With more threads than parts they share rows, and with far fewer they share copies."""
    count, rows = 60_001, 3000
    ids, x, table = wild_ids(count, rows), normal(count, 8), normal(50, WIDE)
    sinks = [Scatter(rows), Scatter(rows, "max"), Scatter(rows), Total(), Contraction(), Scatter(100)]

    def body(edge, i, x, table):
        ends = jnp.stack([i, edge & 7])
        wide = take_rows(table, ends) * x[0]
        return i, -x[:3], i, x[:1], ends, x.reshape(2, 4), x, x[None, :2], x[None], ends, wide

    program = compiled(body, [ids, x], [table], sinks)
    assert "along rows" in program.listing()
    monkeypatch.setattr(costs, "parts", lambda *_: parts)
    monkeypatch.setattr(calling, "usable_cores", lambda: 16)
    run = jax.jit(lambda *xs: programs.run(program, xs))
    expected, *others = (on_imagined_threads(threads, lambda: run(ids, x, table)) for threads in (1, 0, 16))
    for got in others:
        for ours, theirs in zip(got, expected, strict=True):
            np.testing.assert_array_equal(ours.view(np.uint32), theirs.view(np.uint32))
    kept, sums = (ids >= 0) & (ids < rows), np.zeros((rows, 3))
    np.add.at(sums, ids[kept], -x[kept, :3])
    np.testing.assert_allclose(expected[0], sums, atol=1e-3)


@pytest.mark.parametrize(("groups", "parts"), [(3, 1), (3, 4), (34, 2), (40, 2)])
def test_groups_of_edges_sum_into_their_own_rows(groups, parts, monkeypatch):
    """A group ends inside a block, whose other lanes must not be stored over the next group's."""
    each, rows = 1100, 8000
    count = groups * each
    ids, x = wild_ids(count, rows), normal(count, 8)
    group, kept = np.arange(count) // each, (ids >= 0) & (ids < rows)
    ids, wide_ids = np.where(kept, ids + group * rows, -1), np.where(kept, ids % 60 + group * 60, -1)
    sinks = [Scatter(groups * rows, groups=groups), Scatter(groups * rows, "max", groups=groups), Store()]
    sinks += [Total(), Total("max"), Contraction(), Scatter(5), Scatter(groups * 60, groups=groups)]

    def body(edge, i, j, x, row):
        return i, x, i, x[:1], x[:4], x, x[:2], x[None, :2], x[None], edge % 5, x[:1], j, row * x[0]

    inputs = np.int32(ids), np.int32(wide_ids), x, normal(WIDE)
    program = compiled(body, inputs[:3], inputs[3:], sinks)
    assert program.groups == {3: 3, 34: 2, 40: 10}[groups]
    monkeypatch.setattr(costs, "parts", lambda *_: parts)
    monkeypatch.setattr(costs, "threads", lambda *_: 64)
    monkeypatch.setattr(calling, "usable_cores", lambda: 64)
    run = jax.jit(lambda *xs: programs.run(program, xs))
    got, *others = (on_imagined_threads(threads, lambda: run(*inputs)) for threads in (1, 0, 64))
    for other in others:
        chex.assert_trees_all_equal(other, got)
    x = np.float64(x)
    sums, peaks = np.zeros((groups * rows, 8)), np.full((groups * rows, 1), -np.inf)
    np.add.at(sums, ids[kept], x[kept])
    np.maximum.at(peaks, ids[kept], x[kept, :1])
    fifths = np.bincount(np.arange(count) % 5, x[:, 0])[:, None]
    wide = np.outer(np.bincount(wide_ids[kept], x[kept, 0], groups * 60), inputs[3])
    expected = [sums, peaks, x[:, :4], x.sum(0), x[:, :2].max(0), x[:, :2].T @ x, fifths, wide]
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-3)


@pytest.mark.parametrize("width", [4, 11, 21])
@pytest.mark.parametrize("order", ["wild", "runs"])
def test_corners_share_the_numbers_that_they_scale(width, order, monkeypatch):
    count, rows = 40_001, 300
    ids = wild_ids(3 * count, rows).reshape(count, 3)
    ids = np.sort(ids, 0) if order == "runs" else ids
    weights, x = normal(count, 3), normal(count, width)

    def body(_, ids, weights, x):
        terms = weights[:, None] * x
        # The third corner adds other numbers, and a maximum has no such instruction.
        return ids, jnp.concatenate([terms[:2], terms[2:] + 1]), ids, terms

    program = compiled(body, [ids, weights, x], sinks=[Scatter(rows), Scatter(rows, "max")])
    scaled = [x for x in program.code if x.name == "scatter_scaled"]
    assert [(x.id_count, x.column_count) for x in scaled] == {
        4: [(2, 4)],
        11: [(2, 8)],
        21: [(2, 16), (2, 4)],
    }[width]
    monkeypatch.setattr(costs, "parts", lambda *_: 2)
    monkeypatch.setattr(costs, "threads", lambda *_: 16)
    monkeypatch.setattr(calling, "usable_cores", lambda: 16)
    run = jax.jit(lambda *xs: programs.run(program, xs))
    got, other = (on_imagined_threads(threads, lambda: run(ids, weights, x)) for threads in (1, 16))
    chex.assert_trees_all_equal(got, other)
    terms, kept = weights[..., None] * x[:, None], (ids >= 0) & (ids < rows)
    sums, peaks = np.zeros((rows, width)), np.full((rows, width), -np.inf)
    np.add.at(sums, ids[kept], (terms + np.array([0.0, 0, 1])[:, None])[kept])
    np.maximum.at(peaks, ids[kept], terms[kept])
    np.testing.assert_allclose(got[0], sums, 1e-5, 1e-3)
    np.testing.assert_array_equal(got[1], peaks)


@pytest.mark.parametrize("period", [1, 2])
def test_scaled_terms_do_not_drift(period):
    def body(edge, weights, x):
        return jnp.stack([edge % period, edge % period + 2]), (weights + (edge < 0))[:, None] * x

    arguments = body, [], [np.float32([0.1, 0.3]), np.ones(4, np.float32)], [Scatter(4)], 1_000_000
    assert "scatter_scaled" in {x.name for x in compiled(*arguments).code}
    (sums,) = results(*arguments)
    np.testing.assert_allclose(sums[::2], np.outer([100_000, 300_000], np.ones(4)) / period, 1e-5)


def on_imagined_threads(threads, run):
    """0 stands for the machine's own."""
    results = []
    calls = recording.record(lambda: results.extend(map(np.asarray, run())), threads)
    assert max((phase.threads for call in calls for phase in call), default=0) == threads
    assert all(len(phase.seconds) for call in calls for phase in call)
    return results


ALONG_ROWS = {
    "element-wise": lambda xp, a, b, s, w: xp.where(a > b, a * s[0] + w, xp.abs(b) / 2),
    "numbers and rows": lambda xp, a, b, s, w: xp.where(s[0] > 0, s[1] * w, xp.maximum(a, s[2])),
    "a sum and after it": lambda xp, a, b, s, w: (a - b) * ((a - b) ** 2).sum() * (a + b.max()).min(),
    "halves": lambda xp, a, b, s, w: xp.concatenate([a.reshape(2, -1)[1], b.reshape(2, -1)[0] * s[1]]),
    "heads": lambda xp, a, b, s, w: (a * w).reshape(2, -1).sum(1) * s[:2],
    "across rows": lambda xp, a, b, s, w: xp.stack([a, b, w]).max(0) + xp.stack([a, b]).T.sum(1),
    "products": lambda xp, a, b, s, w: xp.stack([a @ b, w @ a]) @ xp.stack([a, b]),
    "tests": lambda xp, a, b, s, w: xp.stack([(a > b + 7).any(), (a < b + 8).all()]),
    "a count": lambda xp, a, b, s, w: (a > b).astype(np.int8).sum(dtype=np.int8),
    "a repeated number": lambda xp, a, b, s, w: xp.broadcast_to(s[0], a.shape),
    "nothing left": lambda xp, a, b, s, w: (a.astype(np.int32) * 0 + 2).sum(dtype=np.int32),
}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("dtype", "length"), [(np.float32, WIDE), (np.float32, WIDE + 11), (np.float64, WIDE + 64)]
)
def test_formulas_along_wide_rows(dtype, length):
    """The numbers are small integers, so that every sum is exact."""
    count, whole = 131, lambda *shape: rng.integers(-4, 5, shape).astype(dtype)
    i, b, s, table, w = (
        wild_ids(count, 9),
        whole(count, 2 * length),
        whole(count, 3),
        whole(9, 2 * length),
        whole(2 * length),
    )
    body = lambda _, i, b, s, table, w: [f(jnp, take_rows(table, i), b, s, w) for f in ALONG_ROWS.values()]
    assert f"along rows of {length}:" in compiled(body, [i, b, s], [table, w]).listing()
    edges = list(zip(table[np.clip(i, 0, 8)].astype(np.float64), b, s, strict=True))
    for (name, f), got in zip(ALONG_ROWS.items(), results(body, [i, b, s], [table, w]), strict=True):
        np.testing.assert_allclose(got, np.array([f(np, *edge, w) for edge in edges]), 1e-6, err_msg=name)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8])
def test_wide_rows_are_reduced(dtype):
    count, rows, reducers = 2001, 30, {"sum": np.add, "max": np.maximum, "min": np.minimum}
    ends, x = (
        np.stack([wild_ids(count, rows) for _ in "ab"], 1),
        rng.integers(-9, 9, (count, 2, WIDE + 3)).astype(dtype),
    )
    sinks = [*(Scatter(rows, name) for name in reducers), Total(), Contraction(), Store()]
    body = lambda _, ends, x: [*(ends, x) * 3, x, (ends[:, None] & 1).astype(dtype), x, x]
    arguments = body, [ends, x], [], sinks
    assert "scatter_row_max" in compiled(*arguments).listing()
    *scattered, total, product, stored = results(*arguments)
    kept, wide = (ends >= 0) & (ends < rows), x.astype(np.float64)
    for got, reducer, start in zip(scattered, reducers.values(), (0, -99, 99), strict=True):
        reducer.at(expected := np.full(got.shape, start, np.float64), ends[kept], wide[kept])
        np.testing.assert_array_equal(got, expected.astype(np.int64).astype(got.dtype))
    for got, expected in (
        (total, wide.sum(0)),
        (product[0], np.einsum("ek,ekn->n", ends & 1, wide)),
        (stored, wide),
    ):
        np.testing.assert_array_equal(got, expected.astype(np.int64).astype(got.dtype))


def test_a_program_along_rows_does_not_grow_with_them():
    body = lambda _, a, b: [jnp.tanh(a) * jnp.sqrt(((a - b) ** 2).sum())]
    short, long = (compiled(body, [normal(2, length)] * 2) for length in (WIDE, 100_000))
    assert len(short.code) == len(long.code) < 16
    assert long.nanoseconds_per_edge > 100 * short.nanoseconds_per_edge


def test_rows_that_are_taken_apart_are_unrolled():
    x, uneven = normal(5, WIDE), [lambda x: x * x[3], lambda x: x + x[::-1], lambda x: x * jnp.cumsum(x > 0)]
    for f in uneven:
        body = lambda _, x, f=f: [f(x)]
        assert "along rows" not in compiled(body, [x]).listing()
        np.testing.assert_allclose(results(body, [x])[0], [f(row) for row in x], 1e-6)


def test_work_is_shared_and_registers_are_reused():
    def body(_, x):
        jnp.exp(x)
        return jnp.sin(x) * jnp.sin(x), jnp.cos(x)[3]

    program = compiled(body, [normal(5, 256)])
    names = [x.name for x in program.code]
    assert [names.count(name) for name in ("exp", "sin", "cos")] == [0, 256, 1]
    assert program.registers < 20
    assert program.nanoseconds_per_edge > compiled(lambda _, x: x, [normal(5, 256)]).nanoseconds_per_edge


def test_the_listing():
    body = lambda _, i, table, scale: (i, take_rows(table, i) * scale + 2)
    program = compiled(body, [np.zeros(9, np.int32)], [normal(4, 1), np.float32(3)], [Scatter(4, "max")])
    assert program.listing().splitlines() == [
        "9 edges, 4 instructions, 2 registers",
        "r0 = read.int32 in0[edge, 0:1]",
        "r1 = gather.float32 in1[r0, 0:1]",
        "r1 = mul_add.float32 r1 in2[0] 2.0",
        "scatter_max.float32 out0[r0, 0:1] r1",
    ]
    body = lambda _, x, n: (
        jnp.where(x[0] > 0, 0.5, 0) * (x[0] > 0),
        jnp.abs(x[1]),
        jnp.float32(2.5),
        n & 255,
    )
    words = compiled(body, [normal(9, 2), np.zeros(9, np.uint32)]).listing().split()
    assert {"0.5", "0x7fffffff", "2.5", "255"} <= set(words)
    body = lambda _, i, table: [take_rows(table, i).sum()]
    assert compiled(body, [np.zeros(9, np.int32)], [normal(4, 400)], [Total()]).listing().splitlines()[
        2:
    ] == [
        "along rows of 400:",
        "  r2 = gather_row.float32 in1[r0, 0:400]",
        "  r1 = sum_row.float32 r2",
        "scatter_sum.float32 out0[0, 0:1] r1",
    ]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lax.sort, "no instruction for sort"),
        (lambda x: x.astype(np.complex64), "convert_element_type on complex64"),
        (lambda x: lax.bitcast_convert_type(x, np.uint8), "between widths"),
        (lambda x: x[:, None] * x, "more than 50,000 numbers"),
    ],
)
def test_a_refusal_names_its_cause(function, reason):
    assert reason in programs.compile_loop(loop_of(lambda _, x: function(x), [normal(2, 300)]))


def test_a_malformed_program_gets_a_clear_error(monkeypatch):
    monkeypatch.setattr(costs, "nanoseconds_per_edge", lambda _: 1)  # It too would refuse them.
    x = normal(9, 2)
    program = compiled(lambda _, x: x + 1, [x])
    read, add, *rest = program.code
    loop = read._replace(name="along_rows", type="int32", results=(), columns=RowLoop(3, 8, 1))
    flawed = {
        "instruction 1: there is no such register": [read, add._replace(results=(99,)), *rest],
        "instruction 1: it has the wrong number of operands": [read, add._replace(operands=(0,)), *rest],
        "instruction 0: its input has too few rows": [read._replace(columns=read.columns._replace(width=3))],
        "instruction 0: there is no such array": [read._replace(columns=read.columns._replace(array=1))],
        "instruction 0: it must be in a loop along the rows": [read._replace(name="read_row")],
        "instruction 1: it cannot be in a loop along the rows": [loop, read],
        "instruction 0: it ends inside a loop": [loop],
        "instruction 1: its input has too few rows": [loop, read._replace(name="read_row", results=(0,))],
    }
    for message, code in flawed.items():
        with pytest.raises(jax.errors.JaxRuntimeError, match=f"malformed edge program at {message}"):
            jax.block_until_ready(programs.run(dataclasses.replace(program, code=code), [x]))
    with pytest.raises(jax.errors.JaxRuntimeError, match="do not have the sizes that it names"):
        jax.block_until_ready(calling.call_program(encoding.words(program, [x.nbytes]), [x[1:]], [x]))


def test_serving_keeps_the_kernel():
    x = normal(300, 2)
    program = compiled(lambda _, x: x * x, [x], sinks=[Total()])

    def function(x):
        is_portable = jgather._backends.exporting.part.value == "portable"
        return (x * x).sum(0) if is_portable else programs.run(program, [x])[0]

    loaded = jgather.serving.load(jgather.serving.export(jax.jit(function))(x), backend="native")
    assert calling.PROGRAMS in loaded.mlir_module()
    np.testing.assert_allclose(loaded.call(x), (x.astype(np.float64) ** 2).sum(0), 1e-6)
