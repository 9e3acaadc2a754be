"""One suite for both machines: a test that takes `device` runs on NumPy and on the kernels."""

import gc
import os
from functools import cache, partial

import numpy as np
import pytest

from cumoe.base.values import map_arrays

os.environ.setdefault("USE_HUB_KERNELS", "0")  # On a GPU, transformers would download some.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take most of the GPU.

collect_ignore = ["engine"]  # It takes minutes, and is for `make vllm`.


@cache
def has_gpu():
    try:
        import cupy
    except ImportError:
        return False
    return cupy.cuda.is_available()


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every format, size and family")
    parser.addoption("--cases", type=int, default=300, help="how many cases the drawn tests share")
    parser.addoption("--seed", type=int, default=0, help="of the census's random models")
    parser.addoption("--replays", type=int, default=2000, help="how many times to replay graphs")


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: compiles many kernels; needs --exhaustive")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spares the garbage collector the modules and the tests, a million objects that never die."""
    gc.set_threshold(10_000)
    try:
        return (yield)
    finally:
        gc.freeze()


def pytest_collection_modifyitems(config, items):
    """Thousands of cases need --exhaustive, and skipping each would take seconds in all."""
    if not config.getoption("--exhaustive"):
        config.hook.pytest_deselected(items=[x for x in items if is_exhaustive(x)])
        items[:] = [x for x in items if not is_exhaustive(x)]


def is_exhaustive(item):
    return item.get_closest_marker("exhaustive") is not None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def imaginary_gpu(monkeypatch):
    if has_gpu():
        pytest.skip("a real GPU must not see invented addresses")
    pytest.importorskip("cupy")
    import imaginary

    with imaginary.installed(monkeypatch) as gpu:
        yield gpu


@pytest.fixture
def torch(device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    return torch


@pytest.fixture
def to_torch(torch, device):
    """Copies NumPy arrays, and tuples and values of them, into torch tensors on `device`."""

    def convert(array):
        tensor = torch.from_numpy(array.view(f"i{array.itemsize}").copy()).to(device)
        return tensor.view(getattr(torch, array.dtype.name))

    return partial(map_arrays, convert)
