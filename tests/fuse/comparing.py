import jax
import jax.numpy as jnp
import numpy as np

import jgather


def assert_same(got, wanted, tolerance=2e-5, note="", regrouped=False):
    """The same tree and types, NaN and infinities in the same places, and the rest equal up to rounding."""
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), note
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        if regrouped:  # Either may then stand for the other.
            a, b = (np.where(np.isfinite(x), x, np.nan) for x in (a, b))
        scale = np.abs(b[np.isfinite(b)]).max(initial=1)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale, err_msg=note)


def fates(f, *args):
    """What each gather and scatter became."""
    return [entry.became for entry in jgather.explain(f, *args).entries]


def graph(nodes=10, edges=40, width=8, dtype=np.float32):
    """Features, and each edge's weight, sender and receiver. Some ids are negative, and some out of range."""
    rng = np.random.default_rng(0)
    ids = rng.integers(-2, nodes + 2, (2, edges), np.int32)
    return rng.normal(size=(nodes, width)).astype(dtype), rng.normal(size=edges).astype(dtype), *ids


def propagate(x, w, senders, receivers):
    return jax.ops.segment_sum(jnp.asarray(x)[senders] * w[:, None], receivers, len(x))
