"""The embedding layer for flax's linen."""

import flax.linen
import jax

from jgather._base.canonical import Backend
from jgather._operators.indices.parsing import IndexLike
from jgather._operators.indices.policy import Mode
from jgather.nn._embedding import look_up

__all__ = ["Embed"]


class Embed(flax.linen.Embed):
    """`flax.linen.Embed` on `jgather.gather`: `out[i...] = embedding[inputs[i...]]`.

    >>> layer, ids = jgather.nn.linen.Embed(10, 2, padding_index=-1), jnp.array([3, -1])
    >>> layer.apply(layer.init(jax.random.key(0), ids), ids)[1].tolist()
    [0.0, 0.0]

    It takes flax's arguments, then the options of `jgather.gather`, and differs from flax's layer as
    `jgather.nn.Embed` does.
    """

    padding_index: int | None = None
    mode: Mode = None
    fill_value: float | None = None
    wrap_negative: bool = True
    deterministic: bool = False
    backend: Backend = "auto"

    def __call__(self, inputs: IndexLike) -> jax.Array:
        """The embeddings of `inputs`, of shape `inputs.shape + (features,)`."""
        rows = look_up(self, self.embedding, inputs, self.deterministic)
        (cast,) = self.promote_dtype(rows, dtype=self.dtype, inexact=False)
        assert cast is not None
        return cast
