"""Every operator beside its plain JAX spelling, at any size: what accelerators are checked with."""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jgather


class Sizes(NamedTuple):
    rows: int
    lookups: int
    width: int
    bag: int


class Argument(NamedTuple):
    shape: tuple[int, ...]
    below: int | None = None  # Ids lie below this. None for floats.
    per_lookup: bool = True  # If so, a data-parallel program splits its first axis.
    ordered: bool = False  # Offsets: rising from 0.
    corners: int = 0  # For coordinates: how many cells each point touches.

    def draw(self, rng):
        if self.below is None:
            return rng.uniform(0.5, 1.5, self.shape).astype(np.float32)
        ids = rng.integers(self.below, size=self.shape, dtype=np.int32)
        return np.sort(ids) - ids.min() if self.ordered else ids


class Family(NamedTuple):
    ours: Callable  # Takes the operator's options too.
    plain: Callable
    arguments: tuple[Argument, ...]

    def step(self, function):
        """The value of a loss on `function`, and its gradient in every float argument."""
        floats = tuple(place for place, argument in enumerate(self.arguments) if argument.below is None)
        return jax.value_and_grad(lambda *args: (function(*args).astype("float32") ** 2).sum(), floats)

    def assert_right(self, rng, **options):
        """On the default device, against the plain spelling in float64 on the CPU."""
        arguments = [argument.draw(rng) for argument in self.arguments]
        results = jax.jit(self.step(partial(self.ours, **options)))(*arguments)
        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            wide = [x.astype(np.float64) if x.dtype == np.float32 else x for x in arguments]
            exact = jax.jit(self.step(self.plain))(*wide)
        for result, expected in zip(*map(jax.tree.leaves, jax.device_get((results, exact))), strict=True):
            np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max())


def families(sizes):
    rows, lookups, width, bag = sizes
    table, values = Argument((rows, width), per_lookup=False), Argument((lookups, width))
    ids, bags = Argument((lookups,), rows), Argument((lookups // bag, bag), rows)
    heads, scores = Argument((rows, 4, width // 4), per_lookup=False), Argument((lookups, 4))
    segment_sum = partial(jax.ops.segment_sum, num_segments=rows)
    segment_max = partial(jax.ops.segment_max, num_segments=rows)

    def by_segment(function):
        return lambda x, i, **options: function(x, i, rows, **options)

    def by_receiver(table, senders, receivers, weights=None, **options):
        return jgather.gather_reduce(
            table, senders, segment_ids=receivers, num_segments=rows, weights=weights, **options
        )

    def exponentials(x, i):
        peaks = jax.lax.stop_gradient(segment_max(x, i))
        return peaks, jnp.exp(x - peaks[i])

    def softmax(x, i):
        _, terms = exponentials(x, i)
        return terms / segment_sum(terms, i)[i]

    def bags_at(t, i, offsets):
        return segment_sum(t[i], jnp.cumsum(jnp.zeros_like(i).at[offsets].add(1, mode="drop")) - 1)

    def as_table(records):
        return jgather.quantized.Table(
            {f"v1_bits8_width{width}_block{width}_float32": records.astype("uint8")}
        )

    def finite(function):
        return lambda *args, **options: jnp.maximum(function(*args, **options), 0)

    def counts(i):
        return segment_sum(jnp.ones(i.shape), i)[:, None]

    def logsumexp(x, i):
        peaks, terms = exponentials(x, i)
        return peaks + jnp.log(jnp.maximum(segment_sum(terms, i), 0.5))

    def corners(x):
        """Of points inside a grid: a place and a weight for each."""
        cells, fractions = jnp.floor(x).astype(jnp.int32), x - jnp.floor(x)
        for steps in np.ndindex(2, 2):
            weights = jnp.where(np.array(steps, bool), fractions, 1 - fractions).prod(-1, keepdims=True)
            yield tuple((cells + np.array(steps, np.int32)).T), weights

    def cloud_in_cell(grid, x, v):
        return reduce(lambda sums, corner: sums.at[corner[0]].add(corner[1] * v), corners(x), grid)

    def smooth_corners(x):
        """Of the quadratic B-spline, for points whose nearest cell is (1, 1) or beyond."""
        cells = jnp.floor(x + 0.5)
        for steps in np.ndindex(3, 3):
            place = cells + np.array(steps, np.float32) - 1
            near, far = 0.75 - (x - place) ** 2, (1.5 - jnp.abs(x - place)) ** 2 / 2
            weights = jnp.where(np.array(steps) == 1, near, far).prod(-1, keepdims=True)
            yield tuple(place.astype(jnp.int32).T), weights

    def variance(x, i):
        divisors = jnp.maximum(counts(i), 1)
        return segment_sum((x - (segment_sum(x, i) / divisors)[i]) ** 2, i) / divisors

    def argmax(x, i):
        places = jnp.where(
            x == segment_max(jax.lax.stop_gradient(x), i)[i], jnp.arange(len(x))[:, None], len(x)
        )
        return jnp.full((rows, x.shape[1]), len(x)).at[i].min(places)

    def winners(function):
        read = partial(jnp.take_along_axis, axis=0, mode="fill", fill_value=0)
        return lambda x, i, **options: read(x, function(x, i, **options))

    image, points = Argument((16, 16, width), per_lookup=False), Argument((lookups, 2), corners=4)
    return {
        "gather": Family(jgather.gather, partial(jnp.take, axis=0), (table, ids)),
        "gather from few rows": Family(
            jgather.gather,
            partial(jnp.take, axis=0),
            (Argument((4, width), per_lookup=False), Argument((lookups,), 4)),
        ),
        "gather_elements": Family(
            partial(jgather.gather_elements, axis=1),
            partial(jnp.take_along_axis, axis=1),
            (values, Argument((lookups, 2), width)),
        ),
        "gather_nd": Family(
            jgather.gather_nd,
            lambda t, i: t[i[:, 0], i[:, 1]],
            (image, Argument((lookups, 2), 16)),
        ),
        "scatter": Family(jgather.scatter, lambda t, i, v: t.at[i].add(v), (table, ids, values)),
        "scatter max": Family(
            partial(jgather.scatter, reduce="max"), lambda t, i, v: t.at[i].max(v), (table, ids, values)
        ),
        "scatter mean": Family(
            partial(jgather.scatter, reduce="mean"),
            lambda t, i, v: t.at[i].add(v) / (1 + counts(i)),
            (table, ids, values),
        ),
        "segment_sum": Family(by_segment(jgather.segment_sum), segment_sum, (values, ids)),
        "segment_mean": Family(
            by_segment(jgather.segment_mean),
            lambda x, i: segment_sum(x, i) / jnp.maximum(counts(i), 1),
            (values, ids),
        ),
        "segment_max": Family(finite(by_segment(jgather.segment_max)), finite(segment_max), (values, ids)),
        "segment_logsumexp": Family(
            finite(by_segment(jgather.segment_logsumexp)), finite(logsumexp), (scores, ids)
        ),
        "segment_argmax": Family(winners(by_segment(jgather.segment_argmax)), winners(argmax), (scores, ids)),
        "segment_var": Family(by_segment(jgather.segment_var), variance, (values, ids)),
        "segment_softmax": Family(by_segment(jgather.segment_softmax), softmax, (scores, ids)),
        "bag sum": Family(jgather.gather_reduce, lambda t, i: t[i].sum(1), (table, bags)),
        "bag max": Family(
            partial(jgather.gather_reduce, reduce="max"), lambda t, i: t[i].max(1), (table, bags)
        ),
        "bag weighted mean": Family(
            lambda t, i, w, **options: jgather.gather_reduce(
                t, i, weights=w, reduce="weighted_mean", **options
            ),
            lambda t, i, w: (t[i] * w[..., None]).sum(1) / w.sum(1, keepdims=True),
            (table, bags, Argument(bags.shape)),
        ),
        "bags by offsets": Family(
            lambda t, i, offsets, **options: jgather.gather_reduce(t, i, offsets=offsets, **options),
            bags_at,
            (table, ids, Argument((rows,), lookups, per_lookup=False, ordered=True)),
        ),
        "quantised bag": Family(
            lambda t, i, w, **options: jgather.gather_reduce(as_table(t), i, weights=w, **options),
            lambda t, i, w: (as_table(t.astype("uint8")[i]).dequantize() * w[..., None]).sum(1),
            # Bytes below 64 make finite scales and offsets.
            (Argument((rows, width + 8), 64, per_lookup=False), bags, Argument(bags.shape)),
        ),
        "message pass": Family(
            by_receiver, lambda t, s, r, w: segment_sum(t[s] * w[..., None], r), (heads, ids, ids, scores)
        ),
        "message max": Family(
            partial(by_receiver, reduce="max"),
            finite(lambda t, s, r: segment_max(t[s], r)),
            (table, ids, ids),
        ),
        "gather_dot": Family(
            jgather.gather_dot, lambda a, i, b, j: (a[i] * b[j]).sum(-1), (table, ids, table, ids)
        ),
        "interpolate": Family(
            jgather.interpolate, lambda g, x: sum(g[at] * w for at, w in corners(x)), (image, points)
        ),
        "deposit": Family(jgather.deposit, cloud_in_cell, (image, points, values)),
        "interpolate bspline2": Family(
            partial(jgather.interpolate, method="bspline2"),
            lambda g, x: sum(g[at] * w for at, w in smooth_corners(x)),
            (image, points._replace(corners=9)),
        ),
    }
