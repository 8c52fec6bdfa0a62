"""Is a ported `grid_sample`, in PyTorch's layout, or `map_coordinates` faster than what it replaces?"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates
from scipy import ndimage

from benchmarks.grids import SHARES, keys_shares
from benchmarks.harness import (
    JAX,
    OURS,
    SCIPY,
    TORCH,
    Comparison,
    Spelling,
    has_torch,
    jax_spelling,
    to_torch,
    torch,
    torch_spelling,
)
from jgather import dialects

# At a kink, rounding decides between two slopes, and at a half between two cells.
_TOLERANCE = 0.02


def _inputs(shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """An image, a warp that moves each point by a few cells, and a cotangent."""
    rng, sizes = np.random.default_rng(0), shape[2:]
    centres = np.meshgrid(*((2 * np.arange(n) + 1) / n - 1 for n in sizes), indexing="ij")
    shifts = rng.normal(size=(shape[0], *sizes, len(sizes))) * 4 / max(sizes)
    arrays = rng.normal(size=shape), np.stack(centres[::-1], -1) + shifts, rng.normal(size=shape)
    return tuple(jnp.asarray(x, "float32") for x in arrays)


def _in_cells(image: jax.Array, grid: jax.Array) -> list[jax.Array]:
    return [((grid[..., -1 - axis] + 1) * n - 1) / 2 for axis, n in enumerate(image.shape[2:])]


def _by_channel(function: Callable, order: int, mode: str, image: jax.Array, grid: jax.Array) -> jax.Array:
    read = partial(function, order=order, mode=mode)
    return jax.vmap(jax.vmap(read, (0, None)))(image, _in_cells(image, grid))


def _by_corner(mode: str, padding: str, image: jax.Array, grid: jax.Array) -> jax.Array:
    """With the channels last."""
    shares_of, below = (SHARES["linear"], 0) if mode == "bilinear" else (partial(keys_shares, a=-0.75), 1)
    policy = {"mode": "fill", "fill_value": 0} if padding == "zeros" else {"mode": "clip"}

    def one(cells: jax.Array, coords: list[jax.Array]) -> jax.Array:
        total, lows = 0, [jnp.floor(x) for x in coords]
        taps = [enumerate(shares_of(x - low), -below) for x, low in zip(coords, lows, strict=True)]
        for corner in itertools.product(*taps):
            steps, shares = zip(*corner, strict=True)
            ids = tuple(low.astype(int) + step for low, step in zip(lows, steps, strict=True))
            total += math.prod(shares)[..., None] * cells.at[ids].get(**policy, wrap_negative_indices=False)
        return total

    return jnp.moveaxis(jax.vmap(one)(jnp.moveaxis(image, 1, -1), _in_cells(image, grid)), -1, 1)


def _with_gradients(sample: Callable, image: jax.Array, grid: jax.Array, cotangent: jax.Array) -> tuple:
    result, pull_back = jax.vjp(sample, image, grid)
    return result, *pull_back(cotangent)


def _on_torch(options: tuple[str, str], image: Any, grid: Any, cotangent: Any = None) -> Any:
    if cotangent is None:
        return torch.nn.functional.grid_sample(image, grid, *options, False)
    inputs = image.detach().requires_grad_(), grid.detach().requires_grad_()
    result = _on_torch(options, *inputs)
    return result, *torch.autograd.grad(result, inputs, cotangent)


def _compare(
    name: str, operands: tuple, ours: Callable, plain: list[Callable], on_torch: Any
) -> Iterator[Comparison]:
    for direction, wrap, args in (
        ("forward", lambda f: f, operands[:2]),
        ("both", lambda f: partial(_with_gradients, f), operands),
    ):
        rivals = {OURS: [jax_spelling(wrap(ours), *args)], JAX: [jax_spelling(wrap(f), *args) for f in plain]}
        if on_torch and has_torch():
            rivals[TORCH] = [torch_spelling(partial(on_torch, *map(to_torch, args)))]
        expected = jax.tree.map(np.asarray, rivals[JAX][0].run())
        yield Comparison(
            name, direction, "float32", expected, rivals, tolerances=dict.fromkeys(rivals, _TOLERANCE)
        )


def _grid_sample(name: str, shape: tuple[int, ...], mode: str, padding: str, _: str) -> Iterator[Comparison]:
    boundary = {"zeros": "constant", "border": "nearest", "reflection": "reflect"}[padding]
    plain = (
        []
        if mode == "bicubic"
        else [partial(_by_channel, map_coordinates, int(mode == "bilinear"), boundary)]
    )
    if mode == "bicubic" or (mode, padding) == ("bilinear", "zeros"):
        plain.append(partial(_by_corner, mode, padding))
    ours = partial(dialects.torch.grid_sample, mode=mode, padding_mode=padding)
    return _compare(name, _inputs(shape), ours, plain, partial(_on_torch, (mode, padding)))


def _map_coordinates(name: str, shape: tuple[int, ...], mode: str, _: str) -> Iterator[Comparison]:
    ours, plain = (
        partial(_by_channel, f, 1, mode) for f in (dialects.scipy.map_coordinates, map_coordinates)
    )
    return _compare(name, _inputs(shape), ours, [plain], None)


def _spline(name: str, shape: tuple[int, ...], order: int, mode: str, _: str) -> Iterator[Comparison]:
    """JAX has no such function, so SciPy is the only rival, and it has no gradient."""
    image, grid = _inputs((1, 1, *shape))[:2]
    args = image[0, 0], jnp.stack(_in_cells(image, grid))[:, 0]
    theirs = Spelling(partial(ndimage.map_coordinates, *map(np.asarray, args), order=order, mode=mode))
    ours = jax_spelling(partial(dialects.scipy.map_coordinates, order=order, mode=mode), *args)
    yield Comparison(name, "forward", "float32", theirs.run(), {OURS: [ours], SCIPY: [theirs]})


_GRID_SAMPLES = {
    "sample_photos": ((8, 3, 256, 256), "bilinear", "zeros"),
    "sample_reflected": ((8, 3, 256, 256), "bilinear", "reflection"),
    "sample_features": ((4, 64, 64, 64), "bilinear", "zeros"),
    "sample_labels": ((8, 1, 256, 256), "nearest", "border"),
    "sample_scans": ((2, 1, 64, 64, 64), "bilinear", "border"),
}
_MAPS = {"map_image": ((1, 1, 768, 768), "constant"), "map_volume": ((1, 1, 80, 80, 80), "mirror")}
JOBS = {name: partial(_grid_sample, name, *case) for name, case in _GRID_SAMPLES.items()} | {
    name: partial(_map_coordinates, name, *case) for name, case in _MAPS.items()
}
_BICUBIC = {
    "bicubic_photos": ((4, 3, 256, 256), "bicubic", "zeros"),
    "bicubic_gray": ((4, 1, 256, 256), "bicubic", "border"),
    "bicubic_features": ((2, 64, 64, 64), "bicubic", "zeros"),
}
_SPLINES = {
    "spline3_image": ((768, 768), 3, "constant"),
    "spline3_volume": ((64, 64, 64), 3, "mirror"),
    "spline5_image": ((512, 512), 5, "nearest"),
}
CUBIC_JOBS = {name: partial(_grid_sample, name, *case) for name, case in _BICUBIC.items()} | {
    name: partial(_spline, name, *case) for name, case in _SPLINES.items()
}
