"""The least time that a layer can take: its work, over the rates that this machine reaches."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ..base.dtypes import BF16, FP32
from ..base.values import check_device, first_array, move, nbytes, on_gpu
from ..experts import Experts, matrices
from ..formats import Format
from ..interop.core import dlpack
from ..interop.core.dlpack import Array
from ..interop.core.scopes import scope
from ..layer import MoE
from ..qarray import Operand
from ..verbs import matmul, quantize
from .timing import measure

GPU_BYTES, CPU_BYTES = 2**31, 2**28
"""The read that gives the bandwidth: many times the size of a cache."""

GPU_SIDE, CPU_SIDE = 8192, 1024
"""M, N and K of the GEMM that gives the rate of arithmetic."""


class Work(NamedTuple):
    """What one call cannot avoid. `active_experts` are the routed ones that have a token."""

    active_experts: int
    bytes: int
    flops: int


class Ceilings(NamedTuple):
    read_gb_s: float
    tflops: float

    def floor_us(self, bytes: int, flops: int) -> float:
        """The time that the bandwidth or the arithmetic alone would take."""
        return max(bytes / self.read_gb_s / 1e3, flops / self.tflops / 1e6)


def least_work(moe: MoE, x: Array) -> Work:
    """The router, the experts in use, the input and the output each cross the memory bus once."""
    ids = move(moe.route(x)[0], "cpu")
    local = ids[ids < len(moe.experts)]
    active = len(np.unique(local))
    size = nbytes(moe.router) + active * nbytes(moe.experts) // len(moe.experts) + 2 * x.nbytes
    products = len(x) * moe.router.weight.size + len(local) * _weights_of_one(moe.experts)
    if moe.shared is not None:
        size += nbytes(moe.shared)
        products += len(x) * _weights_of_one(moe.shared)
    return Work(active, size, 2 * products)


def _weights_of_one(experts: Experts) -> int:
    return sum(math.prod(w.shape[1:]) for w in matrices(experts))


def dense_operand(act_format: Format | None, device: str) -> Operand:
    """A square matrix of the fastest type that a layer's GEMMs could multiply on `device`.

    It is random, since a GPU multiplies zeros faster.
    """
    side = CPU_SIDE if check_device(device) is None else GPU_SIDE
    rows = np.random.default_rng(0).standard_normal((side // 16, side), FP32)
    if check_device(device) is None:
        return np.tile(rows, (16, 1))
    square = move(np.tile(rows.astype(BF16), (16, 1)), device)
    if act_format is None or act_format.bits < 8:  # the kernels have no 4-bit arithmetic
        return square
    return quantize(square, Format(act_format.element, (1, None))).packed()


def measure_ceilings(square: Operand) -> Ceilings:
    """Time a sum over a large array, and the product of a `dense_operand` with itself."""
    like, size = first_array(square), GPU_BYTES if on_gpu(square) else CPU_BYTES
    with scope(like):
        ones = dlpack.namespace(like).ones(size // FP32.itemsize, FP32)
    return Ceilings(
        read_gb_s=size / _best_seconds(lambda x: x.sum(), ones) / 1e9,
        tflops=2 * len(square) ** 3 / _best_seconds(partial(matmul, square), square) / 1e12,
    )


def _best_seconds(call: Callable[[Array], Array], x: Operand) -> float:
    return min(measure(call, x).seconds for _ in range(3))
