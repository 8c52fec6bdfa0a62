"""A mixture of experts: each token goes to four of 32 small experts, or is dropped by those that are full."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jgather
from benchmarks.harness import torch
from benchmarks.steps.program import RATE, Inputs, Program, Tree, descend, descend_in_torch
from benchmarks.steps.synthetic import normal, scaled

_EXPERTS, _CHOICES = 32, 4


def inputs(rng: np.random.Generator, scale: float) -> Inputs:
    tokens = scaled(2048, scale)
    return {
        "gain": np.ones(256, np.float32),  # Makes the step differentiate the tokens, as a deeper model would.
        "router": normal(rng, 256, _EXPERTS, std=1 / 16),
        "up": normal(rng, _EXPERTS, 256, 128, std=1 / 16),
        "down": normal(rng, _EXPERTS, 128, 256, std=1 / 11),
    }, {"tokens": normal(rng, tokens, 256), "targets": normal(rng, tokens, 256), "rate": RATE}


def _capacity(tokens: int) -> int:
    return 5 * tokens * _CHOICES // (4 * _EXPERTS) + 1


def _experts(params: Tree, inbox: Any, relu: Callable[[Any], Any] = jax.nn.relu) -> Any:
    hidden = relu(inbox.reshape(_EXPERTS, -1, inbox.shape[1]) @ params["up"])
    return (hidden @ params["down"]).reshape(inbox.shape)


def _loss(consult: Callable[..., Array], params: Tree, batch: Tree) -> Array:
    x = batch["tokens"] * params["gain"]
    capacity = _capacity(len(x))
    logits, experts = jax.lax.top_k(x @ params["router"], _CHOICES)
    queues = jnp.cumsum(jax.nn.one_hot(experts, _EXPERTS, dtype=jnp.int32).sum(1), axis=0)
    places = jnp.take_along_axis(queues, experts, axis=1) - 1
    size = _EXPERTS * capacity
    slots = jnp.where(places < capacity, experts * capacity + places, size)  # Past the end if dropped.
    return jnp.mean((x + consult(params, x, jax.nn.softmax(logits), slots, size) - batch["targets"]) ** 2)


def _plain(params: Tree, x: Array, gates: Array, slots: Array, size: int) -> Array:
    inbox = jnp.zeros((size, x.shape[1])).at[slots].add(x[:, None], mode="drop")
    answers = jnp.take(_experts(params, inbox), slots, axis=0, mode="fill", fill_value=0)
    return (answers * gates[..., None]).sum(1)


def _ours(params: Tree, x: Array, gates: Array, slots: Array, size: int) -> Array:
    tokens = jnp.arange(slots.size) // _CHOICES
    inbox = jgather.gather_reduce(x, tokens, segment_ids=slots.ravel(), num_segments=size)
    return jgather.gather_reduce(_experts(params, inbox), slots, weights=gates, mode="fill")


def _torch_loss(params: Tree, batch: Tree) -> Any:
    functional, x = torch.nn.functional, batch["tokens"] * params["gain"]
    capacity = _capacity(len(x))
    logits, experts = torch.topk(x @ params["router"], _CHOICES)
    places = functional.one_hot(experts, _EXPERTS).sum(1).cumsum(0).gather(1, experts) - 1
    is_kept = places < capacity
    slots = (experts * capacity + places) * is_kept
    tokens = slots.new_zeros(_EXPERTS * capacity)  # A spare slot works on token 0, and nobody reads it.
    tokens[slots[is_kept]] = is_kept.nonzero()[:, 0]
    answers = _experts(params, x.index_select(0, tokens), torch.relu)
    mixed = functional.embedding_bag(
        slots, answers, mode="sum", per_sample_weights=logits.softmax(1) * is_kept
    )
    return functional.mse_loss(x + mixed, batch["targets"])


PROGRAM = Program(
    inputs, descend(partial(_loss, _plain)), descend(partial(_loss, _ours)), descend_in_torch(_torch_loss)
)
