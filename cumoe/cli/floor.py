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
from ..layer import MoE, routed_experts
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

    Each of these crosses the memory bus once: the experts that have a token, the router, the shared
    gate, the projections, the input and the output. Norms and a router's table are left out.
    """
    ids = move(moe.route(x, random_ids(moe, x))[0], "cpu")
    local = ids[(ids >= 0) & (ids < len(moe.experts))]
    size, products = _experts_work(moe.experts, local)
    if moe.shared is not None:
        chosen = ids[ids >= routed_experts(moe)] if moe.routed_shared else np.zeros(len(x))
        shared_size, shared_products = _experts_work(moe.shared, chosen)
        size, products = size + shared_size, products + shared_products
    projections = (each.weight for each in (moe.input_proj, moe.output_proj) if each is not None)
    dense = tuple(w for w in (moe.router.weight, moe.shared_gate, *projections) if w is not None)
    return {
        "active_experts": len(np.unique(local)),
        "bytes": size + nbytes(dense) + 2 * x.nbytes,
        "flops": 2 * (products + len(x) * sum(math.prod(w.shape) for w in dense)),
    }


def _experts_work(experts: Experts, ids: Array) -> tuple[int, int]:
    """The bytes and the products of these experts, which get a token for each of `ids`."""
    weights_of_one = sum(math.prod(w.shape[1:]) for w in matrices(experts))
    return len(np.unique(ids)) * nbytes(experts) // len(experts), len(ids) * weights_of_one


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
