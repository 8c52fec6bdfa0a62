"""What `gather_reduce` means, on every back end."""

import jax
import numpy as np
import pytest

from tests.bag_reference import GROUPINGS, REDUCTIONS, assert_matches_reference, make_bags


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_random_bags_match_the_reference(grouping, reduce, backend, strict_promotion):
    rng = np.random.default_rng([GROUPINGS.index(grouping), REDUCTIONS.index(reduce)])
    for weighted, width in [(True, (3, 7)), (False, ())]:
        case = make_bags(rng, grouping, reduce, weighted, bags=7, width=width)
        case.policy = {
            "mode": str(rng.choice(["fill", "fill", "clip", "wrap"])),
            "padding_index": [None, -1, 0][rng.integers(3)],
            "wrap_negative": bool(rng.random() < 0.7),
        }
        assert_matches_reference(case, backend=backend)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(
    ("grouping", "bags", "size"), [("last axis", 37, 5), ("last axis", 3, 61), ("segment_ids", 9, 21)]
)
def test_inputs_of_several_chunks(grouping, bags, size, reduce, backend):
    case = make_bags(np.random.default_rng(0), grouping, reduce, bags=bags, size=size, width=(1031,))
    assert_matches_reference(case, backend=backend)
