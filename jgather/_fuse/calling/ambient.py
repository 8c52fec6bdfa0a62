"""The state that haiku, linen, numpyro and keras hand to a function behind its arguments' back."""

import contextlib
import sys
from typing import Any

# What to do about a function that changes each library's state.
ADVICE = {
    "haiku": "Fuse the `apply` that `hk.transform` returns, or the whole step.",
    "linen": "Fuse a function that calls the module's `apply`, or the whole step.",
    "numpyro": "Wrap the log density in place of the model, as in `NUTS(potential_fn=fuse(potential))`.",
    "keras": "Fuse a function that calls `stateless_call`, or the model's `train_step`.",
}


def ambient_state() -> dict[str, Any]:
    """By library, the state of a transform, handlers or a scope that the caller is in. Usually empty."""
    state = {}
    if haiku := sys.modules.get("haiku"):
        with contextlib.suppress(ValueError):  # It is raised outside a transform.
            state["haiku"] = (
                haiku.get_params(),
                haiku.get_current_state(),
                haiku.maybe_get_rng_sequence_state(),
            )
    # linen and numpyro have no public way to ask.
    linen = getattr(sys.modules.get("flax.linen.module"), "_context", None)
    if (module := getattr(linen, "module_stack", [None])[-1]) is not None:
        state["linen"] = module
    if handlers := getattr(sys.modules.get("numpyro.primitives"), "_PYRO_STACK", None):
        state["numpyro"] = tuple(handlers)
    if scope := getattr(sys.modules.get("keras"), "StatelessScope", None):  # It came with Keras 3.
        with scope(initialize_variables=False) as inner:
            if inner.original_scope is not None:
                state["keras"] = inner.original_scope
    return state
