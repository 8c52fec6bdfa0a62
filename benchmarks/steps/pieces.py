"""Parts that several programs share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def mlp(layers: list[Any], x: Any, activation: Callable[[Any], Any] = jax.nn.relu) -> Any:
    """Serves PyTorch too, given its activation."""
    for weights in layers[:-1]:
        x = activation(x @ weights)
    return x @ layers[-1]


def dense(layers: list[dict[str, Any]], x: Any, activation: Callable[[Any], Any] = jax.nn.relu) -> Any:
    """`mlp` with biases."""
    for number, layer in enumerate(layers):
        x = (activation(x) if number else x) @ layer["weights"] + layer["bias"]
    return x


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()


def torch_rows(table: Any, ids: Any) -> Any:
    """`table[ids]`, by the spelling whose gradient is quicker."""
    return table.index_select(0, ids.flatten()).unflatten(0, ids.shape)


def torch_segment_sum(rows: Any, segment_ids: Any, count: int) -> Any:
    """As PyTorch Geometric spells it."""
    places = segment_ids.view(-1, *(1,) * (rows.ndim - 1)).expand_as(rows)
    return rows.new_zeros(count, *rows.shape[1:]).scatter_add_(0, places, rows)
