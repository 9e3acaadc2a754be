"""What each generation of GPU offers the kernels. Nothing here touches a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

_SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
ARCHITECTURES = tuple(_SHARED_KB)
"""Those that the tests compile for."""


class Gpu(NamedTuple):
    """What the GEMM may use: wgmma, TMA and clusters; FP8 tensor cores; shared memory."""

    hopper: bool
    fp8: bool
    shared_bytes: int

    @staticmethod
    def of(architecture: int, shared_bytes: int | None = None) -> "Gpu":
        shared_bytes = shared_bytes or 1024 * _SHARED_KB[architecture]
        emulates_fp8 = architecture < 89 or 100 <= architecture < 120  # in mma.sync
        return Gpu(architecture == 90, not emulates_fp8, shared_bytes)


_limits: ContextVar[Gpu | None] = ContextVar("limits", default=None)


@contextmanager
def limited_to(architecture: int) -> Iterator[None]:
    """Within the block, multiply with no more than an sm_80, 86, 89, 90, 100 or 120 GPU has."""
    if architecture not in _SHARED_KB:
        known = ", ".join(map(str, _SHARED_KB))
        raise ValueError(f"limited_to: architecture is {architecture!r}; known: {known}")
    token = _limits.set(Gpu.of(architecture))
    try:
        yield
    finally:
        _limits.reset(token)


limits = _limits.get
"""Gives what `limited_to` has set."""
