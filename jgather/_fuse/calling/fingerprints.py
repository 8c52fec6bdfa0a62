"""A hashable description of a jaxpr, equal for two traces that compute the same from their inputs."""

import dataclasses
import functools
import hashlib
import inspect
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.extend.linear_util import WrappedFun

from jgather._fuse.calling.snapshots import is_a_value, read_cell
from jgather._jaxpr.walking import opened

_RULES = ("custom_jvp_call", "custom_vjp_call")
_DEEPEST_WRAPPER = 6
_TRACING_BOOKS = ("Store", "DynamicJaxprTrace", "object")  # What JAX puts in a rule while it traces a call.


class Same:
    """Wraps an object so that it equals only itself."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


def key_of(value: Any) -> Any:
    """Equal for two static values only if one can stand for the other. 1 and 1.0 cannot, nor 0.0 and -0.0."""
    if isinstance(value, (float, complex, np.inexact)):
        return type(value), repr(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return _contents(value)
    if isinstance(value, frozenset):
        return type(value), frozenset(map(key_of, value))
    try:
        hash(value)
    except TypeError:
        return Same(value)
    # Its own equality may skip a field, and takes 1 for 1.0.
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(type(value)) else ()
    parts = value if isinstance(value, tuple) else [getattr(value, field.name, None) for field in fields]
    return type(value), value, *map(key_of, parts)


class Fingerprint(NamedTuple):
    structure: tuple[Any, ...]
    literals: tuple[Any, ...]  # The values of the outermost equations' literals, which `structure` omits.
    functions: tuple[Any, ...]  # Derivative rules and callbacks, most of which each trace makes anew.


def fingerprint(jaxpr: Jaxpr, *, with_rules: bool) -> Fingerprint:
    reader = _Reader(with_rules)
    outermost = reader.jaxpr(jaxpr, is_outermost=True)
    literals = tuple(_contents(literal.val) for literal in literals_of(jaxpr))
    return Fingerprint((outermost, *reader.bodies), literals, tuple(reader.functions))


def literals_of(jaxpr: Jaxpr) -> list[Literal]:
    return [atom for eqn in jaxpr.eqns for atom in eqn.invars if isinstance(atom, Literal)]


class _Reader:
    def __init__(self, with_rules: bool) -> None:
        self._with_rules = with_rules
        self._numbers: dict[Jaxpr, int] = {}
        self.bodies: dict[Any, int] = {}  # Each distinct inner jaxpr, once.
        self.functions: list[Any] = []

    def jaxpr(self, jaxpr: Jaxpr, *, is_outermost: bool = False) -> tuple[Any, ...]:
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        names = {
            var: n for n, var in enumerate([*inputs, *(var for eqn in jaxpr.eqns for var in eqn.outvars)])
        }

        def atom(x: Any, with_value: bool = True) -> Any:
            return names[x] if isinstance(x, Var) else (x.aval, _contents(x.val) if with_value else None)

        eqns = tuple(
            (eqn.primitive, eqn.ctx, self._parameters(eqn), *(atom(x, not is_outermost) for x in eqn.invars))
            for eqn in jaxpr.eqns
        )
        return tuple(var.aval for var in inputs), eqns, tuple(map(atom, jaxpr.outvars))

    def _parameters(self, eqn: JaxprEqn) -> Any:
        if eqn.primitive.name in _RULES and not self._with_rules:
            return self._value(eqn.params["call_jaxpr"])
        if "callback" in eqn.params:
            self.functions.append(_key_of_callback(eqn.params["callback"], _DEEPEST_WRAPPER))
        return tuple((name, self._value(value)) for name, value in eqn.params.items() if name != "callback")

    def _value(self, value: Any) -> Any:
        if isinstance(value, (Jaxpr, ClosedJaxpr)):
            jaxpr, consts = opened(value)
            if jaxpr not in self._numbers:
                self._numbers[jaxpr] = self.bodies.setdefault(self.jaxpr(jaxpr), len(self.bodies))
            return self._numbers[jaxpr], *map(_contents, consts)
        if isinstance(value, (tuple, list)):
            return type(value), *map(self._value, value)
        if isinstance(value, WrappedFun) or (callable(value) and not isinstance(value, type)):
            self.functions.append(key := _key_of_rule(value))
            return _settings_of_rule(value) if isinstance(key, Same) else None
        return key_of(value)


def _key_of_rule(rule: Any) -> Any:
    """JAX's own, such as the derivative of `relu`, count by their contents. Others may read any state."""
    parts: list[Any] = []
    waiting, seen = [rule], {}
    while waiting:
        x = waiting.pop()
        if is_a_value(x) or isinstance(x, (jax.core.ShapedArray, jax.tree_util.PyTreeDef)):
            parts.append(key_of(x))
        elif isinstance(x, (jax.custom_jvp, jax.custom_vjp)) and _is_of_jax(inspect.unwrap(x)):
            parts.append(x)
        elif id(x) not in seen and type(x).__name__ not in _TRACING_BOOKS:
            seen[id(x)] = x
            if (inner := _inside_of_rule(x)) is None:
                return Same(rule) if isinstance(rule, WrappedFun) else key_of(rule)
            parts.append((type(x), len(inner)))
            waiting += inner
    return tuple(parts)


def _settings_of_rule(rule: Any) -> tuple[Any, ...]:
    """The numbers and strings that the user's functions in it close over, wherever those came from."""
    found, waiting, seen = [], [rule], {}
    while waiting:
        if id(x := waiting.pop()) in seen:
            continue
        seen[id(x)] = x
        if isinstance(x, types.FunctionType) and not _is_of_jax(x):
            cells = list(map(read_cell, x.__closure__ or ()))
            found += [key_of(cell) for cell in cells if is_a_value(cell)]
            waiting += [cell for cell in cells if isinstance(cell, types.FunctionType)]
        else:
            waiting += _inside_of_rule(x) or ()
    return tuple(found)


def _inside_of_rule(x: Any) -> Sequence[Any] | None:
    if isinstance(x, WrappedFun):
        return x.f, x.transforms, x.params
    if isinstance(x, types.FunctionType) and _is_of_jax(x):
        is_memo = x.__name__ == "memoized"  # Its dictionary fills when the rule is first used.
        return [part for part in _inside_of_function(x) if not (is_memo and isinstance(part, dict))]
    if isinstance(x, functools.partial):
        return x.func, x.args, x.keywords
    if type(x) in (tuple, list, set, frozenset, dict):
        return list(x.items() if isinstance(x, dict) else x)
    return None


def _inside_of_function(f: types.FunctionType) -> Sequence[Any]:
    return f.__code__, f.__defaults__, f.__kwdefaults__, *map(read_cell, f.__closure__ or ())


def _is_of_jax(f: Any) -> bool:
    return getattr(f, "__globals__", {}).get("__name__", "").startswith("jax.")


def _key_of_callback(value: Any, depth: int, is_in_wrapper: bool = False) -> Any:
    """Equal for closures of the same code over the same objects, which a callback reads only when it runs.

    JAX wraps the user's function in new closures and containers at each trace, so those count by their
    contents.
    """
    parts: Any = None
    if isinstance(value, types.FunctionType):
        is_in_wrapper, parts = _is_of_jax(value), _inside_of_function(value)
    elif isinstance(value, functools.partial):
        is_in_wrapper, parts = False, (value.func, value.args, *value.keywords.items())
    elif type(value) is tuple or (type(value) in (list, dict) and is_in_wrapper):
        parts = value.items() if isinstance(value, dict) else value
    elif dataclasses.is_dataclass(value) and type(value).__module__.startswith("jax."):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if parts is None or not depth:
        return Same(value) if isinstance(value, np.ndarray) else key_of(value)  # It may be written to.
    return type(value), *(_key_of_callback(part, depth - 1, is_in_wrapper) for part in parts)


def _contents(array: Any) -> Any:
    if isinstance(array, (jax.Array, jax.Ref)):
        return Same(array)
    array = np.asarray(array)
    return array.dtype, array.shape, hashlib.sha1(array.tobytes()).digest() if array.ndim else array.tobytes()
