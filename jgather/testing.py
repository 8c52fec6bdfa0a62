"""Gradient checks for your own tests."""

import math
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jgather._base import arguments
from jgather._gradcheck.differences import natural_step, rounding_noise
from jgather._gradcheck.functions import MODE_NAMES, Function, derivative, of_real_arrays
from jgather._gradcheck.modes import Forward, Reverse
from jgather._gradcheck.search import Mismatch, Search, Settings

__all__ = ["check_grads"]


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    *,
    order: int = 2,
    modes: Sequence[str] = ("fwd", "rev"),
    atol: float | None = None,
    rtol: float | None = None,
    eps: float | None = None,
) -> None:
    """Checks the derivatives of `f(*args)` against the central differences `(f(x + h) - f(x - h)) / 2h`.

    >>> read = lambda table, ids: jgather.gather(table, ids, mode="clip") ** 2
    >>> jgather.testing.check_grads(read, (jnp.array([1.0, 2.0, 3.0]), jnp.array([0, 5])))

    JAX's own clamped read loses its gradient in reverse mode:

    >>> args = jnp.array([10.0, 20.0, 30.0]), jnp.array([5])
    >>> jgather.testing.check_grads(lambda x, ids: x[ids], args)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    AssertionError: check_grads: reverse mode (order 1) is wrong for args[0] at (2,): it gives 0, ...

    Unlike `jax.test_util.check_grads`, it leaves integer arguments alone and names the wrong element. It
    finds that element by halving, so a large argument costs few more calls than a small one.

    Where it can, it also runs `f` in float64, which makes the check sharp for half precision and for long
    sums. For half precision, that run also overrides the casts inside `f` and its derivative rules, if `f`
    can be jitted. Without it, only errors larger than the rounding of `f` are found, so in bfloat16 a
    derivative may have to be wrong by a factor of 2. At a kink, such as a tie in a maximum, any slope between
    those on either side passes. A NaN never does. The random directions are seeded, so the outcome repeats.

    Args:
        f: A pure function. It may take and return pytrees.
        args: The tuple of arguments. Float and complex leaves are varied; the rest are passed as they are.
        order: 1 checks the derivatives of `f`; 2 also checks theirs, in every pairing of `modes`; and so on.
        modes: `"fwd"`, `"rev"` or both. A `jax.custom_vjp` function has only `"rev"`.
        atol: The absolute error allowed in a derivative, beyond the differences' own uncertainty. By default
            it follows the dtype and the size of the other derivatives.
        rtol: The relative error allowed. By default it is the square root of the coarsest dtype's machine
            epsilon, at least 1e-6. The run in float64 allows less: 1.6% for bfloat16 and 1% for
            float16. Pass less, with `atol`, to find smaller errors.
        eps: The step `h`. By default it follows the dtype and the size of the output.

    Raises:
        AssertionError: A derivative is wrong or NaN, or `f` has no forward mode.
        ValueError: An option is invalid, or there is nothing to differentiate.
        TypeError: `args` is not a tuple or a list.
    """
    if not isinstance(args, tuple | list):
        raise TypeError(f"check_grads: args must be a tuple, got {type(args).__name__}. For one, pass (x,).")
    if arguments.static_int("check_grads", "order", order) < 1:
        raise ValueError(f"check_grads: order must be 1 or more, got {order}.")
    chosen = [modes] if isinstance(modes, str) else list(modes)
    if not chosen or any(mode not in MODE_NAMES for mode in chosen):
        raise ValueError(f'check_grads: modes must hold "fwd", "rev" or both, got {modes!r}.')
    settings = Settings(_amount("atol", atol), _amount("rtol", rtol), _amount("eps", eps))
    if settings.step == 0:
        raise ValueError("check_grads: eps, the step, must be above 0; leave it out to get a suitable one.")

    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        functions = [of_real_arrays(f, args)]
        _check_values(functions[0], settings)
        for _ in range(order):
            # Reverse mode goes first, so that a wrong custom VJP is reported before its lack of a JVP.
            functions = [_checked(g, m, settings, rng) for g in functions for m in MODE_NAMES if m in chosen]


def _amount(name: str, value: Any) -> float | None:
    if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
        raise ValueError(f"check_grads: {name} must be a finite number, 0 or more, or None; got {value!r}.")
    return None if value is None else float(value)


def _check_values(function: Function, settings: Settings) -> None:
    is_nan = np.isnan(function.own.values)
    if is_nan.any():
        raise AssertionError(
            f"check_grads: {function.output_name(int(is_nan.argmax()))} is NaN, so it has no derivative. "
            "A traced index that is out of range is one cause."
        )
    if np.isinf(function.own.values).all():
        raise AssertionError("check_grads: every output of f is infinite, so none has a derivative.")
    reference = function.wide or function.own
    noise = rounding_noise(reference, settings.step or natural_step(reference)).min()
    if noise > 0.5 and reference.eps > np.finfo(np.float64).eps:
        warnings.warn(
            f"check_grads: f rounds its output so coarsely that an error below {noise:.2g} in a derivative "
            "cannot be seen. Let f accept float64, return the terms instead of their sum, or raise eps.",
            stacklevel=3,
        )


def _checked(function: Function, mode: str, settings: Settings, rng: np.random.Generator) -> Function:
    """The derivative of `function` in `mode`, once it has passed."""
    try:
        derived = derivative(function, mode, rng)
    except TypeError as error:
        if mode != "fwd" or "custom_vjp" not in str(error):
            raise
        raise AssertionError(
            "check_grads: f has no forward mode, because it calls a jax.custom_vjp function. Pass "
            'modes=("rev",), or define the rule with jax.custom_jvp, which serves both modes.'
        ) from error
    for claimant in filter(None, (derived.own, derived.wide)):
        reader = Forward(function, claimant) if mode == "fwd" else Reverse(function, claimant)
        for leaf in range(len(function.input_names)):
            if mismatch := Search(function, claimant, reader, leaf, settings, rng).run():
                raise AssertionError(_report(function, derived, leaf, mismatch, claimant is derived.wide))
    return derived


def _report(function: Function, derived: Function, leaf: int, mismatch: Mismatch, was_widened: bool) -> str:
    modes = "-over-".join(MODE_NAMES[mode] for mode in reversed(derived.modes))
    of = "a weighted sum of the outputs" if mismatch.output is None else function.output_name(mismatch.output)
    return (
        f"check_grads: {modes} mode (order {len(derived.modes)}) is wrong for "
        f"{function.input_name(leaf, mismatch.element)}: it gives {mismatch.claimed:.6g}, but finite "
        f"differences give {mismatch.measured:.6g} (tolerance {mismatch.allowed:.2g}). That is the "
        f"derivative of {of}{', with the arguments in float64' if was_widened else ''}."
    )
