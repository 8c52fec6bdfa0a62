"""A call's arguments as leaves, and which of them are traced."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jgather._fuse.calling import nnx_objects

ARRAYS = (jax.Array, jax.core.Tracer, jax.Ref, jax.ShapeDtypeStruct, np.ndarray)
_MAY_NOT_FIT = frozenset({np.ndarray, np.matrix, np.int64, np.uint64})
_KIND_OF_KEYS = operator.attrgetter("jax_default_prng_impl")  # An option that `jit` overlooks.

with jax.core.eval_context():
    _TOP_LEVEL = get_opaque_trace_state()


@jax.tree_util.register_static
class _Settings:
    """Stands for one state of JAX's options, such as `enable_x64`, since `jit` traces once for each."""


_current_settings = jax.jit(lambda: _Settings()).eval_shape


class _Object:
    """Stands for an nnx object in a tree. Every such leaf is this class itself."""


class Outline(NamedTuple):
    """A tree without its leaves. JAX sorts a dictionary's keys, but a function may iterate over them."""

    structure: Any
    key_orders: tuple[tuple[Any, ...], ...]

    def fill(self, leaves: list[Any], objects: Sequence[Any] = ()) -> Any:
        if objects:
            remaining = iter(objects)
            leaves = [next(remaining) if x is _Object else x for x in leaves]
        tree = self.structure.unflatten(leaves)
        if self.key_orders:
            for dictionary, keys in zip(_flatten(tree)[2], self.key_orders, strict=False):
                for key in keys:
                    dictionary[key] = dictionary.pop(key)
        return tree

    def simplified(self) -> "Outline":
        """The same outline, quicker to fill if JAX's order is the right one."""
        is_sorted = all(list(keys) == sorted(keys) for keys in self.key_orders)
        return Outline(self.structure, ()) if is_sorted else self


def take_apart(tree: Any) -> tuple[list[Any], Outline, list[Any]]:
    """A tree's leaves and outline, and the nnx objects that were among the leaves."""
    leaves, structure, dictionaries, objects = _flatten(tree)
    if objects:
        kinds = set(map(type, objects))
        leaves = [_Object if type(x) in kinds else x for x in leaves]
    return leaves, Outline(structure, tuple(map(tuple, dictionaries))), objects


def _flatten(tree: Any) -> tuple[list[Any], Any, list[dict[Any, Any]], list[Any]]:
    dictionaries, objects = [], []

    def is_object(x: Any) -> bool:
        kind: Any = type(x)
        if kind is dict or kind is defaultdict:
            dictionaries.append(x)
        elif nnx_objects.is_object_type(kind):
            objects.append(x)
            return True
        return False

    try:
        return *jax.tree_util.tree_flatten(tree, is_object), dictionaries, objects
    except ValueError as error:
        if "sorting" not in str(error):
            raise
        raise TypeError(
            "fuse: JAX cannot sort the keys of a dictionary. Use an `OrderedDict`, or keys of one plain type."
        ) from error


def _is_unfit(x: Any) -> bool:
    """Whether JAX would refuse this NumPy value, or cut its integers short, as it would ids of 64 bits."""
    if type(x) not in _MAY_NOT_FIT:
        return False
    if x.dtype.kind in "iu" and x.size and (held := jax.dtypes.canonicalize_dtype(x.dtype)) != x.dtype:
        return bool(x.min() < np.iinfo(held).min or x.max() > np.iinfo(held).max)
    return x.dtype.kind in "OSTUMm" or type(x) is np.matrix  # Its `*` is another product.


class Call:
    """The leaves of the arguments, followed by those of the values of the nnx objects among them."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.leaves, self.outline, objects = take_apart((args, kwargs))
        self.plain_count = len(self.leaves)
        self.originals = nnx_objects.Originals(objects) if objects else None
        self.object_structure = None
        if self.originals:
            values, self.object_structure = jax.tree.flatten((self.originals.graph, self.originals.values))
            self.leaves += values
        self.is_top_level = get_opaque_trace_state() == _TOP_LEVEL
        self._types = tuple(map(type, self.leaves))
        has_numpy = not _MAY_NOT_FIT.isdisjoint(self._types)
        self._unfit = frozenset(n for n, x in enumerate(self.leaves if has_numpy else ()) if _is_unfit(x))

    def kind(self) -> Any:
        """All that decides which leaves are traced, and JAX's options."""
        settings = (_current_settings(), _KIND_OF_KEYS(jax.config)) if self.is_top_level else None
        return settings, self.outline, self.object_structure, self._types, self._unfit

    def arrays(self) -> list[int]:
        return [n for n, x in enumerate(self.leaves) if isinstance(x, ARRAYS) and n not in self._unfit]

    def usual_numbers(self) -> list[int]:
        """The numbers that are traced unless the function needs their values."""
        kinds = (float, np.number, np.bool_) if self.is_top_level else ()
        return [
            n
            for n, x in enumerate(self.leaves)
            if (isinstance(x, kinds) and n not in self._unfit)
            or (n >= self.plain_count and type(x) in (int, float))
        ]

    def each_argument(self) -> Iterator[tuple[str, Any, range]]:
        """Each argument's name and structure, and the numbers of its leaves."""
        positional, keywords = self.outline.structure.children()
        names = [f"argument {n}" for n in range(len(self.args))]
        names += [f"argument `{name}`" for name in sorted(self.kwargs)]
        start = 0
        for name, structure in zip(names, positional.children() + keywords.children(), strict=True):
            yield name, structure, range(start, start := start + structure.num_leaves)

    @functools.cached_property
    def static_fields(self) -> list[Any]:
        """The classes of the trees' nodes, and what the nodes hold beside their children."""
        fields: list[Any] = []
        waiting = [self.outline.structure, *filter(None, [self.object_structure])]
        while waiting:
            node = waiting.pop()
            waiting += node.children()
            fields += node.node_data() or ()
        return fields
