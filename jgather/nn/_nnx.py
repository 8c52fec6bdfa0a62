"""The embedding layer for flax's nnx."""

from typing import Any

import jax

from jgather._base.canonical import Backend
from jgather._base.sharding import OutSharding
from jgather._operators.indices.parsing import IndexLike
from jgather._operators.indices.policy import Mode
from jgather.nn._embedding import look_up

try:
    from flax import nnx
except ImportError as error:
    raise ImportError(
        f"jgather.nn.Embed needs flax's nnx, which does not import beside jax {jax.__version__} ({error}). "
        "Upgrade flax, use an older JAX, or use jgather.nn.linen.Embed, which needs no nnx."
    ) from error


class Embed(nnx.Embed):
    """`flax.nnx.Embed` on `jgather.gather`: `out[i...] = embedding[inputs[i...]]`.

    >>> from flax import nnx
    >>> layer = jgather.nn.Embed(10, 2, padding_index=-1, rngs=nnx.Rngs(0))
    >>> layer(jnp.array([3, -1]))[1].tolist()
    [0.0, 0.0]

    The parameter, its initial value and `attend` are flax's, so checkpoints load either way. Unlike flax's
    layer, it casts the rows that it looked up and not the table, and raises `IndexError` for a known id
    that is out of range. The error for ids that are not integers is both flax's `ValueError` and a
    `TypeError`.

    Args:
        num_embeddings: The number of rows.
        features: The length of a row.
        padding_index: This and the options after it are those of `jgather.gather`. A padding id reads
            `fill_value`, whatever its row of the table holds.
        **flax_options: `rngs`, `dtype`, `param_dtype`, `embedding_init` and the rest of flax's arguments.
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        padding_index: int | None = None,
        mode: Mode = None,
        fill_value: float | None = None,
        wrap_negative: bool = True,
        deterministic: bool = False,
        backend: Backend = "auto",
        **flax_options: Any,
    ) -> None:
        super().__init__(num_embeddings, features, **flax_options)
        self.padding_index = padding_index
        self.mode = mode
        self.fill_value = fill_value
        self.wrap_negative = wrap_negative
        # `Module.train` and `Module.eval` overwrite any attribute named `deterministic`.
        self.deterministic_sums = deterministic
        self.backend = backend

    def __call__(self, inputs: IndexLike, out_sharding: OutSharding = None) -> jax.Array:
        """The embeddings of `inputs`, of shape `inputs.shape + (features,)`."""
        rows = look_up(self, self.embedding[...], inputs, self.deterministic_sums, out_sharding)
        return self.promote_dtype((rows,), dtype=self.dtype, inexact=False)[0]
