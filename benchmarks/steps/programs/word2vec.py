"""Each word's vector is multiplied with one true context and ten false ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jgather
from benchmarks.harness import torch
from benchmarks.steps.program import RATE, Inputs, Program, Tree, descend, descend_in_torch, descend_sparsely
from benchmarks.steps.synthetic import normal, power_law, scaled

_SIGNS = np.array([1] + [-1] * 10, np.float32)


def inputs(rng: np.random.Generator, scale: float) -> Inputs:
    rows, examples = scaled(50_000, scale), scaled(8192, scale)
    return {"words": normal(rng, rows, 128, std=0.1), "contexts": normal(rng, rows, 128, std=0.1)}, {
        "word_ids": power_law(rng, rows, (examples,), 1.0),
        "context_ids": power_law(rng, rows, (examples, len(_SIGNS)), 0.75),
        "rate": RATE,
    }


def _loss(score: Callable[[Tree, Tree], Array], params: Tree, batch: Tree) -> Array:
    return -jax.nn.log_sigmoid(score(params, batch) * _SIGNS).sum(1).mean()


def _plain(params: Tree, batch: Tree) -> Array:
    return jnp.einsum(
        "bd,bkd->bk", params["words"][batch["word_ids"]], params["contexts"][batch["context_ids"]]
    )


def _ours(params: Tree, batch: Tree) -> Array:
    return jgather.gather_dot(
        params["words"], batch["word_ids"][:, None], params["contexts"], batch["context_ids"]
    )


def _torch_loss(params: Tree, batch: Tree) -> Any:
    """The tables' gradients are sparse here, and dense in both JAX spellings."""
    read = partial(torch.nn.functional.embedding, sparse=True)
    words, contexts = read(batch["word_ids"], params["words"]), read(batch["context_ids"], params["contexts"])
    scores = (contexts @ words[..., None]).squeeze(2)
    return -torch.nn.functional.logsigmoid(scores * scores.new_tensor(_SIGNS)).sum(1).mean()


PROGRAM = Program(
    inputs,
    descend(partial(_loss, _plain)),
    descend(partial(_loss, _ours)),
    descend_in_torch(_torch_loss),
    sparse=descend_sparsely(partial(_loss, _ours), True),
)
