"""The methods of interpolation, as in kernels/cpu/grids/splines.h and in its order.

Along one axis, a point touches a few neighbouring cells, its taps. Each takes a share, which is a polynomial
in the point's fraction: how far it has come, from 0 to 1, since its taps last changed. The taps lie around
the floor of the coordinate, or if their number is odd, around its nearest cell.
"""

from typing import Literal, NamedTuple

Method = Literal["nearest", "linear", "cubic", "bspline2", "bspline3"]
AnyMethod = Method | Literal["sharp cubic", "bspline4", "bspline5"]  # These serve the dialects.

METHODS: tuple[Method, ...] = ("nearest", "linear", "cubic", "bspline2", "bspline3")


class Spline(NamedTuple):
    divisor: int
    # From the middle tap up, with the constant first. The lower taps mirror these, in 1 - fraction.
    upper: tuple[tuple[int, ...], ...]

    @property
    def taps(self) -> int:
        return len(self.upper[0])

    @property
    def degree(self) -> int:
        return self.taps - 1

    @property
    def taps_below(self) -> int:
        return self.degree // 2

    def is_mirrored(self, tap: int) -> bool:
        return tap < self.taps // 2

    def coefficients(self, tap: int, order: int) -> list[float]:
        """Of a tap's share, differentiated `order` times in the fraction."""
        place, sign = (self.degree - tap, -1) if self.is_mirrored(tap) else (tap, 1)
        numbers = list(self.upper[place - self.taps // 2])
        for _ in range(order):
            numbers = [sign * power * number for power, number in enumerate(numbers)][1:]
        return [number / self.divisor for number in numbers]


SPLINES: dict[AnyMethod, Spline] = {
    "linear": Spline(1, ((0, 1),)),
    "nearest": Spline(1, ((1,),)),
    "cubic": Spline(2, ((0, 1, 4, -3), (0, 0, -1, 1))),  # Keys, with a = -0.5.
    "bspline2": Spline(2, ((1, 2, -2), (0, 0, 1))),
    "bspline3": Spline(6, ((1, 3, 3, -3), (0, 0, 0, 1))),
    "sharp cubic": Spline(4, ((0, 3, 6, -5), (0, 0, -3, 3))),  # Keys, with a = -0.75.
    "bspline4": Spline(24, ((11, 12, -6, -12, 6), (1, 4, 6, 4, -4), (0, 0, 0, 0, 1))),
    "bspline5": Spline(120, ((26, 50, 20, -20, -20, 10), (1, 5, 10, 10, 5, -5), (0, 0, 0, 0, 0, 1))),
}
