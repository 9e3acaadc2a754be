"""What the tests share: moving data, measuring error, and reading the vectors."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors import safe_open

from cumoe.base.dtypes import BF16, FP16, FP32
from cumoe.base.values import move
from cumoe.verbs.boundary import prepare

ROOT = Path(__file__).parents[1]
VECTORS = ROOT / "tests/vectors"

ROUNDOFF = {BF16: 2.0**-8, FP16: 2.0**-11, FP32: 2.0**-24}
"""The largest relative error of rounding to each type."""


def put(x, device):
    """An array or a value on `device`. Anything else is returned as it is."""
    return move(x, device)


def get(x):
    """An array or a value in NumPy."""
    return move(x, "cpu")


def wide(x):
    """An array from any device, in float64."""
    return get(x).astype(np.float64)


def relative_error(got, want):
    """`norm(got - want) / norm(want)`, in float64. A result of zeros has an error of 1."""
    got, want = wide(got), wide(want)
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def assert_rows_close(got, want, limit):
    """Each row is within `limit` of its own norm, so one wrong row cannot hide among right ones."""
    got, want = wide(got), wide(want)
    assert got.shape == want.shape
    errors, norms = np.linalg.norm(got - want, axis=-1), np.linalg.norm(want, axis=-1)
    wrong = ~(errors <= limit * norms)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} rows are off by more than {limit:.2g}; the first are "
        f"{np.argwhere(wrong)[:8].tolist()}, by {errors[wrong][:8]} in {norms[wrong][:8]}"
    )


def bits(x):
    """An array from any device, as unsigned integers."""
    x = get(x)
    return x.view(f"u{x.itemsize}")


def assert_same_bits(got, want):
    np.testing.assert_array_equal(bits(got), bits(want), strict=True)


def dirty(shape, dtype, device):
    """An array whose bits are all set, which is NaN in every float type."""
    dtype = np.dtype(dtype)
    return put(np.full(shape, -1, f"i{dtype.itemsize}").view(dtype), device)


def is_dirty(x):
    return (bits(x) == np.iinfo(bits(x).dtype).max).all()


def strided(x, device):
    """A view that equals `x`, starts one element into a dirty buffer, and has gaps between rows."""
    buffer = dirty((*x.shape[:-1], x.shape[-1] + 3), x.dtype, "cpu")
    buffer[..., 1:-2] = x
    return put(buffer, device)[..., 1:-2]


def transposed(x, device):
    """A view that equals `x`, with its last two axes stored in the other order."""
    return put(np.ascontiguousarray(x.swapaxes(-1, -2)), device).swapaxes(-1, -2)


@contextmanager
def forget_programs():
    """For a block that patches what `prepare` takes to be constant, such as the choice of tiles."""
    prepare.cache_clear()
    try:
        yield
    finally:
        prepare.cache_clear()


def capture(run):
    """The result of `run` in a CuPy graph, and a function that replays the graph and waits."""
    from cupy import cuda

    cuda.Device().synchronize()
    with cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            result = run()
        finally:
            graph = stream.end_capture()

    def replay():
        cuda.Device().synchronize()
        graph.launch(stream)
        stream.synchronize()

    return result, replay


def vector(name):
    """The tensors of `ops/<name>.safetensors`, and its metadata."""
    with safe_open(VECTORS / f"ops/{name}.safetensors", "numpy") as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}, file.metadata()
