"""JAX's element-wise primitives, written in the kernel's instructions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jgather._backends.cpu.programs.graph import aval_of, bits, is_float, lane_type, unsigned
from jgather._backends.cpu.programs.simplifying import SimplifyingGraph
from jgather._base.dtypes import is_half


class Numbers:
    """Operations on single numbers of one dtype. Call it with an instruction's name and its operands."""

    def __init__(self, graph: SimplifyingGraph, dtype: Any) -> None:
        self.graph, self.dtype = graph, np.dtype(dtype)
        self.type = lane_type(self.dtype) or ""
        self.is_float = is_float(self.type)
        self.is_bool = self.dtype == np.bool_
        self.is_short_integer = self.dtype.kind in "iu" and self.dtype.itemsize < 4

    def __call__(self, name: str, *operands: int) -> int:
        return self.graph.apply(name, self.type, *operands)

    def constant(self, value: Any) -> int:
        return self.graph.constant(-int(value) if self.is_bool else value, self.type)

    def on_bits(self, name: str, a: int, pattern: int) -> int:
        type = unsigned(self.type)
        return self.graph.apply(name, type, a, self.graph.constant(pattern, type))

    def wrapped(self, a: int) -> int:
        """An 8- or 16-bit integer, cut down to its own bits after arithmetic in 32."""
        if not self.is_short_integer:
            return a
        if self.dtype.kind == "u":
            return self.low_bits(a)
        spare = self.constant(32 - 8 * self.dtype.itemsize)
        return self("shift_right", self("shift_left", a, spare), spare)

    def low_bits(self, a: int) -> int:
        return self.on_bits("bit_and", a, 2 ** (8 * self.dtype.itemsize) - 1)

    def from_memory(self, a: int) -> int:
        """A number from its bits in an array, which have zeros above them."""
        if self.is_bool:
            return self("ne", a, self.graph.false)
        if self.dtype == np.float16:
            return self("from_float16", a)
        return self.on_bits("shift_left", a, 16) if is_half(self.dtype) else self.wrapped(a)

    def to_memory(self, a: int) -> int:
        if self.is_bool:
            return self.on_bits("bit_and", a, 1)
        if self.dtype == np.float16:
            return self("to_float16", a)
        if is_half(self.dtype):
            return self.on_bits("shift_right", _reduce_precision(self, a, 8, 7), 16)
        return self.low_bits(a)

    def cast(self, a: int, target: "Numbers") -> int:
        if target.dtype == self.dtype:
            return a
        if target.is_bool:
            return self("ne", a, self.constant(0))
        if self.is_bool:
            return target("select", a, target.constant(1), target.constant(0))
        if self.type != target.type and (
            self.is_float or target.is_float or bits(self.type) != bits(target.type)
        ):
            a = self(f"to_{target.type}", a)
        if is_half(target.dtype):
            return target.from_memory(target.to_memory(a))
        if self.is_float and target.is_short_integer:
            limits = np.iinfo(target.dtype)
            return _clamp(target, target.constant(limits.min), a, target.constant(limits.max))
        return target.wrapped(a)


Formula = Callable[..., int]  # Takes `Numbers` of the operands' dtype, and then the operands.


def _instruction(name: str) -> Formula:
    return lambda on, *operands: on(name, *operands)


def _wrapping(name: str) -> Formula:
    return lambda on, *operands: on.wrapped(on(name, *operands))


_add, _sub, _mul = _wrapping("add"), _wrapping("sub"), _wrapping("mul")


def _neg(on: Numbers, a: int) -> int:
    return on("mul", a, on.constant(-1)) if on.is_float else _sub(on, on.constant(0), a)


def _abs(on: Numbers, a: int) -> int:
    return (
        on.on_bits("bit_and", a, 2 ** (bits(on.type) - 1) - 1) if on.is_float else on("max", a, _neg(on, a))
    )


def _sign(on: Numbers, a: int) -> int:
    if on.is_float:
        return on("sign", a)
    return _clamp(on, on.constant(0 if on.dtype.kind == "u" else -1), a, on.constant(1))


def _clamp(on: Numbers, least: int, a: int, greatest: int) -> int:
    return on("min", on("max", a, least), greatest)


def _reciprocal(on: Numbers, a: int) -> int:
    return on("div", on.constant(1), a)


def _round(on: Numbers, a: int, rounding_method: Any) -> int:
    if rounding_method.name == "TO_NEAREST_EVEN":
        return on("round", a)
    below_half = on.constant(np.nextafter(np.array(0.5, on.type), np.array(0, on.type)))
    size = on("floor", on("add", _abs(on, a), below_half))
    return on.graph.apply(
        "bit_or", unsigned(on.type), size, on.on_bits("bit_and", a, 2 ** (bits(on.type) - 1))
    )


def _integer_pow(on: Numbers, a: int, y: int) -> int:
    if y < 0:
        return _reciprocal(on, _integer_pow(on, a, -y))
    if y < 2:
        return a if y else on.constant(1)
    even = _integer_pow(on, _mul(on, a, a), y // 2)
    return _mul(on, a, even) if y % 2 else even


def _pow(on: Numbers, a: int, b: int) -> int:
    exponent = on.graph.value(b, on.type)
    if exponent is not None and exponent in (-1, 0, 1, 2, 3):
        return _integer_pow(on, a, int(exponent))
    return on("pow", a, b)


def _polynomial(on: Numbers, x: int, *coefficients: int) -> int:
    return functools.reduce(lambda rest, c: _add(on, _mul(on, rest, x), c), reversed(coefficients))


def _shift_right(on: Numbers, a: int, b: int, kind: str) -> int:
    shifting = Numbers(on.graph, f"{kind}{on.dtype.itemsize}")
    return on.wrapped(shifting("shift_right", shifting.wrapped(a), b))


def _reduce_precision(on: Numbers, a: int, exponent_bits: int, mantissa_bits: int) -> int:
    own, integers, result = np.finfo(on.type), Numbers(on.graph, unsigned(on.type)), a
    if (dropped := own.nmant - mantissa_bits) > 0:
        is_odd = on.on_bits("bit_and", on.on_bits("shift_right", a, dropped), 1)
        result = integers("add", on.on_bits("add", a, 2 ** (dropped - 1) - 1), is_odd)
        result = on.on_bits("bit_and", result, -(2**dropped))
    if exponent_bits < own.nexp:
        size, bias = _abs(on, result), 2 ** (exponent_bits - 1) - 1
        sign = on.on_bits("bit_and", a, 2 ** (own.bits - 1))
        infinite = integers("bit_or", sign, on.constant(math.inf))
        result = on("select", on("lt", size, on.constant(2.0 ** (bias + 1))), result, infinite)
        result = on("select", on("lt", size, on.constant(2.0 ** (1 - bias))), sign, result)
    return on("select", on("eq", a, a), result, on.constant(math.nan))


_SAME_NAMES = (
    "max min rem eq ne lt le floor ceil sqrt cbrt exp expm1 log log1p sin cos tan asin acos atan atan2 "
    "sinh cosh tanh asinh acosh atanh erf erfc erf_inv nextafter"
)
_FORMULAS: dict[str, Formula] = {
    **{name: _instruction(name) for name in _SAME_NAMES.split()},
    **{name: _wrapping(name) for name in ("add", "sub", "mul", "div", "shift_left")},
    **{name: _instruction(f"bit_{name}") for name in ("and", "or", "xor")},
    "add_any": _add,
    "neg": _neg,
    "abs": _abs,
    "sign": _sign,
    "clamp": _clamp,
    "round": _round,
    "pow": _pow,
    "integer_pow": _integer_pow,
    "polynomial": _polynomial,
    "reduce_precision": _reduce_precision,
    "gt": lambda on, a, b: on("lt", b, a),
    "ge": lambda on, a, b: on("le", b, a),
    "not": lambda on, a: on.wrapped(on.on_bits("bit_xor", a, -1)),
    "square": lambda on, a: _mul(on, a, a),
    "one_minus_square": lambda on, a: _mul(on, _add(on, on.constant(1), a), _sub(on, on.constant(1), a)),
    "fmuladd": lambda on, a, b, c: on("add", on("mul", a, b), c),
    "rsqrt": lambda on, a: _reciprocal(on, on("sqrt", a)),
    "exp2": lambda on, a: on("exp", on("mul", a, on.constant(math.log(2)))),
    "log2": lambda on, a: on("mul", on("log", a), on.constant(1 / math.log(2))),
    "logistic": lambda on, a: _reciprocal(on, on("add", on("exp", _neg(on, a)), on.constant(1))),
    "is_finite": lambda on, a: on("lt", _abs(on, a), on.constant(math.inf)),
    "shift_right_logical": functools.partial(_shift_right, kind="u"),
    "shift_right_arithmetic": functools.partial(_shift_right, kind="i"),
    "population_count": lambda on, a: on("population_count", on.low_bits(a)),
    "clz": lambda on, a: on(
        "sub", on("clz", on.low_bits(a)), on.constant(bits(on.type) - 8 * on.dtype.itemsize)
    ),
}
_PARAMETERS = ("y", "rounding_method", "exponent_bits", "mantissa_bits")

PRIMITIVES = frozenset((*_FORMULAS, "select_n", "convert_element_type", "bitcast_convert_type"))


def formula(name: str, on: Numbers) -> Callable[..., int]:
    """A primitive without parameters, as a function of nodes."""
    return functools.partial(_FORMULAS[name], on)


def translate(graph: SimplifyingGraph, eqn: JaxprEqn, *operands: np.ndarray) -> np.ndarray:
    name = eqn.primitive.name
    sources = [Numbers(graph, aval_of(x).dtype) for x in eqn.invars]
    target = Numbers(graph, aval_of(eqn.outvars[0]).dtype)
    if name == "convert_element_type":
        return cast(operands[0], sources[0], target)
    if name == "bitcast_convert_type":
        return each(lambda a: target.from_memory(sources[0].to_memory(a)), *operands)
    if name == "select_n":
        return each(functools.partial(_select, sources[0], target), *operands)
    # `pow` takes an integer exponent, and `mul` may be asked for a wider result.
    on = target if name in ("pow", "mul") else sources[0]
    operands = tuple(cast(x, source, on) for x, source in zip(operands, sources, strict=True))
    parameters = {key: eqn.params[key] for key in _PARAMETERS if key in eqn.params}
    return each(functools.partial(_FORMULAS[name], on, **parameters), *operands)


def each(function: Callable[..., int], *operands: np.ndarray) -> np.ndarray:
    """Maps a function of nodes over arrays of them, which are broadcast."""
    arrays = np.broadcast_arrays(*operands)
    results = map(functools.cache(function), *(x.ravel().tolist() for x in arrays))
    return np.fromiter(results, np.int64, arrays[0].size).reshape(arrays[0].shape)


def cast(nodes: np.ndarray, source: Numbers, target: Numbers) -> np.ndarray:
    return nodes if source.dtype == target.dtype else each(lambda a: source.cast(a, target), nodes)


def _select(choosing: Numbers, on: Numbers, which: int, *cases: int) -> int:
    if choosing.is_bool:
        return on("select", which, cases[-1], cases[0])
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = on("select", choosing("le", choosing.constant(number), which), case, result)
    return result
