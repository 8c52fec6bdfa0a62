"""Records a release's archive that calls the grid kernels, with their results.

Run it in the way that `record_release.py` describes.
"""

import sys
from pathlib import Path

import jax
import numpy as np

import jgather

GRID = np.float32(np.sin(np.arange(105)).reshape(5, 7, 3))
COORDS = np.float32(np.cos(np.arange(40)).reshape(20, 2) * 4 + 2)


def model(grid, coords):
    read, pull_back = jax.vjp(lambda *xs: jgather.interpolate(*xs, backend="native"), grid, coords)
    return read, *pull_back(read), jgather.deposit(grid, coords, read, boundary="wrap", backend="native")


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # They would hold this machine's paths.
    archive = jgather.serving.export(jax.jit(model), platforms=["cpu"])(GRID, COORDS)
    with Path(__file__).with_name(f"grid_archive_{sys.argv[1]}.npz").open("xb") as file:
        np.savez_compressed(file, *jax.jit(model)(GRID, COORDS), archive=np.frombuffer(archive, np.uint8))
