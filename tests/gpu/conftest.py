import pytest

from tests.gpu import devices


@pytest.fixture(autouse=True)
def _on_a_gpu():
    devices.require_gpu()
