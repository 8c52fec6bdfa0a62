"""What XLA is given on an accelerator, run on whatever device is here beside plain JAX in float64."""

import dataclasses

import numpy as np
import pytest

from jgather._backends.site import Site
from tests.families import Sizes, families

FAMILIES = families(Sizes(rows=20, lookups=48, width=12, bag=6))


@pytest.fixture(autouse=True, scope="module")
def _lowered_as_for_a_tpu():
    read = Site.of
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Site, "of", lambda *where: dataclasses.replace(read(*where), platform="other"))
        yield


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_values_and_gradients(name, deterministic):
    FAMILIES[name].assert_right(np.random.default_rng(0), deterministic=deterministic)


def test_these_forms_use_no_kernel():
    family = FAMILIES["message pass"]
    arguments = [argument.draw(np.random.default_rng(0)) for argument in family.arguments]
    with pytest.raises(ValueError, match="kernels only for CPUs"):
        family.ours(*arguments, backend="native")
