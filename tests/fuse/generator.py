"""Seeded random programs: a lookup, some factors and a reduction, each in one of its many spellings.

Ids are negative and out of range at random, and the data holds NaN and infinities. Every value in between has
the shape `[groups, run, heads, width]`, so that any piece can follow any other.
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

ROWS, GROUPS, RUN, HEADS, WIDTH, SEGMENTS = 9, 4, 3, 2, 8, 5
EDGES, FULL = GROUPS * RUN, (GROUPS, RUN, HEADS, WIDTH)


@dataclass
class Draw:
    """Collects a program's arguments as its pieces ask for them. A piece is a function of those arguments."""

    rng: np.random.Generator
    is_wild: bool
    floats: list = field(default_factory=list)
    others: list = field(default_factory=list)
    words: list = field(default_factory=list)

    @property
    def must_fuse(self):
        """Whether a lookup must end in an edge operation. Two stored factors leave nothing to gain."""
        stored = sum(word in ("lookup", "element") for word in self.words)
        words = set(self.words)
        reads_a_large_table_in_an_update = "descend" in words and words & {"pairs", "along", "stacked"}
        return not (words & {"sin", "reshape across"} or stored > 1 or reads_a_large_table_in_an_update)

    @property
    def is_extreme(self):
        return any("max" in word or "min" in word for word in self.words)

    def pick(self, choices):
        name = list(choices)[self.rng.integers(len(choices))]
        self.words.append(name)
        return choices[name]

    def array(self, *shape, spoil=(np.nan,)):
        x = np.array(self.rng.uniform(0.5, 2, shape) * self.rng.choice([-1, 1], shape), np.float32)
        if self.is_wild and x.size > 8 and self.rng.random() < 0.5:
            x.flat[self.rng.integers(x.size, size=len(spoil))] = spoil
        return self._add(self.floats, 0, x)

    def table(self, *shape):
        return self.array(*shape, spoil=(np.nan, np.inf, -np.inf))

    def ids(self, rows, shape=(GROUPS, RUN)):
        low, high = (-rows - 3, rows + 3) if self.is_wild else (0, rows)
        dtype = self.rng.choice(["int32", "int32", "int8", "uint32", "int16"])
        return self._add(self.others, 1, self.rng.integers(low, high, shape).astype(dtype))

    def mask(self, *shape):
        return self._add(self.others, 1, self.rng.random(shape) < 0.7)

    def _add(self, arrays, group, x):
        arrays.append(x)
        place = len(arrays) - 1
        return lambda args: args[group][place]


def lookup(d):
    def rows(read):
        return lambda: with_table((ROWS, HEADS, WIDTH), read)

    def with_table(shape, read, ids_shape=(GROUPS, RUN)):
        x, i = d.table(*shape), d.ids(ROWS, ids_shape)
        return lambda a: read(x(a), i(a)).reshape(FULL)

    def pairs():
        x, i, j = d.table(ROWS, 3, HEADS, WIDTH), d.ids(ROWS), d.ids(3)
        mode = d.pick({"default": None, "fill": "fill", "clip": "clip"})
        return lambda a: x(a).at[i(a), j(a)].get(mode=mode)

    along = lambda x, i: jnp.take_along_axis(x, i[..., None, None], axis=1)
    inner = lambda x, i: x[:, i].transpose(1, 2, 0, 3)
    return d.pick(
        {
            "x[i]": rows(lambda x, i: x[i]),
            "take": rows(lambda x, i: jnp.take(x, i, axis=0)),
            "take 0": rows(lambda x, i: jnp.take(x, i, axis=0, fill_value=0)),
            "take 1.5": rows(lambda x, i: jnp.take(x, i, axis=0, fill_value=1.5)),
            "take clip": rows(lambda x, i: jnp.take(x, i, axis=0, mode="clip")),
            "take wrap": rows(lambda x, i: jnp.take(x, i, axis=0, mode="wrap")),
            "vmap": rows(lambda x, i: jax.vmap(jax.vmap(lambda j: x[j]))(i)),
            "flat": lambda: with_table((ROWS, HEADS * WIDTH), lambda x, i: x[i.ravel()]),
            "along": lambda: with_table((GROUPS, ROWS, HEADS, WIDTH), along),
            "stacked": lambda: with_table((GROUPS, ROWS, HEADS, WIDTH), jax.vmap(lambda x, i: x[i])),
            "inner": lambda: with_table((HEADS, ROWS, WIDTH), inner),
            "columns": lambda: with_table((HEADS * WIDTH, ROWS), lambda x, i: jnp.moveaxis(x[:, i], 0, -1)),
            "pairs": pairs,
        }
    )()


_SHAPES = {
    "scalar": (),
    "edge": (GROUPS, RUN, 1, 1),
    "group": (GROUPS, 1, 1, 1),
    "head": (GROUPS, RUN, HEADS, 1),
    "channel": (1, 1, HEADS, WIDTH),
    "element": FULL,
}


def factor(d):
    def scaled(operation):
        w = d.array(*d.pick(_SHAPES))
        return lambda a, y: operation(y, w(a))

    def masked(operation):
        m = d.mask(*d.pick({name: _SHAPES[name] for name in ("edge", "group", "head")}))
        return lambda a, y: operation(y, m(a))

    def by_einsum():
        w = d.array(GROUPS, RUN, HEADS)
        return lambda a, y: jnp.einsum("grhw,grh->grhw", y, w(a))

    def turned():
        w = d.array(EDGES)
        return lambda a, y: (y.reshape(EDGES, -1).T * w(a)).T.reshape(FULL)

    def by_lookup():
        other = lookup(d)
        return lambda a, y: y * other(a)

    def unknown(operation):
        return lambda a, y: operation(y)

    return d.pick(
        {
            "times": lambda: scaled(jnp.multiply),
            "times, in jit": lambda: scaled(jax.jit(lambda y, w: w * y)),
            "over": lambda: scaled(jnp.divide),
            "literal": lambda: lambda a, y: -y * 3 / 7,
            "times mask": lambda: masked(jnp.multiply),
            "where 0": lambda: masked(lambda y, m: jnp.where(m, y, 0)),
            "where not 2": lambda: masked(lambda y, m: jnp.where(m, 2.0, y)),
            "einsum": by_einsum,
            "turned": turned,
            "lookup": by_lookup,
            "sin": lambda: unknown(jnp.sin),
            "reshape across": lambda: unknown(lambda y: y.reshape(3, 4, -1).swapaxes(0, 1).reshape(FULL)),
        }
    )()


def reduction(d):
    def segments(operation):
        s = d.ids(SEGMENTS, (EDGES,))
        return lambda a, y: operation(y.reshape(EDGES, HEADS, WIDTH), s(a), SEGMENTS)

    def onto(operation):
        start, s = d.array(SEGMENTS, HEADS, WIDTH), d.ids(SEGMENTS)
        mode = d.pick({"default": None, "clip": "clip", "promise": "promise_in_bounds"})
        return lambda a, y: operation(start(a).at[s(a)])(y, mode=mode)

    def descend():
        start, rate, s = d.array(SEGMENTS, HEADS, WIDTH), d.array(), d.ids(SEGMENTS)
        return lambda a, y: start(a) - rate(a) * jnp.zeros_like(start(a)).at[s(a)].add(y)

    def with_rows(formula, *shape):
        z = d.array(*shape)
        return lambda a, y: y @ z(a) if formula == "@" else jnp.einsum(formula, y, z(a))

    def over(operation, axis):
        return lambda: lambda a, y: operation(y, axis=axis)

    return d.pick(
        {
            "segment_sum": lambda: segments(jax.ops.segment_sum),
            "segment_max": lambda: segments(jax.ops.segment_max),
            "segment_min": lambda: segments(jax.ops.segment_min),
            "at.add": lambda: onto(lambda at: at.add),
            "at.subtract": lambda: onto(lambda at: at.subtract),
            "at.max": lambda: onto(lambda at: at.max),
            "descend": descend,
            "sum": over(jnp.sum, 1),
            "mean of groups": over(jnp.mean, 0),
            "max": over(jnp.max, 1),
            "min of edges": over(jnp.min, (0, 1)),
            "sum of width": over(jnp.sum, -1),
            "sum of all": over(jnp.sum, None),
            "dot with rows": lambda: with_rows("grhw,ghw->grh", GROUPS, HEADS, WIDTH),
            "weighted sum": lambda: with_rows("grhw,gr->ghw", GROUPS, RUN),
            "@": lambda: with_rows("@", WIDTH),
        }
    )()


def _in_scan(f):
    return lambda a: lax.scan(lambda scale, _: (2 * scale, f(a) * scale), 1.0, length=2)[1]


def _in_vmap(f):
    def mapped(a):
        axes = [[0 if place % 2 == group else None for place in range(len(a[group]))] for group in (0, 1)]
        pairs = zip(jax.tree.leaves(a), axes[0] + axes[1], strict=True)
        leaves = [x if axis is None else jnp.stack([x, x[::-1] if x.ndim else x]) for x, axis in pairs]
        return jax.vmap(f, (tuple(axes),))(jax.tree.unflatten(jax.tree.structure(a), leaves))

    return mapped


SURROUNDINGS = {
    "alone": lambda f: f,
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan": _in_scan,
    "cond": lambda f: lambda a: lax.cond(a[1][0].sum() % 2 == 0, f, lambda a: -f(a), a),
    "vmap": _in_vmap,
}


def program(seed):
    """A function of `(floats, others)`, and the draw that holds those arguments."""
    d = Draw(np.random.default_rng(seed), is_wild=seed % 4 > 0)
    start = lookup(d)
    factors = [factor(d) for _ in range(d.rng.integers(4))]
    finish = reduction(d)

    def f(args):
        y = start(args)
        for apply in factors:
            y = apply(args, y)
        return finish(args, y)

    return d.pick(SURROUNDINGS)(f), d
