"""The least time that a layer can take: its work, over the rates that this machine reaches."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ..base.dtypes import BF16, FP32
from ..base.values import move, nbytes
from ..experts import Experts, matrices
from ..formats import Format
from ..interop.core import dlpack
from ..interop.core.dlpack import Array
from ..interop.core.scopes import scope
from ..layer import MoE
from ..qarray import Operand
from ..verbs.matmul import matmul
from ..verbs.quantize import quantize
from .models import random_ids
from .timing import measure

ON_CPU, ON_GPU = (2**28, 1024, FP32), (2**31, 8192, BF16)
"""The bytes of the read, which are many times a cache's, and the GEMM's side and type."""


class Ceilings(NamedTuple):
    read_gb_s: float
    tflops: float

    def floor_us(self, bytes: float, flops: float) -> float:
        """The time that the bandwidth or the arithmetic alone would take."""
        return max(bytes / self.read_gb_s / 1e3, flops / self.tflops / 1e6)


def least_work(moe: MoE, x: Array) -> dict[str, float]:
    """What one call cannot avoid. `active_experts` are the routed ones that have a token.

    They, the router, the input and the output each cross the memory bus once.
    """
    ids = move(moe.route(x, random_ids(moe, x))[0], "cpu")
    local = ids[ids < len(moe.experts)]
    active = len(np.unique(local))
    size = nbytes(moe.router) + active * nbytes(moe.experts) // len(moe.experts) + 2 * x.nbytes
    products = len(x) * moe.router.weight.size + len(local) * _weights_of_one(moe.experts)
    if moe.shared is not None:
        size += nbytes(moe.shared)
        products += len(x) * _weights_of_one(moe.shared)
    return {"active_experts": active, "bytes": size, "flops": 2 * products}


def _weights_of_one(experts: Experts) -> int:
    return sum(math.prod(w.shape[1:]) for w in matrices(experts))


def measure_ceilings(act_format: Format | None, device: str) -> Ceilings:
    """Time a sum over a large array, and a GEMM in the fastest type that a layer's could have.

    Its operand is random, since a GPU multiplies zeros faster.
    """
    size, side, dtype = ON_CPU if device == "cpu" else ON_GPU
    rows = np.random.default_rng(0).standard_normal((side // 16, side), FP32)
    square: Operand = move(np.tile(rows.astype(dtype), (16, 1)), device)
    with scope(square):
        ones = dlpack.namespace(square).ones(size // FP32.itemsize, FP32)
    if device != "cpu" and act_format and act_format.bits == 8:  # There is no 4-bit arithmetic.
        square = quantize(square, Format(act_format.element, (1, None))).packed()
    return Ceilings(
        read_gb_s=size / _best_seconds(lambda x: x.sum(), ones) / 1e9,
        tflops=2 * side**3 / _best_seconds(partial(matmul, square), square) / 1e12,
    )


def _best_seconds(call: Callable[[Array], Array], x: Operand) -> float:
    return min(measure(call, x).seconds for _ in range(3))
