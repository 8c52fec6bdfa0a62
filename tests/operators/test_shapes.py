import jax
import numpy as np
import pytest

from jgather import shapes
from tests import reference


@pytest.mark.parametrize("kind", reference.KINDS)
def test_shapes_match_the_loops(kind):
    rule = {"axis": shapes.gather, "elements": shapes.gather_elements, "nd": shapes.gather_nd}[kind]
    rng = np.random.default_rng(0)
    for _ in range(200):
        case = reference.random_case(rng, kind)
        case.policy = {}
        assert rule(list(case.data_shape), case.indices.shape, **case.options) == case.result_shape


def test_the_known_one_of_two_equal_lengths_wins():
    assert shapes.gather((None, 5, None, 7), (2, None, None), 2, 2) == (2, 5, None, 7)
    assert shapes.gather_nd((None, 4, 3), (2, None, 1), 1) == (2, None, 3)
    assert shapes.gather_elements((None, 4), (9, None), 1) == (9, None)


def test_symbolic_lengths():
    b, n = jax.export.symbolic_shape("b, n")
    assert shapes.gather((b, 9, 4), (None, n), 1, 1) == (b, n, 4)
    assert shapes.gather_elements((b, 9), (n, 2), 1) == (n, 2)
    with pytest.raises(ValueError, match="longer"):
        shapes.gather_elements((b, 9), (b + 1, 2), 1)
    for depth in (None, n):
        with pytest.raises(ValueError, match="depth, must be known"):
            shapes.gather_nd((3, 4), (5, depth))


def test_a_shape_holds_natural_numbers():
    with pytest.raises(ValueError, match="0 or more"):
        shapes.gather((-1, 4), (2,))
    with pytest.raises(TypeError, match="sequence of lengths"):
        shapes.gather(3, (2,))
