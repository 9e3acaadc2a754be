"""Each test runs on the machine's own arrays, NumPy's or CuPy's, and on torch's tensors."""

from functools import partial

import pytest
from support import bits, put

from cumoe.base.values import map_arrays


@pytest.fixture(params=["native", "torch"])
def to(request, device):
    """Copies NumPy arrays, and tuples of them, to `device`."""
    if request.param == "torch":
        return request.getfixturevalue("to_torch")
    return partial(map_arrays, lambda x: put(bits(x).copy(), device).view(x.dtype))
