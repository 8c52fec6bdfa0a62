"""Tables with a block of rows for each example or level, which an edge program takes one at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jgather
from jgather._backends.cpu.programs import grouping
from jgather._fuse import cost
from tests.fuse.comparing import assert_same

pytestmark = pytest.mark.usefixtures("any_size")

POINTS, LEVELS, ROWS = 1600, 6, 6000
SPELLINGS = {
    "arange": (LEVELS, lambda x, ids: x[jnp.arange(LEVELS)[:, None], ids]),
    "numpy": (LEVELS, lambda x, ids: x[np.arange(LEVELS)[:, None], ids]),
    "vmap": (LEVELS, jax.vmap(lambda x, ids: x[ids], (0, 1), 1)),
    "filled": (LEVELS, lambda x, ids: x.at[jnp.arange(LEVELS)[:, None], ids].get(mode="fill", fill_value=1)),
    "reversed": (1, lambda x, ids: x[jnp.arange(LEVELS)[::-1, None], ids]),
    "shifted": (1, lambda x, ids: x[jnp.arange(LEVELS)[:, None] - 1, ids]),
    "swapped in numpy": (1, lambda x, ids: x[np.array([0, 1, 2, 3, 5, 4])[:, None], ids]),
    "along the corners": (1, lambda x, ids: x[jnp.arange(4), ids]),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_only_an_index_that_counts_makes_groups(name, monkeypatch):
    expected, look_up = SPELLINGS[name]
    count_for, counts = grouping.count_for, []
    monkeypatch.setattr(cost, "FAR_TABLE", 0)
    monkeypatch.setattr(grouping, "count_for", lambda loop: counts.append(count_for(loop)) or counts[-1])

    def loss(x, points):
        ids = (points[:, None, None] * jnp.arange(1, LEVELS + 1)[:, None] + jnp.arange(4) * 77) % 7000 - 500
        features = jnp.sin(look_up(x, ids)).sum(2)
        return jnp.cos(jnp.cumsum(features, 0)[::50] / 50).sum()

    rng = np.random.default_rng(0)
    args = rng.normal(size=(LEVELS, ROWS, 2)).astype(np.float32), rng.integers(7000, size=POINTS)
    step = jax.value_and_grad(loss)
    assert_same(jgather.fuse(step)(*args), jax.jit(step)(*args), 1e-4)
    assert max(counts) == expected
