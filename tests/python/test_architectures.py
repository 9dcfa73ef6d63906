"""A few of the models in conformance/architectures.py. `make test-architectures` runs them all."""

import pytest
from conformance import architectures


@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_trains_like_eager_at_two_sizes(name, device):
    architectures.assert_trains_like_eager(name, device)
