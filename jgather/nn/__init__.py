"""Embedding layers for flax: `Embed` for nnx, and `linen.Embed`."""

from jgather._base.extras import needs_extra

with needs_extra("jgather.nn", "flax"):
    from jgather.nn import linen
    from jgather.nn._nnx import Embed

__all__ = ["Embed", "linen"]
