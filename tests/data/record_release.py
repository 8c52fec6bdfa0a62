"""Records what users of a release may have stored, with that release's own code.

    git archive COMMIT jgather | tar -x -C FOLDER
    PYTHONPATH=FOLDER python tests/data/record_release.py COMMIT

The release's kernels must be importable too, for its archive to keep them. Never record a release again.
"""

import pickle
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization

import jgather
from jgather import optim, sparse

IDS, DTYPES = np.int32([[4, 1], [4, 0]]), ("bfloat16", "float16")
START = np.arange(1, 49, dtype=np.float32).reshape(6, 8) / 8


def optimizers():
    result = {
        "rowwise_adagrad": optim.rowwise_adagrad(0.1),
        "adam": optim.adam(optax.linear_schedule(0.1, 0, 9)),
    }
    if hasattr(optim, "lazy"):
        adamw = optax.inject_hyperparams(optax.adamw)(0.125, b1=0.75, b2=0.875, eps=2**-10, weight_decay=0.25)
        result["lazy"] = optim.apply_if_finite(optim.lazy(adamw), 3)
    return result


def start(optimizer, dtype):
    params = {"table": jnp.asarray(START, dtype), "bias": jnp.ones(8, dtype)}
    return params, optimizer.init(params)


@partial(jax.jit, static_argnums=0)
def step(optimizer, params, state):
    loss = lambda p: ((jgather.gather(p["table"], IDS) + p["bias"]).astype("float32") ** 2).sum()
    grads = sparse.grad(loss, sparse={"table": True, "bias": False})(params)
    updates, state = optimizer.update(grads, state, params)
    return optim.apply_updates(params, updates), state


def runs():
    """Each state after one step, and after another."""
    for name, optimizer in optimizers().items():
        for dtype in DTYPES:
            first = step(optimizer, *start(optimizer, dtype))
            yield f"{name} {dtype}", [first, step(optimizer, *first)]


def inference():
    table = jgather.quantized.quantize(START, bits=4)
    bags = jax.jit(partial(jgather.gather_reduce, backend="native"))
    archive = jgather.serving.export(bags, platforms=["cpu"])(table, IDS)
    return {
        "pickled table": pickle.dumps(jax.device_get(table)),
        "archive": archive,
        "bags": bags(table, IDS),
    }


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # They would hold this machine's paths.
    record = {"runs": dict(runs())} | (inference() if hasattr(jgather, "serving") else {})
    with Path(__file__).with_name(f"release_{sys.argv[1]}.msgpack").open("xb") as file:
        file.write(serialization.to_bytes(record))
