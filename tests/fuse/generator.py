"""Seeded random programs: a lookup, some steps on its rows and a reduction, each in one of many spellings.

Ids are negative and out of range at random, and the data holds NaN and infinities. Every value in between has
the shape `[groups, run, heads, width]`, so that any piece can follow any other.
"""

import os
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

ROWS, GROUPS, RUN, HEADS, WIDTH, SEGMENTS = 9, 4, 3, 2, 8, 5
EDGES, FULL = GROUPS * RUN, (GROUPS, RUN, HEADS, WIDTH)


def seeds(count):
    """The first so many, unless JGATHER_FUSE_SEEDS names others."""
    first, last = map(int, os.environ.get("JGATHER_FUSE_SEEDS", f"0-{count - 1}").split("-"))
    return range(first, last + 1)


@dataclass
class Draw:
    """Collects a program's arguments as its pieces ask for them. A piece is a function of those arguments."""

    rng: np.random.Generator
    is_wild: bool
    floats: list = field(default_factory=list)
    others: list = field(default_factory=list)
    words: list = field(default_factory=list)

    @property
    def is_extreme(self):
        return any("max" in word or "min" in word for word in self.words)

    @property
    def regroups(self):
        """Whether a product may be summed in another order, so that an infinity may become NaN."""
        return any("dense" in word or word in ("@", "dot with rows") for word in self.words)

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

    def derived():
        x, i, scales = d.table(ROWS, HEADS, WIDTH), d.ids(ROWS), d.array(ROWS, 1, 1)
        return lambda a: jnp.pad(x(a) * scales(a), ((1, 0), (0, 0), (0, 0)))[i(a)]

    def between_rows():
        x, points = d.table(ROWS, HEADS, WIDTH), d.array(GROUPS, RUN, spoil=())

        def read(a):
            places = 2 * points(a) + 4
            cells = jnp.floor(places).astype(np.int32)
            shares = (places - cells)[..., None, None]
            return x(a)[cells] * (1 - shares) + x(a)[cells + 1] * shares

        return read

    def windows():
        x, i = d.table(ROWS, WIDTH + 2), d.ids(ROWS)
        window = lambda a, j: lax.dynamic_slice(x(a), (j, j // 4), (HEADS, WIDTH))
        return lambda a: jax.vmap(jax.vmap(lambda j: window(a, j)))(i(a).astype(np.int32))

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
            "derived": derived,
            "between rows": between_rows,
            "windows": windows,
            "corners": lambda: with_table((ROWS, WIDTH), lambda x, i: x[i], (GROUPS, RUN, HEADS)),
            "numbers": lambda: with_table((ROWS,), lambda x, i: x[i], FULL),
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


def layer(d):
    """A step that is more than a factor."""

    def with_lookup(operation):
        other = lookup(d)
        return lambda a, y: operation(y, other(a))

    def dense(inputs=lambda a, y: y, width=WIDTH):
        w, b = d.array(width, WIDTH), d.array(WIDTH)
        return lambda a, y: inputs(a, y) @ w(a) / width + b(a)

    def on_pieces():
        other, own = lookup(d), d.array(GROUPS, RUN, HEADS, 3)
        return dense(lambda a, y: jnp.concatenate([y, own(a), other(a)], -1), 2 * WIDTH + 3)

    def on_offsets():
        centres = d.array(GROUPS, 1, HEADS, WIDTH)
        return dense(
            lambda a, y: jnp.concatenate([y - centres(a), jnp.broadcast_to(centres(a), FULL)], -1), 2 * WIDTH
        )

    def own_matrices():
        w, i = d.array(3, WIDTH, WIDTH), d.ids(3, (GROUPS, RUN, HEADS))
        read = d.pick(
            {"w[i]": lambda w, i: w[i], "filled": lambda w, i: jnp.take(w, i, axis=0, fill_value=0.5)}
        )
        times = d.pick(
            {
                "einsum": lambda y, m: jnp.einsum("grhk,grhkn->grhn", y, m),
                "transposed": lambda y, m: (m @ y[..., None])[..., 0],
                "summed": lambda y, m: (y[..., None] * m).sum(-2),
            }
        )
        return lambda a, y: times(y, read(w(a), i(a))) / WIDTH

    def flat_dense():
        w = d.array(HEADS * WIDTH, HEADS * WIDTH)
        return lambda a, y: (y.reshape(EDGES, -1) @ w(a) / WIDTH).reshape(FULL)

    def softmax_by_segment():
        s = d.ids(SEGMENTS, (EDGES,))

        def apply(a, y):
            y = y.reshape(EDGES, HEADS, WIDTH)
            scores = jnp.tanh(y.mean(-1))
            weights = jnp.exp(
                scores - jax.ops.segment_max(lax.stop_gradient(scores), s(a), SEGMENTS + 1).clip(-1)[s(a)]
            )
            totals = 0.5 + jax.ops.segment_sum(weights, s(a), SEGMENTS)
            return (y * (weights / totals[s(a)])[..., None]).reshape(FULL)

        return apply

    def alone(operation):
        return lambda: lambda a, y: operation(y)

    keep = lambda: jax.random.bernoulli(jax.random.key(0), 0.7, FULL)
    return d.pick(
        {
            "difference": lambda: with_lookup(jnp.subtract),
            "larger": lambda: with_lookup(lambda y, z: jnp.maximum(y * 1.1 + 0.3, z)),
            "dense": dense,
            "dense by lookup": own_matrices,
            "dense on pieces": on_pieces,
            "dense on offsets": on_offsets,
            "dense on flat rows": flat_dense,
            "softmax by segment": softmax_by_segment,
            "softmax of a run": alone(
                lambda y: y * jax.nn.softmax(jnp.tanh(y).sum(-1, keepdims=True), axis=1)
            ),
            "relu": alone(jax.nn.relu),
            "silu": alone(jax.nn.silu),
            "normalise": alone(lambda y: y / jnp.sqrt(1 + (y**2).mean(-1, keepdims=True))),
            "centre": alone(lambda y: y - y.mean((0, 1))),
            "shuffle": alone(
                lambda y: jnp.concatenate([y[..., ::-2], jnp.cumsum(y[:, :, ::-1, 1:5], -1)], -1)
            ),
            "outer": alone(lambda y: jnp.einsum("grhw,grhv,grkv->grkw", y, jnp.cos(y), jnp.sin(y)) / WIDTH),
            "position": alone(lambda y: y + jnp.arange(EDGES, dtype=y.dtype).reshape(GROUPS, RUN, 1, 1) / 8),
            "dropout": alone(lambda y: jnp.where(keep(), y, 0)),
            "neighbour": alone(lambda y: y - jnp.roll(y, 1, axis=1) / 2),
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

    def twice():
        s, t = d.ids(SEGMENTS), d.ids(SEGMENTS)
        return lambda a, y: (
            jnp.ones((SEGMENTS, HEADS, WIDTH), y.dtype).at[s(a)].add(y).at[t(a)].subtract(y**2)
        )

    def into_cells():
        s, t = d.ids(SEGMENTS), d.ids(3)
        return lambda a, y: (
            jnp.zeros((HEADS, SEGMENTS, 3, WIDTH), y.dtype).at[:, s(a), t(a)].add(jnp.moveaxis(y, 2, 0))
        )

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
            "twice": twice,
            "into cells": into_cells,
            "stored": lambda: lambda a, y: y.swapaxes(1, 2),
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


def repetition(d):
    """Gives each element an id. The last three ways vary along some of a row's axes."""
    whole = lambda i: jnp.broadcast_to(i[..., None, None], FULL)
    return d.pick(
        {
            "broadcast": whole,
            "tile": lambda i: jnp.tile(i[..., None, None], (1, 1, HEADS, WIDTH)),
            "repeat": lambda i: jnp.repeat(i, HEADS * WIDTH, 1).reshape(FULL),
            "ones": lambda i: i[..., None, None] * jnp.ones((HEADS, WIDTH), i.dtype),
            "by head": lambda i: whole(i) + jnp.arange(HEADS, dtype=i.dtype)[:, None],
            "joined": lambda i: jnp.concatenate([whole(i)[..., :1], whole(i[::-1])[..., 1:]], -1),
            "mixed": lambda i: jnp.tile(i, (1, HEADS * WIDTH)).reshape(FULL),
        }
    )


def lookup_of_elements(d):
    i, spread = d.ids(ROWS), repetition(d)
    mode = d.pick({"along": None, "along, clipped": "clip", "counted": "counted", "expanded": "expanded"})
    if mode == "expanded":
        x, j = d.table(1, ROWS, HEADS, 1), d.ids(ROWS)
        expand = d.pick(
            {
                "broadcast table": lambda x: jnp.broadcast_to(x, (GROUPS, ROWS, HEADS, WIDTH)),
                "repeated table": lambda x: x.repeat(GROUPS, 0).repeat(WIDTH, 3),
            }
        )
        twice = lambda x, *ids: jnp.add(*(jnp.take_along_axis(x, spread(k), axis=1) for k in ids))
        return lambda a: twice(expand(x(a)), i(a), j(a))
    if mode != "counted":
        x = d.table(GROUPS, ROWS, HEADS, WIDTH)
        return lambda a: jnp.take_along_axis(x(a), spread(i(a)), axis=1, mode=mode)
    x = d.table(ROWS, HEADS, WIDTH)
    return lambda a: x(a)[spread(i(a)), jnp.arange(HEADS)[:, None], np.arange(WIDTH)]


def reduction_of_elements(d):
    start, s, spread = d.array(SEGMENTS, HEADS, WIDTH), d.ids(SEGMENTS), repetition(d)
    name = d.pick({"at.add": "add", "at.max": "max"})
    places = lambda a: (spread(s(a)), jnp.arange(HEADS)[:, None], jnp.arange(WIDTH))
    return lambda a, y: getattr(start(a).at[places(a)], name)(y)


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
    start = (lookup_of_elements if seed % 9 == 3 else lookup)(d)
    # Half of the programs are products, and the others have any steps.
    kinds = [factor] if seed // 2 % 2 else [factor, layer, layer]
    factors = [d.rng.choice(kinds)(d) for _ in range(d.rng.integers(len(kinds) > 1, 4))]
    finish = (reduction_of_elements if seed % 9 == 7 else reduction)(d)

    def f(args):
        y = start(args)
        for apply in factors:
            y = apply(args, y)
        return finish(args, y)

    return d.pick(SURROUNDINGS)(f), d
