"""Central differences, with bounds on how far they can be trusted."""

from typing import NamedTuple

import numpy as np

from jgather._gradcheck.programs import Program, joined

LARGEST_STEP = 0.25


class Difference(NamedTuple):
    """The slope of every output along `direction`, which moves a range of one argument's elements."""

    direction: np.ndarray
    slope: np.ndarray
    noise: np.ndarray  # What the rounding of the outputs can add to the slope.
    bend: np.ndarray  # How far the slopes on either side stray from it, as they do at a kink.


def natural_step(program: Program) -> float:
    """The step at which rounding and curvature spoil a slope about equally."""
    sizes = np.abs(program.values[np.isfinite(program.values)])
    size = max(1.0, float(sizes.min())) if sizes.size else 1.0
    return min(4 * (program.eps * size) ** 0.5, LARGEST_STEP)


def rounding_noise(program: Program, step: float) -> np.ndarray:
    sizes = np.where(np.isfinite(program.values), np.abs(program.values), 0)
    return 2 * program.eps * np.maximum(sizes, 1) / step


def difference(program: Program, leaf: int, span: range, direction: np.ndarray, step: float) -> Difference:
    """Infinite elements stay where they are, and a step that leaves the function's domain is shortened."""
    x, where = program.point[leaf].ravel(), slice(span.start, span.stop)
    start = x[where].astype(np.float64)
    movable = np.isfinite(start)
    # A large element needs a step that it can represent.
    step = max(step, program.eps ** (2 / 3) * np.abs(start[movable]).max(initial=0))
    for shortened in (step, step / 8, step / 64):
        ahead, behind = x.copy(), x.copy()
        ahead[where], behind[where] = start + shortened * direction, start - shortened * direction
        rise, fall = (_change(program, leaf, moved) for moved in (ahead, behind))
        if np.isfinite(rise - fall).all():
            break
    taken = np.where(movable, ahead[where].astype(np.float64) - behind[where].astype(np.float64), 0)
    taken, slope, bend = (y / (2 * shortened) for y in (taken, rise - fall, np.abs(rise + fall)))
    return Difference(taken, slope, rounding_noise(program, shortened), bend)


def _change(program: Program, leaf: int, moved: np.ndarray) -> np.ndarray:
    values = joined(program.run({leaf: moved}))
    return np.where(values == program.values, 0, values - program.values)
