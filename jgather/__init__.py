"""Differentiable gather and scatter operators for JAX."""

import importlib as _importlib
from typing import Any as _Any

from jgather._base.upgrades import naming_a_newer_jax as _naming_a_newer_jax

with _naming_a_newer_jax():
    from jgather import dialects, quantized, serving, shapes, sparse, testing
    from jgather._fuse import explain, fuse
    from jgather._operators.bags import gather_reduce
    from jgather._operators.dots import gather_dot
    from jgather._operators.gathers import gather, gather_elements, gather_nd
    from jgather._operators.grids import deposit, interpolate
    from jgather._operators.indices.counting import count_out_of_range
    from jgather._operators.matmuls import gather_matmul
    from jgather._operators.scatters import scatter, scatter_elements, scatter_nd
    from jgather._operators.segment_statistics import segment_argmax, segment_argmin, segment_std, segment_var
    from jgather._operators.segments import (
        segment_logsumexp,
        segment_max,
        segment_mean,
        segment_min,
        segment_prod,
        segment_softmax,
        segment_sum,
    )

__all__ = [
    "count_out_of_range",
    "deposit",
    "dialects",
    "explain",
    "fuse",
    "gather",
    "gather_dot",
    "gather_elements",
    "gather_matmul",
    "gather_nd",
    "gather_reduce",
    "interpolate",
    "quantized",
    "scatter",
    "scatter_elements",
    "scatter_nd",
    "segment_argmax",
    "segment_argmin",
    "segment_logsumexp",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_softmax",
    "segment_std",
    "segment_sum",
    "segment_var",
    "serving",
    "shapes",
    "sparse",
    "testing",
]


def __getattr__(name: str) -> _Any:
    # These need the flax and optax extras, so they load on first use.
    if name in ("nn", "optim"):
        return _importlib.import_module(f"jgather.{name}")
    raise AttributeError(f"module 'jgather' has no attribute {name!r}")
