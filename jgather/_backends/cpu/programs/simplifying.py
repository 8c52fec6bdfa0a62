"""Adds operations to a graph in their cheapest form. No rule changes a NaN or an infinity.

Integers carry bounds, which remove most of the wrapping, clipping and masking that JAX puts around an index.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jgather._backends.cpu.programs.graph import Graph, Node, bits, is_float

Bounds = tuple[int, int]  # The least and the greatest value.

_LIMITS = {
    name: (int(np.iinfo(name).min), int(np.iinfo(name).max))
    for name in ("int32", "uint32", "int64", "uint64")
}
_COMMUTATIVE = frozenset(("add", "mul", "max", "min", "eq", "ne", "bit_and", "bit_or", "bit_xor"))
_PLACES = {"uniform": 1, "constant": 2}  # Among operands that commute, these come last.
_COMPARISONS = {"eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "le": operator.le}
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_FLOAT_FOLDS: dict[str, Callable[..., Any]] = {
    **_ARITHMETIC,
    "div": operator.truediv,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "rem": np.fmod,
    "sign": lambda a: np.sign(a) if a else a,
    "max": lambda a, b: np.maximum(a, b) if a or b else a + b,
    "min": lambda a, b: np.minimum(a, b) if a or b else -(-a - b),
}
_INTEGER_FOLDS: dict[str, Callable[..., Any]] = {
    **_ARITHMETIC,
    "bit_and": operator.and_,
    "bit_or": operator.or_,
    "bit_xor": operator.xor,
    "div": lambda a, b: _truncated(a, b) if b else -1,
    "rem": lambda a, b: a - b * _truncated(a, b) if b else a,
    "shift_left": lambda a, b: a << b if 0 <= b < 64 else 0,
    "shift_right": lambda a, b: a >> (b if 0 <= b < 64 else 64),
}


class SimplifyingGraph(Graph):
    def __init__(self) -> None:
        super().__init__()
        self._bounds: dict[int, Bounds] = {}
        self._remainders: dict[int, tuple[int, int]] = {}  # The dividend's node, and the constant divisor.
        self.false, self.true = self.constant(0, "uint32"), self.constant(-1, "uint32")

    def apply(self, name: str, type: str, *operands: int) -> int:
        """The node for an instruction that works lane by lane."""
        nodes = self.nodes
        if name in _COMMUTATIVE:
            a, b = operands
            if (_PLACES.get(nodes[a].name, 0), a) > (_PLACES.get(nodes[b].name, 0), b):
                operands = b, a
        if name == "select":
            return self._select(type, *operands)
        is_constant = all(nodes[x].name == "constant" for x in operands)
        if is_constant and (folded := self._folded(name, type, operands)) is not None:
            return folded
        if name == "ne" and (mask := self._mask_behind(type, *operands)) is not None:
            return mask
        simplify = self._simpler_float if is_float(type) else self._simpler_integer
        if len(operands) == 2 and (simpler := simplify(name, type, *operands)) is not None:
            return simpler
        result = self.add(Node(name, type, operands))
        if not is_float(type) and (bounds := self._bounds_of(name, type, operands)):
            self.bound(result, name[3:] if name.startswith("to_") else type, *bounds)
        return result

    def bound(self, node: int, type: str, least: int, greatest: int) -> int:
        """Notes what an integer is known to lie within, unless it may have wrapped."""
        lowest, highest = _LIMITS[type]
        if lowest <= least and greatest <= highest:
            known = self.bounds(node, type)
            self._bounds[node] = max(least, known[0]), min(greatest, known[1])
        return node

    def bounds(self, node: int, type: str) -> Bounds:
        if (value := self.value(node, type)) is not None:
            return value, value
        lowest, highest = limits = _LIMITS[type]
        least, greatest = self._bounds.get(node, limits)
        return (least, greatest) if lowest <= least and greatest <= highest else limits

    def _folded(self, name: str, type: str, operands: tuple[int, ...]) -> int | None:
        if name == "scale":
            return None
        values: list[Any] = [self.value(x, type) for x in operands]
        if name in _COMPARISONS:
            return self.true if _COMPARISONS[name](*values) else self.false
        if name.startswith("to_") and name != "to_float16":
            target = name[3:]
            if is_float(type) and not is_float(target):
                lowest, highest = _LIMITS[target]
                return self.constant(min(max(float(np.nan_to_num(values[0])), lowest), highest), target)
            return self.constant(np.array(values[0], type), target)
        if fold := (_FLOAT_FOLDS if is_float(type) else _INTEGER_FOLDS).get(name):
            with np.errstate(all="ignore"):
                return self.constant(fold(*values), type)
        return None

    def _mask_behind(self, type: str, a: int, b: int) -> int | None:
        """Of `a != b`, if `a` is only a bool that was cast."""
        name, _, operands, _ = self.nodes[a]
        is_cast = (
            name == "select" and operands[1:] == (self.constant(1, type), b) and self.value(b, type) == 0
        )
        return operands[0] if is_cast else None

    def _simpler_float(self, name: str, type: str, a: int, b: int) -> int | None:
        value = self.value(b, type)
        if value is None:
            if name in ("add", "sub") and (merged := self._merged_selects(name, type, a, b)) is not None:
                return merged
            if name in ("add", "sub") and (negated := self.negated(b, type)) is not None:
                return self.apply("sub" if name == "add" else "add", type, a, negated)
            if name == "add" and (negated := self.negated(a, type)) is not None:
                return self.apply("sub", type, b, negated)
            return None
        # XLA too drops a zero that is added, and multiplies by a constant's reciprocal.
        if (value == 0 and name in ("add", "sub")) or (value == 1 and name in ("mul", "div")):
            return a
        if name == "div" and 1e-30 < abs(value) < 1e30:
            return self.apply("mul", type, a, self.constant(1 / value, type))
        choice = self.nodes[a]
        if (
            name == "mul"
            and choice.name == "select"
            and all(self.nodes[x].name == "constant" for x in choice.operands[1:])
        ):
            return self._select(
                type, choice.operands[0], *(self.apply(name, type, x, b) for x in choice.operands[1:])
            )
        if name == "mul" and (negated := self.negated(a, type)) is not None:
            return self.apply("mul", type, negated, self.constant(-value, type))
        return None

    def _merged_selects(self, name: str, type: str, a: int, b: int) -> int | None:
        """The gradient of a `where` adds two terms, of which one is always zero."""
        left, right = self._masked(a, type), self._masked(b, type)
        if not (left and right and left[0] == right[0] and left[1] != right[1]):
            return None
        second = right[2] if name == "add" else self.apply("mul", type, right[2], self.constant(-1, type))
        return self._select(type, left[0], *((left[2], second) if left[1] else (second, left[2])))

    def _masked(self, position: int, type: str) -> tuple[int, bool, int] | None:
        """For a node that is zero unless a mask has one value: the mask, that value, and what it then is."""
        name, node_type, operands, _ = self.nodes[position]
        if node_type != type:
            return None
        if name == "select" and any(zeros := [self.value(x, type) == 0 for x in operands[1:]]):
            return operands[0], bool(zeros[1]), operands[1 if zeros[1] else 2]
        factor = self.value(operands[1], type) if name == "mul" else None
        if factor is not None and np.isfinite(factor) and self.nodes[operands[0]].name == "select":
            masked = self._masked(operands[0], type)
            return masked and (*masked[:2], self.apply("mul", type, masked[2], operands[1]))
        return None

    def negated(self, position: int, type: str) -> int | None:
        """The float of which this one is the negative, if it was made so."""
        node = self.nodes[position]
        is_negation = node.name == "mul" and node.type == type and self.value(node.operands[1], type) == -1
        return node.operands[0] if is_negation else None

    def _simpler_integer(self, name: str, type: str, a: int, b: int) -> int | None:
        if name == "scale":
            return None
        (a_least, a_greatest), (b_least, b_greatest) = self.bounds(a, type), self.bounds(b, type)
        if name in ("max", "min") and (a_greatest <= b_least or a == b):
            return b if name == "max" else a
        if name in ("max", "min") and b_greatest <= a_least:
            return a if name == "max" else b
        if name in ("lt", "le"):
            if _COMPARISONS[name](a_greatest, b_least):
                return self.true
            return None if _COMPARISONS[name](a_least, b_greatest) else self.false
        if name in ("eq", "ne") and a == b:
            return self.true if name == "eq" else self.false
        if name in ("eq", "ne") and (a_greatest < b_least or b_greatest < a_least):
            return self.true if name == "ne" else self.false
        if name in ("bit_and", "bit_or") and a == b:
            return a
        left, right = self.nodes[a], self.nodes[b]
        if name == "bit_and" and {left.name, right.name} == {"lt", "ne"} and left[1:] == right[1:]:
            return a if left.name == "lt" else b
        if name == "add" and right[:2] == ("sub", type) and right.operands[1] == a:
            return right.operands[0]  # A number that was split into a quotient and a remainder.
        value = self.value(b, type)
        return None if value is None else self._with_constant(name, type, a, value)

    def _with_constant(self, name: str, type: str, a: int, value: int) -> int | None:
        least, greatest = self.bounds(a, type)
        all_ones = (value + 1) % 2 ** bits(type) == 0
        if value == 0 and name in ("add", "sub", "bit_or", "bit_xor", "shift_left", "shift_right"):
            return a
        if (value == 1 and name in ("mul", "div")) or (all_ones and name == "bit_and"):
            return a
        if (value == 0 and name in ("mul", "bit_and")) or (all_ones and name == "bit_or"):
            return self.constant(value, type)
        if name == "bit_and" and value & (value + 1) == 0 and least >= 0 and greatest <= value:
            return a
        if name == "ne" and value == 0 and self.nodes[a].name in _COMPARISONS:
            return a
        if name == "div" and value > 0:
            return self._quotient(type, a, value)
        if name == "rem" and value > 0:
            return self._remainder(type, a, value)
        return None

    def _quotient(self, type: str, a: int, divisor: int) -> int | None:
        least, greatest = self.bounds(a, type)
        bounds = _truncated(least, divisor), _truncated(greatest, divisor)
        if bounds[0] == bounds[1]:
            return self.constant(bounds[0], type)
        if least >= 0 and divisor.bit_count() == 1:
            return self.apply("shift_right", type, a, self.constant(divisor.bit_length() - 1, type))
        if least < -(2**31) or greatest >= 2**31:
            return None
        if bits(type) == 64:
            narrow = self.apply("to_int32", type, a)
            return self.apply(
                f"to_{type}", "int32", self.apply("div", "int32", narrow, self.constant(divisor, "int32"))
            )
        # The excess lifts an exact multiple over any rounding, and no other dividend as far as the next.
        reciprocal = self.constant((1 + 2**-40) / divisor, "float64")
        return self.bound(self.apply("scale", "int32", a, reciprocal), type, *bounds)

    def _remainder(self, type: str, a: int, divisor: int) -> int:
        least, _ = self.bounds(a, type)
        if least >= 0 and divisor.bit_count() == 1:
            return self.apply("bit_and", type, a, self.constant(divisor - 1, type))
        constant = self.constant(divisor, type)
        rest = self.apply(
            "sub", type, a, self.apply("mul", type, self.apply("div", type, a, constant), constant)
        )
        self._remainders[rest] = a, divisor
        return self.bound(rest, type, 0 if least >= 0 else 1 - divisor, divisor - 1)

    def _select(self, type: str, mask: int, if_true: int, if_false: int) -> int:
        if mask == self.true or if_true == if_false:
            return if_true
        if mask == self.false:
            return if_false
        test = self.nodes[mask]
        if test.name == "bit_xor" and test.operands[1] == self.true:
            return self._select(type, test.operands[0], if_false, if_true)
        inner = self.nodes[if_false]
        if inner[:2] == ("select", type) and inner.operands[0] == mask:
            return self._select(type, mask, if_true, inner.operands[2])
        result = self.add(Node("select", type, (mask, if_true, if_false)))
        if is_float(type):
            return result
        true_bounds, false_bounds = self.bounds(if_true, type), self.bounds(if_false, type)
        # `where(x < 0, x + length, x)` wraps a negative index, and ends Python's `%`.
        wrapped = self.nodes[if_true]
        is_negative = Node("lt", type, (if_false, self.constant(0, type)))
        if (
            test == is_negative
            and wrapped.name == "add"
            and wrapped.type == type
            and wrapped.operands[0] == if_false
        ):
            length = self.value(wrapped.operands[1], type) or 0
            dividend, divisor = self._remainders.get(if_false, (0, 0))
            if length == divisor and length.bit_count() == 1:
                return self.apply("bit_and", type, dividend, self.constant(length - 1, type))
            if length > 0:
                true_bounds, false_bounds = (false_bounds[0] + length, length - 1), (0, false_bounds[1])
        least, greatest = zip(true_bounds, false_bounds, strict=True)
        return self.bound(result, type, min(least), max(greatest))

    def _bounds_of(self, name: str, type: str, operands: tuple[int, ...]) -> Bounds | None:
        a = self.bounds(operands[0], type)
        if name.startswith(("to_int", "to_uint")):
            return a
        if len(operands) != 2 or name == "scale":
            return None
        b = self.bounds(operands[1], type)
        if name == "bit_and":
            masks = [greatest for least, greatest in (a, b) if least >= 0]
            return (0, min(masks)) if masks else None
        if name in ("bit_or", "bit_xor") and min(a[0], b[0]) >= 0:
            return 0, 2 ** max(a[1], b[1]).bit_length() - 1
        if name == "rem" and b[0] > 0:
            return 0 if a[0] >= 0 else 1 - b[1], b[1] - 1
        is_shift = name in ("shift_left", "shift_right") and b[0] >= 0 and b[1] < bits(type)
        if name in _ARITHMETIC or name in ("max", "min") or is_shift or (name == "div" and b[0] > 0):
            function = {"max": max, "min": min}.get(name) or _INTEGER_FOLDS[name]
            corners = [function(x, y) for x in a for y in b]
            return min(corners), max(corners)
        return None


def _truncated(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
